"""The part of the mma.sync backbone's space in which winners are found."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from vibegemm.kernels.expressions import cdiv, evaluate
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.extension import product_of
from vibegemm.kernels.family.feasibility import obstacle
from vibegemm.kernels.family.problem import Problem

_BASE = Config(mma="mma_sync", ldmatrix=True, swizzle=True, stages=0)
_MOST_SPLITS = 64
# tile_m, tile_n, warps_m, warps_n, blocks_per_sm
_TILES = (
    (128, 256, 2, 4, 1),
    (256, 128, 4, 2, 1),
    (128, 192, 2, 4, 1),
    (128, 128, 2, 2, 2),
    (128, 128, 2, 4, 1),
    (128, 128, 4, 1, 2),
    (128, 96, 2, 2, 2),
    (128, 64, 2, 2, 2),
    (64, 128, 2, 2, 2),
    (64, 64, 2, 2, 2),
    (32, 128, 1, 4, 2),
    (32, 64, 1, 4, 2),
    (16, 128, 1, 4, 2),
    (16, 64, 1, 4, 2),
    (16, 32, 1, 2, 4),
)


def space(problem: Problem) -> Iterator[Config]:
    for base in _loadings(problem):
        for tile_m, tile_n, warps_m, warps_n, blocks in _TILES:
            if tile_m >= 2 * max(problem.m, 32):
                continue
            shape = {"tile_m": tile_m, "tile_n": tile_n, "warps_m": warps_m, "warps_n": warps_n}
            tile = base.apply({**shape, "blocks_per_sm": blocks, "band": 8 if problem.m > tile_m else 1})
            for tile_k in (32, 64) if tile_m > 32 else (64, 128):
                for config in _schedules(replace(tile, tile_k=tile_k), problem):
                    yield from _best_forms(config, problem)


def _loadings(problem: Problem) -> Iterator[Config]:
    """Rows that are not whole, aligned 16-byte chunks are copied first, or read an element at a time."""
    capability, product = problem.architecture.capability, product_of(problem.spec)
    base = replace(
        _BASE, load="cp_async" if capability >= (8, 0) else "threads", dependent_launch=capability >= (9, 0)
    )
    a, b = (
        any(each.name in problem.misaligned or evaluate(each.columns, problem.values) % 8 for each in side)
        for side in ([product.a], product.weights)
    )
    if a or b:
        yield replace(base, repack=True, repacked="both" if a and b else "a" if a else "b")
    yield replace(base, load="threads") if a or b else base


def _schedules(tile: Config, problem: Problem) -> Iterator[Config]:
    """The ways of spreading one kind of tile over the card."""
    weights = len(product_of(problem.spec).weights)
    tiles = problem.batch * cdiv(problem.m, tile.tile_m) * cdiv(problem.n * weights, tile.tile_n)
    yield tile
    yield replace(tile, persistent=True, stream_k=True)
    if not problem.spec.is_plain:
        yield replace(tile, fuse_rows=True, band=1, persistent=tiles > problem.sms * tile.blocks_per_sm)
    for workers in sorted({problem.sms, problem.sms * tile.blocks_per_sm}):
        if (splits := min(workers // max(tiles, 1), problem.k // 128, _MOST_SPLITS)) > 1:
            yield replace(tile, splits=splits)
            yield replace(tile, splits=splits, reduction="second_kernel")


def _best_forms(config: Config, problem: Problem) -> Iterator[Config]:
    """With overlapped reads and a staged store, as far as the registers and the variant allow them."""
    stores: tuple[Literal["staged", "direct"], ...] = (
        ("staged", "direct") if config.tile_m > 32 else ("direct",)
    )
    forms = (
        replace(config, overlap_mma=overlap, store=store) for overlap in (True, False) for store in stores
    )
    return itertools.islice((each for each in forms if not obstacle(each, problem)), 1)
