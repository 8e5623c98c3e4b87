"""How long a configuration of the Hopper backbone takes.

A K block costs the slowest of five things that overlap: the tensor cores, shared memory, the SM's port,
L2, and the latency that the pipeline fails to cover. The whole kernel is then held to the memory's rate.
"""

import math
from dataclasses import dataclass

from vibegemm.kernels.expressions import cdiv, evaluate
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.layout import Operand
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.family.wgmma import WgmmaLayout


@dataclass(frozen=True)
class Rates:
    """Microseconds, or bytes a microsecond, fitted to an H100 as a whole: none is a hardware limit."""

    launch: float = 1.3
    late_launch: float = 0.519
    """What a launch loses without dependent launch."""
    cluster_launch: float = 0.203
    tensor_cycle: float = 0.000528
    throttle: float = 0.263
    """How much slower the clock is when every tensor core is busy."""
    wgmma_overhead: float = 4.24
    """In columns of its width."""
    shared_cycle: float = 0.000649
    issue: float = 0.0589
    """Of a K block's barriers and waits."""
    chain: float = 0.0081
    """Of one wgmma that must follow another on the same sums."""
    drain: float = 0.0794
    """Of waiting for a K block's MMAs to end."""
    port: float = 130e3
    l2: float = 8.24e6
    multicast: float = 0.517
    """The share of the port's time that a multicast row takes."""
    lockstep: float = 0.0315
    """The share that a K block loses to keeping step with its cluster. Later waves lose less."""
    neighbours: float = 13.1
    """How many consecutive workers run so close together that their requests to L2 can merge."""
    merging: float = 0.738
    """The share of their repeated requests that do."""
    drift: float = 912
    """The K blocks after which workers are so far out of step that half as many merge."""
    exchange: float = 0.478
    """Of trading a tile's part of its rows' reductions."""
    coupling: float = 1.69
    """What that adds between tiles when a cluster's blocks hold each other up."""
    split_rows: float = 1.03
    """What a row that misses a 128-byte line costs beyond one that starts on it."""
    latency: float = 0.0624
    memory_latency: float = 0.463
    """What a block's first reader waits beyond that."""
    memory: float = 3.48e6
    memory_port: float = 57.4e3
    """What one SM can draw from memory."""
    straggling: float = 0.954
    """How much of its wait for its own port a sparse last wave shows."""
    short_rows: float = 0.0445
    """The share that memory loses when a K block takes only one line of each row of weights."""
    link: float = 2.43e6
    """Between the two halves of L2."""
    reread: float = 0.66
    """The share of each wave's operands that L2 no longer holds."""
    tma_store: float = 38.8e3
    staged_store: float = 34.5e3
    direct_store: float = 12.8e3
    instruction: float = 0.00000845
    """Of one thread's, in an epilogue."""
    tile: float = 0.248
    pack: float = 68.2e3
    """Results that a warpgroup rounds and stages in a microsecond."""
    narrow_store: float = 1.14
    """How much slower a store is whose boxes are not whole 128-byte lines."""
    split_sectors: float = 1.54
    """And one whose rows do not end on a sector of 32 bytes."""
    deferred: float = 0.414
    """The share of a deferred store that still shows."""
    shadow: float = 0.23
    """The share of a ping-pong store that still shows."""
    meeting: float = 1.14
    meeting_part: float = 0.0107
    meeting_port: float = 59.1e3
    cluster_meeting: float = 0.739
    cluster_port: float = 77.8e3
    scattered: float = 1.3
    """How much slower stream-K's blocks are, as they share no operands."""
    second_kernel: float = 0.923
    partials: float = 1.63e6
    overlap: float = 3.39
    softness: float = 5.46
    """The orders of the norms that stand for the slowest of overlapping costs: a kernel's and a K block's."""


H100 = Rates()


@dataclass(frozen=True)
class _Spread:
    """How a problem's tiles fall on the card. A worker is a cluster, and a unit one part of its tile."""

    tiles_m: int
    tiles_n: int
    units: int
    workers: int
    waves: int
    busy: int
    """The blocks that run at once."""


