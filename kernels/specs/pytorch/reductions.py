"""The ATen operators that reduce axes: statistics, norms and pooling."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from vibegemm.kernels.specs import sizes
from vibegemm.kernels.specs.pytorch.builder import Builder, Operand, require
from vibegemm.kernels.specs.pytorch.views import regroup

_VARIANCES = (0.25, 4.0)
"""The range from which the judge draws a running variance, which is never negative."""


def reduce(operation: str, build: Builder, x: str, axes: Any = None, keepdim: bool = False, *_: Any) -> str:
    """Over several axes, the last goes first. It is the one that an epilogue can take."""
    for axis in _axes(build, x, axes):
        x = build.emit(operation, x, axis=axis, keepdim=keepdim)
    return x


def _axes(build: Builder, x: str, axes: Any) -> list[int]:
    """No axis means all. A `sum` of everything has its dtype in this place."""
    rank = len(build.shape(x))
    listed = [axes] if isinstance(axes, int) else axes if isinstance(axes, list | tuple) else ()
    return sorted((axis % rank for axis in listed or range(rank)), reverse=True)


def extreme(operation: str, build: Builder, x: str, other: Any = None, keepdim: Any = None) -> Any:
    """`max` and `min` take nothing more, a second tensor, or an axis. That gives values and indices."""
    if other is None:
        return reduce(f"a{operation}", build, x)
    if keepdim is None:
        return build.emit(operation, x, other)
    return [reduce(f"a{operation}", build, x, other, keepdim)]


def logsumexp(build: Builder, x: str, axes: Any, keepdim: bool) -> str:
    largest = reduce("amax", build, x, axes, keepdim=True)
    total = reduce("sum", build, build.emit("exp", build.emit("sub", x, largest)), axes, keepdim)
    return build.emit("add", build.emit("log", total), regroup(build, largest, build.shape(total)))


def variance(
    build: Builder, x: str, axes: Any, correction: float | None = None, keepdim: bool = False
) -> Operand:
    if isinstance(axes, bool):
        axes, correction = None, axes
    centred = build.emit("sub", x, reduce("mean", build, x, axes, keepdim=True))
    biased = reduce("mean", build, build.emit("square", centred), axes, keepdim)
    if correction == 0:
        return biased
    reduced = [build.shape(x)[axis] for axis in _axes(build, x, axes)]
    build.fix(reduced)
    count = math.prod(map(build.example, reduced))
    freedom = count - (1 if correction is None else correction)
    require(freedom > 0, "for more elements than its correction")
    return build.scaled(biased, count / freedom)


def vector_norm(build: Builder, x: str, order: float, axes: Any, keepdim: bool, *_: Any) -> str:
    require(order in (1, 2, math.inf), "with the order 1, 2 or inf")
    if order == 2:
        return build.emit("sqrt", reduce("sum", build, build.emit("square", x), axes, keepdim))
    return reduce("sum" if order == 1 else "amax", build, build.emit("abs", x), axes, keepdim)


def layer_norm(
    build: Builder, x: str, shape: Sequence[int], weight: str | None, bias: str | None, eps: float, *_: Any
) -> str:
    return _norm("layernorm", build, x, len(shape), eps, weight, bias)


def rms_norm(build: Builder, x: str, shape: Sequence[int], weight: str | None, eps: float | None) -> str:
    return _norm(
        "rmsnorm", build, x, len(shape), torch.finfo(torch.float32).eps if eps is None else eps, weight
    )


def _norm(operation: str, build: Builder, x: str, rank: int, eps: float, *affine: str | None) -> str:
    """Over the last `rank` axes."""
    if rank == 1 and affine[0]:
        return build.emit(operation, x, *filter(None, affine), eps=eps)
    shape = build.shape(x)
    rows = regroup(build, x, (*shape[:-rank], sizes.product(shape[-rank:])))
    return _affine(build, regroup(build, build.emit(operation, rows, eps=eps), shape), *affine)


def _affine(build: Builder, x: str, weight: str | None, bias: str | None = None) -> str:
    scaled = build.emit("mul", x, weight) if weight else x
    return build.emit("add", scaled, bias) if bias else scaled


def by_channel(build: Builder, x: str, *vectors: str | None) -> list[Any]:
    """Each vector so that it broadcasts along axis 1 of `x`."""
    ones = [1] * (len(build.shape(x)) - 2)
    return [each and regroup(build, each, (*build.shape(each), *ones)) for each in vectors]


def group_norm(
    build: Builder, x: str, groups: int, weight: str | None, bias: str | None, eps: float, *_: Any
) -> str:
    shape = build.shape(x)
    grouped = regroup(
        build, x, (shape[0], groups, sizes.combine("{} // {}", sizes.product(shape[1:]), groups))
    )
    normed = regroup(build, build.emit("layernorm", grouped, eps=eps), shape)
    return _affine(build, normed, *by_channel(build, x, weight, bias))


def batch_norm(
    build: Builder, x: str, weight: str | None, bias: str | None, mean: str, spread: str, _: float, eps: float
) -> list[str]:
    """By its running statistics."""
    build.ranges[spread] = _VARIANCES
    weight, bias, mean, spread = by_channel(build, x, weight, bias, mean, spread)
    scale = _affine(build, build.emit("rsqrt", build.emit("add", spread, eps)), weight)
    return [_affine(build, build.emit("sub", x, mean), scale, bias)]


def pool(
    operation: str,
    build: Builder,
    x: str,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
) -> str:
    *leading, length = build.shape(x)
    is_tiling = stride in ([], window) and not any(padding) and build.example(length) % window[0] == 0
    require(is_tiling, "with windows that cover each element once")
    windows = regroup(build, x, (*leading, sizes.combine("{} // {}", length, window[0]), window[0]))
    return reduce(operation, build, windows, -1)


def max_pool(
    build: Builder, x: str, window: Any, stride: Any, padding: Any, dilation: Sequence[int], *_: Any
) -> str:
    require(set(dilation) == {1}, "without dilation")
    return pool("amax", build, x, window, stride, padding)
