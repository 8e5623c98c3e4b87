"""Insertion points: what an agent must know to change a marked region of any kernel."""

import re
from dataclasses import dataclass

from vibegemm.kernels.candidate.regions import Region, find_regions
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.layout import Layout, TiledLayout
from vibegemm.kernels.patches.groups import ACCUMULATION, EPILOGUE, MOVEMENT, Group
from vibegemm.kernels.patches.scope import variables_in_scope

_MAX_LIVE_VALUES = 24


@dataclass(frozen=True)
class InsertionPoint:
    rank: int
    region: str
    first_line: int
    last_line: int
    reason: str
    live_values: tuple[str, ...]
    """The variables in scope at the region, each with the line that declares it."""
    ownership: str
    """Which thread holds which element."""
    invariants: tuple[str, ...]


def insertion_points(group: Group, source: str, layout: Layout | None) -> list[InsertionPoint]:
    """One for each of the group's regions that the source marks. A foreign kernel has no `layout`."""
    # Where a name marks several regions, the last is the one that does the work.
    regions = {region.name: region for region in find_regions(source)}
    ranked = [(regions[name], reason) for name, reason in group.ranking if name in regions]
    return [
        InsertionPoint(
            rank,
            region.name,
            region.first_line,
            region.last_line,
            reason,
            _live_values(source, region),
            _ownership(region, layout),
            _invariants(region, layout.config if layout else None),
        )
        for rank, (region, reason) in enumerate(ranked, 1)
    ]


def _live_values(source: str, region: Region) -> tuple[str, ...]:
    """Of a long list, first those that the region uses, then the latest."""
    declared = variables_in_scope("\n".join(source.split("\n")[: region.first_line - 1]))
    used = set(re.findall(r"(?<![.\w])[A-Za-z_]\w*", re.sub("//.*", "", region.text))) | {"M", "N", "K"}
    shown = sorted(declared, key=lambda name: name in used)[-_MAX_LIVE_VALUES:]
    return tuple(f"{name} (line {line})" for name, line in declared.items() if name in shown)


def _ownership(region: Region, layout: Layout | None) -> str:
    if layout is None:
        if re.search(r"wgmma|mma\.sync|stmatrix", region.text):
            return f"As the kernel's own indexing says. In a tensor-core strip of 16 rows, {_FRAGMENT}."
        return "As the kernel's own indexing says: take an element's row and column from its load or store."
    config = layout.config
    if not isinstance(layout, TiledLayout):
        return "A thread has element (row, column), whose sum is `sum`, and reads its operands at k."
    if region.name == MOVEMENT:
        mover = (
            "One thread has TMA copy" if config.load == "tma" else "All threads copy, 8 elements at a time,"
        )
        return f"{mover} K block k of the tile at (work.m, work.n) into shared memory."
    if layout.sums_apart and region.name == EPILOGUE:
        return "In sum_parts, sum[i] is the element at (row, column + i), for i below 4."
    if config.swap:
        return f"The product is transposed, so rows here run along N. In strip f of a warp, {_FRAGMENT}."
    return (
        f"A warp has {layout.fragments} strip(s) acc[f] of 16 x {layout.fragment_columns}, each from "
        f"(row + {layout.fragment_stride} * f, column). Within one, {_FRAGMENT}."
    )


_FRAGMENT = (
    "accumulator i of a lane is at row lane / 4 + (i & 2) * 4 and column i / 4 * 8 + lane % 4 * 2 + i % 2"
)


def _invariants(region: Region, config: Config | None) -> tuple[str, ...]:
    """Those that the region's own text, or the configuration, calls for."""
    text = region.text
    rules: dict[str, dict[str, object]] = {
        MOVEMENT: {
            "Elements outside the matrices must count as zero in the sums.": True,
            "A barrier must expect exactly the bytes that its copies bring.": re.search("(?i)tma|bulk", text),
            "Keep the swizzle that the multiplies expect.": config and config.swizzle,
            "Writes by threads need a proxy fence before wgmma reads them.": config and config.mma == "wgmma",
            "The blocks of a cluster must issue matching loads.": "multicast" in text,
        },
        ACCUMULATION: {
            "Sums stay in FP32.": True,
            "Touch no accumulator while a wgmma is in flight, or ptxas serialises them.": "wgmma" in text,
            "Release a stage only after the last read of it.": config and config.stages != 1,
            "A block may see only a part of K.": config and (config.splits > 1 or config.stream_k),
        },
        EPILOGUE: {
            "Compute in FP32, and round once, as the result is stored.": True,
            "A tile may reach past M and N: guard or clamp each load and store that you add.": True,
            "All 32 lanes must call the writer together.": "writer" in text,
            "Do not return or wait at a block-wide barrier: other warps have roles of their own.": config
            and config.schedule != "uniform",
            "Read inputs only after await_previous_kernel().": config and config.dependent_launch,
        },
    }
    return tuple(rule for rule, applies in rules[region.name].items() if applies)
