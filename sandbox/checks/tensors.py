"""Tensors as raw bytes in NumPy or CuPy, which knows neither bf16 nor FP8."""

from functools import cache
from typing import Any

import numpy as np

from vibegemm.kernels.candidate.plan import View
from vibegemm.kernels.dtypes import DTYPES, DType
from vibegemm.kernels.specs import Tensor
from vibegemm.kernels.specs.operations.row import Array
from vibegemm.sandbox.checks.inputs import HostArray

POISON = 0xFF
"""Every float made of this byte is a NaN, and not the one that arithmetic gives."""
_ROW = 4096


def words(data: Array, size: int) -> Array:
    """The same memory as unsigned integers of `size` bytes."""
    return data.view(np.dtype(f"u{size}"))


def logical(data: Array, tensor: Tensor, view: View) -> Array:
    """A tensor's bytes as words in its logical shape."""
    stored = words(data, view.dtype.size).reshape(view.shape)
    return stored.swapaxes(-1, -2) if tensor.layout == "column" else stored


def stored_bytes(values: HostArray, tensor: Tensor) -> HostArray:
    """The bytes of a logical array."""
    ordered = values.swapaxes(-1, -2) if tensor.layout == "column" else values
    return np.ascontiguousarray(ordered, DTYPES[tensor.dtype].numpy).reshape(-1).view(np.uint8)


def decode(xp: Any, bits: Array, dtype: DType) -> Array:
    """Words as float64."""
    if dtype.size > 2:
        return bits.view(dtype.numpy).astype(np.float64)
    return _every_value(xp, dtype).take(bits)


@cache
def _every_value(xp: Any, dtype: DType) -> Array:
    with np.errstate(invalid="ignore"):
        values = np.arange(256**dtype.size, dtype=f"u{dtype.size}").view(dtype.numpy).astype(np.float64)
    return xp.asarray(values)


def host(array: Array) -> HostArray:
    return np.asarray(array.get() if hasattr(array, "get") else array)


def anywhere(mask: Array) -> bool:
    """Whether any element is true. It goes by rows, since CuPy gives a reduction to one block a result."""
    flat = mask.reshape(-1)
    whole = flat.size // _ROW * _ROW
    parts = (flat[:whole].reshape(-1, _ROW).any(axis=1), flat[whole:]) if whole > 64 * _ROW else (flat,)
    return any(host(part).any() for part in parts)
