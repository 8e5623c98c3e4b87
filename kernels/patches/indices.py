"""Where an element lies along each axis of a value, as CUDA expressions of its row `m` and column `n`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vibegemm.kernels.family.extension import InfeasibleError
from vibegemm.kernels.specs import Step
from vibegemm.kernels.specs.sizes import Shape, Size, product, same, squeeze

_MAX_LENGTH = 2000


@dataclass(frozen=True)
class Index:
    """Its text has sizes in braces, as in `m % {s}`, until a kernel gives them names."""

    text: str
    reads: frozenset[str] = frozenset()
    """Which of `m` and `n` it depends on."""
    divisor: int | None = None
    modulus: Size | None = None
    """With a divisor, it is known to be `source / divisor % modulus` of its one source."""

    def __post_init__(self) -> None:
        if len(self.text) > _MAX_LENGTH:
            raise InfeasibleError("the spec rearranges one value too many times")

    def __floordiv__(self, size: Size) -> "Index":
        if size == 1:
            return self
        text, modulus = f"{self.text} / {in_cuda(size)}", self.modulus
        if self.divisor and isinstance(size, int) and modulus is None:
            return Index(text, self.reads, self.divisor * size)
        if self.divisor and isinstance(size, int) and isinstance(modulus, int) and modulus % size == 0:
            return Index(text, self.reads, self.divisor * size, modulus // size)
        return Index(text, self.reads)

    def __mod__(self, size: Size) -> "Index":
        """The size must divide the axis."""
        return replace(self, text=f"{self.text} % {in_cuda(size)}", modulus=size)

    def counts(self, source: str) -> bool:
        """Whether it goes up by one with `source`, as far as its modulus."""
        return self.reads == {source} and self.divisor == 1


Position = tuple[Index, ...]

ZERO = Index("0")
BATCH = Index("batch")
ROW = Index("m", frozenset("m"), 1)
COLUMN = Index("n", frozenset("n"), 1)


def in_cuda(size: Size) -> str:
    return str(size) if isinstance(size, int) else f"{{{size}}}"


def reads(position: Sequence[Index]) -> frozenset[str]:
    return frozenset().union(*(index.reads for index in position))


def broadcast(position: Position, shape: Shape) -> Position:
    """Where an operand of this shape is read for the result at `position`."""
    trailing = position[len(position) - len(shape) :]
    return tuple(ZERO if size == 1 else index for index, size in zip(trailing, shape, strict=True))


def reshape(position: Position, old: Shape, new: Shape) -> Position:
    """The same element under another shape. Axes that the two shapes share keep their indices."""
    indices = [index for index, size in zip(position, old, strict=True) if size != 1]
    left, right = squeeze(old), squeeze(new)
    result: list[Index] = []
    while left and right:
        prefixes = itertools.product(range(1, len(left) + 1), range(1, len(right) + 1))
        taken, given = next((i, j) for i, j in prefixes if same(product(left[:i]), product(right[:j])))
        merged = indices[0]
        for index, size in zip(indices[1:taken], left[1:taken], strict=True):
            merged = Index(
                f"(u64({merged.text}) * {in_cuda(size)} + {index.text})", merged.reads | index.reads
            )
        for axis in range(given):
            digits = merged // product(right[axis + 1 : given])
            result.append(digits % right[axis] if axis else digits)
        indices, left, right = indices[taken:], left[taken:], right[given:]
    remaining = iter(result)
    return tuple(ZERO if size == 1 else next(remaining, ZERO) for size in new)


def source_of(step: Step, position: Position, shape: Shape, input_shape: Shape) -> Position:
    """Where a layout operation reads the element at `position` of its result."""
    given = step.attributes
    if step.operation.name == "reshape":
        return reshape(position, shape, input_shape)
    if step.operation.name == "permute":
        return tuple(position[given["order"].index(axis)] for axis in range(len(shape)))
    axis = given["axis"] % len(shape)
    stepped = position[axis].text + (f" * {given['step']}" if given["step"] > 1 else "")
    shifted = Index(f"({in_cuda(given['start'])} + {stepped})", position[axis].reads)
    return (*position[:axis], shifted, *position[axis + 1 :])
