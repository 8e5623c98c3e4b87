"""The address space. Each buffer lies alone in a vast window, so no stray address hits a neighbour."""

from collections.abc import Mapping

import numpy as np

from vibegemm.sandbox.interpreter.errors import ThreadFault
from vibegemm.sandbox.interpreter.formats import Array, Type, undefined

WINDOW_BITS = 40
SHARED_WINDOW, LOCAL_WINDOW, PARAMETER_WINDOW, GRID_WINDOW, FIRST_VARIABLE_WINDOW = range(1, 6)


def base_of(window: int) -> int:
    """The generic address of a window's first byte. It is in the middle, to name negative offsets too."""
    return (2 * window + 1) << WINDOW_BITS - 1


class Region:
    """Bytes that threads address. A position is an index into `data`, found by `locate`."""

    def __init__(self, name: str, data: Array) -> None:
        self.name = name
        self.data = data
        self._views: dict[tuple[Type, int], Array] = {}

    def rows(self, dtype: Type, count: int) -> Array:
        """The data as aligned vectors of `count` elements."""
        if (dtype, count) not in self._views:
            whole = len(self.data) - len(self.data) % (dtype.itemsize * count)
            self._views[dtype, count] = self.data[:whole].view(dtype).reshape(-1, count)
        return self._views[dtype, count]

    def room(self, size: int) -> str:
        return f"{size} bytes"

    def locate(self, offsets: Array, threads: Array, size: int, alignment: int) -> Array:
        self.check(offsets, threads, size, alignment, 0, len(self.data))
        return offsets

    def check(self, offsets: Array, threads: Array, size: int, alignment: int, start: int, end: int) -> None:
        # The OR of all offsets is negative if any is, and shows any misalignment, in a single pass.
        union = int(np.bitwise_or.reduce(offsets))
        if union < 0 or offsets.max() + size > end or (start and offsets.min() < start):
            first = np.argmax((offsets < start) | (offsets + size > end))
            deed = f"accesses {size} bytes at offset {offsets[first] - start} of {self.name}"
            raise ThreadFault("out_of_bounds", threads[first], f"{deed}, which has {self.room(end - start)}")
        if union % alignment:
            first = np.argmax(offsets % alignment != 0)
            deed = f"accesses offset {offsets[first] - start} of {self.name}"
            raise ThreadFault(
                "misaligned", threads[first], f"{deed}, which is not aligned to {alignment} bytes"
            )

    def load(self, positions: Array, threads: Array, dtype: Type, count: int) -> Array:
        """A row of `count` elements for each thread."""
        return self.peek(positions, dtype, count)

    def store(self, positions: Array, threads: Array, values: Array) -> None:
        self.poke(positions, values)

    def synchronise(self, positions: Array, threads: Array, size: int, *, reads: bool, writes: bool) -> None:
        """Note an atomic or volatile access, which is about to be made by `peek` and `poke`."""

    def accumulate(self, positions: Array, threads: Array, size: int) -> None:
        """Likewise for an atomic on floating-point values, which are data and never a flag."""
        self.synchronise(positions, threads, size, reads=True, writes=True)

    def peek(self, positions: Array, dtype: Type, count: int) -> Array:
        shift = (dtype.itemsize * count).bit_length() - 1
        return self.rows(dtype, count).take(positions >> shift, axis=0, mode="clip")

    def poke(self, positions: Array, values: Array) -> None:
        size = values.itemsize * values.shape[-1]
        whole = np.dtype(f"V{size}")
        self.rows(whole, 1)[positions >> size.bit_length() - 1, 0] = np.ascontiguousarray(values).view(whole)[
            ..., 0
        ]


class LocalMemory(Region):
    """A frame for each thread."""

    def __init__(self, threads: int, size: int) -> None:
        self._size, self._stride = size, -(-size // 16) * 16
        super().__init__("the thread's local memory", undefined(threads * self._stride))

    def locate(self, offsets: Array, threads: Array, size: int, alignment: int) -> Array:
        self.check(offsets, threads, size, alignment, 0, self._size)
        positions: Array = threads * self._stride + offsets
        return positions


Part = tuple[slice | Array, Region, Array]
"""Which of the accesses fall in a region, that region, and their positions in it."""


def resolve(
    windows: Mapping[int, Region], addresses: Array, threads: Array, size: int, alignment: int
) -> list[Part]:
    """Check generic addresses, and sort them by region."""
    window = int(addresses[0]) >> WINDOW_BITS
    if window in windows:
        try:
            region = windows[window]
            return [
                (slice(None), region, region.locate(addresses - base_of(window), threads, size, alignment))
            ]
        except ThreadFault:
            pass  # The addresses may only be in several regions, which is rare enough to find out this way.
    parts: list[Part] = []
    for window in np.unique(addresses >> WINDOW_BITS).tolist():
        chosen = np.flatnonzero(addresses >> WINDOW_BITS == window)
        if window not in windows:
            deed = f"accesses address {int(addresses[chosen[0]]) % 2**64:#x}, which is in no buffer"
            raise ThreadFault("out_of_bounds", threads[chosen[0]], deed)
        offsets = addresses[chosen] - base_of(window)
        parts.append(
            (chosen, windows[window], windows[window].locate(offsets, threads[chosen], size, alignment))
        )
    return parts
