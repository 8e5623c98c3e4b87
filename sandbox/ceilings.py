"""The most that a card can do, at its top clock."""

from vibegemm.kernels.dtypes import DTYPES
from vibegemm.kernels.runtime.driver import attribute, describe
from vibegemm.kernels.specs import Spec
from vibegemm.sandbox.reports import Report

_FLOPS_AN_SM_A_CYCLE = {(7, 5): 1024, (8, 0): 2048, (8, 6): 1024, (8, 7): 2048, (8, 9): 1024, (9, 0): 4096}
"""Of dense 16-bit tensor-core work."""
_FLOPS_OF_LATER_CARDS = 8192


class Ceilings(Report):
    flops: float
    """A microsecond, with 16-bit operands."""
    bandwidth: float
    """In bytes a microsecond."""

    def compute_floor(self, spec: Spec, flops: int) -> float:
        """The fewest microseconds in which this much of a spec's work can be done."""
        is_narrow = spec.has_core and DTYPES[spec.core.dtype].size == 1
        return flops / self.flops / (2 if is_narrow else 1)


def ceilings_of(index: int) -> Ceilings:
    gpu = describe(index)
    a_cycle = gpu.sms * _FLOPS_AN_SM_A_CYCLE.get(gpu.capability, _FLOPS_OF_LATER_CARDS)
    bytes_a_cycle = 2 * attribute(index, "GLOBAL_MEMORY_BUS_WIDTH") / 8
    return Ceilings(
        flops=a_cycle * attribute(index, "CLOCK_RATE") / 1000,
        bandwidth=bytes_a_cycle * attribute(index, "MEMORY_CLOCK_RATE") / 1000,
    )
