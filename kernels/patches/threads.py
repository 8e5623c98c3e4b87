"""What one thread of a backbone holds in its epilogue, and how it best loads what it needs there."""

from collections.abc import Sequence
from dataclasses import dataclass

from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.layout import Layout, TiledLayout
from vibegemm.kernels.family.mma_sync import MmaSyncLayout
from vibegemm.kernels.family.wgmma import WgmmaLayout
from vibegemm.kernels.patches.epilogue import Load
from vibegemm.kernels.quantised.layouts import PromotingLayout

_WORKING_REGISTERS = 36
"""What a wgmma consumer needs beside its sums and its early loads."""


def has_fragments(config: Config) -> bool:
    """Whether the epilogue sees tensor-core fragments, and not a few sums of one row."""
    return config.mma != "scalar" and config.reduction == "last_block"


def warp_columns(config: Config, weights: int) -> int:
    """Of the output, that one warp finishes."""
    return config.tile_n // weights // (config.warps_n if config.mma == "mma_sync" else 1)


def own_elements(layout: Layout) -> tuple[int, int]:
    """The rows and the columns of the output that one thread finishes."""
    if not isinstance(layout, TiledLayout):
        return 1, 1
    if layout.sums_apart:
        return 1, 4
    across, along = 2 * layout.fragments, layout.result_columns // 4
    return (along, across) if layout.config.swap else (across, along)


@dataclass(frozen=True)
class Fetch:
    """How a thread brings in a `Load`."""

    load: Load
    rows: int
    columns: int
    """How many of its own rows and columns read distinct elements."""
    paired: bool
    step: int
    """The columns that one load serves."""
    early: bool
    """Whether it loads before the K loop, which hides the latency and costs registers."""
    wide: bool
    """Whether it loads early, 16 bytes at a time, and trades with its neighbours afterwards."""


def needs_alignment(load: Load, config: Config) -> bool:
    """A TMA store already asks for aligned rows, so asking it of the inputs too excludes few shapes."""
    return config.store == "tma" and (load.can_pair or load.can_widen)


def fetches(loads: Sequence[Load], layout: Layout, interleaved: bool) -> list[Fetch]:
    """Loads are early while registers last, beginning with those that differ by row and so miss L1."""
    rows, columns = own_elements(layout)
    room = _spare_registers(layout)
    found = {}
    for load in sorted(loads, key=lambda load: not load.by_row):
        is_aligned, own_rows = needs_alignment(load, layout.config), rows if load.by_row else 1
        distinct = load.distinct_columns(columns, interleaved=interleaved)
        paired = is_aligned and load.can_pair
        wide = is_aligned and load.can_widen and distinct % (8 * load.sharing) == 0
        step = 2 if paired or (interleaved and load.is_shared and distinct > 1) else 1
        elements = own_rows * distinct // (1 if paired else step)
        registers = elements * max(load.buffer.dtype.size, 2 if paired or wide else 4) // 4
        early = registers <= room
        found[load] = Fetch(load, own_rows, distinct, paired, step, early, wide and early)
        room -= registers * early
    return [found[load] for load in loads]


def can_hold(config: Config, row_bytes: float) -> bool:
    """Roughly, before there is a layout: whether early loads of this much for each row of a tile will fit."""
    threads = 128 * (1 if config.schedule == "pingpong" else config.consumers)
    return config.tile_m * (config.tile_n + row_bytes / 4) / threads <= 240 - _WORKING_REGISTERS


def _spare_registers(layout: Layout) -> int:
    """What a thread has left during the K loop."""
    if isinstance(layout, MmaSyncLayout) and not layout.sums_apart:
        return layout.launch_registers - layout.registers
    if isinstance(layout, WgmmaLayout) and not layout.sums_apart:
        held = layout.accumulators + layout.held_chunks * layout.chunk_columns // 4
        if isinstance(layout, PromotingLayout):
            held += layout.partials * layout.fragment_columns // layout.pieces // 2
        return layout.register_limit - held - _WORKING_REGISTERS
    return 0
