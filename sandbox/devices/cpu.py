"""Trials on the CPU interpreter."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vibegemm.kernels.candidate.plan import LaunchError
from vibegemm.kernels.specs.operations.row import Array
from vibegemm.sandbox.build import Build
from vibegemm.sandbox.checks.shapes import interpreter_sms, refusal
from vibegemm.sandbox.checks.trials import Effort, Subject, run_trials
from vibegemm.sandbox.rejection import RejectedError
from vibegemm.sandbox.reports import Diagnostic, Shape, Verdict
from vibegemm.sandbox.task import Task
from vibegemm.sandbox.workers.child import deadline

_VERDICTS: dict[str, Verdict] = {
    "deadlock": "timeout",
    "race": "wrong_result",
    "uninitialised": "wrong_result",
}
_TRIVIAL_WORK = 2**18
"""A kernel that runs out of time on so few FLOPs and threads is looping, and not merely slow."""
_GRACE_SECONDS = 5
_MOST_WORKSPACE_BYTES = 2**30


class Cpu:
    xp: Any = np
    guard_bytes = 0
    """The interpreter knows each buffer's bounds."""

    def draw(self, palette: Array, into: Array, seed: int) -> None:
        into[:] = np.random.default_rng(seed).choice(palette, into.shape)


@dataclass(frozen=True)
class Interpreted:
    kernels: set[str]
    """Those that were launched."""
    coverage: list[tuple[tuple[int, ...], bool]]


def check_on_cpu(
    task: Task, build: Build, shape: Shape, effort: Effort, seconds: float, seed: int
) -> Interpreted:
    """A worker's job: `run_trials`, with `seconds` for each launch."""
    from vibegemm.sandbox import interpreter

    spec, sms = task.spec, _sms(task, build, shape)
    plan = build.plan(spec, shape, sms)
    trace = interpreter.Trace()
    too_large = RejectedError.of("unchecked", "too_large", "The launch is too large for the CPU interpreter.")
    if sum(each.bytes for each in plan.workspaces) > _MOST_WORKSPACE_BYTES:
        raise too_large
    threads = sum(math.prod((*each.grid, *each.block)) for each in plan.launches)

    def launch(buffers: Mapping[str, Array], scalars: Mapping[str, float]) -> None:
        end = time.monotonic() + seconds
        try:
            printed = interpreter.execute(
                build.binary, plan, dict(buffers), scalars, sms=sms, deadline=end, trace=trace
            )
        except interpreter.Fault as fault:
            print(fault.printed, end="")
            verdict = _VERDICTS.get(fault.kind, "runtime_error")
            lucky = " This fails even where the values come out right." if verdict == "wrong_result" else ""
            raise RejectedError.of(verdict, fault.kind, fault.message + lucky, fault.line) from None
        except LaunchError as error:
            raise RejectedError.of("launch_error", "launch_refused", str(error)) from None
        except interpreter.Unsupported as error:
            raise RejectedError.of("unchecked", "unsupported", str(error), error.line) from None
        except interpreter.OutOfTime as error:
            if max(spec.flops(shape), threads) <= _TRIVIAL_WORK:
                message = f"The kernel was still running after {seconds:g} s on a tiny shape, so it loops."
                raise RejectedError.of("timeout", "hang", message, error.line) from None
            raise RejectedError.of("unchecked", "out_of_time", str(error), error.line) from None
        print(printed, end="")

    subject = Subject(launch, plan.workspaces, build.header.deterministic)
    with deadline(seconds * effort.required + min(effort.seconds, 60) + seconds + _GRACE_SECONDS, too_large):
        try:
            run_trials(Cpu(), spec, shape, subject, effort, seed)
        except RejectedError as error:
            read = trace.unwritten_read
            raise (_blaming(error, read.message, read.line) if read else error) from None
    return Interpreted({launch.name for launch in plan.launches}, list(trace.coverage.items()))


def _sms(task: Task, build: Build, shape: Shape) -> int:
    """Few SMs stand in for a large shape. A grid that ignores `SMS` and fits a real card gets all of them."""
    spec, real = task.spec, task.architecture.typical_sms
    few = interpreter_sms(build.header, spec, shape)
    if any(refusal(build.header, spec, each, real) for each in (shape, *task.shapes)):
        return few
    is_fixed = build.plan(spec, shape, few) == build.plan(spec, shape, real)
    return real if is_fixed and all(build.is_resident(spec, each, real) for each in task.shapes) else few


def _blaming(error: RejectedError, read: str, line: int | None) -> RejectedError:
    """A read of unwritten shared memory is harmless if its value is dropped, so it counts only now."""
    first, *rest = error.rejection.diagnostics
    if first.kind == "not_finite":
        cause = Diagnostic(kind="uninitialised", message=f"{read} It gives NaN here.", line=line)
        return error.amended(diagnostics=(cause, first, *rest))
    suspect = Diagnostic(kind="suspect", message=f"{read} That may be the cause, or harmless.", line=line)
    return error.amended(diagnostics=(first, suspect, *rest))
