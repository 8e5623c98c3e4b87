"""From an exported program to a spec."""

import logging
import operator
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from vibegemm.kernels.dtypes import parse_dtype
from vibegemm.kernels.errors import InputError
from vibegemm.kernels.specs import sizes
from vibegemm.kernels.specs.graph import at
from vibegemm.kernels.specs.model import Spec
from vibegemm.kernels.specs.pytorch import views
from vibegemm.kernels.specs.pytorch.aten import RESHAPES, RULES
from vibegemm.kernels.specs.pytorch.builder import Builder, require

_GROWTH = 3
_TRAINING = "Call eval() on a module first."


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def spec_from_torch(
    function: Callable[..., Any], example_inputs: Sequence[Any], variant_id: str = "variant"
) -> Spec:
    """The spec of a function or a module, with the dtypes of the example and its shape as the default.

    The spec's inputs are the tensor arguments that it reads and then the parameters and buffers, named as in
    PyTorch with underscores for dots. Raises `InputError`, which names an operation that is not supported.
    """
    module = function if isinstance(function, torch.nn.Module) else _Function(function)
    examples = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else tuple(example_inputs)
    try:
        program = _traced(module, examples)
    except Exception as error:
        raise InputError(f"torch.export cannot trace it: {str(error)[:400]}") from error
    spec, arguments = _converted(program, variant_id)
    if not spec.has_core:
        raise InputError("It has no Linear layer or matrix product, so there is no GEMM to fuse into.")
    of_parameters = sizes.dimensions_of(
        size for name in spec.inputs if name not in arguments for size in spec.tensors[name].shape
    )
    free = (name for name in spec.dimensions if name not in of_parameters)
    bound = [name for name in free if _differs_along(name, module, examples, spec, arguments)]
    return _converted(program, variant_id, bound)[0] if bound else spec


def _traced(module: torch.nn.Module, examples: tuple[Any, ...]) -> ExportedProgram:
    # An empty table decomposes nothing, and still rewrites in-place operators as pure ones.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program: ExportedProgram = torch.export.export(module, examples).run_decompositions({})
    return program


def _differs_along(
    dimension: str, module: torch.nn.Module, examples: tuple[Any, ...], spec: Spec, arguments: Sequence[str]
) -> bool:
    """Whether the code does something else at another size, as `y / y.shape[-1]` does. A trace hides that."""
    shape = {**spec.shapes[0], dimension: _GROWTH * spec.shapes[0][dimension]}
    stored, names = spec.views(shape), iter(arguments)

    def resized(example: torch.Tensor) -> torch.Tensor:
        name = next(names)
        return example.new_empty(stored[name].shape) if name in spec.inputs else example

    # PyTorch logs a traceback for each operator that it cannot trace.
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        program = _traced(module, torch.utils._pytree.tree_map_only(torch.Tensor, resized, examples))
    except Exception:
        return False  # The code has no meaning there that the spec could contradict.
    finally:
        logger.disabled = was_disabled
    try:
        return _converted(program, spec.variant_id)[0] != spec.revised(shapes=[shape])
    except InputError:
        return True


def _converted(
    program: ExportedProgram, variant_id: str, bound: Sequence[str] = ()
) -> tuple[Spec, list[str]]:
    """The spec, with the `bound` dimensions held at the example's, and its name for each tensor argument."""
    signature = program.graph_signature
    if any(each.kind != OutputKind.USER_OUTPUT for each in signature.output_specs):
        raise InputError(f"It changes an input or a buffer, which a spec cannot. {_TRAINING}")
    build = Builder()
    results: dict[torch.fx.Node, Any] = {}
    arguments = []
    nodes = {node.name: node for node in program.graph.nodes}
    for given in sorted(signature.input_specs, key=lambda each: each.target is not None):
        node = nodes[given.arg.name]
        if not isinstance(example := node.meta.get("val"), torch.Tensor):
            continue
        if given.kind == InputKind.CONSTANT_TENSOR and example.dim() == 0:
            results[node] = float(program.constants[str(given.target)])
            continue
        hint = given.target or node.name
        with at(f"The input {hint}"):
            results[node] = build.add_input(
                _name(hint), example.shape, _dtype(node) if node.users else "fp32"
            )
        if given.kind == InputKind.USER_INPUT:
            arguments.append(results[node])
    for node in nodes.values():
        if node.op == "call_function" and node.users:
            results[node] = _apply(build, node, results)
    outputs = [node for node in program.graph.output_node().args[0] if isinstance(node, torch.fx.Node)]
    with at("An output"):
        stored = [(results[node], _dtype(node)) for node in outputs]
    return build.finish(variant_id, stored, bound), arguments


def _name(hint: str) -> str:
    """The end of a long path says the most. Room is left for a prefix, and for a number after it."""
    name = re.sub(r"\W", "_", hint, flags=re.ASCII)[-40:]
    return name + "_" if name in sizes.RESERVED else re.sub(r"^(?=[\d_]|axis\d)", "layer", name)


def _dtype(node: torch.fx.Node) -> str:
    if node.meta["val"].dtype == torch.bool:
        raise InputError("A spec has no bool tensors. Keep a mask as uint8, and compare it with 0.")
    return parse_dtype(str(node.meta["val"].dtype)).name


def _apply(build: Builder, node: torch.fx.Node, results: dict[torch.fx.Node, Any]) -> Any:
    positional: Any = torch.fx.node.map_arg(node.args, results.__getitem__)
    named: Any = torch.fx.node.map_arg(node.kwargs, results.__getitem__)
    if node.target is operator.getitem:
        parts, index = positional
        if index >= len(parts):
            raise InputError(f"The indices that {node.args[0]} returns are not supported, only its values.")
        return parts[index]
    schema = getattr(node.target, "_schema", None)
    name, example = schema.name.removeprefix("aten::") if schema else "", node.meta.get("val")
    with at(f"The PyTorch operation {node.target}"):
        if name in RESHAPES:
            return views.reshape(build, positional[0], node.meta["val"].shape)
        if name == "type_as":
            return RULES["_to_copy"](build, positional[0], node.meta["val"].dtype)
        if name == "expand":
            is_pointwise = (torch.Tag.pointwise in getattr(user.target, "tags", ()) for user in node.users)
            require(all(is_pointwise), "before elementwise operations, which broadcast by themselves")
            return positional[0]
        if schema is None or name not in RULES:
            trains = "dropout" in name or "batch_norm" in name
            advice = _TRAINING if trains else "Apply it before or after the function that is fused."
            raise InputError(f"It is not supported. {advice}")
        rest = (named.get(each.name, each.default_value) for each in schema.arguments[len(positional) :])
        result = RULES[name](build, *positional, *rest)
        if isinstance(example, torch.Tensor):
            require(
                build.size(result) == example.shape, "where an input that is not expanded gives its shape"
            )
        return result