def _spread(layout: WgmmaLayout, problem: Problem, parts: int) -> _Spread:
    config = layout.config
    tiles_m = cdiv(problem.m, config.tile_m * config.cluster_m)
    tiles_n = cdiv(problem.n, layout.tile_columns * config.cluster_n)
    units = problem.batch * tiles_m * tiles_n * parts
    workers = max(1, evaluate(layout.resident, problem.values) // config.blocks_per_sm)
    if config.fuse_rows:
        workers = max(1, workers // (tiles_n * parts)) * tiles_n * parts
    waves = max(1, cdiv(units, workers))
    busy = max(1, (workers if config.stream_k else cdiv(units, waves)) * layout.cluster)
    return _Spread(tiles_m, tiles_n, units, workers, waves, busy)


def microseconds(layout: WgmmaLayout, problem: Problem, rates: Rates = H100, pace: float = 0) -> float:
    """`pace` is the least time that a K block takes consumers which do more than multiply."""
    config, extension = layout.config, layout.extension
    k_blocks = cdiv(problem.k, config.tile_k)
    parts = max(1, min(config.splits, k_blocks))
    spread = _spread(layout, problem, parts)
    units, workers, waves = spread.units, spread.workers, spread.waves

    block = _k_block(layout, problem, rates, spread, pace)
    loop = cdiv(k_blocks, parts) * block
    stores, arithmetic = _epilogue(layout, problem, rates)
    store = stores + arithmetic
    if config.schedule == "pingpong":
        between = max(store - loop, 0) / 2 + rates.shadow * stores
    else:
        between = rates.tile + arithmetic + stores * (rates.deferred if config.defer_store else 1)
    between += rates.coupling * (config.fuse_rows and layout.cluster > 1)
    if layout.specialised and not config.persistent:
        between += rates.launch
    compute = waves * loop + (waves - 1) * between
    ending = store
    if config.stream_k and units % workers:
        share = max(units % workers * k_blocks / workers, layout.least_share)
        parts = 1 + math.ceil(k_blocks / share)
        compute += share * block * rates.scattered - loop

    rows = min(config.tile_m, problem.m)
    partial_bytes = 4 * config.tile_n * (config.tile_m if config.swap else cdiv(rows, 16) * 16)
    if layout.sums_apart:
        ending = rates.second_kernel + units * layout.cluster * partial_bytes / rates.partials
    elif config.cluster_k > 1:
        ending += rates.cluster_meeting + partial_bytes / rates.cluster_port
    elif layout.sums_in_place and parts > 1:
        ending += rates.meeting + parts * (rates.meeting_part + partial_bytes / rates.meeting_port)

    memory = _memory(layout, problem, rates, spread)
    # A line crosses to L2's other half unless all its readers are on its own side.
    readers = {"a": spread.tiles_n, "b": spread.tiles_m}
    crossing = sum(_bytes(each, problem) * (1 - 0.5 ** readers[each.tile]) for each in layout.operands)
    passes: list[float] = [evaluate(size, problem.values) for size in extension.passes]
    passes += [2 * _bytes(each, problem) for each in layout.operands if each.is_copied]
    launch = rates.launch + rates.late_launch * (not config.dependent_launch)
    return (
        launch * (1 + len(passes))
        + sum(passes) / rates.memory
        + rates.cluster_launch * (layout.launched_cluster > 1)
        + _slowest(rates.overlap, compute, memory, crossing / rates.link)
        + ending
    )


def _slowest(order: float, *costs: float) -> float:
    return math.pow(sum(cost**order for cost in costs), 1 / order)


def _bytes(operand: Operand, problem: Problem) -> float:
    batches = problem.batch if operand.source.batch_stride else 1
    return operand.value_bytes * batches * problem.k * (problem.m if operand.tile == "a" else problem.n)


def _k_block(layout: WgmmaLayout, problem: Problem, rates: Rates, spread: _Spread, pace: float) -> float:
    config, width = layout.config, layout.fragment_columns
    busy, waves = spread.busy, spread.waves
    instructions = layout.fragments * layout.tile_warps / 4 * layout.steps
    multiply = instructions * (width + rates.wgmma_overhead) / 2 * rates.tensor_cycle
    shared = instructions * (64 + width) / 4 * rates.shared_cycle
    received = requested = 0.0
    distinct = _distinct(config, rates, spread)
    merging = rates.merging / (1 + waves * problem.k / (config.tile_k * config.splits * rates.drift))
    for operand in layout.operands:
        row = problem.k if operand.k_major else problem.m if operand.tile == "a" else problem.n
        misses = 0 if operand.matrix.is_workspace else 1 - math.gcd(int(row * operand.value_bytes), 64) / 64
        rows = min(operand.extent, problem.m if operand.tile == "a" else problem.n)
        size = rows * layout.row_bytes(operand) * (1 + rates.split_rows * misses)
        if operand.sharers > 1:
            received += size * rates.multicast
            requested += size / operand.sharers
        else:
            received += size
            requested += size * (1 - merging * (1 - distinct[operand.tile]))
    fetch = _slowest(rates.softness, received / rates.port, requested * busy / rates.l2)
    multiply *= 1 + rates.throttle * busy / problem.sms
    math_time = max(multiply, shared) + rates.drain * (not config.overlap_mma) / (layout.tile_warps / 4) ** 2
    if pace:
        math_time = _slowest(rates.softness, max(multiply, shared), pace)
    if config.load == "threads":
        return (math_time + 2 * fetch + rates.latency) * (0.95 if config.swizzle else 1)
    # Without a pipeline, the latency is covered only by the other blocks on the SM.
    in_flight = layout.stages - config.overlap_mma
    if waves > 1 and not layout.specialised:
        in_flight *= min(
            4,
            layout.shared_limit // layout.shared_bytes,
            max(1, 512 // (layout.threads // 128 * (layout.accumulators + 28))),
        )
    fresh = (
        max(config.tile_m / max(problem.m, config.tile_m), config.tile_n / max(problem.n, config.tile_n))
        ** 0.5
    )
    round_trip = (rates.latency + rates.memory_latency * fresh + math_time + fetch) / in_flight
    slowest = _slowest(rates.softness, math_time, fetch, round_trip, rates.issue + rates.chain * layout.steps)
    return slowest * (1 + rates.lockstep * (layout.cluster > 1) / waves) * (1 if layout.specialised else 1.15)


def _distinct(config: Config, rates: Rates, spread: _Spread) -> dict[str, float]:
    """Of the tiles of each operand that neighbouring workers ask for, the share that differ."""
    workers = max(1, rates.neighbours / config.splits)
    if config.band > 1:
        rows = min(cdiv(config.band, config.cluster_m), spread.tiles_m)
        return {"a": min(1, rows / workers), "b": 1 / min(rows, workers)}
    return {"a": 1 / min(spread.tiles_n, workers), "b": min(1, spread.tiles_n / workers)}


def _epilogue(layout: WgmmaLayout, problem: Problem, rates: Rates) -> tuple[float, float]:
    """What one tile's takes to move its data, and what it spends on a variant's own work."""
    config, extension = layout.config, layout.extension
    elements = min(config.tile_m, problem.m) * layout.tile_columns
    rate = {"tma": rates.tma_store, "staged": rates.staged_store, "direct": rates.direct_store}[config.store]
    rate /= rates.narrow_store if config.store == "tma" and layout.chunk_swizzle < 64 else 1
    rate /= rates.split_sectors if layout.tile_columns % 16 else 1
    arithmetic = extension.instructions * rates.instruction * config.tile_m * layout.tile_columns
    warps = min(layout.tile_warps, layout.storing_warps)
    exchange = rates.exchange * config.fuse_rows
    moved = elements * (2 / rate + extension.element_bytes / rates.tma_store)
    packing = elements / rates.pack / max(1, warps / 4)
    return moved, packing + arithmetic * max(1, 6 / warps) + exchange


def _memory(layout: WgmmaLayout, problem: Problem, rates: Rates, spread: _Spread) -> float:
    """How long the traffic takes, through the bus and through the ports of the SMs that draw it."""
    units, busy, waves = spread.units, spread.busy, spread.waves
    traffic = _traffic(layout, problem, rates, busy, waves)
    time = _slowest(rates.overlap, traffic / rates.memory, traffic / rates.memory_port / busy)
    if waves > 1 and not layout.config.stream_k:
        last = (units - (waves - 1) * spread.workers) * layout.cluster
        starved = max(0, 1 / rates.memory_port - last / rates.memory)
        time += rates.straggling * starved * traffic / (units * layout.cluster)
    return time * (1 + rates.short_rows * (layout.row_bytes(layout.operands[1]) <= 128))


def _traffic(layout: WgmmaLayout, problem: Problem, rates: Rates, busy: int, waves: int) -> float:
    """The bytes that cross the memory bus."""
    config = layout.config
    operands = sum(_bytes(each, problem) for each in layout.operands)
    tiles_m, tiles_n = cdiv(problem.m, config.tile_m), cdiv(problem.n, layout.tile_columns)
    rows = min(tiles_m, max(config.band, config.cluster_m, cdiv(busy, max(tiles_n, 1))))
    a, b = (each.value_bytes * problem.k for each in layout.operands[:2])
    wave = a * rows * config.tile_m + b * min(tiles_n, cdiv(busy, max(rows, 1))) * config.tile_n
    again = max(0, waves * wave / config.splits - operands) * min(1, operands / 50e6) ** 2
    return operands + rates.reread * again + 2 * problem.batch * problem.m * problem.n
