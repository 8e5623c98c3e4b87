"""How long a configuration of the mma.sync backbone takes.

The defaults were fitted to timings on an H100. The other cards' rates are round figures, never measured.
"""

from dataclasses import dataclass

from vibegemm.kernels.architectures import Architecture
from vibegemm.kernels.expressions import cdiv, evaluate
from vibegemm.kernels.family.mma_sync import MmaSyncLayout
from vibegemm.kernels.family.problem import Problem


@dataclass(frozen=True)
class Card:
    """An architecture's best-known card. Times are in cycles, and rates are of one SM in one cycle."""

    multiply_adds: float = 960
    megahertz: float = 1700
    l2_bytes: float = 42
    memory_bytes: float = 2.9e6
    """That reach the whole card in a microsecond."""
    piecemeal_bytes: float = 8
    """From rows that must be read an element at a time."""
    latency: float = 940
    barrier: float = 47
    exposed: float = 0.076
    """The share that shows of the costs that should hide behind the greatest."""
    crowding: float = 0.26
    """The same for computing and memory traffic."""
    stream_k: float = 1.12
    """How much slower its K loop is, whose bounds the compiler cannot keep in uniform registers."""
    staged_elements: float = 21
    meeting: float = 1700
    meeting_part: float = 270
    second_kernel: float = 10000
    launch: float = 1600


H100 = Card()
_CARDS = {
    "sm75": Card(512, 1200, 24, 0.25e6),
    "sm80": Card(1024, 1400, 28, 1.6e6),
    "sm86": Card(512, 1700, 20, 0.6e6),
    "sm89": Card(512, 2400, 18, 0.8e6),
}


def card_of(architecture: Architecture) -> Card:
    return _CARDS.get(architecture.name, H100)


def microseconds(layout: MmaSyncLayout, problem: Problem, card: Card | None = None) -> float:
    config, card = layout.config, card or card_of(problem.architecture)
    sides = {"a": problem.m, "b": problem.n}
    sizes = {
        each: each.value_bytes * problem.batch * problem.k * sides[each.tile] for each in layout.operands
    }
    memory = (sum(sizes.values()) + 2 * problem.batch * problem.m * problem.n) / card.memory_bytes
    compute, summing = (cycles / card.megahertz for cycles in _cycles(layout, problem, card))
    passes: list[float] = [evaluate(size, problem.values) for size in layout.extension.passes]
    passes += [2 * size for each, size in sizes.items() if each.is_copied]
    launch = card.launch / card.megahertz + (not config.dependent_launch)
    return (
        (1 + len(passes)) * launch
        + sum(passes) / card.memory_bytes
        + max(compute, memory)
        + card.crowding * min(compute, memory)
        + summing
    )


def _cycles(layout: MmaSyncLayout, problem: Problem, card: Card) -> tuple[float, float]:
    """Of the busiest SM's tiles, and of adding up the parts of K afterwards."""
    config, extension = layout.config, layout.extension
    tiles_m, tiles_n = cdiv(problem.m, config.tile_m), cdiv(problem.n, layout.tile_columns)
    k_blocks = cdiv(problem.k, config.tile_k)
    parts = max(1, min(config.splits, k_blocks))
    units, workers = problem.batch * tiles_m * tiles_n * parts, problem.sms * config.blocks_per_sm
    partial = layout.partial_bytes / card.l2_bytes
    element = (1 if config.store == "staged" else 2) / card.staged_elements
    element += extension.instructions / 100 + extension.element_bytes / card.l2_bytes
    store = partial if parts > 1 else config.tile_m * layout.tile_columns * element

    def wave(blocks: int, length: float) -> float:
        return card.latency + store + length * _k_block(layout, problem, card, blocks) if blocks else 0

    waves, left_over = divmod(units, workers)
    cycles = waves * wave(config.blocks_per_sm, cdiv(k_blocks, parts))
    if config.stream_k and left_over:
        share = max(left_over * k_blocks / workers, layout.least_share)
        parts = int(k_blocks / share) + 2
        cycles += wave(config.blocks_per_sm, share) + card.latency + 2 * partial
    else:
        cycles += wave(cdiv(left_over, problem.sms), cdiv(k_blocks, parts))
    if config.band == 1 and tiles_m > 1 and waves:
        cycles *= 1.05
    if layout.sums_apart:
        return cycles, card.second_kernel + units * partial / problem.sms
    return cycles, (card.meeting + parts * (card.meeting_part + partial)) * layout.sums_in_place


def _k_block(layout: MmaSyncLayout, problem: Problem, card: Card, blocks: int) -> float:
    """The cycles in which each of the `blocks` on an SM sums one K block."""
    config = layout.config
    busy_schedulers = min(1, layout.tile_warps * blocks / 4)
    multiply = config.tile_m * config.tile_n * 16 * layout.steps / card.multiply_adds / busy_schedulers
    a_bytes, b_bytes = map(layout.row_bytes, layout.operands[:2])
    read = layout.tile_warps * (16 * layout.fragments * a_bytes + layout.fragment_columns * b_bytes)
    conflicts = 1 if config.swizzle else min(8, a_bytes // 16)
    shared = (read * conflicts * (1 if config.ldmatrix else 2) + layout.stage_bytes) / 128
    fetch = 0.0
    for operand in layout.operands:
        extent = min(operand.extent, problem.m if operand.tile == "a" else problem.n)
        is_piecemeal = operand.matrix.name in problem.misaligned
        fetch += (
            extent * layout.row_bytes(operand) / (card.piecemeal_bytes if is_piecemeal else card.l2_bytes)
        )
    slowest = max(multiply, shared, fetch)
    exposed = card.exposed * (multiply + shared + fetch - slowest) * (1 if config.overlap_mma else 2)
    busy = blocks * (slowest + exposed) + card.barrier
    waiting = busy + card.latency if layout.stages == 1 else max(busy, card.latency / (layout.stages - 1))
    return waiting * (1.3 if config.load == "threads" else 1) * (card.stream_k if config.stream_k else 1)
