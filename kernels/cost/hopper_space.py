"""The part of the Hopper backbone's space in which winners are found."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from vibegemm.kernels.expressions import cdiv
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.extension import product_of
from vibegemm.kernels.family.feasibility import obstacle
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
_WIDTHS = (16, 24, 32, 40, 48, 56, *range(64, 257, 16))
_MOST_SPLITS = 64
_BAND_ROWS = 2048
"""A wave of tiles is about square, and so reads the least, when a band has this many rows."""


@cache
def _changed(config: Config, **recipe: Any) -> Config:
    return config.apply(recipe)


def space(problem: Problem) -> Iterator[Config]:
    product = product_of(problem.spec)
    stores = ("staged" if product.output.name in problem.misaligned else "tma", "direct")
    for base in _repackings(product, problem):
        for tile, tiles in _tiles(base, problem, len(product.weights)):
            for config in _schedules(tile, tiles, problem):
                fused = _changed(config, fuse_rows=True, band=1)
                for form in (config,) if problem.spec.core.is_plain else (config, fused):
                    # The best way of storing that the variant and the tile's width allow.
                    forms = (_changed(form, store=store) for store in stores[form.tile_m < 48 :])
                    if stored := next((each for each in forms if not obstacle(each, problem)), None):
                        yield stored


def _repackings(product: Product, problem: Problem) -> Iterator[Config]:
    a, b = (any(each.name in problem.misaligned for each in side) for side in ([product.a], product.weights))
    choices = ["both" if a and b else "a" if a else "b" if b else None]
    if problem.k % 32 and min(problem.m, problem.n) >= 512:
        # Rows that miss 128-byte lines load slowly enough that a copy can pay.
        choices += ["both", "a" if problem.m <= problem.n else "b"]
    for choice in dict.fromkeys(choices):
        yield _changed(_BASE, repack=True, repacked=choice) if choice else _BASE


def _tiles(base: Config, problem: Problem, weights: int) -> Iterator[tuple[Config, int]]:
    """Tiles, each with the number of them that the output has."""
    covering = cdiv(problem.m, 16) * 16
    heights = [height for height in (64, 128, 192, 256) if height < problem.m + 64 or height == 64]
    for tile_m in [covering] * (covering < 64) + heights:
        for tile_n in _WIDTHS:
            tiles = problem.batch * cdiv(problem.m, tile_m) * cdiv(problem.n * weights, tile_n)
            is_small = tile_m * tile_n < 128 * 96 and problem.m > tile_m
            if tile_n >= max(2 * problem.n * weights, 129) or (is_small and tiles > 3 * problem.sms):
                continue
            consumers = 3 if tile_m == 192 else 1 + (tile_m > 64)
            tile_k = 256 if tile_m + tile_n <= 64 else 128 if tile_m + tile_n <= 128 else 64
            tile_k = min(tile_k, 128 if problem.k < 1024 else 256) if problem.k > 256 else 64
            band = _BAND_ROWS // max(tile_m, 128) if problem.m > 128 else 1
            tile = _changed(base, tile_m=tile_m, tile_n=tile_n, tile_k=tile_k, consumers=consumers, band=band)
            yield tile, tiles


def _schedules(tile: Config, tiles: int, problem: Problem) -> Iterator[Config]:
    """The ways of spreading one kind of tile over the card."""
    clusters = [tile]
    if problem.m > tile.tile_m and tile.tile_n >= 64:
        clusters.append(_changed(tile, cluster_m=2))
    if problem.n > tile.tile_n and tile.tile_m >= 128:
        clusters.append(_changed(tile, cluster_n=2))
    for config in clusters:
        if tiles <= problem.sms:
            yield config
            splits = min(problem.sms // max(tiles, 1), problem.k // 256, _MOST_SPLITS)
            if 1 < splits <= 8:
                yield _changed(config, splits=splits)
            if splits > 2:
                yield _changed(config, splits=splits, reduction="second_kernel")
            continue
        persistent = _changed(config, persistent=True)
        schedules = [persistent]
        if config.tile_m * config.tile_n > 128 * 192:
            schedules.append(_changed(persistent, defer_store=True))
        if config.tile_m in (64, 128):
            schedules.append(_changed(persistent, schedule="pingpong", consumers=2))
        yield from schedules
        if problem.k >= 2048 and config.tile_n in (128, 256):
            yield _changed(schedules[-1], stream_k=True)
