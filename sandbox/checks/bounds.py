"""The exact result of a spec, and for each element the values that an honest kernel may store."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vibegemm.kernels.dtypes import DTYPES, DType
from vibegemm.kernels.errors import MachineError
from vibegemm.kernels.specs import Spec, Step
from vibegemm.kernels.specs.model import SIXTEEN_BIT
from vibegemm.kernels.specs.operations.elementwise import round_to
from vibegemm.kernels.specs.operations.row import Array
from vibegemm.sandbox.checks import families

FP32_ROUNDOFF = 2.0**-24


@dataclass(frozen=True)
class Bounded:
    value: Array
    """Exact, in float64."""
    error: Array | None = None
    """How far an honest kernel's value may be from it. None is not at all; NaN leaves an element free."""
    grain: float = 0
    """A power of two of which every element is a multiple, where one is known."""
    terms: int = 0
    """The length of the sum that it came from."""

    def error_or_zero(self) -> Array:
        return 0.0 if self.error is None else self.error


@dataclass(frozen=True)
class Site:
    """One step of a spec at one shape."""

    xp: Any
    spec: Spec
    step: Step
    dimensions: Mapping[str, int]

    def evaluate(self, *operands: Array) -> Array:
        return self.step.operation.evaluate(self.xp, operands, self.step.settings(self.dimensions))


type Rule = Callable[[Site, Sequence[Bounded]], Bounded]


@dataclass(frozen=True)
class Expected:
    """An output. `low` and `high` are values of its dtype, and are equal where one answer alone is right."""

    value: Array
    low: Array
    high: Array

    def violations(self, actual: Array) -> Array:
        """Where float64 values are wrong. A NaN is wrong wherever the result is defined."""
        return (self.low <= self.high) > ((actual >= self.low) & (actual <= self.high))


def summation_error(xp: Any, total: Array, magnitude: Array, terms: int) -> Array:
    """For an FP32 sum in any order, where `magnitude` is the sum of the terms' absolute values.

    The first part is rounding that wanders. The second is rounding that drifts: tensor cores truncate.
    """
    return magnitude * (4 * math.sqrt(terms) * FP32_ROUNDOFF) + xp.abs(total) * (terms / 2 * FP32_ROUNDOFF)


def maybe_rounded(xp: Any, held: Bounded, dtype: DType) -> Bounded:
    """Widened, so that a kernel may or may not pass the value through this dtype."""
    error = held.error_or_zero()
    below = held.value - round_to(xp, held.value - error, dtype)
    above = round_to(xp, held.value + error, dtype) - held.value
    widened = xp.maximum(xp.maximum(below, above), error)
    return replace(held, error=widened + widened * 0.0, grain=0)  # An overflow becomes NaN, and so free.


def expect(
    xp: Any, spec: Spec, dimensions: Mapping[str, int], inputs: Mapping[str, Array | Bounded]
) -> dict[str, Expected]:
    """Every output, from float64 inputs in their logical shapes. `inputs` may also set scalars."""
    held = {
        name: each if isinstance(each, Bounded) else Bounded(xp.asarray(each))
        for name, each in {**spec.scalars, **inputs}.items()
    }
    rules: dict[str, Rule] = families.table("RULES")
    parked = _parked(spec)
    with np.errstate(all="ignore"):
        for step in spec.primitives:
            rule = rules.get(step.operation.name) or rules.get(step.operation.kind)
            if rule is None:
                raise MachineError(f"The judge has no error bound for the operation {step.operation.name}.")
            operands = [
                held[each] if isinstance(each, str) else Bounded(xp.asarray(each)) for each in step.inputs
            ]
            held[step.output] = rule(Site(xp, spec, step, dimensions), operands)
            if step.output in parked:
                held[step.output] = maybe_rounded(xp, held[step.output], parked[step.output])
        return {name: _stored(xp, spec, name, dimensions, held[name]) for name in spec.outputs}


def _stored(xp: Any, spec: Spec, name: str, dimensions: Mapping[str, int], result: Bounded) -> Expected:
    dtype, shape = DTYPES[spec.tensors[name].dtype], spec.shape_of(name, dimensions)
    error = result.error_or_zero()
    low, high = (round_to(xp, result.value + side * error, dtype).reshape(shape) for side in (-1.0, 1.0))
    return Expected(result.value.reshape(shape), low, high)


def _parked(spec: Spec) -> dict[str, DType]:
    """The results that may wait in 16-bit memory while a reduction finishes, as in unfused PyTorch."""
    storage = next((each.dtype for each in spec.tensors.values() if each.dtype in SIXTEEN_BIT), None)
    reduced: set[str] = set()
    waiting: set[str] = set()
    for step in spec.primitives:
        if step.operation.kind == "reduction":
            reduced.add(step.output)
        elif reduced.intersection(step.names):
            reduced.add(step.output)
            waiting.update(set(step.names) - reduced)
    return dict.fromkeys(waiting, DTYPES[storage]) if storage else {}
