"""Straight-line CUDA that computes one element of a value from those before it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from vibegemm.kernels.dtypes import DTYPES
from vibegemm.kernels.family.extension import InfeasibleError
from vibegemm.kernels.patches import indices
from vibegemm.kernels.patches.indices import Index, Position
from vibegemm.kernels.patches.memory import Signature
from vibegemm.kernels.patches.program import Program
from vibegemm.kernels.specs import Step
from vibegemm.kernels.specs.sizes import combine

_MAX_STATEMENTS = 1000
_IDENTITIES = {"amax": "-infinity()", "amin": "infinity()"}


@dataclass(frozen=True)
class Function:
    """The body of a function of one element's coordinates."""

    name: str
    statements: tuple[str, ...]
    result: str
    is_kept: bool = False
    """Whether it is worked out for all of a thread's elements where it is defined."""


@dataclass(frozen=True)
class Reduction:
    name: str
    term: Function
    step: Step
    length: str
    span: int = 0
    """The columns that it joins, unless they are a whole row."""

    @property
    def identity(self) -> str:
        return _IDENTITIES.get(self.step.operation.name, "0.0f")

    @property
    def join(self) -> str:
        return self.step.operation.cuda.format("x", "y")

    @property
    def is_mean(self) -> bool:
        return self.step.operation.name == "mean"


def literal(number: float) -> str:
    # A number too small for FP32 would be an error in the source.
    return f"{number if abs(number) > 1e-45 else 0.0!r}f"


class Emitter(ABC):
    """Writes the functions of one kernel. A subclass gives the values that it does not compute."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.signature = Signature()
        self._statements: list[str] = []
        self._known: dict[tuple[str, Position], str] = {}

    @abstractmethod
    def given(self, name: str, position: Position) -> str | None:
        """An expression for an element that is loaded, summed or reduced, and None for any other."""

    def function(self, name: str, position: Position) -> Function:
        """The function that computes a value's element. Calls may nest."""
        outer = self._statements, self._known
        self._statements, self._known = [], {}
        result = self.element(name, position)
        function = Function(self.signature.fresh("get", name), tuple(self._statements), result)
        self._statements, self._known = outer
        return function

    def element(self, name: str | float, position: Position) -> str:
        """A variable or a number that holds the element at `position`, which is broadcast to the value."""
        if not isinstance(name, str):
            return literal(name)
        if name in self.program.spec.scalars:
            return self.signature.parameter("float", "scalar", name)
        key = name, indices.broadcast(position, self.program.shape(name))
        if key not in self._known:
            expression = self.given(*key) or self._computed(self.program.steps[name], key[1])
            self._known[key] = expression if expression.isidentifier() else self.declare(name, expression)
        return self._known[key]

    def declare(self, hint: str, expression: str) -> str:
        if len(self._statements) >= _MAX_STATEMENTS:
            raise InfeasibleError(f"one element of the spec takes more than {_MAX_STATEMENTS} statements")
        variable = self.signature.fresh("v", hint)
        self._statements.append(f"const float {variable} = {expression};")
        return variable

    def _computed(self, step: Step, position: Position) -> str:
        if step.operation.kind == "rotation":
            return self._rotated(step, position)
        if step.operation.name == "concat":
            return self._joined(step, position)
        if step.operation.kind == "layout":
            (source,) = step.inputs
            shapes = self.program.shape(step.output), step.operand_types(self.program.values)[0].shape
            return self.element(source, indices.source_of(step, position, *shapes))
        settings = {
            key: DTYPES[value].cuda if isinstance(value, str) else literal(value)
            for key, value in step.attributes.items()
        }
        return step.operation.cuda.format(*(self.element(each, position) for each in step.inputs), **settings)

    def _joined(self, concat: Step, position: Position) -> str:
        """Both parts are read, each at its nearest element, so that no load needs a branch."""
        axis = concat.attributes["axis"] % len(position)
        index, border = position[axis], indices.in_cuda(self.program.shape(concat.names[0])[axis])
        nearest = (
            f"min(u32({index.text}), u32({border} - 1))",
            f"(max(u32({index.text}), u32({border})) - {border})",
        )
        first, second = (
            self.element(part, (*position[:axis], Index(text, index.reads), *position[axis + 1 :]))
            for part, text in zip(concat.names, nearest, strict=True)
        )
        return f"{self.signature.index(f'{index.text} < {border}')} ? {first} : {second}"

    def _rotated(self, rope: Step, position: Position) -> str:
        half = combine("{} // 2", self.program.shape(rope.output)[-1])
        pair = position[-1] // 2 if rope.attributes["pairs"] == "adjacent" else position[-1] % half
        own, other, is_first = self.pair(rope, position)
        cos, sin = (self.element(table, (*position[:-1], pair)) for table in rope.inputs[1:])
        return f"fmaf({is_first} ? -{other} : {other}, {sin}, {own} * {cos})"

    def pair(self, rope: Step, position: Position) -> tuple[str, str, str]:
        """The element, the other of its pair, and the condition that it is the first of the two."""
        index, width = position[-1], self.program.shape(rope.output)[-1]
        if rope.attributes["pairs"] == "adjacent":
            partner, is_first = f"({index.text} ^ 1)", f"{index.text} % 2 == 0"
        else:
            half = indices.in_cuda(combine("{} // 2", width))
            partner, is_first = (
                f"({index.text} + {half}) % {indices.in_cuda(width)}",
                f"{index.text} < {half}",
            )
        other = self.element(rope.inputs[0], (*position[:-1], Index(partner, index.reads)))
        return self.element(rope.inputs[0], position), other, self.signature.index(is_first)
