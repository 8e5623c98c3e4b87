"""What each supported ATen operator is in a spec. A rule takes the builder, then its arguments in order."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from vibegemm.kernels.dtypes import parse_dtype
from vibegemm.kernels.errors import InputError
from vibegemm.kernels.specs import sizes
from vibegemm.kernels.specs.pytorch.builder import Builder, is_transpose

Rule = Callable[..., Any]
Operand = str | float


def _as(operation: str) -> Rule:
    """An operator whose positional arguments are the operation's inputs."""
    return lambda build, *inputs: build.emit(operation, *inputs)


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise InputError(f"It is supported only {what}.")


def _scaled(build: Builder, x: Operand, factor: float) -> Operand:
    return x if factor == 1 else build.emit("mul", x, factor)


def _permute(build: Builder, x: str, order: Sequence[int]) -> str:
    rank = len(build.shape(x))
    result = build.emit("permute", x, order=[axis % rank for axis in order])
    undone = x in build.steps and is_transpose(build.steps[x]) and is_transpose(build.steps[result])
    return build.steps[x].names[0] if undone else result


def _transpose(build: Builder, x: str, first: int = -2, second: int = -1) -> str:
    order = list(range(len(build.shape(x))))
    order[first], order[second] = order[second], order[first]
    return _permute(build, x, order)


def _linear(build: Builder, x: str, weight: str, bias: str | None = None) -> str:
    a, b = build.shape(x), build.shape(weight)
    _require(min(len(a), len(b)) > 1, "for matrices, not vectors")
    for left, right in ((a[-1], b[-1]), *zip(a[:-2], b[:-2], strict=False)):
        build.unify(left, right)
    product = build.emit("gemm", x, weight)
    return product if bias is None else build.emit("add", product, bias)


def _matmul(build: Builder, x: str, y: str) -> str:
    return _linear(build, x, _transpose(build, y) if len(build.shape(y)) > 1 else y)


def _addmm(build: Builder, addend: str, x: str, y: str, beta: float, alpha: float) -> Operand:
    product = _scaled(build, _matmul(build, x, y), alpha)
    return build.emit("add", product, _scaled(build, addend, beta)) if beta else product


def _divide(build: Builder, x: Operand, y: Operand, rounding_mode: str | None = None) -> str:
    _require(rounding_mode is None, "without a rounding mode")
    return build.emit("div", x, y) if isinstance(y, str) or not y else build.emit("mul", x, 1 / y)


def _power(build: Builder, x: str, exponent: Operand) -> str:
    simple: dict[Operand, str] = {1: "identity", 2: "square", 0.5: "sqrt", -0.5: "rsqrt"}
    if exponent == 3:
        return build.emit("mul", build.emit("square", x), x)
    return build.emit(simple[exponent], x) if exponent in simple else build.emit("pow", x, exponent)


def _clamp(build: Builder, x: str, low: Operand | None = None, high: Operand | None = None) -> str:
    for operation, limit in (("max", low), ("min", high)):
        if limit is not None and limit not in (math.inf, -math.inf):
            x = build.emit(operation, x, limit)
    return x


def _elu(build: Builder, x: str, alpha: float, scale: float, input_scale: float) -> Operand:
    _require(input_scale == 1, "with an input_scale of 1")
    return _scaled(build, build.emit("elu", x, alpha=alpha), scale)


def _softplus(build: Builder, x: str, beta: float, threshold: float) -> Operand:
    _require(threshold >= 20, "with a threshold of 20 or more")
    return _scaled(build, build.emit("softplus", _scaled(build, x, beta)), 1 / beta)


def _reduce(operation: str) -> Rule:
    def rule(build: Builder, x: str, axes: Any = None, keepdim: bool = False, *_: Any) -> str:
        listed = [axes] if isinstance(axes, int) else axes
        _require(isinstance(listed, list | tuple) and len(listed) == 1, "over one named axis")
        return build.emit(operation, x, axis=listed[0], keepdim=keepdim)

    return rule


def _extreme(operation: str) -> Rule:
    """`max` and `min` take a second tensor, or an axis. Of (values, indices), the values are supported."""

    def rule(build: Builder, x: str, other: Any = None, keepdim: bool = False) -> Any:
        if isinstance(other, str):
            return build.emit(operation, x, other)
        return [_reduce(f"a{operation}")(build, x, other, keepdim)]

    return rule


def _variance(build: Builder, x: str, axes: Any, correction: float | None, keepdim: bool) -> str:
    _require(correction == 0, "with correction=0")
    centred = build.emit("sub", x, _reduce("mean")(build, x, axes, True))
    return str(_reduce("mean")(build, build.emit("square", centred), axes, keepdim))


def _norm(
    build: Builder, operation: str, x: str, shape: Sequence[int], *affine: str | None, eps: float
) -> str:
    _require(len(shape) == 1, "over the last axis alone")
    weight, *bias = affine
    return build.emit(operation, x, weight or 1.0, *filter(None, bias), eps=eps)


