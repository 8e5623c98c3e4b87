"""Error bounds for the matrix product and for the operations that are fused around it."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce

import ml_dtypes
import numpy as np

from vibegemm.kernels.dtypes import DTYPES, DType
from vibegemm.kernels.specs.operations.row import Array
from vibegemm.sandbox.checks.bounds import (
    FP32_ROUNDOFF,
    Bounded,
    Rule,
    Site,
    maybe_rounded,
    summation_error,
)
from vibegemm.sandbox.checks.inputs import exact_bits

_FEW_ULPS = 8 * FP32_ROUNDOFF
_FP32 = np.finfo(np.float32)
_FP8_ROUNDOFF = 2.0**-13
"""FP8 tensor cores keep only this much of a sum, until the kernel moves it to an FP32 register."""
_POLES = {"div": 1, "pow": 0}
"""The operand at whose zero an operation is unbounded."""


def bound_product(site: Site, a: Bounded, b: Bounded, dtype: DType, terms: int, *others: Array) -> Bounded:
    """For any step that sums `terms` products of `a` and `b`. `others` are its remaining operands."""
    xp = site.xp
    value = site.evaluate(a.value, b.value, *others)
    if dtype.is_integer and a.error is None and b.error is None:
        return Bounded(value, grain=1)
    # Tensor cores align a subnormal as if it were the smallest normal number.
    floor = 0.0 if dtype.is_integer else float(ml_dtypes.finfo(dtype.numpy).smallest_normal)
    size_a, size_b = (xp.maximum(xp.abs(each.value), floor) for each in (a, b))
    magnitude = site.evaluate(size_a, size_b, *others)
    error = summation_error(xp, value, magnitude, terms)
    if dtype.size == 1 and not dtype.is_integer:
        error += (magnitude * 8.0 + xp.abs(value) * 64.0) * _FP8_ROUNDOFF
    if a.grain and b.grain:
        error = xp.where(magnitude > a.grain * b.grain * 2.0 ** exact_bits(dtype), error, 0.0)
    if a.error is not None:
        error += site.evaluate(a.error, size_b + b.error_or_zero(), *others)
    if b.error is not None:
        error += site.evaluate(size_a, b.error, *others)
    return Bounded(value, error, terms=terms)


def _gemm(site: Site, operands: Sequence[Bounded]) -> Bounded:
    dtype = DTYPES[site.spec.multiplied_as(site.step)]
    a, b = (
        each if site.spec.values[name].dtype == dtype.name else maybe_rounded(site.xp, each, dtype)
        for name, each in zip(site.step.names, operands, strict=True)
    )
    return bound_product(site, a, b, dtype, a.value.shape[-1])


def _elementwise(site: Site, operands: Sequence[Bounded]) -> Bounded:
    xp, operation = site.xp, site.step.operation
    values = [each.value for each in operands]
    value = site.evaluate(*values)
    size = xp.abs(value)
    if operation.name == "cast":
        error = size * 0.0
    elif operation.name in ("add", "sub"):
        # An addend may be put into the accumulator first, and then shares the rounding of the whole sum.
        terms = max(each.terms for each in operands)
        error = (xp.abs(values[0]) + xp.abs(values[1])) * _FEW_ULPS
        for each in operands:
            error += xp.abs(each.value) * ((terms - each.terms) / 2 * FP32_ROUNDOFF)
    else:
        error = size * _FEW_ULPS + float(_FP32.smallest_normal)
    if operation.slack is not None:
        error = error + operation.slack(xp, values)
    if any(each.error is not None for each in operands):
        ends = [
            (each.value,) if each.error is None else (each.value - each.error, each.value + each.error)
            for each in operands
        ]
        strays = (xp.abs(site.evaluate(*corner) - value) for corner in itertools.product(*ends))
        error = error + reduce(xp.maximum, strays)
    if operation.name in _POLES and (pole := operands[_POLES[operation.name]]).error is not None:
        error = xp.where(pole.error > xp.abs(pole.value), math.nan, error)
    return Bounded(value, xp.where(size + error > float(_FP32.max), math.nan, error))


def _reduction(site: Site, operands: Sequence[Bounded]) -> Bounded:
    xp, (held,), axis = site.xp, operands, site.step.attributes["axis"]
    value = site.evaluate(held.value)
    if site.step.operation.name in ("amax", "amin"):
        return Bounded(value, None if held.error is None else held.error.max(axis=axis).reshape(value.shape))
    error = summation_error(xp, value, site.evaluate(xp.abs(held.value)), held.value.shape[axis])
    return Bounded(value, error if held.error is None else error + site.evaluate(held.error))


def _layout(site: Site, operands: Sequence[Bounded]) -> Bounded:
    error = None
    if any(each.error is not None for each in operands):
        error = site.evaluate(*(each.value * 0.0 if each.error is None else each.error for each in operands))
    grain, terms = min(each.grain for each in operands), max(each.terms for each in operands)
    return Bounded(site.evaluate(*(each.value for each in operands)), error, grain, terms)


def _rotation(site: Site, operands: Sequence[Bounded]) -> Bounded:
    xp = site.xp

    def without_cancelling(x: Array, cos: Array, sin: Array) -> Array:
        return xp.maximum(site.evaluate(x, cos, sin), site.evaluate(x, cos, sin * -1.0))

    sizes = [xp.abs(each.value) for each in operands]
    widest = [size + each.error_or_zero() for size, each in zip(sizes, operands, strict=True)]
    error = without_cancelling(*widest) * (1 + _FEW_ULPS) - without_cancelling(*sizes)
    return Bounded(site.evaluate(*(each.value for each in operands)), error)


RULES: dict[str, Rule] = {
    "gemm": _gemm,
    "elementwise": _elementwise,
    "reduction": _reduction,
    "layout": _layout,
    "rotation": _rotation,
}
