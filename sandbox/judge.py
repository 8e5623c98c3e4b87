"""The judge, as its callers see it. Its methods are thread-safe, and work inside `cancellable`."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Protocol

from vibegemm.kernels.architectures import ARCHITECTURES, Architecture, parse_architecture
from vibegemm.kernels.runtime.driver import Gpu
from vibegemm.sandbox.cancellation import CancelledError, cancellable
from vibegemm.sandbox.reports import Analysis, CheckReport, Measurement
from vibegemm.sandbox.task import Task

__all__ = ["CancelledError", "Judge", "Task", "cancellable", "chosen_architecture", "judge"]


class Judge(Protocol):
    def gpu(self, architecture: Architecture) -> Gpu | None:
        """The kind of card that checks and times this architecture, or None where the interpreter checks."""

    def precompile(self, task: Task, sources: Sequence[str]) -> None:
        """Start compiling in parallel, so that a later `check` finds the binaries. Returns at once."""

    def check(self, task: Task, source: str, *, thorough: bool = False) -> CheckReport:
        """Compile and run a candidate. A slow one gets fewer launches, unless the check is `thorough`.

        Raises `InputError` for a malformed header, for preconditions that refuse one of the task's shapes
        and for a shape past the limits, and `MachineError` for what is not the candidate's fault.
        """

    def measure(self, task: Task, contenders: Mapping[str, str]) -> Measurement:
        """Time labelled sources that passed, side by side and beside the library. Needs a GPU."""

    def analyse(
        self,
        task: Task,
        source: str,
        microseconds: Sequence[float] | None = None,
        *,
        counters: bool = False,
    ) -> tuple[Analysis, ...]:
        """For each shape, the static report and the likely bottleneck, given its time if there is one."""


@cache
def judge() -> Judge:
    """This process's judge. Workers start when they are first needed."""
    from vibegemm.sandbox.court import Court

    return Court()


def chosen_architecture(text: str | None) -> Architecture:
    """The one that a user named, or else the richest that a GPU here runs, or else Hopper."""
    if text:
        return parse_architecture(text)
    return next(filter(judge().gpu, reversed(ARCHITECTURES.values())), ARCHITECTURES["sm90a"])
