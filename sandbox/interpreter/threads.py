"""Which threads there are, and which of them are running."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from vibegemm.kernels.candidate.plan import Launch
from vibegemm.sandbox.interpreter.formats import Array
from vibegemm.sandbox.interpreter.memory import GRID_WINDOW, base_of

WARP = 32
WARPGROUP = 128
GROUP_SCRATCH = "%reserved_smem_offset_1"
"""Where, in the reserved shared memory, cooperative groups of several warps meet."""


class Lanes:
    """A set of a wave's threads. A register holds one value for each thread of the wave, or one for all."""

    def __init__(self, mask: Array) -> None:
        self.mask = mask

    @cached_property
    def threads(self) -> Array:
        return np.flatnonzero(self.mask)

    @cached_property
    def warps(self) -> Array:
        return np.flatnonzero(self.mask.reshape(-1, WARP).any(axis=1))

    @cached_property
    def are_whole_warps(self) -> bool:
        return len(self.threads) == WARP * len(self.warps)

    def where(self, condition: Array) -> "Lanes | None":
        """Those for which it holds. When that is all of them, the same object, with what it has cached."""
        if condition.size == 1:
            return self if condition[0] else None
        mask = self.mask & condition
        count = np.count_nonzero(mask)
        return self if count == len(self.threads) else Lanes(mask) if count else None

    def pick(self, values: Array) -> Array:
        """One value for each of these threads."""
        if values.size == 1:
            return values.repeat(len(self.threads))
        return values if len(self.threads) == len(self.mask) else values.take(self.threads)

    def spread(self, values: Array) -> Array:
        """The inverse of `pick`, along the last axis."""
        if len(self.threads) == len(self.mask):
            return values
        if self._stretches is None:
            return values.take(self._ranks, axis=-1, mode="clip")
        wide = np.zeros((*values.shape[:-1], len(self.mask)), values.dtype)
        for start, end in self._stretches:
            wide[..., self.threads[start] : self.threads[end - 1] + 1] = values[..., start:end]
        return wide

    @cached_property
    def _ranks(self) -> Array:
        ranks: Array = np.cumsum(self.mask) - 1
        return ranks

    @cached_property
    def _stretches(self) -> list[tuple[int, int]] | None:
        """Slices copy faster than indices do, as long as they are few."""
        breaks = np.flatnonzero(np.diff(self.threads) != 1) + 1
        return list(pairwise([0, *breaks.tolist(), len(self.threads)])) if len(breaks) < 8 else None

    def runs(self, *keys: Array) -> Iterator[tuple[Array, list[int]]]:
        """Neighbouring threads whose picked keys are all equal, with those keys."""
        changes = np.zeros(len(self.threads), np.bool_)
        changes[0] = True
        for key in keys:
            changes[1:] |= key[1:] != key[:-1]
        starts = np.flatnonzero(changes)
        ends = [*starts[1:].tolist(), len(changes)]
        for start, end, *values in zip(
            starts.tolist(), ends, *(key[starts].tolist() for key in keys), strict=True
        ):
            yield self.threads[start:end], values


