"""A run's state as answers show it: short, rounded, and never a speed that was not measured."""

import statistics
from typing import Literal, Self

from pydantic import BaseModel

from vibegemm.kernels.specs import format_shape
from vibegemm.sandbox.reports import LIBRARY, Estimate, Verdict
from vibegemm.tools.runs.entries import Decision
from vibegemm.tools.runs.rules import Candidate, State

CheckedOn = Literal["gpu", "cpu", "none"]


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _rounded_estimate(estimate: Estimate) -> Estimate:
    return Estimate(**{name: rounded(value) for name, value in estimate})


class Speed(BaseModel):
    """One kernel at one shape."""

    shape: str
    microseconds: Estimate
    tflops: float
    speedup_over: dict[str, Estimate]
    """Paired ratios, by the rival's role. Above 1 this kernel is the faster."""

    @classmethod
    def of(cls, candidate: Candidate) -> list[Self]:
        measurement = candidate.measurement
        if measurement is None or candidate.failed:
            return []
        labels = {LIBRARY: LIBRARY} if measurement.library else {}
        labels |= {role: rival.id for role, rival in candidate.rivals.items()}
        return [
            cls(
                shape=format_shape(candidate.goal.spec, timing.shape),
                microseconds=_rounded_estimate(timing.microseconds(candidate.id)),
                tflops=rounded(timing.tflops(candidate.id)),
                speedup_over={
                    role: _rounded_estimate(timing.speedup(candidate.id, label))
                    for role, label in labels.items()
                },
            )
            for timing in measurement.timings
        ]


class Kernel(BaseModel):
    """A candidate in one line. Its figures are geometric means over the shapes."""

    candidate: str
    title: str
    verdict: Verdict
    checked_on: CheckedOn
    decision: Decision | None
    tflops: float | None
    speedup_over_cublas: float | None

    @classmethod
    def of(cls, candidate: Candidate) -> Self:
        speeds = Speed.of(candidate)
        ratios = [speed.speedup_over[LIBRARY].value for speed in speeds if LIBRARY in speed.speedup_over]
        return cls(
            candidate=candidate.id,
            title=candidate.step.opened.title if candidate.step else "The starting kernel",
            verdict=candidate.check.verdict,
            checked_on=candidate.check.checked_on,
            decision=candidate.decision,
            tflops=_mean([speed.tflops for speed in speeds]),
            speedup_over_cublas=_mean(ratios),
        )


def _mean(values: list[float]) -> float | None:
    return rounded(statistics.geometric_mean(values)) if values and all(values) else None


def evidence(candidate: Candidate) -> str:
    """What is known of a kernel that has not failed, in words."""
    check, spec = candidate.check, candidate.goal.spec
    if check.verdict == "unchecked":
        return "It compiles. It was not run, so it is not known to be right, and it was not timed."
    place = f"the {check.gpu}" if check.checked_on == "gpu" else "the CPU interpreter"
    checked = f"It passed on {place} at {'; '.join(format_shape(spec, shape) for shape in check.shapes)}."
    if candidate.measurement:
        return f"{checked} It was timed there."
    return f"{checked} It was {'not' if check.checked_on == 'gpu' else 'not run on a GPU, and not'} timed."


def next_move(run: State) -> str:
    """What an agent should call now."""
    step = run.open_step
    if run.standing_head is None:
        return "No kernel of this run stands. Call start_run with a repaired kernel."
    if step is None:
        if run.exhaustion:
            return f"{run.exhaustion} Call export_kernel."
        return "Call next_trajectory_step to open a step, or export_kernel to finish."
    if passed := next((each for each in reversed(step.candidates) if not each.failed), None):
        return (
            f"Call {'commit_integration' if step.opened.variant else 'profile'} with candidate={passed.id}."
        )
    if step.candidates:
        return (
            f"Repair {step.candidates[-1].id} and call compile_and_check again, with a diff or a source. "
            "Calling next_trajectory_step abandons this step."
        )
    if step.proposal:
        return (
            f"Call compile_and_check with proposal={step.proposal}, or read it with read_source and submit "
            "your own edit as a diff."
        )
    return "Read the head with read_source, make the change, and give compile_and_check a diff or a source."
