"""How the epilogue can write a value: as a matrix, in boxes that TMA scatters, or element by element."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.product import Matrix, factor
from vibegemm.kernels.patches import indices
from vibegemm.kernels.patches.fusion import Fusion
from vibegemm.kernels.patches.indices import Position
from vibegemm.kernels.patches.memory import Buffer
from vibegemm.kernels.patches.threads import has_fragments
from vibegemm.kernels.specs.sizes import same

Method = Literal["matrix", "boxes", "elements"]

STRIP_ROWS = 16
_WIDEST_CHUNK = 64
_MAX_TMA_RANK = 5


@dataclass(frozen=True)
class Store:
    fusion: Fusion
    value: str
    buffer: Buffer

    @cached_property
    def stored(self) -> Position:
        return self.buffer.locate(self.fusion.positions[self.value], self.fusion.program.shape(self.value))

    @property
    def is_reduced(self) -> bool:
        """Whether a row has one element, which the thread of its first column writes."""
        return "n" not in indices.reads(self.stored)

    @property
    def span(self) -> int:
        """The columns that share an element, as those of a group share its scale. Otherwise 0."""
        return self.fusion.spans.get(self.value, 0)

    @property
    def is_contiguous(self) -> bool:
        """Whether an even column and the next lie side by side."""
        if self.is_reduced or not self.stored[-1].counts("n"):
            return False
        modulus = self.stored[-1].modulus
        return modulus is None or (isinstance(modulus, int) and modulus % 2 == 0)

    @cached_property
    def is_matrix(self) -> bool:
        """Whether it lies as the product does, so that the backbone's own store serves."""
        buffer, batch, n = self.buffer, self.fusion.program.batch, self.fusion.program.n
        return (
            self.fusion.is_in_order(self.value)
            and not buffer.transposed
            and len(buffer.shape) > 1
            and same(buffer.shape[-1], n)
            and (batch == 1 or (len(buffer.shape) == 3 and same(buffer.shape[0], batch)))
        )

    @cached_property
    def matrix(self) -> Matrix:
        program = self.fusion.program
        return self.buffer.matrix(program.m, program.n, batched=program.batch != 1)

    @cached_property
    def can_be_staged(self) -> bool:
        is_narrow = self.buffer.dtype.name == self.fusion.program.staged_dtype
        return is_narrow and (self.is_matrix or self.row_axis is not None)

    def method(self, config: Config) -> Method:
        if self.fusion.reach.folded:
            return "elements"
        if self.is_matrix and (has_fragments(config) if config.store == "direct" else self.can_be_staged):
            return "matrix"
        return "boxes" if self.can_be_staged and config.store == "tma" else "elements"

    @cached_property
    def row_axis(self) -> int | None:
        """The axis along which a strip's rows lie, if a chunk of the strip is a box of the tensor."""
        if self.is_reduced or len(self.stored) > _MAX_TMA_RANK or not self.stored[-1].counts("n"):
            return None
        width = self.stored[-1].modulus
        if width is not None and not (isinstance(width, int) and width % _WIDEST_CHUNK == 0):
            return None
        return next((axis for axis, index in enumerate(self.stored) if index.counts("m")), None)

    @property
    def box_conditions(self) -> tuple[str, ...]:
        """A strip must not straddle two sequences."""
        length = None if self.row_axis is None else self.stored[self.row_axis].modulus
        return () if length is None else (f"{factor(length)} % {STRIP_ROWS} == 0",)