def warps_of(threads: Array) -> Array:
    """The warps of some distinct threads, which are in order."""
    if threads[-1] - threads[0] < len(threads):
        return np.arange(threads[0] // WARP, threads[-1] // WARP + 1)
    warps = threads // WARP
    return np.compress(np.concatenate(([True], warps[1:] != warps[:-1])), warps)


def _unravel(index: Array, extent: tuple[int, ...]) -> list[Array]:
    return [index % extent[0], index // extent[0] % extent[1], index // (extent[0] * extent[1])]


class Geometry:
    """The threads of consecutive clusters of a launch, numbered block by block."""

    def __init__(self, launch: Launch, clusters: range, stride: int, sms: int) -> None:
        self.launch = launch
        self.stride = stride
        """Threads from one block to the next, which is a whole number of warps."""
        self.cluster_size = prod(launch.cluster)
        self.blocks = len(clusters) * self.cluster_size
        self.width = self.blocks * stride
        self.block, self.index = np.divmod(np.arange(self.width), stride)
        self.exists: Array = self.index < prod(launch.block)
        self.cluster: Array = clusters.start + self.block // self.cluster_size
        """Each thread's, numbered through the whole grid."""
        self._sms = sms
        self._specials: dict[str, Array] = {}

    @property
    def rank(self) -> Array:
        return self.block % self.cluster_size

    @property
    def cluster_grid(self) -> tuple[int, ...]:
        return tuple(size // step for size, step in zip(self.launch.grid, self.launch.cluster, strict=True))

    def special(self, name: str) -> Array:
        """A special register, such as `%tid.x`."""
        if name not in self._specials:
            stem, _, axis = name.partition(".")
            value = SPECIAL_REGISTERS[stem](self)
            values = np.atleast_1d(value["xyz".index(axis)] if axis else value).astype(np.uint32)
            self._specials[name] = values[:1] if (values == values[0]).all() else values
        return self._specials[name]

    def name_block(self, thread: int) -> str:
        x, y, z = (np.broadcast_to(self.special(f"%ctaid.{axis}"), self.width)[thread] for axis in "xyz")
        return f"block ({x}, {y}, {z})"

    def name_cluster(self, cluster: Array) -> str:
        x, y, z = _unravel(cluster, self.cluster_grid)
        return f"{'cluster' if self.cluster_size > 1 else 'block'} ({x}, {y}, {z})"

    def name(self, thread: int) -> str:
        return f"thread {self.index[thread]} of {self.name_block(thread)}"

    def _cluster_index(self) -> list[Array]:
        return _unravel(self.cluster, self.cluster_grid)

    def _block_index(self) -> list[Array]:
        axes = zip(
            self._cluster_index(), self.launch.cluster, _unravel(self.rank, self.launch.cluster), strict=True
        )
        return [cluster * size + within for cluster, size, within in axes]


SPECIAL_REGISTERS: dict[str, Callable[[Geometry], Any]] = {
    "%tid": lambda g: _unravel(g.index, g.launch.block),
    "%ntid": lambda g: g.launch.block,
    "%ctaid": Geometry._block_index,
    "%nctaid": lambda g: g.launch.grid,
    "%clusterid": Geometry._cluster_index,
    "%nclusterid": lambda g: g.cluster_grid,
    "%cluster_ctaid": lambda g: _unravel(g.rank, g.launch.cluster),
    "%cluster_nctaid": lambda g: g.launch.cluster,
    "%cluster_ctarank": lambda g: g.rank,
    "%cluster_nctarank": lambda g: g.cluster_size,
    "%is_explicit_cluster": lambda g: g.cluster_size > 1,
    "%laneid": lambda g: g.index % WARP,
    "%warpid": lambda g: g.index // WARP,
    "%lanemask_eq": lambda g: 1 << g.index % WARP,
    "%lanemask_lt": lambda g: (1 << g.index % WARP) - 1,
    "%lanemask_le": lambda g: (2 << g.index % WARP) - 1,
    "%lanemask_ge": lambda g: -(1 << g.index % WARP),
    "%lanemask_gt": lambda g: -(2 << g.index % WARP),
    "%smid": lambda g: (g.cluster * g.cluster_size + g.rank) % g._sms,
    "%nsmid": lambda g: g._sms,
    "%dynamic_smem_size": lambda g: g.launch.shared_memory,
    # The halves of the address at which the driver keeps a cooperative launch's barrier.
    "%envreg1": lambda g: g.launch.cooperative * (base_of(GRID_WINDOW) >> 32),
    "%envreg2": lambda g: 0,
    GROUP_SCRATCH: lambda g: 256,
    "WARP_SZ": lambda g: WARP,
}
