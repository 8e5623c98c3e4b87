"""Global memory, with the shadow state that finds races between the blocks of one launch.

Data passes from one cluster to another only if its writer releases after writing, with a fence or a releasing
access, and its reader then looks at a flag, with a strong load or an atomic on integers. Which flag is not
followed, so a kernel that lacks either step is certainly wrong, and one that has both may still be.
"""

import numpy as np

from vibegemm.sandbox.interpreter.clocks import Clocks
from vibegemm.sandbox.interpreter.errors import ThreadFault
from vibegemm.sandbox.interpreter.formats import Array, Type
from vibegemm.sandbox.interpreter.memory import Region
from vibegemm.sandbox.interpreter.threads import Geometry

# A write's stamp is its time, above whether it was an atomic sum, above its cluster.
_TIME_SHIFT = 32
_SUM = 1 << _TIME_SHIFT - 1
_CLUSTER = _SUM - 1


class BlockOrder:
    """When each cluster of one launch last released and acquired."""

    geometry: Geometry
    _clocks: Clocks

    def __init__(self, granule: int) -> None:
        """`granule` is the size of the kernel's smallest write, so nothing finer needs a shadow."""
        self.shift = granule.bit_length() - 1
        self.lines: list[tuple[int, ...]] = [()]
        """The source lines of the write at each time."""
        self.released, self.acquired = np.zeros((2, 0), np.int64)

    def enter(self, geometry: Geometry, clocks: Clocks) -> None:
        """Threads are from now on those of this wave."""
        self.geometry, self._clocks = geometry, clocks
        more = max(int(geometry.cluster[-1]) + 1 - len(self.released), 0)
        self.released, self.acquired = np.pad([self.released, self.acquired], ((0, 0), (0, more)))

    def tick(self) -> int:
        self.lines.append(self._clocks.current_lines)
        return len(self.lines) - 1

    def release(self, threads: Array) -> None:
        self.released[self.geometry.cluster[threads]] = len(self.lines)

    def acquire(self, threads: Array) -> None:
        self.acquired[self.geometry.cluster[threads]] = len(self.lines)


class Buffer(Region):
    """A tensor, a workspace or a variable, during one launch."""

    def __init__(self, name: str, data: Array, order: BlockOrder) -> None:
        super().__init__(name, data)
        self._order = order
        self._stamps = np.zeros(0, np.int64)
        """Empty until the first write."""

    def load(self, positions: Array, threads: Array, dtype: Type, count: int) -> Array:
        if self._stamps.size:
            stamps = self._stamps[self._granules(positions, dtype.itemsize * count)]
            self._check(stamps, positions, threads, "reads")
        return self.peek(positions, dtype, count)

    def store(self, positions: Array, threads: Array, values: Array) -> None:
        def differs() -> Array:
            found: Array = (self.peek(positions, values.dtype, values.shape[1]) != values).any(axis=1)
            return found

        if (stamps := self._stamp(positions, threads, values[0].nbytes, 0)).any():
            self._check(stamps * differs()[:, None], positions, threads, "writes")
        self.poke(positions, values)
        for row in np.flatnonzero(differs())[:1]:
            deed = (
                f"writes byte {positions[row]} of {self.name}, while another thread writes a different value"
            )
            raise ThreadFault("race", threads[row], f"{deed} there. Let one write it, or add with atomics")

    def accumulate(self, positions: Array, threads: Array, size: int) -> None:
        stamps = self._stamp(positions, threads, size, _SUM)
        self._check(stamps * (stamps & _SUM == 0), positions, threads, "adds to")

    def synchronise(self, positions: Array, threads: Array, size: int, *, reads: bool, writes: bool) -> None:
        if reads:
            self._order.acquire(threads)
        if writes and self._stamps.size:
            self._stamps[self._granules(positions, size)] = 0

    def _granules(self, positions: Array, size: int) -> Array:
        shift = self._order.shift
        granules: Array = (positions >> shift)[:, None] + np.arange(max(size >> shift, 1))
        return granules

    def _stamp(self, positions: Array, threads: Array, size: int, kind: int) -> Array:
        """Record writes, and return the stamps that they replace."""
        order, granules = self._order, self._granules(positions, size)
        if not self._stamps.size:
            self._stamps = np.zeros((len(self.data) >> order.shift) + 1, np.int64)
        earlier: Array = self._stamps[granules]
        self._stamps[granules] = (order.tick() << _TIME_SHIFT | kind | order.geometry.cluster[threads])[
            :, None
        ]
        return earlier

    def _check(self, stamps: Array, positions: Array, threads: Array, verb: str) -> None:
        order, clusters = self._order, self._order.geometry.cluster[threads][:, None]
        times, writers = stamps >> _TIME_SHIFT, stamps & _CLUSTER
        foreign = (times > 0) & (writers != clusters)
        if not foreign.any():
            return
        unseen = order.acquired[clusters] <= times
        for row, column in np.argwhere(foreign & (unseen | (order.released[writers] <= times)))[:1]:
            line = next(iter(order.lines[times[row, column]]), "unknown")
            writer = order.geometry.name_cluster(writers[row, column])
            remedy = (
                "Blocks run in any order, so wait for a flag that it sets afterwards, or use a second kernel"
                if unseen[row, column]
                else "The writer needs __threadfence() between that write and setting its flag"
            )
            deed = f"{verb} byte {positions[row]} of {self.name}, which {writer} writes at line {line}"
            raise ThreadFault("race", threads[row], f"{deed}, and nothing orders the two. {remedy}")
