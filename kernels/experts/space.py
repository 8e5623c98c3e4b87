"""The configurations among which the winners for grouped products are found."""

from collections.abc import Iterator

from vibegemm.kernels.dtypes import DTYPES
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.problem import Problem

HOPPER = Config(
    mma="wgmma",
    load="tma",
    swizzle=True,
    swap=True,
    schedule="cooperative",
    persistent=True,
    stages=0,
    dependent_launch=True,
)
AMPERE = Config(mma="mma_sync", load="cp_async", ldmatrix=True, swizzle=True, persistent=True, stages=0)

# Rows of a group, rows of weights, consumers, and K in panels of 128 bytes.
_HOPPER_TILES = (
    *((rows, 64, 1, 4) for rows in (16, 32)),
    *((rows, 128, 1, 2) for rows in (16, 32, 64)),
    *((rows, 256, 2, 1) for rows in (64, 96, 128, 160)),
    (256, 128, 2, 1),
)
# tile_m, tile_n, warps_m, warps_n, blocks_per_sm, and K in halves of such a panel.
_AMPERE_TILES = (
    (128, 256, 2, 4, 1, 2),
    (128, 256, 2, 4, 1, 1),
    (128, 128, 2, 2, 2, 1),
    (64, 128, 2, 2, 2, 2),
    (64, 128, 2, 2, 2, 1),
    (32, 128, 1, 4, 2, 2),
    (16, 128, 1, 4, 2, 2),
    (16, 64, 1, 2, 4, 2),
)


def space(problem: Problem, groups: int) -> Iterator[Config]:
    """Some are infeasible for a given spec or shape, and the search drops those."""
    panel, capability = 128 // DTYPES[problem.spec.core.dtype].size, problem.architecture.capability
    if problem.architecture.name == "sm90a":
        for rows, weights, consumers, panels in _HOPPER_TILES:
            if rows > 2 * max(problem.m, 8):
                continue
            tile = {"tile_m": rows, "tile_n": weights, "tile_k": panels * panel, "consumers": consumers}
            config = HOPPER.apply({**tile, "overlap_mma": rows > 64})
            yield from (config, config.apply({"on_chip": True} if rows <= 32 else {"cluster_m": 2}))
    for rows, weights, warps_m, warps_n, blocks, halves in _AMPERE_TILES:
        tile = {"tile_m": rows, "tile_n": weights, "tile_k": halves * panel // 2, "blocks_per_sm": blocks}
        config = AMPERE.apply({**tile, "warps_m": warps_m, "warps_n": warps_n})
        config = config.apply({"dependent_launch": capability >= (9, 0)})
        yield from (config.apply({"overlap_mma": True}), config.apply({"load": "threads"}))
