"""Specs whose kernels are written by hand, as an extension of a backbone or as a backbone of their own."""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Iterable

    from vibegemm.kernels.family.config import Config
    from vibegemm.kernels.family.extension import Extension
    from vibegemm.kernels.family.layout import Layout
    from vibegemm.kernels.family.problem import Problem
    from vibegemm.kernels.specs import Spec

# By an operation that only they compute. They build on this package, so each is imported when it is needed.
_SPECIALISTS = {
    "row_scaled_gemm": "vibegemm.kernels.quantised.eight_bit:RowScaled",
    "block_scaled_gemm": "vibegemm.kernels.quantised.eight_bit:BlockScaled",
    "int4_gemm": "vibegemm.kernels.quantised.four_bit:FourBit",
    "grouped_gemm": "vibegemm.kernels.experts.specialists:Grouped",
    "routed_gemm": "vibegemm.kernels.experts.specialists:Mixture",
    "causal_conv": "vibegemm.kernels.convolution.projection:Projection",
    "ssm_conv": "vibegemm.kernels.convolution.standalone:Forward",
    "ssm_conv_x_gradient": "vibegemm.kernels.convolution.standalone:Backward",
}
_EIGHT_BIT_VARIANT = "vibegemm.kernels.patches.eight_bit:EightBitVariant"


class Specialist(ABC):
    """Serves one spec. Making one raises `InfeasibleError` unless the spec has a form that it knows."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @abstractmethod
    def extend(self, config: Config) -> Extension:
        """Raises `InfeasibleError` for a configuration that it cannot use, which `Config()` must not be."""

    def backbone(self, config: Config) -> type[Layout] | None:
        """The layout to use in place of the one that `config.mma` names."""
        return None

    def space(self, problem: Problem, usual: Iterable[Config]) -> Iterable[Config]:
        """The configurations worth ranking. `usual` yields those of a plain GEMM."""
        return usual

    def estimate(self, layout: Layout, problem: Problem, usual: float) -> float:
        """Microseconds, for ranking. `usual` is the figure for the product alone."""
        return usual


@lru_cache(maxsize=256)
def specialist_of(spec: Spec) -> Specialist | None:
    names = [step.operation.name for step in spec.steps]
    paths = [_SPECIALISTS[name] for name in names if name in _SPECIALISTS]
    if "gemm" in names and spec.core.dtype in ("e4m3", "e5m2", "int8"):
        paths.append(_EIGHT_BIT_VARIANT)
    specialist: Specialist | None = pkgutil.resolve_name(paths[0])(spec) if paths else None
    return specialist
