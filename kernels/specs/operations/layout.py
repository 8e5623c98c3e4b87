"""Operations that move elements: reshapes, permutations, slices, joins, and RoPE's rotation of pairs."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from vibegemm.kernels.errors import InputError
from vibegemm.kernels.specs.operations.row import Array, Attributes, Operation, Settings, Value
from vibegemm.kernels.specs.sizes import (
    MAX_RANK,
    WrittenSize,
    axis_of,
    broadcast,
    combine,
    product,
    same,
    same_shape,
    show,
)


class _Reshape(Attributes):
    shape: tuple[WrittenSize, ...] = Field(max_length=MAX_RANK)


class _Permute(Attributes):
    order: tuple[int, ...] = Field(max_length=MAX_RANK)


class _Slice(Attributes):
    start: WrittenSize = 0
    size: WrittenSize
    step: int = Field(1, ge=1)
    axis: int = -1


class _Concat(Attributes):
    axis: int = -1


class _Rope(Attributes):
    pairs: Literal["half", "adjacent"] = "half"


def _reshaped(inputs: Sequence[Value], given: Settings) -> Value:
    old, new = inputs[0].shape, given["shape"]
    if any(isinstance(size, int) and size < 0 for size in new):
        raise InputError(f"{show(new)} has a negative size. State each, as in 'M * N' or 'N / 128'.")
    if not same(product(old), product(new)):
        raise InputError(f"{show(old)} and {show(new)} do not hold the same number of elements.")
    return Value(new, inputs[0].dtype)


def _permuted(inputs: Sequence[Value], given: Settings) -> Value:
    shape = inputs[0].shape
    if sorted(given["order"]) != list(range(len(shape))):
        raise InputError(
            f"The order {show(given['order'])} must name each axis of {show(shape)} once, from 0."
        )
    return Value(tuple(shape[axis] for axis in given["order"]), inputs[0].dtype)


def _sliced(inputs: Sequence[Value], given: Settings) -> Value:
    shape, start, size = inputs[0].shape, given["start"], given["size"]
    axis = axis_of(given["axis"], shape)
    inside = "{0} >= 0 and {1} >= 0 and {0} + ({1} - 1) * {2} < {3}"
    if combine(inside, start, size, given["step"], shape[axis]) == 0:
        raise InputError(f"{size} elements from {start} do not lie within axis {axis} of {show(shape)}.")
    return Value((*shape[:axis], size, *shape[axis + 1 :]), inputs[0].dtype)


def _slice(xp: Any, inputs: Sequence[Array], given: Settings) -> Array:
    return xp.take(inputs[0], given["start"] + given["step"] * xp.arange(given["size"]), axis=given["axis"])


def _joined(inputs: Sequence[Value], given: Settings) -> Value:
    first, second = (each.shape for each in inputs)
    axis = axis_of(given["axis"], first)
    rests = [(*shape[:axis], *shape[axis + 1 :]) for shape in (first, second)]
    if len(first) != len(second) or not same_shape(*rests) or 0 in (first[axis], second[axis]):
        raise InputError(f"{show(first)} and {show(second)} may differ only in axis {axis}, which is not 0.")
    shape = (*first[:axis], combine("{} + {}", first[axis], second[axis]), *first[axis + 1 :])
    return Value(shape, inputs[0].dtype if inputs[0].dtype == inputs[1].dtype else "fp32")


def _rotated(inputs: Sequence[Value], _: Settings) -> Value:
    shape, *tables = (each.shape for each in inputs)
    width = shape[axis_of(-1, shape)]
    half = (*shape[:-1], combine("{} // 2", width))
    if not same(product((2, half[-1])), width) or not same_shape(broadcast(half, *tables), half):
        raise InputError(f"rope needs an even last axis, and tables that broadcast to {show(half)}.")
    return Value(shape)


def _rotate(xp: Any, inputs: Sequence[Array], given: Settings) -> Array:
    x, cos, sin = inputs
    adjacent = given["pairs"] == "adjacent"
    first, second = (x[..., 0::2], x[..., 1::2]) if adjacent else xp.split(x, 2, axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return xp.stack(rotated, axis=-1 if adjacent else -2).reshape(x.shape)


ROWS = (
    Operation(
        "reshape",
        "layout",
        (1,),
        _reshaped,
        lambda xp, inputs, given: xp.reshape(inputs[0], given["shape"]),
        _Reshape,
        sized=("shape",),
    ),
    Operation(
        "permute",
        "layout",
        (1,),
        _permuted,
        lambda xp, inputs, given: xp.transpose(inputs[0], given["order"]),
        _Permute,
    ),
    Operation("slice", "layout", (1,), _sliced, _slice, _Slice, sized=("start", "size")),
    Operation(
        "concat", "layout", (2,), _joined, lambda xp, inputs, given: xp.concatenate(inputs, **given), _Concat
    ),
    Operation("rope", "rotation", (3,), _rotated, _rotate, _Rope),
)
