"""Products of FP8 or int8 operands: scaled by rows in the epilogue, or by blocks in the K loop."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from vibegemm.kernels.cost import ampere_space, hopper_space
from vibegemm.kernels.expressions import cdiv
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.extension import Extension
from vibegemm.kernels.family.layout import Layout, require
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.family.wgmma import WgmmaLayout
from vibegemm.kernels.quantised.base import Quantised
from vibegemm.kernels.specs import Spec
from vibegemm.kernels.specs.operations.quantised import BLOCK


class PromotingLayout(WgmmaLayout):
    """The tensor cores sum 128 of K at a time into a partial strip, which is then added in FP32."""

    uses = WgmmaLayout.uses | {"ldmatrix"}

    def check(self) -> None:
        require(not self.config.overlap_mma, "promoted sums overlap their MMAs by themselves")
        require(
            self.fragment_columns % (8 * self.pieces) == 0, "a strip's halves must be multiples of 8 wide"
        )
        require(
            self.pieces > 1 or not self.config.ldmatrix,
            "A is held in registers only for a strip's two halves",
        )
        super().check()
        require(self.partials > 0, "the registers do not hold a partial strip beside the sums")

    @property
    def pieces(self) -> int:
        """A strip that is too wide to hold twice is multiplied in halves."""
        return 1 if self.fragment_columns <= 192 else 2

    @property
    def partials(self) -> int:
        """The strips in flight: two where they fit, so that one is added during the other's MMAs."""
        strips = self.pieces * self.fragments * self.config.tile_k // BLOCK
        return min(2, strips, self.spare_registers // (self.fragment_columns // self.pieces // 2))


class _EightBit(Quantised):
    promotes: bool

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.a_scale, self.b_scale = self.step.names[2:]

    def check(self, config: Config) -> None:
        super().check(config)
        require(not config.swap, "an 8-bit product is not swapped")

    def backbone(self, config: Config) -> type[Layout] | None:
        return PromotingLayout if self.promotes and config.mma == "wgmma" else None

    def space(self, problem: Problem, usual: Iterable[Config]) -> Iterator[Config]:
        dense = hopper_space if problem.architecture.name == "sm90a" else ampere_space
        for config in dense.space(self.dense_twin(problem)):
            config = replace(config, tile_k=2 * config.tile_k, reduction="last_block")
            yield replace(config, overlap_mma=False) if self.promotes else config


class RowScaled(_EightBit):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.promotes = not (self.product.a.dtype.is_integer or self.step.attributes["fast_accum"])

    def extend(self, config: Config) -> Extension:
        self.check(config)
        partials = 0
        if self.promotes and config.mma == "mma_sync":
            require(config.tile_k <= BLOCK, f"FP8 sums are promoted after at most {BLOCK} of K")
            partials = config.tile_m * config.tile_n // max(32 * config.warps_m * config.warps_n, 1)
        return Extension(
            self.product,
            "quantised/templates/row_scaled.cu.j2",
            {"quantised": self},
            eight_bit=True,
            registers=partials + 2 * cdiv(config.tile_m, 128) + 2 * cdiv(config.tile_n, 64),
        )


class BlockScaled(_EightBit):
    promotes = True

    def extend(self, config: Config) -> Extension:
        self.check(config)
        require(config.mma != "mma_sync", "scales of blocks are applied on wgmma only")
        # A tile starts at a multiple of its width, so segments this wide never straddle two of B's scales.
        segment = math.gcd(config.tile_n, BLOCK)
        return Extension(
            self.product,
            "quantised/templates/block_scaled.cu.j2",
            {"quantised": self, "segment": segment},
            eight_bit=True,
            stage_bytes=4 * cdiv(config.tile_k, BLOCK) * (config.tile_m + config.tile_n // segment),
            copy_warps=1,
            registers=4,
        )
