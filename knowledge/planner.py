"""The next step of a run. The planner keeps no state: all that it knows of a run is the `History`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from vibegemm.kernels.family.config import Config
from vibegemm.knowledge.record import Record

if TYPE_CHECKING:
    from vibegemm.kernels.family.problem import Problem


@dataclass(frozen=True)
class PastStep:
    """A closed step that the planner gave. A provisional step counts as accepted."""

    trajectory: str
    record: str
    config: Config | None
    outcome: Literal["accepted", "rolled_back", "abandoned"]


@dataclass(frozen=True)
class History:
    head: Config | None
    """The configuration that the head descends from, or None for a kernel from outside the family."""
    steps: Sequence[PastStep] = ()
    source: str = ""
    """The head's text, so that a foreign kernel is not taught what it already does."""
    gpu: str | None = None
    """The card whose remembered measurements count."""


@dataclass(frozen=True)
class PlannedStep:
    trajectory: str
    record: Record
    guidance: str
    base: Config | None = None
    """What the step changes: the head, or for a foreign kernel the family's kernel without this step."""
    config: Config | None = None
    """What it becomes. None, like `base`, where the record has no recipe."""


def remaining_steps(problems: Sequence["Problem"], history: History) -> Iterator[PlannedStep]:
    """The steps to come if each is accepted. All those with a recipe come first."""
    return iter(())


def next_step(problems: Sequence["Problem"], history: History) -> PlannedStep | None:
    return next(remaining_steps(problems, history), None)