def _reshape(build: Builder, x: str, wanted: Sequence[int]) -> str:
    """Axes that stay, merge or split at the front remain dimensions. Any others are fixed."""
    old, new = list(build.shape(x)), list(wanted)
    front: list[sizes.Size] = []
    back: list[sizes.Size] = []
    for end, kept in ((0, front), (-1, back)):
        while old and new and build.example(old[end]) == new[end]:
            kept.append(old.pop(end))
            new.pop(end)
    middle: list[sizes.Size] = [*new]
    if len(new) == 1:
        middle = [sizes.product(old)]
    elif len(old) == 1 and new:
        middle[0] = sizes.combine("{} // {}", old[0], math.prod(new[1:]))
    else:
        build.fix(old)
    return build.emit("reshape", x, shape=[*front, *middle, *reversed(back)])


def _slice(build: Builder, x: str, axis: int, start: int | None, end: int | None, step: int) -> str:
    size = build.shape(x)[axis]
    length = build.example(size)
    taken = range(length)[start:end:step]
    if len(taken) == length:
        return x
    if length % max(len(taken), 1) or not taken or (step == 1 and taken.start % len(taken)):
        build.fix([size])
        return build.emit("slice", x, axis=axis, start=taken.start, size=len(taken), step=step)
    # A half or a third of an axis stays one as the axis grows.
    part = sizes.combine("{} // {}", size, length // len(taken))
    first = sizes.product((part, taken.start // len(taken))) if step == 1 and taken.start else taken.start
    return build.emit("slice", x, axis=axis, start=first, size=part, step=step)


def _split(build: Builder, x: str, parts: int | Sequence[int], axis: int) -> list[str]:
    length = build.example(build.shape(x)[axis])
    lengths = [parts] * math.ceil(length / parts) if isinstance(parts, int) else parts
    return [_slice(build, x, axis, sum(lengths[:i]), sum(lengths[: i + 1]), 1) for i in range(len(lengths))]


def _glu(build: Builder, x: str, axis: int) -> str:
    value, gate = _split(build, x, build.example(build.shape(x)[axis]) // 2, axis)
    return build.emit("mul", value, build.emit("sigmoid", gate))


def _convert(build: Builder, x: str, dtype: torch.dtype | None, *_: Any) -> str:
    """Arithmetic is FP32 throughout, so only a conversion of an input, or one to 8 bits, has an effect."""
    if dtype is None or dtype in (torch.float32, torch.float64):
        return x
    _require(dtype.is_floating_point, "between floating-point types")
    name = parse_dtype(str(dtype)).name
    changes_input = x in build.inputs and build.inputs[x].dtype != name
    return build.emit("cast", x, dtype=name) if changes_input or dtype.itemsize == 1 else x


_SAME_NAME = "mul neg abs square sqrt rsqrt exp log erf relu tanh sigmoid silu mish hardsigmoid hardswish"

RULES: dict[str, Rule] = {
    **{name: _as(name) for name in _SAME_NAME.split()},
    **{name: _reduce(name) for name in ("sum", "mean", "amax", "amin")},
    **{name: _extreme(name) for name in ("max", "min")},
    **dict.fromkeys(("clone", "contiguous", "detach", "alias", "lift_fresh_copy"), lambda build, x, *_: x),
    **dict.fromkeys(("matmul", "mm", "bmm"), _matmul),
    **dict.fromkeys(("addmm", "baddbmm"), _addmm),
    **dict.fromkeys(("clamp", "clip", "clamp_min", "hardtanh"), _clamp),
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    **dict.fromkeys(("t", "transpose"), _transpose),
    "linear": _linear,
    "add": lambda build, x, y, alpha: build.emit("add", x, _scaled(build, y, alpha)),
    "sub": lambda build, x, y, alpha: build.emit("sub", x, _scaled(build, y, alpha)),
    "rsub": lambda build, x, y, alpha: build.emit("sub", y, _scaled(build, x, alpha)),
    "div": _divide,
    "reciprocal": lambda build, x: build.emit("div", 1.0, x),
    "pow": _power,
    "maximum": _as("max"),
    "minimum": _as("min"),
    "clamp_max": _as("min"),
    "relu6": lambda build, x: _clamp(build, x, 0.0, 6.0),
    "leaky_relu": lambda build, x, slope: build.emit("leaky_relu", x, negative_slope=slope),
    "gelu": lambda build, x, form: build.emit("gelu_tanh" if form == "tanh" else "gelu", x),
    "elu": _elu,
    "softplus": _softplus,
    "glu": _glu,
    "var": _variance,
    "softmax": lambda build, x, axis, _: build.emit("softmax", x, axis=axis),
    "log_softmax": lambda build, x, axis, _: build.emit("log_softmax", x, axis=axis),
    "layer_norm": lambda build, x, shape, weight, bias, eps, _: _norm(
        build, "layernorm", x, shape, weight, bias, eps=eps
    ),
    "rms_norm": lambda build, x, shape, weight, eps: _norm(
        build, "rmsnorm", x, shape, weight, eps=torch.finfo(torch.float32).eps if eps is None else eps
    ),
    "permute": _permute,
    "slice": _slice,
    "reshape": _reshape,
    "_to_copy": _convert,
}

RESHAPES = ("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
"""Operators that are all `reshape`, to the shape of their result."""
