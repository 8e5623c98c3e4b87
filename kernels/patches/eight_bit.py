"""A variant whose product has FP8 or int8 operands: the usual patches, on the quantised kernels' K loop."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from vibegemm.kernels.cost import ampere_space, hopper_space
from vibegemm.kernels.dtypes import DTYPES
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.extension import Extension
from vibegemm.kernels.family.layout import Layout, require
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.family.specialists import Specialist
from vibegemm.kernels.patches.program import program_of
from vibegemm.kernels.patches.variant import variant_of
from vibegemm.kernels.quantised.layouts import PromotingLayout
from vibegemm.kernels.specs.loading import with_dtype
from vibegemm.kernels.specs.operations.quantised import BLOCK


class EightBitVariant(Specialist):
    @property
    def promotes(self) -> bool:
        """FP8 tensor cores keep too few bits of a sum, so each 128 of K is added in FP32."""
        return not DTYPES[self.spec.core.dtype].is_integer

    def extend(self, config: Config) -> Extension:
        extension = variant_of(self.spec, config).extension(config)
        if config.mma == "scalar":
            return extension
        require(not config.swap, "an 8-bit product is not swapped")
        partials = 0
        if self.promotes and config.mma == "mma_sync":
            require(config.tile_k <= BLOCK, f"FP8 sums are promoted after at most {BLOCK} of K")
            partials = config.tile_m * config.tile_n // max(32 * config.warps_m * config.warps_n, 1)
        # Of that template only the K loop is left, since the variant's overrides all else.
        context = {**extension.context, "base": "quantised/templates/row_scaled.cu.j2", "quantised": self}
        return replace(extension, context=context, eight_bit=True, registers=extension.registers + partials)

    def backbone(self, config: Config) -> type[Layout] | None:
        return PromotingLayout if self.promotes and config.mma == "wgmma" else None

    def space(self, problem: Problem, usual: Iterable[Config]) -> Iterator[Config]:
        """That of the 16-bit variant whose operands have the same bytes, with K counted in values again."""
        twin = with_dtype(self.spec, program_of(self.spec).staged_dtype, [self.spec.core.dtype])
        dense = hopper_space if problem.architecture.name == "sm90a" else ampere_space
        for config in dense.space(replace(problem, spec=twin, k=max(problem.k // 2, 1))):
            deeper = replace(config, tile_k=2 * config.tile_k, reduction="last_block")
            deeper = replace(deeper, overlap_mma=False) if self.promotes else deeper
            yield from (deeper, replace(deeper, store="direct", defer_store=False, cache_policy="default"))
