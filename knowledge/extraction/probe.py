"""A script: asks a CUTLASS tree's own generator which GEMMs are valid, and prints them as JSON rows.

It runs in a process of its own, because the tree may be another release than the installed one.
"""

import importlib
import inspect
import json
import sys
from types import CodeType
from typing import Any

# The generator's four digits: schedule pruning, cluster sizes, tile multiples and instruction widths.
# One pass widens the tiles and another the clusters; their whole product would add nothing new.
INSTANTIATION_LEVELS = (32, 1311)
CUDA_VERSION = "13.0.0"


class Manifest:
    """Takes the place of the generator's manifest, and keeps a row for each GEMM that it is given."""

    kernel_filter = "*"
    compute_capabilities_baseline = (80, 90)
    compute_capabilities_feature_set = ("80", "90a")

    def __init__(self, library: Any) -> None:
        self.bits = library.DataTypeSize
        self.level = 0
        self.rows: set[tuple[Any, ...]] = set()
        self.functions: set[CodeType] = set()

    def get_instantiation_level(self, **_: int) -> int:
        return self.level

    def append(self, gemm: Any) -> None:
        if not hasattr(gemm, "gemm_kind"):
            return
        frame: Any = inspect.currentframe()
        while not frame.f_code.co_name.startswith("GenerateSM"):
            frame = frame.f_back
        self.functions.add(frame.f_code)
        tile, math = gemm.tile_description, gemm.tile_description.math_instruction
        self.rows.add(
            (
                frame.f_code.co_name,
                gemm.arch,
                "wgmma" if gemm.is_3x else "scalar" if math.opcode_class.name == "Simt" else "mma_sync",
                gemm.gemm_kind.name,
                math.math_operation.name,
                *(each.element.name for each in (gemm.A, gemm.B, gemm.D)),
                math.element_accumulator.name,
                *(self.bits[each.element] for each in (gemm.A, gemm.B)),
                *(each.layout.name for each in (gemm.A, gemm.B)),
                *(each.alignment for each in (gemm.A, gemm.B)),
                *tile.threadblock_shape,
                *tile.warp_count,
                *tile.cluster_shape[:2],
                tile.stages,
                gemm.kernel_schedule.name,
                gemm.epilogue_schedule.name,
                gemm.tile_scheduler.name,
                gemm.swizzling_functor.name,
            )
        )


COLUMNS = """function capability mma gemm_kind math a_type b_type d_type accumulator a_bits b_bits
a_layout b_layout a_alignment b_alignment tile_m tile_n tile_k warps_m warps_n warps_k cluster_m cluster_n
stages kernel_schedule epilogue_schedule tile_scheduler swizzling"""


def main() -> None:
    sys.path.insert(0, sys.argv[1])
    # The generator reads this flag on import, and then takes its modules from its own folder.
    sys.argv[1:] = ["--disable-cutlass-package-imports"]
    generator = importlib.import_module("generator")
    manifest = Manifest(generator)
    generator.GenerateSM80(manifest, CUDA_VERSION)
    for level in INSTANTIATION_LEVELS:
        manifest.level = level
        generator.GenerateSM90(manifest, CUDA_VERSION)
    lines = {
        code.co_name: (code.co_firstlineno, max(line or 0 for _, _, line in code.co_lines()))
        for code in manifest.functions
    }
    print(json.dumps({"columns": COLUMNS.split(), "rows": sorted(manifest.rows), "lines": lines}))


if __name__ == "__main__":
    main()
