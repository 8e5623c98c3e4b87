"""Shared memory, with the shadow state that finds races and reads of what nothing wrote."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from vibegemm.sandbox.interpreter.clocks import Clocks, Engine
from vibegemm.sandbox.interpreter.errors import Fault, ThreadFault
from vibegemm.sandbox.interpreter.formats import Array, Type, undefined
from vibegemm.sandbox.interpreter.memory import Region
from vibegemm.sandbox.interpreter.threads import WARP, Geometry, warps_of
from vibegemm.sandbox.occupancy import RESERVED_SHARED_BYTES as RESERVED

RANK_SHIFT = 24
"""Above these bits, an address that `mapa` made holds one more than its block's rank."""
CHUNK = 16

# A write's stamp is its time, above whether it was atomic, above its author: an agent and a lane.
_TIME_SHIFT = 20
_ATOMIC = 1 << _TIME_SHIFT - 1
_AUTHOR = _ATOMIC - 1
_ENGINES = {
    Engine.THREADS: ("warp {}", "Put a barrier between them"),
    Engine.WGMMA: ("the wgmma of warp {}'s warpgroup", "It needs wgmma.wait_group first, then a barrier"),
    Engine.BULK_STORE: (
        "the bulk store of warp {}",
        "It needs cp.async.bulk.wait_group first, then a barrier",
    ),
    Engine.CP_ASYNC: ("the cp.async of warp {}", "It needs cp.async.wait_group first, then a barrier"),
}


@dataclass
class Access:
    """Some accesses of one instruction. Each field has a row an access; `granules` has columns too."""

    granules: Array
    threads: Array
    agents: Array
    known: Array
    """Clocks, of which `rows` gives each access its own."""
    rows: Array


