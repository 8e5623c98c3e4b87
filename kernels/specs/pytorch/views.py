"""The ATen operators that move elements. Each keeps as many sizes as it can as dimensions of the spec."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce

from vibegemm.kernels.specs import sizes
from vibegemm.kernels.specs.pytorch.builder import Builder, require
from vibegemm.kernels.specs.pytorch.rotary import as_rope
from vibegemm.kernels.specs.sizes import Size


def permute(build: Builder, x: str, order: Sequence[int]) -> str:
    axes = [axis % len(order) for axis in order]
    if earlier := build.step(x, "permute"):
        x, axes = earlier.names[0], [earlier.attributes["order"][axis] for axis in axes]
    return x if axes == sorted(axes) else build.emit("permute", x, order=axes)


def transpose(build: Builder, x: str, first: int = -2, second: int = -1) -> str:
    order = list(range(len(build.shape(x))))
    if len(order) > 1:
        order[first], order[second] = order[second], order[first]
    return permute(build, x, order)


def regroup(build: Builder, x: str, shape: Sequence[Size]) -> str:
    """A reshape to sizes that are known as expressions."""
    if earlier := build.step(x, "reshape"):
        x = earlier.names[0]
    return x if sizes.same_shape(build.shape(x), tuple(shape)) else build.emit("reshape", x, shape=shape)


def reshape(build: Builder, x: str, wanted: Sequence[int]) -> str:
    """To sizes of the example. Where an axis is split anew, its first part grows with it."""
    build.fix(size for size in build.shape(x) if build.example(size) == 1)
    old, new = sizes.squeeze(build.shape(x)), [size for size in wanted if size != 1]
    found: list[Size] = []
    while new:
        prefixes = itertools.product(range(1, len(old) + 1), range(1, len(new) + 1))
        taken, given = next(
            (i, j) for i, j in prefixes if build.example(sizes.product(old[:i])) == math.prod(new[:j])
        )
        found += _parts(build, sizes.product(old[:taken]), new[:given])
        old, new = old[taken:], new[given:]
    return regroup(build, x, [1 if size == 1 else found.pop(0) for size in wanted])


def _parts(build: Builder, whole: Size, wanted: Sequence[int]) -> Sequence[Size]:
    merged = sizes.dimensions_of([whole])
    if [build.example(name) for name in merged] == wanted and sizes.same(sizes.product(merged), whole):
        return merged
    return [sizes.combine("{} // {}", whole, math.prod(wanted[1:])), *wanted[1:]] if wanted[1:] else [whole]


def cut(build: Builder, x: str, axis: int, start: int | None, end: int | None, step: int) -> str:
    """A half or a third of an axis stays one as the axis grows. Any other slice keeps its bounds."""
    size = build.shape(x)[axis]
    length = build.example(size)
    taken = range(length)[start:end:step]
    require(len(taken) > 0, "where it takes at least one element")
    if len(taken) == length:
        return x
    first: Size = taken.start
    is_from_end = min(start or 0, end or 0) < 0
    if step > 1 and step * len(taken) == length:
        count = sizes.combine("{} // {}", size, step)
    elif (
        step == 1 and len(taken) > 1 and not (is_from_end or length % len(taken) or taken.start % len(taken))
    ):
        count = sizes.combine("{} // {}", size, length // len(taken))
        first = taken.start and sizes.product((count, taken.start // len(taken)))
    else:
        first, last = _bound(size, start or 0, length), size if end is None else _bound(size, end, length)
        count = sizes.combine("cdiv({} - {}, {})" if step > 1 else "{} - {}", last, first, step)
        count = len(taken) if sizes.same(count, len(taken)) else count
    return build.emit("slice", x, axis=axis % len(build.shape(x)), start=first, size=count, step=step)


def _bound(size: Size, index: int, length: int) -> Size:
    if index >= length:
        return size
    return index if index >= 0 else sizes.combine("{} - {}", size, min(-index, length))


def select(build: Builder, x: str, axis: int, index: int) -> str:
    shape = list(build.shape(x))
    length = build.example(shape.pop(axis))
    if length == 1:
        return reshape(build, x, [build.example(size) for size in shape])
    first = _bound(build.shape(x)[axis], index, length)
    return regroup(build, build.emit("slice", x, axis=axis, start=first, size=1), shape)


def unbind(build: Builder, x: str, axis: int) -> list[str]:
    build.fix([build.shape(x)[axis]])
    return [select(build, x, axis, index) for index in range(build.example(build.shape(x)[axis]))]


def split(build: Builder, x: str, parts: int | Sequence[int], axis: int) -> list[str]:
    length = build.example(build.shape(x)[axis])
    lengths = [parts] * math.ceil(length / parts) if isinstance(parts, int) else parts
    if len(set(lengths)) > 1 or sum(lengths) != length or lengths[0] == 1:
        build.fix([build.shape(x)[axis]])
    return [cut(build, x, axis, sum(lengths[:i]), sum(lengths[: i + 1]), 1) for i in range(len(lengths))]


def concatenate(build: Builder, parts: Sequence[str], axis: int) -> str:
    rank = len(build.shape(parts[0]))
    if axis % rank == rank - 1 and (rope := as_rope(build, parts, "half")):
        return rope
    for part, other in itertools.product(parts[1:], set(range(rank)) - {axis % rank}):
        build.unify(build.shape(parts[0])[other], build.shape(part)[other])
    return reduce(lambda first, second: build.emit("concat", first, second, axis=axis), parts)


def stack(build: Builder, parts: Sequence[str], axis: int) -> str:
    shape = build.shape(parts[0])
    axis %= len(shape) + 1
    if axis == len(shape) and (rope := as_rope(build, parts, "adjacent")):
        return regroup(build, rope, (*shape, 2))
    widened = [
        regroup(build, part, (*build.shape(part)[:axis], 1, *build.shape(part)[axis:])) for part in parts
    ]
    return concatenate(build, widened, axis)
