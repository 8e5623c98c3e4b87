"""The mma.sync backbone: the part of its space in which winners are found, and how long each takes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from vibegemm.kernels.expressions import cdiv
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.feasibility import lay_out
from vibegemm.kernels.family.mma_sync import MmaSyncLayout
from vibegemm.kernels.family.problem import Problem


@dataclass(frozen=True)
class _Card:
    """Round figures for an architecture's best-known card. Only the H100's were fitted to measurements."""

    multiply_adds: int
    """That mma.sync does on one SM in a cycle."""
    megahertz: int
    l2_bytes: int
    """That reach one SM in a cycle."""
    memory_bytes: float
    """That reach the whole card in a microsecond."""


_H100 = _Card(1350, 1700, 36, 2.8e6)
_CARDS = {
    "sm75": _Card(512, 1200, 24, 0.25e6),
    "sm80": _Card(1024, 1400, 28, 1.6e6),
    "sm86": _Card(512, 1700, 20, 0.6e6),
    "sm89": _Card(512, 2400, 18, 0.8e6),
    "sm90": _H100,
    "sm90a": _H100,
}
_LATENCY = 900
"""Cycles from asking global memory to having the answer, under load."""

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
    capability = problem.architecture.capability
    base = Config(
        mma="mma_sync",
        load="cp_async" if capability >= (8, 0) else "threads",
        ldmatrix=True,
        swizzle=True,
        overlap_mma=True,
        stages=0,
        dependent_launch=capability >= (9, 0),
        repack=bool(problem.misaligned & set(problem.spec.inputs)),
    )
    for tile_m, tile_n, warps_m, warps_n, blocks in _TILES:
        if tile_m >= 2 * max(problem.m, 32):
            continue
        for tile_k in (32, 64) if tile_m > 32 else (64, 128):
            tiled = replace(
                base, tile_m=tile_m, tile_n=tile_n, tile_k=tile_k, warps_m=warps_m, warps_n=warps_n
            )
            tiled = replace(tiled, blocks_per_sm=blocks, band=8 if problem.m > tile_m else 1)
            yield from _schedules(tiled, problem)


def _schedules(tiled: Config, problem: Problem) -> Iterator[Config]:
    """The ways of spreading one kind of tile over the card."""
    layout = lay_out(tiled, problem.spec, problem.architecture)
    if isinstance(layout, str):
        return
    tiles = problem.batch * cdiv(problem.m, tiled.tile_m) * cdiv(problem.n, layout.tile_columns)
    stored = replace(tiled, store="staged") if tiled.tile_m > 32 else tiled
    if isinstance(lay_out(stored, problem.spec, problem.architecture), str):
        stored = tiled
    yield stored
    yield replace(stored, persistent=True, stream_k=True)
    for workers in {problem.sms, problem.sms * tiled.blocks_per_sm}:
        if (splits := min(workers // tiles, problem.k // 128, 64)) > 1:
            yield replace(stored, splits=splits)
            yield replace(tiled, splits=splits, reduction="second_kernel")


def _block_cycles(layout: MmaSyncLayout, problem: Problem, card: _Card, blocks: int) -> float:
    """For each of the `blocks` on an SM to sum one K block."""
    config = layout.config
    busy_schedulers = min(1, layout.tile_warps * blocks / 4)
    multiply = config.tile_m * config.tile_n * config.tile_k / card.multiply_adds / busy_schedulers
    read = layout.tile_warps * (16 * layout.fragments + layout.fragment_columns) * config.tile_k * 2
    conflicts = 1 if config.swizzle else min(8, config.tile_k // 8)
    shared = (read * conflicts * (1 if config.ldmatrix else 1.5) + layout.stage_bytes) / 128
    fetch = (min(config.tile_m, problem.m) + config.tile_n) * config.tile_k * 2 / card.l2_bytes
    limits = multiply, shared, fetch
    exposed = (0.12 if config.overlap_mma else 0.25) * (sum(limits) - max(limits))
    busy = blocks * (max(limits) + exposed) + 60
    if layout.stages == 1:
        return busy + _LATENCY
    return max(busy, _LATENCY / (layout.stages - 1)) * (1.15 if config.load == "threads" else 1)


def microseconds(layout: MmaSyncLayout, problem: Problem) -> float:
    """On the best-known card of the problem's architecture."""
    config, card = layout.config, _CARDS[problem.architecture.name]
    tiles_m, tiles_n = cdiv(problem.m, config.tile_m), cdiv(problem.n, layout.tile_columns)
    k_blocks = cdiv(problem.k, config.tile_k)
    parts = max(1, min(config.splits, k_blocks))
    units = problem.batch * tiles_m * tiles_n * parts
    store = config.tile_m * layout.tile_columns / (12 if config.store == "staged" else 6)
    if parts > 1:
        store = layout.partial_bytes / card.l2_bytes

    def wave(blocks: int, length: float) -> float:
        return _LATENCY + store + length * _block_cycles(layout, problem, card, blocks) if blocks else 0

    waves, left_over = divmod(units, problem.sms * config.blocks_per_sm)
    cycles = waves * wave(config.blocks_per_sm, cdiv(k_blocks, parts))
    if config.stream_k and left_over:
        share = max(left_over * k_blocks / (problem.sms * config.blocks_per_sm), layout.least_share)
        parts = int(k_blocks / share) + 2
        cycles += wave(config.blocks_per_sm, share) + _LATENCY + 2 * layout.partial_bytes / card.l2_bytes
    else:
        cycles += wave(cdiv(left_over, problem.sms), cdiv(k_blocks, parts))
    summing = 0.0
    if layout.sums_apart:
        summing = 2.5 + units * layout.partial_bytes / (card.l2_bytes * problem.sms * card.megahertz)
    elif layout.sums_in_place:
        summing = (2 * _LATENCY + parts * (200 + layout.partial_bytes / card.l2_bytes)) / card.megahertz

    operand_bytes = 2 * problem.batch * problem.k * (problem.m + problem.n * len(layout.product.weights))
    memory = (operand_bytes + 2 * problem.batch * problem.m * problem.n) / card.memory_bytes
    compute = cycles / card.megahertz * (1.05 if config.band == 1 and tiles_m > 1 and waves else 1)
    repack = config.repack * (3 + 2 * operand_bytes / card.memory_bytes)
    launch = 1.5 if config.dependent_launch else 2.5
    return launch + repack + max(compute, memory) + 0.1 * min(compute, memory) + summing
