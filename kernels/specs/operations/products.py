"""The matrix product."""

from collections.abc import Sequence
from typing import Any

from vibegemm.kernels.dtypes import DTYPES
from vibegemm.kernels.errors import InputError
from vibegemm.kernels.specs.operations.row import Array, Operation, Settings, Value
from vibegemm.kernels.specs.sizes import Size, product, same, same_shape, show


def _infer(inputs: Sequence[Value], _: Settings) -> Value:
    a, b = (each.shape for each in inputs)
    if len(a) < 2 or len(b) not in (2, 3) or (len(b) == 3 and not same_shape(a[:-2], b[:-2])):
        raise InputError(
            f"gemm takes [..., M, K] and [N, K], or [L, M, K] and [L, N, K], not {show(a)} and {show(b)}."
        )
    if not same(a[-1], b[-1]):
        raise InputError(
            f"gemm sums over the last axis of both inputs, and those of {show(a)} and {show(b)} differ. "
            'Give the second the shape [N, K], with "layout": "column" if it is stored as [K, N].'
        )
    return Value((*a[:-1], b[-2]), "int32" if all(DTYPES[x.dtype].is_integer for x in inputs) else "fp32")


def _extents(inputs: Sequence[Value], _: Settings) -> tuple[Size, Size, Size, Size]:
    a, b = (each.shape for each in inputs)
    return product(b[:-2]), product(a[len(b) - 2 : -1]), b[-2], b[-1]


def _multiply(xp: Any, inputs: Sequence[Array], _: Settings) -> Array:
    return inputs[0] @ xp.swapaxes(inputs[1], -1, -2)


ROWS = (Operation("gemm", "product", (2,), _infer, _multiply, extents=_extents),)
