"""One shape of one spec on one kind of GPU: what a configuration is chosen for."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

from vibegemm.kernels.architectures import Architecture
from vibegemm.kernels.expressions import evaluate
from vibegemm.kernels.family.extension import InfeasibleError, product_of
from vibegemm.kernels.specs import Spec


@dataclass(frozen=True)
class Problem:
    spec: Spec
    architecture: Architecture
    m: int
    n: int
    k: int
    batch: int
    sms: int
    misaligned: frozenset[str]
    """The tensors whose rows do not all start on 16 bytes."""
    values: Mapping[str, int] = field(hash=False)
    """The spec's dimensions, and `SMS`."""

    @classmethod
    def of(
        cls,
        spec: Spec,
        architecture: Architecture,
        dimensions: Mapping[str, int],
        sms: int | None = None,
        misaligned: Collection[str] | None = None,
    ) -> Self:
        """By default for contiguous tensors on the architecture's best-known card."""
        if misaligned is None:
            misaligned = [name for name, view in spec.views(dimensions).items() if view.alignment < 16]
        try:
            product = product_of(spec)
            sizes = product.m, product.n, product.k, product.batch
        except InfeasibleError:
            sizes = "1", "1", "1", "1"
        m, n, k, batch = (evaluate(size, dimensions) for size in sizes)
        sms = sms or architecture.typical_sms
        return cls(spec, architecture, m, n, k, batch, sms, frozenset(misaligned), {**dimensions, "SMS": sms})