class SharedMemory(Region):
    """That of all the blocks of a wave, one after another."""

    def __init__(
        self, geometry: Geometry, clocks: Clocks, end: int, granule: int, names: Mapping[int, str]
    ) -> None:
        """`granule` is the size of the kernel's smallest write, so nothing finer needs a shadow.

        `names` has the variables, by address.
        """
        self.stride = -(-end // 1024) * 1024
        super().__init__("shared memory", undefined(geometry.blocks * self.stride))
        self.geometry, self.clocks, self.end, self._names = geometry, clocks, end, names
        self._start = RESERVED
        self.poisoned: Fault | None = None
        """The first tolerated read of unwritten memory. It gives NaN, which shows if it reaches a result."""
        self._shift = granule.bit_length() - 1
        readers = Engine.CP_ASYNC * clocks.warps
        self._stamps = np.zeros(len(self.data) >> self._shift, np.int64)
        self._reads = np.zeros((readers, len(self._stamps)), np.int32)
        self._latest_reads = np.zeros(readers, np.int32)
        self._visits = np.zeros((geometry.blocks, clocks.agents), np.int32)
        self._flags = np.zeros((geometry.blocks // geometry.cluster_size, clocks.agents), np.int32)

    def open_reserved(self) -> None:
        """Let the kernel use the reserved bytes, whatever they hold."""
        self._start = 0
        self._stamps.reshape(self.geometry.blocks, -1)[:, : RESERVED >> self._shift] = 1

    def locate(self, offsets: Array, threads: Array, size: int, alignment: int) -> Array:
        blocks = self.geometry.block[threads]
        if offsets.max() >> RANK_SHIFT > 0:
            ranks, cluster = (offsets >> RANK_SHIFT) - 1, self.geometry.cluster_size
            mapped = (ranks >= 0) & (ranks < cluster)
            blocks = np.where(mapped, blocks - blocks % cluster + ranks, blocks)
            offsets = np.where(mapped, offsets & (1 << RANK_SHIFT) - 1, offsets)
        self.check(offsets, threads, size, alignment, self._start, self.end)
        positions: Array = blocks * self.stride + offsets
        return positions

    def access(self, positions: Array, threads: Array, size: int, engine: Engine = Engine.THREADS) -> Access:
        """Accesses of `size` bytes at each position. A thread may have a row of positions."""
        granules = (positions >> self._shift).reshape(len(threads), -1)
        if size >> self._shift > 1:
            granules = (granules[..., None] + np.arange(size >> self._shift)).reshape(len(threads), -1)
        warps = threads >> 5
        return Access(granules, threads, self.clocks.agent(engine, warps), self.clocks.known, warps)

    def load(self, positions: Array, threads: Array, dtype: Type, count: int) -> Array:
        self.read(self.access(positions, threads, dtype.itemsize * count), poisons=True)
        self.visit_peers(positions, threads)
        return self.peek(positions, dtype, count)

    def store(self, positions: Array, threads: Array, values: Array, engine: Engine = Engine.THREADS) -> None:
        def holds_values() -> Array:
            same: Array = (self.peek(positions, values.dtype, values.shape[1]) == values).all(axis=1)
            return same

        self.write(self.access(positions, threads, values[0].nbytes, engine), holds_values)
        self.visit_peers(positions, threads)
        self.poke(positions, values)
        if not np.array_equal(self.peek(positions, values.dtype, values.shape[1]), values):
            first = np.argmin(holds_values())
            deed = (
                f"writes {self.place(positions[first])}, while another thread writes a different value there"
            )
            raise ThreadFault("race", threads[first], deed)

    def synchronise(self, positions: Array, threads: Array, size: int, *, reads: bool, writes: bool) -> None:
        """Such accesses may race with each other, and pass on what their warps know, as flags do."""
        access = self.access(positions, threads, size)
        stamps = self._stamps.take(access.granules)
        self._check_writes(access, stamps * (stamps & _ATOMIC == 0), "accesses")
        if reads and not stamps.all():
            self._unwritten(access, stamps == 0, poisons=False)
        now, warps = self.clocks.tick(), warps_of(threads)
        self.visit_peers(positions, threads)
        if writes:
            self._stamps[access.granules] = now << _TIME_SHIFT | _ATOMIC | self._authors(access)
            self.clocks.order_lanes(warps)
            np.maximum.at(self._flags, warps // self.clocks.warps, self.clocks.known[warps])
        if reads:
            self.clocks.acquire(warps, self._flags[warps // self.clocks.warps])

    def read(self, access: Access, *, poisons: bool = False, by_async_proxy: bool = False) -> Array | None:
        """Check and record reads. If unwritten memory `poisons`, returns which granules were such."""
        stamps = self._stamps.take(access.granules)
        self._check_writes(access, stamps, "reads")
        if by_async_proxy:
            self._check_proxy(access, stamps)
        now = self.clocks.tick()
        self._reads.reshape(-1)[access.agents[:, None] * len(self._stamps) + access.granules] = now
        self._latest_reads[access.agents] = now
        return None if stamps.all() else self._unwritten(access, stamps == 0, poisons)

    def write(self, access: Access, changes_nothing: Callable[[], Array] | None = None) -> None:
        """Check and record writes."""
        self._check_writes(access, self._stamps.take(access.granules), "writes", changes_nothing)
        self._check_reads(access)
        self._stamps[access.granules] = self.clocks.tick() << _TIME_SHIFT | self._authors(access)

    def visit(self, positions: Array | int, agents: Array | int) -> None:
        """Note an access that its block must outlive."""
        self._visits[positions // self.stride, agents] = self.clocks.now

    def visit_peers(self, positions: Array, threads: Array) -> None:
        if self.geometry.cluster_size > 1:
            remote = positions // self.stride != self.geometry.block[threads]
            self.visit(positions[remote], self.clocks.agent(Engine.THREADS, threads[remote] // WARP))

    def check_exits(self) -> None:
        """Once a wave has ended: no block may have left while its shared memory was in use."""
        known = self.clocks.known.reshape(self.geometry.blocks, -1, self.clocks.agents).max(axis=1)
        for block, agent in np.argwhere(self._visits > known)[:1].tolist():
            thread, time = block * self.geometry.stride, int(self._visits[block, agent])
            who, remedy = self._describe(agent, time)
            if agent < self.clocks.warps:
                remedy = "End the kernel with a cluster barrier"
            message = f"may exit while {who} still uses its shared memory. {remedy}."
            raise Fault(
                "race", f"{self.geometry.name_block(thread).capitalize()} {message}", self._line(time)
            )

    def place(self, position: int) -> str:
        address = position % self.stride
        start = max((each for each in self._names if each <= address), default=RESERVED)
        return f"shared memory at byte {address - start} of {self._names.get(start, 'the block')}"

    def room(self, size: int) -> str:
        return f"{size} bytes (the header's shared_memory is {self.geometry.launch.shared_memory})"

    def _authors(self, access: Access) -> Array:
        authors: Array = (access.agents << 5 | access.threads & WARP - 1)[:, None]
        return authors

    def _check_writes(
        self, access: Access, stamps: Array, verb: str, harmless: Callable[[], Array] | None = None
    ) -> None:
        authors = stamps & _AUTHOR
        known = access.known.take((access.rows * self.clocks.agents)[:, None] + (authors >> 5))
        racing = known < stamps >> _TIME_SHIFT
        if not racing.any():
            return
        own = self.clocks.agent(Engine.THREADS, access.threads >> 5) << 5 | access.threads & WARP - 1
        racing &= authors != own[:, None]
        if harmless and racing.any():
            racing &= ~harmless()[:, None]
        for row, column in np.argwhere(racing)[:1].tolist():
            agent, time = authors[row, column] >> 5, stamps[row, column] >> _TIME_SHIFT
            raise self._race(access, row, column, f"{verb} {{}}, which {{}} writes", agent, time)

    def _check_reads(self, access: Access) -> None:
        # After a barrier every earlier read is known, and there is nothing to look up.
        readers = len(self._latest_reads)
        known = access.known[np.bincount(access.rows).nonzero()[0], :readers]
        for agent in np.flatnonzero((known < self._latest_reads).any(axis=0)).tolist():
            times = self._reads[agent].take(access.granules)
            racing = times > access.known[access.rows, agent][:, None]
            if racing.any():
                racing &= (self.clocks.agent(Engine.THREADS, access.threads >> 5) != agent)[:, None]
                for row, column in np.argwhere(racing)[:1].tolist():
                    raise self._race(
                        access, row, column, "writes {}, which {} reads", agent, times[row, column]
                    )

    def _check_proxy(self, access: Access, stamps: Array) -> None:
        agents = (stamps & _AUTHOR) >> 5
        generic = agents < self.clocks.warps
        if not generic.any():
            return
        fenced = self.clocks.fenced[(access.threads // WARP // self.clocks.warps)[:, None], agents * generic]
        for row, column in np.argwhere(generic & (fenced < stamps >> _TIME_SHIFT))[:1].tolist():
            who, _ = self._describe(agents[row, column], stamps[row, column] >> _TIME_SHIFT)
            deed = f"reads {self.place(access.granules[row, column] << self._shift)} through the async proxy"
            remedy = "The writer needs fence.proxy.async before the barrier"
            raise ThreadFault("race", access.threads[row], f"{deed}, after {who} wrote it. {remedy}")

    def _unwritten(self, access: Access, unwritten: Array, poisons: bool) -> Array:
        if poisons and self.poisoned:
            return unwritten
        row, column = np.argwhere(unwritten)[0]
        deed = f"reads {self.place(access.granules[row, column] << self._shift)}, which nothing wrote before"
        if not poisons:
            raise ThreadFault("uninitialised", access.threads[row], deed)
        line = self._line(self.clocks.now)
        message = f"At line {line}, {self.geometry.name(access.threads[row])} {deed}"
        self.poisoned = Fault("uninitialised", f"{message}.", line)
        return unwritten

    def _race(self, access: Access, row: int, column: int, deed: str, agent: int, time: int) -> ThreadFault:
        who, remedy = self._describe(agent, time)
        if agent == self.clocks.agent(Engine.THREADS, access.threads[row] // WARP):
            who, remedy = f"another lane of {who}", "Put __syncwarp() between them"
        deed = deed.format(self.place(access.granules[row, column] << self._shift), who)
        return ThreadFault("race", access.threads[row], f"{deed}, and nothing orders the two. {remedy}")

    def _describe(self, agent: int, time: int) -> tuple[str, str]:
        """Who made an access, and how to wait for it."""
        who, remedy = "an asynchronous copy", "Wait for its mbarrier's phase, with all its bytes expected"
        if agent < self.clocks.first_mbarrier:
            engine, warp = divmod(agent, self.clocks.warps)
            rank, warp = divmod(warp, self.geometry.stride // WARP)
            who, remedy = _ENGINES[Engine(engine)]
            who = who.format(warp) + (f" in rank {rank}" if self.geometry.cluster_size > 1 else "")
        return f"{who} at line {self._line(time)}", remedy

    def _line(self, time: int) -> int | None:
        return next(iter(self.clocks.lines[time]), None)


def swizzle(addresses: Array, span: Array | int, phase: Array | int = 0) -> Array:
    """Permute the 16-byte chunks within each `span` bytes by the number of their 128-byte row."""
    swizzled: Array = addresses ^ ((addresses >> 7) - phase & span // CHUNK - 1) << 4
    return swizzled
