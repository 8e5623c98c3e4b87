"""Concrete tiles, pipelines, kernels and operators: the valid GEMMs of CUTLASS's generator, level by level.

A GEMM is a row of facets. A view groups the rows by the facets that one level decides, and each group is a
record, which requires of the other facets the values that it was seen with.
"""

import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vibegemm.kernels.errors import InputError
from vibegemm.knowledge.extraction.cutlass import GENERATOR, Cutlass
from vibegemm.knowledge.naming import since, slug, type_name, words
from vibegemm.knowledge.record import Constraints, Evidence, Facets, Level, Part, Record

Row = dict[str, Any]
_PROBE_SECONDS = 600
_CITATIONS = 2


@dataclass(frozen=True)
class _View:
    level: Level
    tag: str
    admits: Callable[[Row], bool]
    title: str
    """Filled from a row. Rows with one title are one record."""
    strategy: str
    provides: str
    requires: str
    part: Part
    recipe: str = ""
    """The facets that the family can take over, for 16-bit operands."""
    resource: tuple[str, str] | None = None
    """A resource of the constraints, and the column that says how much of it is used."""


def _is_wgmma(row: Row) -> bool:
    return bool(row["mma"] == "wgmma")


def _is_warp_level(row: Row) -> bool:
    return not _is_wgmma(row)


def _is_scheduled(row: Row) -> bool:
    return bool(row["kernel_schedule"] != "ScheduleAuto")


_TILE = "{tile_m}x{tile_n}x{tile_k}"
_STAGE = "One stage of it takes {stage_bytes} bytes, and yields {intensity} FLOPs a byte."
_VIEWS = (
    _View(
        "tile", "tile-shape", _is_wgmma,
        f"{_TILE} tile for {{instruction}} on {{bits}} operands",
        _STAGE,
        "tile_m tile_n tile_k consumers swap", "mma a_type b_type workload schedule", "tiling",
        recipe="tile_m tile_n tile_k consumers", resource=("shared_memory", "stage_bytes"),
    ),
    _View(
        "tile", "tile-shape", _is_warp_level,
        f"{_TILE} tile over {{warps_m}}x{{warps_n}}x{{warps_k}} warps "
        "for {instruction} on {bits} operands",
        f"{_STAGE} A thread holds {{sums}} sums.",
        "tile_m tile_n tile_k warps_m warps_n", "mma a_type b_type workload", "tiling",
        recipe="tile_m tile_n tile_k warps_m warps_n", resource=("registers", "sums"),
    ),
    _View(
        "tile", "layout", lambda row: True,
        "{a_layout} A in runs of {a_alignment}, {b_layout} B in runs of {b_alignment}, "
        "for {instruction} on {bits} operands",
        "B is taken as K by N. Each base and row must be aligned to its run of elements.",
        "operand_layout", "mma a_type b_type load", "load",
    ),
    _View(
        "collective", "pipeline", _is_warp_level,
        f"{{stages}}-stage {_TILE} pipeline for {{instruction}} on {{bits}} operands",
        "Its ring of operand buffers takes {pipeline_bytes} bytes of shared memory.",
        "stages", "mma a_type b_type workload tile_m tile_n tile_k", "load",
        recipe="stages", resource=("shared_memory", "pipeline_bytes"),
    ),
    _View(
        "collective", "mainloop", _is_scheduled,
        "{mainloop} mainloop for {instruction} on {a_type} × {b_type}",
        "It is fed by {load}, under the {schedule} schedule, with as many stages as fit.",
        "mainloop schedule", "mma a_type b_type workload load store tile_m tile_n tile_k", "multiply",
    ),
    _View(
        "collective", "epilogue", lambda row: row["epilogue_schedule"] != "ScheduleAuto",
        "{epilogue} epilogue from {accumulator} sums to {d_type}",
        "It converts the sums and writes them by the {store} store.",
        "store", "mma d_type accumulator workload schedule", "epilogue",
    ),
    _View(
        "kernel", "schedule", _is_scheduled,
        "{mainloop} kernel on {bits} operands, {cluster_m}x{cluster_n} cluster, {scheduler} scheduler",
        "Each tile of A is fetched once for {cluster_n} of its blocks, and each of B for {cluster_m}.",
        "kernel scheduler persistent cluster_m cluster_n",
        "mma a_type b_type workload load schedule tile_m tile_n tile_k", "tiling",
    ),
    _View(
        "kernel", "schedule", _is_warp_level,
        "{kind} {instruction} kernel on {bits} operands, {scheduler} scheduler",
        "Every warp both loads and multiplies, through a multistage pipeline.",
        "kernel scheduler persistent", "mma a_type b_type workload tile_m tile_n tile_k stages", "tiling",
    ),
    _View(
        "device", "operator", lambda row: True,
        "{kind} GEMM by {instruction}: {a_type} × {b_type}, summed in {accumulator}, to {d_type}",
        "A whole operator that CUTLASS's library builds, and so a combination of types known to work.",
        "operator", "mma a_type b_type d_type accumulator workload", "launch",
    ),
)  # fmt: skip


