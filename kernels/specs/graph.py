"""A spec's operations as a graph: checked, put in order, and with every result's type worked out."""

import graphlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from vibegemm.kernels.candidate.header import explain
from vibegemm.kernels.errors import InputError
from vibegemm.kernels.expressions import evaluate
from vibegemm.kernels.specs.operations import OPERATIONS, Operation, Value
from vibegemm.kernels.specs.operations.row import Array, Settings
from vibegemm.kernels.specs.parts import Op, suggest

_SYNONYMS = {
    "matmul": "gemm",
    "linear": "gemm",
    "bias_add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "scale": "mul",
    "divide": "div",
    "clip": "clamp",
    "cat": "concat",
    "transpose": "permute",
    "rms_norm": "rmsnorm",
    "layer_norm": "layernorm",
    "minimum": "min",
    "maximum": "max",
    "swish": "silu",
    "gelu_erf": "gelu",
    **{f"{prefix}_sum": "sum" for prefix in ("reduce", "row")},
    **{f"{prefix}_max": "amax" for prefix in ("reduce", "row")},
}


@dataclass(frozen=True)
class Step:
    """One operation applied."""

    operation: Operation
    inputs: tuple[str | float, ...]
    output: str
    attributes: Settings
    place: str
    """Where the spec states it, for messages."""

    @property
    def names(self) -> tuple[str, ...]:
        """The inputs that are not numbers."""
        return tuple(each for each in self.inputs if isinstance(each, str))

    def settings(self, dimensions: Mapping[str, int]) -> Settings:
        """The attributes, with their sizes worked out for one shape."""

        def sized(size: Any) -> Any:
            return tuple(map(sized, size)) if isinstance(size, tuple) else evaluate(size, dimensions)

        return {**self.attributes, **{key: sized(self.attributes[key]) for key in self.operation.sized}}

    def operand_types(self, values: Mapping[str, Value]) -> list[Value]:
        return [values[each] if isinstance(each, str) else Value(()) for each in self.inputs]

    def evaluate(self, xp: Any, arrays: Mapping[str, Array], dimensions: Mapping[str, int]) -> Array:
        """The result from float64 arrays in their logical shapes, by name."""
        operands = [xp.asarray(arrays[each] if isinstance(each, str) else each) for each in self.inputs]
        return self.operation.evaluate(xp, operands, self.settings(dimensions))


@dataclass(frozen=True)
class Core:
    """The standard GEMM within a spec. Its sizes are expressions."""

    a: str
    b: str
    """The operands: tensors, or results where the spec casts or scales one first."""
    output: str
    dtype: str
    """What the multiplier takes. A computed operand may be rounded to it."""
    batch: str
    m: str
    n: str
    k: str
    is_plain: bool
    """Whether the spec is nothing but this GEMM."""


@contextmanager
def at(place: str) -> Iterator[None]:
    """Say where in the spec a fault lies."""
    try:
        yield
    except ValidationError as error:
        separator = "." if error.errors()[0]["loc"] else ""
        raise InputError(f"{place}: attributes{separator}{explain(error)}") from None
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def make_step(op: Op, place: str) -> Step:
    word = op.op.strip().lower()
    name = _SYNONYMS.get(word, word)
    if name in ("min", "max") and len(op.inputs) == 1:
        name = "a" + name
    with at(place):
        if name not in OPERATIONS:
            raise InputError(f"Unknown operation {op.op!r}. {suggest(name, OPERATIONS)}")
        operation = OPERATIONS[name]
        if len(op.inputs) not in operation.arity:
            counts = " or ".join(map(str, operation.arity))
            raise InputError(f"{name} takes {counts} input(s), and is given {len(op.inputs)}.")
        attributes = operation.attributes.model_validate(op.attributes).model_dump()
    return Step(operation, op.inputs, op.output, attributes, place)


def in_order(ops: Sequence[Op], given: Sequence[str], outputs: Sequence[str]) -> tuple[Step, ...]:
    """The steps that the outputs need, each after those that it reads. `given` names what is passed in."""
    steps: dict[str, Step] = {}
    for index, op in enumerate(ops):
        step = make_step(op, f"ops[{index}] (output {op.output!r})")
        if op.output in steps:
            raise InputError(f"{step.place}: {steps[op.output].place} has that name already. Rename one.")
        if op.output in given:
            raise InputError(
                f"{step.place}: that is the name of an input. Rename the result, or list it in outputs."
            )
        steps[op.output] = step
    for step in steps.values():
        for name in step.names:
            if name not in steps and name not in given:
                raise InputError(f"{step.place}: {name!r} is undefined. {suggest(name, [*given, *steps])}")
    for index, name in enumerate(outputs):
        if name not in steps:
            raise InputError(f"outputs[{index}]: no operation computes {name!r}. {suggest(name, steps)}")
    try:
        graphlib.TopologicalSorter({name: step.names for name, step in steps.items()}).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        raise InputError(f"{steps[cycle[0]].place}: there is a cycle, {' -> '.join(cycle)}.") from None
    return needed(steps, outputs)


def needed(steps: Mapping[str, Step], results: Iterable[str]) -> tuple[Step, ...]:
    """Those of `steps`, by output, that these results depend on, in an order that can be run."""
    found: dict[str, Step] = {}

    def visit(names: Iterable[str]) -> None:
        for name in names:
            if name in steps and name not in found:
                visit(steps[name].names)
                found[name] = steps[name]

    visit(results)
    return tuple(found.values())


def infer(
    steps: Iterable[Step], given: Mapping[str, Value], dimensions: Mapping[str, int] | None = None
) -> dict[str, Value]:
    """The type of every name: in expressions, or for one shape if `given` is and `dimensions` says which."""
    values = dict(given)
    for step in steps:
        with at(step.place):
            settings = step.attributes if dimensions is None else step.settings(dimensions)
            values[step.output] = step.operation.infer(step.operand_types(values), settings)
    return values


def expanded(steps: Iterable[Step]) -> tuple[Step, ...]:
    """The same graph with each composite replaced by the simple operations that define it."""
    return tuple(simple for step in steps for simple in _expansion(step))


def _expansion(step: Step) -> list[Step]:
    parts: list[Step] = []

    def emit(name: str, *inputs: str | float, **attributes: Any) -> str:
        # No name in a spec starts with an underscore.
        output, operation = f"_{step.output}_{name}{len(parts)}", OPERATIONS[name]
        parts.append(
            Step(operation, inputs, output, operation.attributes(**attributes).model_dump(), step.place)
        )
        return output

    if step.operation.expand is None:
        return [step]
    step.operation.expand(emit, step.inputs, step.attributes)
    last = parts.pop()
    return [*parts, Step(last.operation, last.inputs, step.output, last.attributes, step.place)]
