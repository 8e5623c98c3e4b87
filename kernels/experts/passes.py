"""A spec as passes of grouped products, and what each pass's kernel is given."""

from dataclasses import dataclass
from typing import Literal

from vibegemm.kernels.family.product import Matrix


@dataclass(frozen=True)
class Argument:
    """One parameter of a kernel, and what the header passes for it."""

    type: str
    name: str
    value: str = ""
    """By default its name."""

    @property
    def passed(self) -> str:
        return self.value or self.name

    @property
    def declared(self) -> str:
        return f"{'const __grid_constant__ ' * (self.type == 'TensorMap')}{self.type} {self.name}"


@dataclass(frozen=True)
class Pass:
    """One grouped product. The spec's template defines a structure of its name, which finishes its sums."""

    name: Literal["grouped", "up", "down", "fused"]
    a: Matrix
    weights: Matrix
    """Those of one group. In a gated pass, the up rows follow the gate rows."""
    columns: str
    """Of the result."""
    members: tuple[Argument, ...]
    """Of its structure, in order."""
    gated: bool = False
    gathers: bool = False
    """Whether a row of A is found by its token, and not by its place among the sorted rows."""
    then: Matrix | None = None
    """Weights that the result meets while it is still on chip."""

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return (self.a, self.weights, self.then) if self.then else (self.a, self.weights)

    def tile_columns(self, tile_n: int) -> int:
        return tile_n // 2 if self.gated else tile_n


def pointer(matrix: Matrix, name: str, kind: str) -> tuple[Argument, Argument]:
    return Argument(f"{kind}*", name, matrix.name), Argument("i64", f"{name}_pitch", matrix.pitch)
