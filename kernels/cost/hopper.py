"""The part of the Hopper backbone's space in which winners are found."""

from collections.abc import Iterator
from dataclasses import replace

from vibegemm.kernels.expressions import cdiv
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.extension import InfeasibleError, product_of
from vibegemm.kernels.family.problem import Problem

_BASE = Config(
    mma="wgmma",
    load="tma",
    swizzle=True,
    stages=0,
    schedule="cooperative",
    overlap_mma=True,
    dependent_launch=True,
)


def space(problem: Problem) -> Iterator[Config]:
    try:
        product = product_of(problem.spec)
    except InfeasibleError:
        return
    repack = any(each.name in problem.misaligned for each in (product.a, *product.weights))
    store = "staged" if product.output.name in problem.misaligned else "tma"
    base = replace(_BASE, repack=repack)
    for tile_m in (16, 32, 64, 128, 256):
        for tile_n in range(32, 257, 16):
            config = replace(base, tile_m=tile_m, tile_n=tile_n, consumers=1 + (tile_m > 64))
            tiles = problem.batch * cdiv(problem.m, tile_m) * cdiv(problem.n, tile_n)
            yield config
            if (splits := min(problem.sms // tiles, 64)) > 1:
                yield replace(config, splits=splits)
                yield replace(config, splits=splits, reduction="second_kernel")
            if tile_m >= 128:
                config = config.apply({"persistent": True, "band": 16, "store": store})
                for each in (config, replace(config, cluster_m=2)):
                    yield each
                    yield replace(each, defer_store=True)
                    yield replace(each, schedule="pingpong")
