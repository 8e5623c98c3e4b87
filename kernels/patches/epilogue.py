"""The code of a fused epilogue, as functions of a thread's own row `r` and own column `c` of the tile."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from vibegemm.kernels.patches import indices
from vibegemm.kernels.patches.fusion import Fusion, pair_span
from vibegemm.kernels.patches.indices import Position
from vibegemm.kernels.patches.memory import Buffer
from vibegemm.kernels.patches.statements import Emitter, Function, Reduction
from vibegemm.kernels.specs import Step
from vibegemm.kernels.specs.model import SIXTEEN_BIT


@dataclass(frozen=True)
class Load:
    """A tensor as the epilogue reads it. A thread loads each element that it needs once."""

    name: str
    buffer: Buffer
    stored: Position
    address: str

    @property
    def by_row(self) -> bool:
        return "m" in indices.reads(self.stored)

    @property
    def _by_column(self) -> list[indices.Index]:
        return [index for index in self.stored if "n" in index.reads]

    @property
    def is_contiguous(self) -> bool:
        """Whether neighbouring columns lie side by side, or share an element."""
        return (
            bool(self.stored) and self._by_column == [self.stored[-1]] and self.stored[-1].divisor in (1, 2)
        )

    @property
    def can_pair(self) -> bool:
        """Whether one load can bring an even column and the next."""
        is_float = self.buffer.dtype.name in ("fp16", "bf16", "fp32") and not self.buffer.is_workspace
        return is_float and self.is_contiguous and self.stored[-1].counts("n") and self._period(2) != 1

    @property
    def sharing(self) -> int:
        """How many adjacent columns read one element, if it `is_contiguous`."""
        return self.stored[-1].divisor or 1

    @property
    def can_widen(self) -> bool:
        """Whether it differs by row, and 16 bytes of it serve a run of columns."""
        if not (self.by_row and self.is_contiguous and self.buffer.dtype.name in SIXTEEN_BIT):
            return False
        period = self._period(8 * self.sharing)
        return period != 1 and (period is not None or self.sharing == 1)

    @property
    def is_shared(self) -> bool:
        """Whether an even column and the next read the same element."""
        return all(index.divisor and index.divisor % 2 == 0 for index in self._by_column)

    def _period(self, multiple: int) -> int | None:
        """The columns after which it repeats: None if never, and 1 unless a known multiple of this."""
        if any(index.modulus is None for index in self._by_column):
            return None
        periods = [
            index.divisor * index.modulus if index.divisor and isinstance(index.modulus, int) else 1
            for index in self._by_column
        ]
        return math.lcm(*periods) if all(period % multiple == 0 for period in periods) else 1

    def share(self, tile_columns: int) -> float:
        """Of a tile's columns, that read elements of their own."""
        own = max(1, tile_columns // 4)
        return self.distinct_columns(own, interleaved=True) / own / (2 if self.is_shared else 1)

    def distinct_columns(self, own_columns: int, *, interleaved: bool) -> int:
        """How many of a thread's columns read elements of their own. It has 2 of every 8 if `interleaved`."""
        if not self._by_column:
            return 1
        period = self._period(8)
        return min(own_columns, period // 4) if interleaved and period and period > 1 else own_columns


class Epilogue(Emitter):
    def __init__(self, fusion: Fusion, readable: Mapping[str, Buffer]) -> None:
        super().__init__(fusion.program)
        self._fusion, self._readable = fusion, readable
        self.loads: dict[tuple[str, Position], Load] = {}
        self.stages: list[Function | Reduction] = []
        """In the order in which they must be defined."""
        self._functions: dict[str, Function] = {}
        self._begun: set[str] = set()
        self._reductions: dict[str, Reduction] = {}

    def function_of(self, name: str) -> Function:
        if name not in self._functions:
            self._begun.add(name)
            function = self.function(name, self._fusion.positions[name])
            self._functions[name] = replace(function, is_kept=name in self._fusion.kept)
            self.stages.append(self._functions[name])
        return self._functions[name]

    def element(self, name: str | float, position: Position) -> str:
        # A value that follows the product is only ever wanted at the thread's own element.
        return super().element(name, self._fusion.positions.get(str(name), position))

    def given(self, name: str, position: Position) -> str | None:
        if name in self._functions or (name in self._fusion.kept and name not in self._begun):
            return f"{self.function_of(name).name}(r, c)"
        if name in self.program.sums:
            return f"sum_of({self.program.sums.index(name)}, r, c)"
        if name in self._fusion.row_reductions:
            return f"{self._reduction(name).name}[r]"
        if name in self._fusion.spans and self.program.steps[name].operation.kind == "reduction":
            return f"{self._reduction(name).name}(r, c)"
        if name not in self._readable:
            return None
        if (name, position) not in self.loads:
            buffer = self._readable[name]
            stored = buffer.locate(position, self.program.shape(name))
            address = self.signature.address(buffer, stored)
            self.loads[name, position] = Load(self.signature.fresh("load", name), buffer, stored, address)
        return f"{self.loads[name, position].name}(r, c)"

    def _reduction(self, name: str) -> Reduction:
        if name not in self._reductions:
            step = self.program.steps[name]
            term = self.function_of(step.names[0])
            span = self._fusion.spans.get(name, 0)
            variable = self.signature.fresh("span" if span else "row", name)
            self._reductions[name] = Reduction(variable, term, step, str(span or "N"), span)
            self.stages.append(self._reductions[name])
        return self._reductions[name]

    def pair(self, rope: Step, position: Position) -> tuple[str, str, str]:
        if rope.output not in self._fusion.positions:
            return super().pair(rope, position)
        # Of every 8 columns a thread has 2, so those half a span apart are an eighth of a span apart in `c`.
        span = int(pair_span(rope, self.program.shape(rope.output)))
        distance = max(1, min(span, self._fusion.reach.fold_width or span) // 8)
        function = self.function_of(rope.names[0]).name
        own = self.declare(rope.names[0], f"{function}(r, c)")
        return own, self.declare("partner", f"{function}(r, c ^ {distance})"), f"(c & {distance}) == 0"
