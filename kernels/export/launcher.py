"""A launch header as host C++: what `plan.resolve` does for one shape, written out for every shape."""

import ast
from collections.abc import Sequence
from functools import cached_property
from importlib.resources import files
from typing import Any

import jinja2

from vibegemm.kernels import expressions
from vibegemm.kernels.candidate.header import TensorMap, parse_header
from vibegemm.kernels.dtypes import DTYPES
from vibegemm.kernels.export.file import Export
from vibegemm.kernels.specs.sizes import Size

_SIGNS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.USub: "-",
    ast.Not: "!",
    ast.And: "&&",
    ast.Or: "||",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}
# C++ rounds a quotient towards zero, and a header rounds it down.
_DIVISIONS: dict[type[ast.AST], str] = {ast.Div: "floor_div", ast.FloorDiv: "floor_div", ast.Mod: "floor_mod"}


def variable(name: str) -> str:
    """The underscore keeps a spec's name apart from keywords, the kernel's macros and the launcher's own."""
    tensor, _, attribute = name.partition(".")
    return f"{attribute}_of_{tensor}" if attribute else f"{name}_"


def cpp(expression: Size) -> str:
    """A header's expression in 64-bit C++."""
    return _translate(expressions.parse(str(expression)), bare=True)


def _translate(node: ast.expr, bare: bool = False) -> str:
    match node:
        case ast.Constant(value):
            assert isinstance(value, int)
            return str(int(value)) if bare else f"{int(value)}LL"
        case ast.Name() | ast.Attribute():
            return variable(ast.unparse(node))
        case ast.Call(ast.Name("cdiv"), [left, right]):
            return f"cdiv({_translate(left, True)}, {_translate(right, True)})"
        case ast.Call(ast.Name(function), arguments):
            return f"std::{function}<Size>({{{', '.join(_translate(each, True) for each in arguments)}}})"
        case ast.BinOp(left, op, right) if type(op) in _DIVISIONS:
            return f"{_DIVISIONS[type(op)]}({_translate(left, True)}, {_translate(right, True)})"
        case ast.BinOp(left, op, right):
            text = f"{_translate(left)} {_SIGNS[type(op)]} {_translate(right)}"
        case ast.UnaryOp(op, operand):
            text = f"{_SIGNS[type(op)]}{_translate(operand)}"
        case ast.BoolOp(op, operands):
            text = f" {_SIGNS[type(op)]} ".join(map(_translate, operands))
        case ast.Compare(left, ops, rest):
            sides = [_translate(side) for side in (left, *rest)]
            text = " && ".join(f"{sides[i]} {_SIGNS[type(op)]} {sides[i + 1]}" for i, op in enumerate(ops))
        case ast.IfExp(test, body, otherwise):
            text = f"{_translate(test)} ? {_translate(body)} : {_translate(otherwise)}"
    return text if bare else f"({text})"


def _dense_strides(shape: Sequence[Size]) -> list[str]:
    return [" * ".join(f"({size})" for size in shape[axis + 1 :]) or "1" for axis in range(len(shape))]


class Launcher:
    """The host code of an export. Tensors are dense, so their strides follow from the dimensions."""

    def __init__(self, export: Export) -> None:
        self.export, self.spec, self.header = export, export.spec, parse_header(export.source)
        self.name = f"vibegemm_{self.spec.variant_id}"
        self.dimensions = [f"long long {variable(name)}" for name in self.spec.dimensions]

    @cached_property
    def declaration(self) -> str:
        pointers = [
            f"{'const ' if name in self.spec.inputs else ''}void* {variable(name)}"
            for name in self.spec.tensors
        ]
        scalars = [f"float {variable(name)}" for name in self.spec.scalars]
        parameters = [*pointers, *self.dimensions, *scalars, "void* workspace", "cudaStream_t stream"]
        return f'extern "C" cudaError_t {self.name}({", ".join(parameters)})'

    @cached_property
    def text(self) -> str:
        environment = jinja2.Environment(
            trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
        )
        environment.filters |= {"cpp": cpp, "variable": variable, "argument": _argument}
        template = (files(__package__) / "launcher.cu.j2").read_text(encoding="utf-8")
        return environment.from_string(template).render(launcher=self, spec=self.spec, header=self.header)

    @property
    def definitions(self) -> dict[str, str]:
        """The names, beside the dimensions and SMS, that the header's expressions use, each with its C++."""
        layouts: dict[str, str] = {}
        for name, tensor in self.spec.tensors.items():
            shape, element = tensor.stored_shape, DTYPES[tensor.dtype].size
            row_bytes = f"({shape[-1]}) * {element}" if len(shape) > 1 else 16
            layouts |= {f"{name}.stride{axis}": cpp(size) for axis, size in enumerate(_dense_strides(shape))}
            layouts[f"{name}.pitch"] = cpp(shape[-1] if shape else 1)
            layouts[f"{name}.alignment"] = f"std::gcd<Size, Size>(16, {cpp(row_bytes)})"
        written = self.header.model_dump_json().replace(" ", "")
        used = {name: text for name, text in layouts.items() if name in written}
        return used | {name: cpp(size) for name, size in self.header.constants.items()}

    @property
    def claimed_shapes(self) -> list[str]:
        """Without preconditions, one of these must hold."""
        shapes = self.export.shapes if self.header.preconditions is None else ()
        return [" and ".join(f"{name} == {size}" for name, size in shape.items()) or "1" for shape in shapes]

    def tensor_map(self, written: TensorMap) -> dict[str, Any]:
        """With its defaults filled in, and its lists from the contiguous dimension outwards."""
        dtype = DTYPES[written.dtype or self.spec.tensors[written.tensor].dtype]
        shape = written.shape or self.spec.tensors[written.tensor].stored_shape
        strides = _dense_strides(shape)[:-1] if written.strides is None else written.strides
        return {"dtype": dtype, "shape": shape[::-1], "strides": strides[::-1], "box": written.box[::-1]}


def _argument(written: Size | float) -> str:
    if isinstance(written, float):
        return {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}.get(repr(written), repr(written))
    return _translate(expressions.parse(str(written)))
