"""The layout of the mma.sync backbone, which serves Turing, Ampere and Ada, and runs on Hopper."""

from dataclasses import replace
from functools import cached_property

from vibegemm.kernels.expressions import cdiv
from vibegemm.kernels.family.layout import TiledLayout, require

_MAX_STAGES = 8
_WORKING_REGISTERS = 32
"""What a thread needs for addresses, counters and its epilogue."""


class MmaSyncLayout(TiledLayout):
    template = "family/templates/mma_sync.cu.j2"
    uses = frozenset(
        {"mma", "load", "ldmatrix", "swizzle", "stages", "overlap_mma", "store", "l2_promotion"}
        | {"tile_m", "tile_n", "tile_k", "warps_m", "warps_n", "blocks_per_sm"}
        | {"persistent", "band", "splits", "reduction", "stream_k", "dependent_launch", "repack", "repacked"}
        | {"fuse_rows"}
    )

    def check(self) -> None:
        super().check()
        if self.config.load == "cp_async":
            # Partial chunks would cost every copy five more instructions. Repacking pads the last one.
            plain = (each for each in self.operands if not each.is_copied and not each.is_packed)
            whole = (f"{each.matrix.columns} % {self.vector} == 0" for each in plain)
            preconditions = dict.fromkeys([*self.extension.preconditions, *whole])
            self.extension = replace(self.extension, preconditions=tuple(preconditions))
        self._check_instructions()
        self._check_tile()
        self.check_shared_memory()
        require(
            self.registers <= self.launch_registers,
            f"a thread needs about {self.registers} registers, and has {self.launch_registers}",
        )

    def _check_instructions(self) -> None:
        config = self.config
        if self.is_turing:
            require(self.product.a.dtype.name == "fp16", "sm75's tensor cores take fp16 only")
            require(config.load != "cp_async", "cp.async needs SM80")
        require(
            self.product.a.dtype.name not in ("e4m3", "e5m2") or self.architecture.capability >= (8, 9),
            "FP8 tensor cores need SM89",
        )
        require("tma" not in (config.load, config.store), "the mma.sync backbone does not use TMA")
        require(config.stages <= _MAX_STAGES, f"stages must be at most {_MAX_STAGES}")
        require(config.load == "cp_async" or config.stages <= 2, "more than two stages need cp.async")

    def _check_tile(self) -> None:
        config, step = self.config, 16 * len(self.product.weights)
        depths = [self.vector * each for each in (4, 8, 16, 32)]
        require(config.tile_k in depths, f"tile_k must be one of {', '.join(map(str, depths))}")
        require(
            min(config.warps_m, config.warps_n) >= 1 and self.tile_warps <= 16, "a block has 1 to 16 warps"
        )
        require(
            self.threads * config.blocks_per_sm <= self.architecture.threads_per_sm,
            f"an SM holds at most {self.architecture.threads_per_sm} threads",
        )
        require(config.tile_m % (16 * config.warps_m) == 0, "a warp's rows must be a multiple of 16")
        require(
            config.tile_n % (step * config.warps_n) == 0, f"a warp's columns must be a multiple of {step}"
        )
        for operand in self.operands:
            row = self.row_bytes(operand) if operand.k_major else 2 * operand.extent
            require(
                self.threads % (row // 16) == 0,
                f"{self.threads} threads cannot share out rows of {row} bytes, 16 to each",
            )

    @property
    def is_turing(self) -> bool:
        return self.architecture.capability < (8, 0)

    @property
    def tile_warps(self) -> int:
        return self.config.warps_m * self.config.warps_n

    @property
    def threads(self) -> int:
        return 32 * self.tile_warps

    @property
    def fragments(self) -> int:
        return self.config.tile_m // self.config.warps_m // 16

    @property
    def fragment_stride(self) -> int:
        return 16

    @property
    def fragment_columns(self) -> int:
        return self.config.tile_n // self.config.warps_n

    @property
    def spreads_copies(self) -> bool:
        """Whether a K block's copies are issued a few between MMAs. With two stages they would land late."""
        return self.config.overlap_mma and self.stages > 2

    @property
    def registers(self) -> int:
        """An estimate of what a thread keeps live in the K loop."""
        operands = (4 * self.fragments + self.fragment_columns // 4) * (2 if self.config.overlap_mma else 1)
        in_flight = cdiv(self.stage_bytes, 4 * self.threads) if self.config.load == "threads" else 0
        return self.accumulators + operands + in_flight + self.extension.registers + _WORKING_REGISTERS

    @cached_property
    def stages(self) -> int:
        fitting = (self.shared_limit - self.extension.shared_bytes) // self.stage_bytes
        return self.config.stages or min(fitting, _MAX_STAGES if self.config.load == "cp_async" else 2)

    @cached_property
    def shared_bytes(self) -> int:
        staging = self.tile_warps * 16 * (self.result_columns + 8) * 2 if self.config.store == "staged" else 0
        return max(self.stages * self.stage_bytes, staging) + cdiv(self.extension.shared_bytes, 16) * 16
