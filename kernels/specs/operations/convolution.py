"""Causal depthwise convolutions along the tokens of a sequence, as state-space layers use them."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from vibegemm.kernels.dtypes import DTYPES
from vibegemm.kernels.errors import InputError
from vibegemm.kernels.specs.operations.elementwise import round_to
from vibegemm.kernels.specs.operations.row import Array, Attributes, Operation, Settings, Value
from vibegemm.kernels.specs.sizes import Shape, Size, combine, product, same, same_shape, show

Mode = Literal["fma", "separate", "bf16"]

MAX_WIDTH = 8
_FP32 = DTYPES["fp32"]


class _Rounding(Attributes):
    mode: Mode = "fma"


def check_width(width: Size) -> int:
    if not isinstance(width, int) or not 1 <= width <= MAX_WIDTH:
        raise InputError(f"A convolution's width must be a number from 1 to {MAX_WIDTH}, not {width}.")
    return width


def _width(taps: Shape, channels: Size) -> int:
    if len(taps) != 2 or not same(taps[0], channels):
        raise InputError(f"The taps must have the shape [{channels}, width], not {show(taps)}.")
    return check_width(taps[1])


def _axes(value: Value, meaning: str) -> Shape:
    if len(value.shape) != 3:
        raise InputError(f"The convolution needs the shape [{meaning}], not {show(value.shape)}.")
    return value.shape


def _forward_type(inputs: Sequence[Value], _: Settings) -> Value:
    sequences, channels, length = _axes(inputs[0], "sequences, channels, width - 1 + tokens")
    return Value((sequences, combine("{} - {}", length, _width(inputs[1].shape, channels) - 1), channels))


def _x_gradient_type(inputs: Sequence[Value], _: Settings) -> Value:
    sequences, tokens, channels = _axes(inputs[0], "sequences, tokens, channels")
    return Value((sequences, channels, combine("{} + {}", tokens, _width(inputs[1].shape, channels) - 1)))


def _w_gradient_type(inputs: Sequence[Value], _: Settings) -> Value:
    sequences, tokens, channels = _axes(inputs[0], "sequences, tokens, channels")
    *others, length = _axes(inputs[1], "sequences, channels, width - 1 + tokens")
    if not same_shape(tuple(others), (sequences, channels)):
        raise InputError(
            f"{show(inputs[0].shape)} is no gradient of a convolution of {show(inputs[1].shape)}."
        )
    # The width is a plain number, even where the two lengths are expressions.
    width = combine("{} - {} + 1", length, tokens)
    return Value((channels, next((each for each in range(1, MAX_WIDTH + 1) if same(each, width)), width)))


def _causal_type(inputs: Sequence[Value], _: Settings) -> Value:
    sequences, _tokens, channels = _axes(inputs[0], "sequences, tokens, channels")
    state = (sequences, _width(inputs[1].shape, channels) - 1, channels)
    if len(inputs) > 2 and not same_shape(inputs[2].shape, state):
        raise InputError(f"The state must have the shape {show(state)}, not {show(inputs[2].shape)}.")
    return Value(inputs[0].shape)


def _state_type(inputs: Sequence[Value], _: Settings) -> Value:
    tokens, state = (_axes(each, "sequences, tokens, channels") for each in inputs)
    if not same_shape(tokens[::2], state[::2]):
        raise InputError(f"The state {show(state)} does not go before the tokens {show(tokens)}.")
    return Value(state)


def _fused_multiply_add(xp: Any, x: Array, y: Array, addend: Array) -> Array:
    """Of FP32 values, with one rounding.

    Their product is exact in float64, but the sum need not be. An inexact sum is moved to its odd neighbour,
    which is never halfway between two FP32 values, so that the second rounding cannot go the wrong way.
    """
    term = x * y
    total = term + addend
    taken = total - term
    lost = (term - (total - taken)) + (addend - taken)
    is_even = (total.view(xp.int64) & 1) == 0
    odd = xp.where(is_even & (xp.abs(lost) > 0), xp.nextafter(total, xp.copysign(math.inf, lost)), total)
    return round_to(xp, odd, _FP32)


def _forward(xp: Any, inputs: Sequence[Array], given: Settings) -> Array:
    x, w = inputs
    tokens = x.shape[-1] - w.shape[-1] + 1
    total = xp.zeros((*x.shape[:-1], tokens))
    for j in range(w.shape[-1]):
        window, tap = x[..., j : j + tokens], w[:, j, None]
        if given["mode"] == "separate":
            total = round_to(xp, total + round_to(xp, window * tap, _FP32), _FP32)
        else:
            total = _fused_multiply_add(xp, window, tap, total)
    return xp.swapaxes(round_to(xp, total, DTYPES["bf16"]) if given["mode"] == "bf16" else total, 1, 2)


def _x_gradient(xp: Any, inputs: Sequence[Array], _: Settings) -> Array:
    gradient, w = xp.swapaxes(inputs[0], 1, 2), inputs[1]
    *others, tokens = gradient.shape
    total = xp.zeros((*others, tokens + w.shape[-1] - 1))
    for j in range(w.shape[-1]):
        total[..., j : j + tokens] += gradient * w[:, j, None]
    return total


def _w_gradient(xp: Any, inputs: Sequence[Array], _: Settings) -> Array:
    gradient, x = xp.swapaxes(inputs[0], 1, 2), inputs[1]
    tokens = gradient.shape[-1]
    starts = range(x.shape[-1] - tokens + 1)
    return xp.stack([(gradient * x[..., j : j + tokens]).sum(axis=(0, 2)) for j in starts], axis=-1)


def _causal(xp: Any, inputs: Sequence[Array], _: Settings) -> Array:
    x, taps, *state = inputs
    (sequences, tokens, channels), width = x.shape, taps.shape[-1]
    padded = xp.concatenate([*(state or [xp.zeros((sequences, width - 1, channels))]), x], axis=1)
    return sum(padded[:, j : j + tokens] * taps[:, j] for j in range(width))


def _state(xp: Any, inputs: Sequence[Array], _: Settings) -> Array:
    x, state = inputs
    return xp.concatenate([state, x], axis=1)[:, x.shape[1] :]


def _forward_flops(inputs: Sequence[Value], given: Settings) -> Size:
    return product((2, *_forward_type(inputs, given).shape, inputs[1].shape[-1]))


def _w_gradient_flops(inputs: Sequence[Value], given: Settings) -> Size:
    return product((2, *inputs[0].shape, _w_gradient_type(inputs, given).shape[-1]))


def _x_gradient_flops(inputs: Sequence[Value], _: Settings) -> Size:
    return product((2, *inputs[0].shape, inputs[1].shape[-1]))


ROWS = (
    Operation("ssm_conv", "special", (2,), _forward_type, _forward, _Rounding, flops=_forward_flops),
    Operation("ssm_conv_x_gradient", "special", (2,), _x_gradient_type, _x_gradient, flops=_x_gradient_flops),
    Operation("ssm_conv_w_gradient", "special", (2,), _w_gradient_type, _w_gradient, flops=_w_gradient_flops),
    Operation("causal_conv", "special", (2, 3), _causal_type, _causal),
    Operation("conv_state", "special", (2,), _state_type, _state),
)
