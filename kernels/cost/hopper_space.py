"""The part of the Hopper backbone's space in which winners are found."""

import heapq
from collections.abc import Iterator
from functools import cache
from typing import Any

from vibegemm.kernels.expressions import cdiv
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.extension import product_of
from vibegemm.kernels.family.feasibility import obstacle
from vibegemm.kernels.family.layout import WIDE_CLUSTER_SHARE
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.family.product import Product

_BASE = Config(
    mma="wgmma",
    load="tma",
    swizzle=True,
    stages=0,
    schedule="cooperative",
    overlap_mma=True,
    dependent_launch=True,
)
_HEIGHTS = (64, 128, 192, 256)
_MOST_SPLITS = 64


@cache
def _changed(config: Config, **recipe: Any) -> Config:
    return config.apply(recipe)


def space(problem: Problem) -> Iterator[Config]:
    product = product_of(problem.spec)
    is_ragged = product.output.name in problem.misaligned or problem.n % 8
    stores = ("staged" if is_ragged else "tma", "direct")
    may_swap = problem.spec.core.is_plain and not is_ragged
    weights = len(product.weights)
    for tile, tiles in _tiles(_repacked(product, problem), problem, weights, may_swap=may_swap):
        fits = tiles <= problem.sms
        for config in _one_wave(tile, problem, weights) if fits else _many_waves(tile, problem):
            # Fused rows need every block resident, and how many clusters of four fit differs between cards.
            may_fuse = (
                not problem.spec.core.is_plain and config.cluster_m * config.cluster_n * config.cluster_k <= 2
            )
            fused = (_changed(config, fuse_rows=True, band=1),) if may_fuse else ()
            for form in (config, *fused):
                # The best way of storing that the variant and the tile allow.
                forms = (_changed(form, store=store) for store in stores[form.tile_m < 48 :])
                if stored := next((each for each in forms if not obstacle(each, problem)), None):
                    yield stored


def _repacked(product: Product, problem: Problem) -> Config:
    a, b = (any(each.name in problem.misaligned for each in side) for side in ([product.a], product.weights))
    return _changed(_BASE, repack=a or b, repacked="both" if a == b else "a" if a else "b")


def _tiles(base: Config, problem: Problem, weights: int, *, may_swap: bool) -> Iterator[tuple[Config, int]]:
    """Tiles, each with the number of them that the output has."""
    m, n = problem.m, problem.n * weights
    heights = [cdiv(m, 16) * 16] if m <= 48 else [each for each in _HEIGHTS if each < m + 64]
    shapes = [
        (height, width, False) for height in heights for width in _widths(problem, height, m, n, weights)
    ]
    if m > 48 and may_swap:
        # Swapped, a tile's rows come in eights, which suits an M that is no multiple of 64.
        heights = [each for each in _HEIGHTS if each < n + 64]
        shapes += [(width, height, True) for height in heights for width in _widths(problem, height, n, m, 1)]
    for tile_m, tile_n, swap in shapes:
        height = tile_n if swap else tile_m
        if swap and tile_m % 64 == 0:
            continue
        tile_k = 256 if tile_m + tile_n <= 64 else 128 if tile_m + tile_n <= 144 else 64
        tile = _changed(
            base,
            tile_m=tile_m,
            tile_n=tile_n,
            tile_k=min(tile_k, 64 if problem.k <= 256 else 128 if problem.k < 1024 else 256),
            swap=swap,
            consumers=3 if height == 192 else 1 + (height > 64),
            band=8 if tile_m > 128 else 16 if m > tile_m else 1,
            prefetch=2 if m <= 48 else 0,
        )
        yield tile, problem.batch * cdiv(m, tile_m) * cdiv(n, tile_n)


