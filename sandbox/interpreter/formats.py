"""PTX's types as NumPy's, and correct rounding between them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from vibegemm.kernels.dtypes import DTYPES

Array = NDArray[Any]
Type = np.dtype[Any]

UNSIGNED: dict[int, Type] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
INTEGERS: dict[str, Type] = {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
    for letter, kind in (("b", "u"), ("u", "u"), ("s", "i"))
    for size in UNSIGNED
}
FLOATS: dict[str, Type] = {each.ptx: each.numpy for each in DTYPES.values() if not each.is_integer} | {
    "tf32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
}
PAIRS: dict[str, Type] = {
    f"{name}x2": UNSIGNED[2 * FLOATS[name].itemsize] for name in ("f16", "bf16", "e4m3", "e5m2")
}
TYPES: dict[str, Type] = {"pred": np.dtype(np.bool_), **INTEGERS, **FLOATS, **PAIRS}

POISON = 0x7FFFFFFF
"""The GPU's own NaN. In f32, f16 and bf16 alike, its top half is 0x7FFF."""


def undefined(size: int) -> Array:
    """The bytes of what nothing has written. They are NaN in every format of 16 bits or more."""
    return np.full(-(-size // 2), POISON >> 16, np.uint16).view(np.uint8)[:size]


def bits(values: Array) -> Array:
    return values.view(UNSIGNED[values.itemsize])


def element_type(name: str) -> Type:
    """The type of one element of a type that may be a pair."""
    return TYPES[name.removesuffix("x2")]


@cache
def _widening_table(dtype: Type) -> Array:
    table = np.arange(1 << 8 * dtype.itemsize).astype(UNSIGNED[dtype.itemsize]).view(dtype).astype(np.float32)
    bits(table)[np.isnan(table)] = POISON
    return table


def widen(values: Array) -> Array:
    """Values of one or two bytes as f32, and wider ones as they are."""
    if values.itemsize > 2:
        return values
    wide: Array = _widening_table(values.dtype).take(bits(values), mode="wrap")
    return wide


def narrow(exact: Array, dtype: Type, rounding: str = "rn") -> Array:
    """Round once, in one of PTX's modes: `rn`, `rz`, `rm` or `rp`."""
    if exact.itemsize > 4 > dtype.itemsize:
        # The casts go by way of f32, and rounding to odd makes that first rounding harmless.
        single = exact.astype(np.float32)
        exact = _to_odd(single, exact - single)
    result = exact.astype(dtype)
    if rounding != "rn":
        nearest = result.astype(exact.dtype)
        wrong = {"rz": abs(nearest) > abs(exact), "rm": nearest > exact, "rp": nearest < exact}[rounding]
        result = _step(result, wrong, outwards=abs(nearest) < abs(exact))
    if dtype.itemsize < 4:
        bits(result)[np.isnan(exact)] = POISON >> 32 - 8 * dtype.itemsize
    return result


def exact_sum(first: Array, second: Array) -> tuple[Array, Array]:
    """The rounded sum, and what the rounding lost."""
    total = first + second
    part = total - first
    return total, (first - (total - part)) + (second - part)


def sum_to_odd(first: Array, second: Array) -> Array:
    """The f64 sum, rounded to odd so that a second rounding is that of the exact sum."""
    total, error = exact_sum(first, second)
    return _to_odd(total, error) if total.itemsize == 8 and error.any() else total


def _to_odd(nearest: Array, error: Array) -> Array:
    inexact = (abs(error) > 0) & (bits(nearest) & 1 == 0)
    return _step(nearest, inexact, outwards=np.signbit(nearest) == np.signbit(error))


def _step(values: Array, where: Array, outwards: Array) -> Array:
    """The neighbouring value, away from zero or towards it."""
    moved: Array = bits(values) + (where & outwards) - (where & ~outwards)
    return moved.view(values.dtype)


def flush(values: Array) -> Array:
    """Subnormal values as zeros of the same sign."""
    tiny = abs(widen(values)) < float(ml_dtypes.finfo(values.dtype).smallest_normal)
    return np.where(tiny, bits(values) & 1 << 8 * values.itemsize - 1, bits(values)).view(values.dtype)


def split(packed: Array, dtype: Type) -> Array:
    """The elements that each value holds, lowest first, along a new last axis."""
    return np.ascontiguousarray(packed)[..., None].view(dtype)


def join(elements: Array) -> Array:
    """The inverse of `split`."""
    return np.ascontiguousarray(elements).view(UNSIGNED[elements.itemsize * elements.shape[-1]])[..., 0]


def pack(*elements: Array) -> Array:
    """Values that hold these elements, lowest first."""
    return join(np.stack(np.broadcast_arrays(*map(bits, elements)), axis=-1))


def elementwise(function: Callable[..., Array], kind: str) -> Callable[..., Array]:
    """Apply a function of single elements to a type that may hold two."""
    if not kind.endswith("x2"):
        return function
    element = element_type(kind)
    return lambda *values: join(function(*(split(each, element) for each in values)))
