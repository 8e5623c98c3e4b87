"""A configuration: every choice that tells one kernel of the family from another."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

Recipe = Mapping[str, str | int | bool]
"""A change to a configuration: new values for some of its fields."""


@dataclass(frozen=True)
class Config:
    """The defaults are the naive kernel, where every trajectory starts."""

    mma: Literal["scalar", "mma_sync", "wgmma"] = "scalar"
    """The multiply instruction, which also chooses the backbone."""
    load: Literal["threads", "cp_async", "tma"] = "threads"
    """What moves the operands into shared memory."""
    ldmatrix: bool = False
    """Whether mma.sync's fragments are read by ldmatrix."""
    swizzle: bool = False
    """Whether shared memory is swizzled against bank conflicts."""

    tile_m: int = 64
    tile_n: int = 64
    tile_k: int = 64
    warps_m: int = 2
    warps_n: int = 2
    """The grid of mma.sync warps over a tile."""
    consumers: int = 1
    """The warpgroups that issue wgmma."""
    swap: bool = False
    """Whether the transposed product is computed, so that `tile_m` may be as small as 8."""

    stages: int = 1
    """Operand buffers in the pipeline. Zero means as many as fit."""
    blocks_per_sm: int = 1
    """How many blocks must fit on an SM at once."""
    schedule: Literal["uniform", "cooperative", "pingpong"] = "uniform"
    """Whether a producer warp feeds consumers that share a tile, or that take tiles in turn."""
    overlap_mma: bool = False
    """Whether one K block's wgmma is still running while the next is issued."""
    store: Literal["direct", "staged", "tma"] = "direct"
    """Whether results leave from registers, or through shared memory by threads or by TMA."""
    defer_store: bool = False
    """Whether results that find no free buffer wait in registers until the next tile is under way."""

    persistent: bool = False
    serpentine: bool = False
    """Whether every other wave walks K backwards, starting on what the last one left in L2."""
    band: int = 1
    """Tile rows that are walked together, so that their operands meet in L2."""
    cluster_m: int = 1
    cluster_n: int = 1
    """Blocks that share operand tiles by multicast."""
    cache_policy: Literal["default", "stream_a", "stream_b", "stream_output", "stream_b_output"] = "default"
    """Which tensors are marked to leave L2 first."""
    l2_promotion: Literal[0, 64, 128, 256] = 128
    """The bytes that a miss of TMA's brings into L2."""

    splits: int = 1
    """Blocks that share the K range of one tile."""
    reduction: Literal["last_block", "second_kernel"] = "last_block"
    """Who adds up the partial sums of a split tile, always in the order of K."""
    cluster_k: int = 1
    """With 2, the two splits of a tile are in one cluster, and meet in its shared memory."""
    stream_k: bool = False
    """Whether the tiles of the last, partial wave are shared out by K range among all blocks."""
    dependent_launch: bool = False
    prefetch: int = 0
    """K blocks that are fetched into L2 while the previous kernel is still running."""
    fuse_rows: bool = False
    """Whether a variant's row reductions finish in the epilogue, with blocks trading partial results."""
    on_chip: bool = False
    """Whether a mixture of experts keeps its intermediate in shared memory between its two products."""
    repack: bool = False
    """Whether operands are first copied to where each row starts on a 128-byte line."""
    repacked: Literal["both", "a", "b"] = "both"

    def apply(self, recipe: Recipe) -> Self:
        changes: dict[str, Any] = dict(recipe)
        return replace(self, **changes)

    def recipe(self) -> Recipe:
        """The change that leads from the naive kernel to this one. It is also the stored form."""
        naive = asdict(Config())
        return {field: value for field, value in asdict(self).items() if value != naive[field]}