def _widths(problem: Problem, height: int, rows: int, columns: int, weights: int) -> set[int]:
    """For wgmma's free side: the widths that fill whole waves best, with and without splitting K."""
    strips = problem.batch * cdiv(rows, height)
    widest = 256 if height <= 128 else 192
    whole: dict[int, float] = {}
    split: dict[int, float] = {}
    for width in range(8 * weights, widest + 1, 8 * weights):
        tiles = max(1, strips * cdiv(columns, width))
        if width % 16 and tiles > 3 * problem.sms:
            continue
        cost = max(height, 64) * width + 48 * (height + width)
        whole[width] = cost * cdiv(tiles, problem.sms)
        if (splits := _splits(tiles, problem, problem.sms)) > 1:
            split[width] = cost * (1 / splits + 512 / problem.k)
    best = {width for costs in (whole, split) for width in heapq.nsmallest(4, costs, key=costs.__getitem__)}
    # Round widths store fastest, and they are all that some variants accept.
    usual = (128, 160, 192, 256) if strips * columns > 128 * problem.sms else (32, 64, 128)
    return best | {width for width in usual if width <= widest and width < 2 * max(columns, 65)}


def _splits(tiles: int, problem: Problem, sms: int) -> int:
    return min(sms // max(tiles, 1), problem.k // 256, _MOST_SPLITS)


def _clusters(
    tile: Config, problem: Problem, sides: tuple[tuple[int, int], ...]
) -> Iterator[tuple[int, int]]:
    """Those of these clusters that have tiles to share, and that can cut them evenly."""
    for down, across in sides:
        shares_b = problem.m > (down - 1) * tile.tile_m and tile.tile_n % (8 * down) == 0
        shares_a = problem.n > tile.tile_n and tile.tile_m >= 64 and tile.tile_m % (8 * across) == 0
        if (down == 1 or shares_b) and (across == 1 or shares_a):
            yield down, across


def _one_wave(tile: Config, problem: Problem, weights: int) -> Iterator[Config]:
    """All tiles run at once, so their order matters only in which of them are neighbours."""
    clusters = list(_clusters(tile, problem, ((1, 1), (2, 1), (1, 2), (4, 1), (2, 2), (1, 4))))
    if tile.tile_m > tile.tile_n and (2, 1) in clusters and (1, 2) in clusters:
        clusters.remove((1, 2))
    for down, across in clusters:
        rows, columns = cdiv(problem.m, tile.tile_m * down), cdiv(problem.n * weights, tile.tile_n * across)
        blocks = problem.batch * rows * down * columns * across
        # Neighbours should share the operand that their cluster does not, or else the larger one.
        along_rows = down > 1 or (across == 1 and tile.tile_m > tile.tile_n)
        config = _changed(tile, cluster_m=down, cluster_n=across, band=1 if along_rows else tile.band)
        sms = problem.sms if down * across <= 2 else int(problem.sms * WIDE_CLUSTER_SHARE)
        if blocks <= sms:
            yield config
        splits = _splits(blocks, problem, sms)
        if 1 < splits <= 8:
            yield _changed(config, splits=splits)
        if 1 < splits <= 3 and down * across <= 2:
            yield _changed(config, splits=2, cluster_k=2)
        if splits > 2:
            yield _changed(config, splits=splits, reduction="second_kernel")


def _many_waves(tile: Config, problem: Problem) -> Iterator[Config]:
    for down, across in _clusters(tile, problem, ((1, 1), (2, 1), (1, 2))):
        # Measured: a tall band of narrow clusters loses up to a tenth.
        band = 8 if down > 1 and tile.tile_n < 192 else tile.band
        persistent = _changed(tile, cluster_m=down, cluster_n=across, band=band, persistent=True)
        schedules = [persistent]
        if tile.tile_m * tile.tile_n > 128 * 208:
            schedules.append(_changed(persistent, defer_store=True))
        elif (tile.tile_n if tile.swap else tile.tile_m) in (64, 128, 192):
            schedules.append(_changed(persistent, schedule="pingpong", consumers=2))
        yield from schedules
        if problem.k >= 4096 and tile.tile_m * tile.tile_n >= 128 * 128:
            yield _changed(schedules[-1], stream_k=True)
