"""The named barriers of a block, and the barrier of a cluster."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from vibegemm.sandbox.interpreter.decoding import ORDERINGS, Gate, Instruction, Steps, decodes
from vibegemm.sandbox.interpreter.errors import ThreadFault
from vibegemm.sandbox.interpreter.formats import Array
from vibegemm.sandbox.interpreter.instructions.warp import convergence
from vibegemm.sandbox.interpreter.threads import WARP, Lanes
from vibegemm.sandbox.interpreter.wave import Wave

_BARRIERS = 16


@dataclass
class _Phase:
    """The warps that have arrived at one barrier since it last opened."""

    threads: int
    """How many take part, or zero for all that have not exited."""
    warps: list[int] = field(default_factory=list)
    known: Array | int = 0


class _NamedBarriers:
    def __init__(self, wave: Wave) -> None:
        self.wave = wave
        width = wave.geometry.width
        self.phases: dict[tuple[int, int], _Phase] = {}
        """By block and barrier."""
        self.arriving = np.zeros(width, np.bool_)
        """Threads that are at a barrier, while others of their warp are not yet."""
        self.waiting = np.zeros(width, np.bool_)
        self.requests = np.zeros((2, width // WARP), np.int64)
        """Each warp's barrier, and the number of threads that it says take part."""
        self.votes = np.zeros((2, width), np.bool_)
        self.tallies = np.zeros((2, width // WARP), np.uint32)
        """For `bar.red`: how many threads voted for, and how many against."""

    def arrive(self, lanes: Lanes, barriers: Array, counts: Array, *, waits: bool) -> None:
        if wrong := lanes.where((barriers >= _BARRIERS) | (counts % WARP != 0)):
            deed = f"needs a barrier below {_BARRIERS}, and a thread count that is a multiple of {WARP}"
            raise ThreadFault("trap", wrong.threads[0], deed)
        self.requests[:, lanes.threads // WARP] = lanes.pick(barriers), lanes.pick(counts)
        self.arriving |= lanes.mask
        self.waiting |= lanes.mask & waits
        self.settle()

    def settle(self) -> None:
        """Count the warps that have wholly arrived, and open the barriers that have all theirs."""
        wave, arriving = self.wave, self.arriving.reshape(-1, WARP)
        exited, warps_per_block = wave.exited.reshape(-1, WARP), wave.geometry.stride // WARP
        warps = np.flatnonzero(arriving.any(axis=1) & (arriving | exited).all(axis=1))
        arriving[warps] = False
        alive = np.count_nonzero(~exited.all(axis=1).reshape(-1, warps_per_block), axis=1).tolist()
        wave.clocks.order_lanes(warps)
        fresh: dict[tuple[int, int], list[int]] = {key: [] for key in self.phases}
        for warp, barrier in zip(warps.tolist(), self.requests[0, warps].tolist(), strict=True):
            fresh.setdefault((warp // warps_per_block, barrier), []).append(warp)
        for key, comers in fresh.items():
            self._admit(key, comers, alive[key[0]])

    def _admit(self, key: tuple[int, int], comers: list[int], alive: int) -> None:
        """Warps beyond those that a phase needs start the next one."""
        while comers or key in self.phases:
            phase = self.phases[key] = self.phases.get(key) or _Phase(int(self.requests[1, comers[0]]))
            room = max((phase.threads // WARP or alive) - len(phase.warps), 0)
            joining, comers = comers[:room], comers[room:]
            if joining:
                phase.warps += joining
                phase.known = np.maximum(phase.known, self.wave.clocks.known[joining].max(axis=0))
            if len(joining) < room:
                return
            self._open(key)

    def _open(self, key: tuple[int, int]) -> None:
        phase, waiting = self.phases.pop(key), self.waiting.reshape(-1, WARP)
        warps = np.array(phase.warps)
        # A warp that only arrived may by now be waiting at another barrier.
        warps = warps[(self.requests[0, warps] == key[1]) & waiting[warps].any(axis=1)]
        waiting[warps] = False
        self.wave.clocks.acquire(warps, np.asarray(phase.known))
        votes = self.votes.reshape(2, -1, WARP)
        self.tallies[:, warps] = votes[:, warps].sum(axis=(1, 2))[:, None]
        votes[:, warps] = False

    def passes(self, lanes: Lanes) -> Lanes | None:
        if self.phases or self.arriving.any():
            self.settle()
        return lanes.where(~self.waiting)

    def explain(self, lanes: Lanes) -> str:
        thread = lanes.threads[0]
        barrier = int(self.requests[0, thread // WARP])
        phase = self.phases.get((self.wave.geometry.block[thread], barrier))
        if phase is None or self.arriving[thread]:
            return f"waits at barrier {barrier} for the rest of its warp"
        needed = f"its {phase.threads}" if phase.threads else "the block's"
        arrived = WARP * len(phase.warps)
        return f"waits at barrier {barrier}, where only {arrived} of {needed} threads have arrived"


_TALLIES: dict[str, Callable[[Array, Array], Array]] = {
    "popc": lambda ayes, noes: ayes,
    "and": lambda ayes, noes: noes == 0,
    "or": lambda ayes, noes: ayes != 0,
}
_NAMED_GATE = Gate(
    lambda wave, lanes: wave.state(_NamedBarriers).passes(lanes),
    lambda wave, lanes: wave.state(_NamedBarriers).explain(lanes),
)


@decodes("bar", "barrier")
def _named_barrier(instruction: Instruction) -> Steps:
    instruction.ignore("cta", "aligned", "pred", "u32")
    action, operands = instruction.require(["sync", "arrive", "red"]), instruction.operands
    given = operands[1:-1] if action == "red" else operands
    barrier, count, *_ = instruction.sources((*given, "0"), "u32")

    def arrive(wave: Wave, lanes: Lanes) -> None:
        wave.state(_NamedBarriers).arrive(lanes, barrier(wave), count(wave), waits=action != "arrive")

    if action != "red":
        return [arrive, _NAMED_GATE] if action == "sync" else [convergence(), arrive]
    vote, write = instruction.source(operands[-1], "pred"), instruction.destination(operands[0])
    result = _TALLIES[instruction.require(_TALLIES)]

    def cast(wave: Wave, lanes: Lanes) -> None:
        wave.state(_NamedBarriers).votes |= [lanes.mask & vote(wave), lanes.mask & ~vote(wave)]

    def announce(wave: Wave, lanes: Lanes) -> None:
        write(wave, lanes, result(*wave.state(_NamedBarriers).tallies).repeat(WARP))

    return [cast, arrive, _NAMED_GATE, announce]


class _ClusterBarrier:
    def __init__(self, wave: Wave) -> None:
        self.wave = wave
        clusters = wave.geometry.blocks // wave.geometry.cluster_size
        self.arrived = np.zeros(wave.geometry.width, np.bool_)
        """Threads that have arrived in the current phase."""
        self.gathered = np.zeros((clusters, wave.clocks.agents), np.int32)
        self.published = self.gathered.copy()

    def arrive(self, lanes: Lanes) -> None:
        clocks = self.wave.clocks
        self.arrived |= lanes.mask
        clocks.order_lanes(lanes.warps)
        np.maximum.at(self.gathered, lanes.warps // clocks.warps, clocks.known[lanes.warps])

    def missing(self) -> Array:
        counts: Array = np.count_nonzero(
            ~(self.arrived | self.wave.exited).reshape(len(self.gathered), -1), axis=1
        )
        return counts

    def passes(self, lanes: Lanes) -> Lanes | None:
        complete, clocks = self.missing() == 0, self.wave.clocks
        self.arrived.reshape(len(complete), -1)[complete] = False
        self.published[complete] = self.gathered[complete]
        if passed := lanes.where(~self.arrived):
            clocks.acquire(passed.warps, self.published[passed.warps // clocks.warps])
        return passed

    def explain(self, lanes: Lanes) -> str:
        missing = self.missing()[lanes.warps[0] // self.wave.clocks.warps]
        return f"waits at the cluster's barrier, where {missing} threads have not arrived"


@decodes("barrier.cluster.arrive", "barrier.cluster.wait")
def _cluster_barrier(instruction: Instruction) -> Steps:
    instruction.ignore("aligned", *ORDERINGS)
    if instruction.name.endswith("arrive"):
        return lambda wave, lanes: wave.state(_ClusterBarrier).arrive(lanes)
    return [
        Gate(
            lambda wave, lanes: wave.state(_ClusterBarrier).passes(lanes),
            lambda wave, lanes: wave.state(_ClusterBarrier).explain(lanes),
        )
    ]
