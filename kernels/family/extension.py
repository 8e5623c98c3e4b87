"""Where a variant meets a backbone: what it asks of a configuration, and the template that patches it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.product import Product
from vibegemm.kernels.family.specialists import specialist_of
from vibegemm.kernels.specs import Spec


class InfeasibleError(Exception):
    """A configuration cannot serve a spec. The message says why."""


@dataclass(frozen=True)
class Extension:
    product: Product
    template: str | None = None
    """A path under `kernels/` to a template that extends `backbone`. A plain GEMM has none."""
    context: Mapping[str, Any] = field(default_factory=dict, hash=False)
    shared_bytes: int = 0
    """What its `shared_storage` block adds."""
    stage_bytes: int = 0
    """What it adds to each stage. On wgmma that goes in `shared_storage`, as tiles must stay aligned."""
    copy_warps: int = 0
    """On wgmma, warps beside the producer that run its `copy_warps` block. Each lane arrives at `full`."""
    eight_bit: bool = False
    """Whether its template is written for 8-bit operands, whose sums are INT32 where they are integers."""
    registers: int = 0
    """What it keeps live in each thread beside the accumulators."""
    aligned: tuple[str, ...] = ()
    """The tensors, beside the product's, whose rows must start on 16 bytes."""
    preconditions: tuple[str, ...] = ()
    instructions: float = 0
    """What its epilogue spends on each output element. A special function counts as four."""
    element_bytes: float = 0
    """What its epilogue loads or stores for each output element, beyond one 16-bit result."""
    passes: tuple[str, ...] = ()
    """For each kernel that it adds, the bytes moved, as a header expression."""


@lru_cache(maxsize=256)
def product_of(spec: Spec) -> Product:
    """The GEMM that a backbone computes for this spec, whatever the configuration."""
    return extend(spec, Config()).product


def extend(spec: Spec, config: Config) -> Extension:
    """Raises `InfeasibleError` where the spec's extra work does not fit this configuration."""
    if specialist := specialist_of(spec):
        return specialist.extend(config)
    if spec.is_plain:
        if config.fuse_rows:
            raise InfeasibleError("fuse_rows needs a reduction along the product's rows")
        return Extension(_plain_product(spec))
    # Patches are built on the family, and a plain GEMM starts faster without them.
    from vibegemm.kernels.patches.variant import variant_of

    return variant_of(spec, config).extension(config)


_plain_product = lru_cache(maxsize=256)(Product.of)
