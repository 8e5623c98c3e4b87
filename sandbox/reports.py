"""What the judge answers. Every report survives a JSON round trip, and holds no NaN."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

Verdict = Literal[
    "passed", "compile_error", "launch_error", "runtime_error", "timeout", "wrong_result", "unchecked"
]
Bottleneck = Literal[
    "no_tensor_cores",
    "spills",
    "serialised_mma",
    "idle_sms",
    "launch_overhead",
    "memory_bandwidth",
    "data_movement",
    "at_ceiling",
]
Shape = dict[str, int]

LIBRARY = "cublas"
"""The label of the library baseline among the contenders."""

_CONFIDENCE = 0.995
_SYSTEMATIC_NOISE = 0.003
"""What stays the same through all rounds of one measurement, so that their spread cannot show it."""
_FEW_ROUNDS_NOISE = 0.02


def shape_text(shape: Mapping[str, int]) -> str:
    """A shape as users write it."""
    if set(shape) == {"M", "N", "K"}:
        return "x".join(str(shape[name]) for name in "MNK")
    return ",".join(f"{name}={size}" for name, size in shape.items())


class Report(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Diagnostic(Report):
    kind: str
    """A short stable name for the fault, such as `unwritten` or `deadlock`."""
    message: str
    line: int | None = None
    """In the candidate's source, from 1."""

    def __str__(self) -> str:
        return self.message if self.line is None else f"line {self.line}: {self.message}"


class Resources(Report):
    """What one kernel of a candidate uses."""

    kernel: str
    registers: int
    spill_bytes: int
    shared_memory: int
    """Static and dynamic, in bytes a block."""


class CheckReport(Report):
    verdict: Verdict
    checked_on: Literal["gpu", "cpu", "none"] = "none"
    gpu: str | None = None
    """The card's name."""
    shapes: tuple[Shape, ...] = ()
    """Where it passed. A GPU's list has the task's shapes, and the CPU's has small ones in their place."""
    diagnostics: tuple[Diagnostic, ...] = ()
    """Why it did not pass, most telling first."""
    notes: tuple[str, ...] = ()
    """What does not change the verdict: ptxas's remarks, and the limits of this check."""
    resources: tuple[Resources, ...] = ()
    printed: str = ""
    """The start of what the kernel printed."""


class Estimate(Report):
    """A median with its interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> Self:
        """The interval is the sign test's, which assumes nothing about the shape of the noise."""
        ordered, count = sorted(samples), len(samples)
        rank, outside = -1, 1
        while outside / 2**count <= (1 - _CONFIDENCE) / 2:
            rank += 1
            outside += math.comb(count, rank + 1)
        margin = 1 + (_SYSTEMATIC_NOISE if rank >= 0 else _FEW_ROUNDS_NOISE)
        rank = max(rank, 0)
        return cls(
            value=statistics.median(ordered), low=ordered[rank] / margin, high=ordered[-1 - rank] * margin
        )

    @property
    def is_gain(self) -> bool:
        """For a speedup: whether it is larger than the noise."""
        return self.low > 1


class ShapeTiming(Report):
    shape: Shape
    flops: int
    rounds: dict[str, tuple[float, ...]]
    """Each contender's microseconds a launch, round by round."""

    def microseconds(self, label: str) -> Estimate:
        return Estimate.of(self.rounds[label])

    def tflops(self, label: str) -> float:
        return self.flops / self.microseconds(label).value / 1e6

    def speedup(self, label: str, over: str) -> Estimate:
        """How many times as fast `label` is as `over`, paired round by round."""
        pairs = zip(self.rounds[label], self.rounds[over], strict=False)
        return Estimate.of([theirs / ours for ours, theirs in pairs])


class Measurement(Report):
    gpu: str
    """The card's name."""
    timings: tuple[ShapeTiming, ...] = ()
    """One for each of the task's shapes, or none after a failure."""
    library: str | None = None
    """What the contender `LIBRARY` ran, in words. None where the spec has no such baseline."""
    failed: str | None = None
    """The label of a contender whose timed launches were wrong, hung, or too fast to be true."""
    failure: CheckReport | None = None

    def speedup(self, label: str, over: str) -> Estimate:
        """The geometric mean over the shapes."""
        each = [timing.speedup(label, over) for timing in self.timings]
        return Estimate(
            value=statistics.geometric_mean(ratio.value for ratio in each),
            low=statistics.geometric_mean(ratio.low for ratio in each),
            high=statistics.geometric_mean(ratio.high for ratio in each),
        )


class KernelAnalysis(Resources):
    blocks: int
    threads: int
    blocks_per_sm: int
    occupancy: float
    """Resident threads as a share of the most that an SM holds."""
    waves: float
    instructions: dict[str, int]
    """The commonest SASS opcodes, counted in the code and not as executed."""


class Analysis(Report):
    """Why a candidate is as fast as it is, at one shape."""

    shape: Shape
    kernels: tuple[KernelAnalysis, ...]
    compute_share: float | None = None
    memory_share: float | None = None
    """Shares of the card's peaks. None where nothing was timed."""
    bottleneck: Bottleneck
    explanation: str
    counters: dict[str, float] = {}
    """From Nsight Compute, on request."""
    notes: tuple[str, ...] = ()
