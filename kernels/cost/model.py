"""How long a configuration is likely to take. The figure ranks configurations; it is never a result."""

import math

from vibegemm.kernels.expressions import cdiv, evaluate
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.feasibility import lay_out, obstacle
from vibegemm.kernels.family.layout import TiledLayout
from vibegemm.kernels.family.problem import Problem


def estimate(config: Config, problem: Problem) -> float:
    """Microseconds on an H100, or infinity for a configuration that cannot serve the problem."""
    if obstacle(config, problem):
        return math.inf
    layout = lay_out(config, problem.spec, problem.architecture)
    work = 2 * problem.batch * problem.m * problem.n * problem.k
    if not isinstance(layout, TiledLayout):
        return 3 + work / 1e6
    tiles = problem.batch * cdiv(problem.m, config.tile_m * config.cluster_m)
    tiles *= cdiv(problem.n, layout.tile_columns * config.cluster_n)
    k_blocks = cdiv(problem.k, config.tile_k)
    parts = min(config.splits, k_blocks)
    workers = max(1, evaluate(layout.resident, problem.values) // config.blocks_per_sm)
    waves = tiles * parts / workers if config.stream_k else cdiv(tiles * parts, workers)
    multiply = max(config.tile_m, 8 if config.swap else 64) * config.tile_n * config.tile_k / 2048
    fetch = (config.tile_m / config.cluster_n + config.tile_n / config.cluster_m) * config.tile_k / 20
    block = max(multiply, fetch) + 0.1 * min(multiply, fetch)
    block *= (1 if config.swizzle else 2) * (1 if config.load != "threads" else 2)
    block *= (1 if layout.stages > 2 else 1.2) * (1 if config.schedule != "uniform" else 1.1)
    block *= (1 if config.overlap_mma else 1.03) * (1 if config.band > 1 or waves <= 1 else 1.03)
    store = config.tile_m * config.tile_n / (32 if config.store == "tma" else 8)
    store *= 0.3 if config.schedule == "pingpong" or config.defer_store else 1
    tile = cdiv(k_blocks, parts) * block + store + (0 if config.persistent else 1500)
    memory = 2 * problem.batch * problem.k * (problem.m + problem.n * len(layout.product.weights)) / 3e6
    summing = (2 + parts * layout.partial_bytes / 1e5) * layout.sums_in_place + 3 * layout.sums_apart
    summing += 4 * config.stream_k
    fixed = (2 if config.dependent_launch else 3) + summing + config.repack * (3 + 2 * memory)
    return fixed + max(waves * tile / 1600, memory) + 0.05 * min(waves * tile / 1600, memory)
