"""How long the passes of a spec take.

Only the device knows the groups' sizes, so they are taken to scatter about their mean. A tile costs the
slower of its MMAs and its loads, and then its epilogue. A pass is held to the memory's rate, and ends on
a ragged wave.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

from vibegemm.kernels.cost.ampere import card_of
from vibegemm.kernels.experts.layouts import AmpereEngine, Engine, HopperEngine, tallies
from vibegemm.kernels.experts.passes import Pass
from vibegemm.kernels.expressions import cdiv, evaluate
from vibegemm.kernels.family.problem import Problem

_DEVIATIONS = tuple(NormalDist().inv_cdf((index + 0.5) / 16) for index in range(16))


@dataclass(frozen=True)
class Rates:
    """Microseconds, or bytes a microsecond."""

    launch: float = 2.0
    sort: float = 3.0
    tally: float = 0.002
    """Of each slot, where blocks sort for themselves."""
    tensor_cycle: float = 0.00066
    port: float = 90e3
    latency: float = 1.2
    memory: float = 3.0e6
    store: float = 50e3
    tile: float = 0.3
    crowding: float = 0.25
    """The share that shows of the lesser of computing and memory traffic."""
    tail: float = 0.5
    """The share of a tile by which the last block ends after the average one."""


H100 = Rates()


def busy_groups(rows: int, groups: int, top: int = 1) -> float:
    """How many groups have rows, if each `top` rows go to different ones at random."""
    top = min(top, groups)
    return float(groups * (1 - (1 - top / groups) ** (rows / top)))


def microseconds(layout: Engine, problem: Problem, groups: int, rates: Rates = H100) -> float:
    config, rows, top = layout.config, problem.m, problem.values.get("top")
    busy = busy_groups(rows, groups, top or 1)
    total = sum(_pass(layout, each, problem, busy, rates) for each in layout.passes)
    if top:
        slices = cdiv(problem.values["i"], layout.passes[0].tile_columns(config.tile_n))
        terms = rows * problem.k * (4 * slices if config.on_chip else 2)
        total += rates.tally * rows if tallies(config) else rates.sort
        total += rates.launch + 2 * terms / rates.memory
    return total


def _pass(layout: Engine, product: Pass, problem: Problem, busy: float, rates: Rates) -> float:
    config, card, rows = layout.config, card_of(problem.architecture), problem.m
    n, k = (evaluate(size, problem.values) for size in (product.columns, product.a.columns))
    if not isinstance(layout, (HopperEngine, AmpereEngine)):
        return 5 + k / 20 + rows * n * k * (1 + product.gated) / 0.2e6
    mean = rows / busy
    spread = math.sqrt(max(mean - 1, 0) + (0.3 * mean) ** 2)
    sizes = [max(1.0, mean + spread * each) for each in _DEVIATIONS]
    parts = sum(
        math.ceil(each / config.tile_m / config.cluster_m) * config.cluster_m for each in sizes
    ) / len(sizes)
    width = sum(math.ceil(each / 16) * 16 for each in sizes) / len(sizes) / parts
    columns, element = product.tile_columns(config.tile_n), product.a.dtype.size
    tiles = busy * parts * cdiv(n, columns)
    depth = cdiv(k, config.tile_k) * config.tile_k * element * (1 + columns / config.tile_n * config.on_chip)
    loaded = (config.tile_n + width) * depth
    if isinstance(layout, HopperEngine):
        mma = config.tile_n * (max(width, 32) + config.tile_m / 64) * depth / 4096 * rates.tensor_cycle
        in_flight = (layout.stages - config.overlap_mma) * (config.tile_n + width) * config.tile_k * element
        loads, memory_rate = loaded / min(rates.port, in_flight / rates.latency), rates.memory
    else:
        mma = config.tile_n * config.tile_m * depth / 2 / card.multiply_adds / card.megahertz
        port = card.piecemeal_bytes if config.load == "threads" else card.l2_bytes
        loads, memory_rate = loaded / port / card.megahertz + 0.2 * mma, card.memory_bytes * 0.9
    tile = max(mma, loads) + 0.1 * min(mma, loads) + rates.tile + 2 * columns * width / rates.store
    waves = tiles / problem.sms
    computing = tile * max(waves, 1)
    traffic = busy * cdiv(n, columns) * config.tile_n * depth + rows * (
        2 * n + k * element * (not product.gathers)
    )
    memory = traffic / memory_rate
    tail = rates.tail * tile * (waves > 1)
    return (
        rates.launch
        + max(computing, memory)
        + rates.crowding * min(computing, memory) ** 2 / max(computing, memory)
        + tail
    )