def generated_records(cutlass: Cutlass) -> Iterator[Record]:
    table = _probe(cutlass.generator)
    for name in ("library.py", "sm90_shapes.py", "sm90_utils.py"):
        cutlass.text(GENERATOR + name)
    cited = {
        name: cutlass.evidence(GENERATOR + "generator.py", *lines) for name, lines in table["lines"].items()
    }
    rows = [_completed(dict(zip(table["columns"], row, strict=True))) for row in table["rows"]]
    for view in _VIEWS:
        groups: dict[str, list[Row]] = defaultdict(list)
        for row in filter(view.admits, rows):
            groups[view.title.format_map(row)].append(row)
        for title, group in groups.items():
            yield _record(view, title, group, cited)


def _probe(generator: Path) -> Any:
    command = [sys.executable, "-PB", str(Path(__file__).with_name("probe.py")), str(generator)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_SECONDS, check=False)
    if ended.returncode:
        cause = ended.stderr.strip().rpartition("\n")[2]
        raise InputError(
            f"The generator in {generator} failed ({cause}). Use CUTLASS 4.2 or a later release."
        )
    return json.loads(ended.stdout)


def _completed(row: Row) -> Row:
    """With our facets, and the figures that follow from the generator's."""
    m, n, k, kind, policy = (
        row[key] for key in ("tile_m", "tile_n", "tile_k", "gemm_kind", "kernel_schedule")
    )
    is_wgmma, is_sparse = _is_wgmma(row), "Sparse" in kind
    types = {key: type_name(row[key]) for key in ("a_type", "b_type", "d_type", "accumulator")}
    stage_bytes = (m * row["a_bits"] // (2 if is_sparse else 1) + n * row["b_bits"]) * k // 8
    has_tma = is_wgmma and min(row["a_alignment"] * row["a_bits"], row["b_alignment"] * row["b_bits"]) >= 128
    schedule = next((each.lower() for each in ("Pingpong", "Cooperative") if each in policy), "single")
    persistent = "Grouped" in kind or ("Tma" in policy and schedule != "single")
    workloads = {
        "sparse": is_sparse,
        "grouped": "Grouped" in kind,
        "complex": "Complex" in kind or "complex" in row["math"],
        "mixed_input": row["a_bits"] != row["b_bits"],
    }
    arithmetic = row["math"].removeprefix("multiply_add").replace("_", " ").strip()
    bits = dict.fromkeys((row["a_bits"], row["b_bits"]))
    is_stream_k = "StreamK" in (row["tile_scheduler"], row["swizzling"])
    return row | types | {
        "architecture": "sm90a" if is_wgmma else f"sm{row['capability']}",
        "instruction": ("sparse " if is_sparse else "") + row["mma"].replace("_", "."),
        "bits": " by ".join(f"{each}-bit" for each in bits),
        "kind": kind.removesuffix("3x") + (f" ({arithmetic})" if arithmetic else ""),
        "workload": next((name for name, holds in workloads.items() if holds), "dense"),
        "load": "tma" if has_tma and "CpAsync" not in policy else "cp_async",
        "store": "tma" if "Tma" in row["epilogue_schedule"] else "direct",
        # One consumer behind a producer is our cooperative schedule with one warpgroup.
        "schedule": "pingpong" if schedule == "pingpong" else "cooperative" if is_wgmma else "uniform",
        "consumers": min(2, m // 64),
        "swap": False,
        "persistent": persistent,
        "scheduler": "stream-K" if is_stream_k else "persistent" if persistent else "one-tile",
        "mainloop": policy,
        "kernel": policy if is_wgmma else kind,
        "epilogue": row["epilogue_schedule"],
        "operator": kind,
        "operand_layout": f"{row['a_layout']} {row['b_layout']}",
        "stage_bytes": stage_bytes,
        "pipeline_bytes": stage_bytes * row["stages"],
        "intensity": 2 * m * n * k // stage_bytes,
        "sums": m * n // (32 * row["warps_m"] * row["warps_n"]),
    }  # fmt: skip


def _record(view: _View, title: str, group: list[Row], cited: dict[str, Evidence]) -> Record:
    def seen(facets: str) -> Facets:
        return {facet: tuple(sorted({row[facet] for row in group})) for facet in facets.split()}

    row = group[0]
    requires = seen(view.requires)
    is_ours = row["bits"] == "16-bit" and row["instruction"] in ("wgmma", "mma.sync")
    resources: dict[str, Any] = {view.resource[0]: row[view.resource[1]]} if view.resource else {}
    if "dense" in requires.get("workload", ()):
        requires["workload"] += ("batched",)
    functions = list(dict.fromkeys(each["function"] for each in group))
    spelled = [
        word
        for name in ("mainloop", "epilogue", "kind")
        if f"{{{name}}}" in view.title
        for word in words(row[name])
    ]
    return Record(
        id=slug(title),
        level=view.level,
        kind="concrete",
        title=title,
        strategy=view.strategy.format_map(row),
        constraints=Constraints(
            provides=seen(view.provides), requires=requires, parts=(view.part,), **resources
        ),
        architectures=since(min(each["architecture"] for each in group)),
        source=tuple(cited[name] for name in functions[:_CITATIONS]),
        tags=tuple(dict.fromkeys(map(slug, (view.tag, row["mma"], *spelled, *requires.get("a_type", ()))))),
        recipe={facet: row[facet] for facet in view.recipe.split()} if is_ours else {},
    )
