"""Vector clocks: what each warp knows to have happened.

An agent is anything that accesses shared memory: a warp, one of its asynchronous engines, or the copies
that complete on one mbarrier. Every access has a time of its own, and `known[warp, agent]` is the time up
to which that agent's accesses happen before the warp's next step. Agents are numbered within a cluster.
So asynchronous work is complete only for those who have waited for it, however long ago it was issued.
"""

from enum import IntEnum

import numpy as np

from vibegemm.sandbox.interpreter.errors import Unsupported
from vibegemm.sandbox.interpreter.formats import Array
from vibegemm.sandbox.interpreter.threads import WARP, Geometry, Lanes

GROUP_HISTORY = 16
_MBARRIERS_PER_BLOCK = 128


class Engine(IntEnum):
    """The kinds of agent of which each warp has one. Those before `CP_ASYNC` read shared memory."""

    THREADS = 0
    WGMMA = 1
    BULK_STORE = 2
    CP_ASYNC = 3


class Clocks:
    def __init__(self, geometry: Geometry, *, mbarriers: bool) -> None:
        self.warps = geometry.cluster_size * geometry.stride // WARP
        """Warps in a cluster."""
        self.first_mbarrier = len(Engine) * self.warps
        self.agents = self.first_mbarrier + mbarriers * _MBARRIERS_PER_BLOCK * geometry.cluster_size
        self.known = np.zeros((geometry.width // WARP, self.agents), np.int32)
        self.fenced = np.zeros((geometry.width // WARP // self.warps, self.warps), np.int32)
        """For each cluster, the time up to which each warp's writes are visible to the async proxy."""
        self.lines: list[tuple[int, ...]] = [()]
        """The source lines of the access at each time."""
        self.current_lines: tuple[int, ...] = ()
        self._mbarriers: dict[tuple[int, int], int] = {}
        self._width = geometry.width
        self._commits: dict[Engine, Array] = {}

    @property
    def now(self) -> int:
        return len(self.lines) - 1

    def tick(self) -> int:
        self.lines.append(self.current_lines)
        return self.now

    def agent(self, engine: Engine, warps: Array) -> Array:
        """A warpgroup's wgmma is the work of its first warp's engine."""
        own = warps % self.warps
        agents: Array = engine * self.warps + (own & ~3 if engine is Engine.WGMMA else own)
        return agents

    def mbarrier_agent(self, rank: int, offset: int) -> int:
        agent = self._mbarriers.setdefault((rank, offset), self.first_mbarrier + len(self._mbarriers))
        if agent >= self.agents:
            raise Unsupported(f"more than {_MBARRIERS_PER_BLOCK} mbarriers in a block")
        return agent

    def order_lanes(self, warps: Array) -> None:
        """Order the earlier accesses of each warp's lanes before the later ones."""
        self.known[warps, warps % self.warps] = self.now

    def release(self, warps: Array) -> Array:
        """All that these warps of one cluster know."""
        self.order_lanes(warps)
        known: Array = self.known[warps].max(axis=0)
        return known

    def acquire(self, warps: Array, known: Array) -> None:
        self.known[warps] = np.maximum(self.known[warps], known)

    def fence_proxy(self, warps: Array) -> None:
        clusters, own = np.divmod(warps, self.warps)
        np.maximum.at(self.fenced, clusters, self.known[warps, : self.warps])
        self.fenced[clusters, own] = self.now

    def commit(self, engine: Engine, lanes: Lanes) -> None:
        """Close each thread's open group of asynchronous operations."""
        history = self._history(engine)
        history[1:] = np.where(lanes.mask, history[:-1], history[1:])
        history[0, lanes.threads] = self.now

    def wait(self, engine: Engine, lanes: Lanes, pending: int) -> Array:
        """Complete all but each thread's latest `pending` groups. Returns the time done, for each thread."""
        done: Array = self._history(engine)[pending] * lanes.mask
        warps, agents = lanes.warps, self.agent(engine, lanes.warps)
        self.known[warps, agents] = np.maximum(
            self.known[warps, agents], done.reshape(-1, WARP).max(axis=1)[warps]
        )
        return done

    def _history(self, engine: Engine) -> Array:
        if engine not in self._commits:
            self._commits[engine] = np.zeros((GROUP_HISTORY, self._width), np.int32)
        return self._commits[engine]
