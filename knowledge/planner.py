"""The next step of a run. The planner keeps no state: all that it knows of a run is the `History`.

The first trajectory climbs from the naive kernel a record at a time. Each later one shares most of its
records with the head, so it is taken in one step. Strategies that have no recipe come last.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.problem import Problem
from vibegemm.knowledge import guidance
from vibegemm.knowledge.facets import facts
from vibegemm.knowledge.memory import Memory, recall
from vibegemm.knowledge.ranking import expected, family_space, ranked
from vibegemm.knowledge.record import Record, digest
from vibegemm.knowledge.repository import repository
from vibegemm.knowledge.route import Move, difference, route, settings
from vibegemm.knowledge.space import Trajectory, applicable, fields

TRAJECTORIES = 8
"""How many are tried before the strategies that have no recipe."""
_ADVICE = "advice"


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
    """The head's text, so that a kernel is not taught what it already does."""
    gpu: str | None = None
    """The card whose remembered measurements count."""


@dataclass(frozen=True)
class PlannedStep:
    trajectory: str
    record: Record
    title: str
    guidance: str
    base: Config | None = None
    """What the step changes: the head, or for a foreign kernel the family's kernel without this step."""
    config: Config | None = None
    """What it becomes. None, like `base`, where the record has no recipe."""


def next_step(problems: Sequence[Problem], history: History) -> PlannedStep | None:
    return next(remaining_steps(problems, history), None)


def remaining_steps(
    problems: Sequence[Problem], history: History, memories: Sequence[Memory] | None = None
) -> Iterator[PlannedStep]:
    """The steps to come if each is accepted. All those with a recipe come first."""
    memories = memories or [recall(problem, history.gpu) for problem in problems]
    planner = _Planner(tuple(problems), history, memories)
    yield from planner.climb()
    # Comparing ends takes proposals, which a foreign kernel does not get.
    if history.head is not None:
        yield from planner.jumps()
    yield from planner.advice()


def _name(kind: str, end: Config) -> str:
    return f"{kind}-{digest(end.recipe())[:6]}"


class _Planner:
    def __init__(self, problems: tuple[Problem, ...], history: History, memories: Sequence[Memory]) -> None:
        self.problems, self.history, self.memories = problems, history, memories
        self.repository = repository()
        self.space = family_space(self.repository, problems)
        self.ends = expected(problems, memories)
        # Leaving a step prunes nothing for a foreign kernel, which may have had that technique all along.
        kept = ("accepted",) if history.head else ("accepted", "abandoned")
        self.accepted = [step.config for step in history.steps if step.config and step.outcome in kept]
        self.abandoned = {step.record for step in history.steps if step.outcome not in kept}
        self.head = history.head or (self.accepted or [Config()])[-1]
        self.tried = {self.head, *(step.config for step in history.steps if step.config)}
        self.begun = {step.trajectory for step in history.steps} - {_ADVICE}

    def climb(self) -> Iterator[PlannedStep]:
        steps = self.history.steps
        if steps:
            goes_on = all(s.trajectory == steps[0].trajectory and s.outcome != "rolled_back" for s in steps)
            ends = [end for end in self.ends if goes_on and _name("climb", end) == steps[0].trajectory]
        else:
            ends = ranked(self.ends, ()) if self.head == Config() else []
        if not (best := self._first_allowed([end for end in ends if end not in self.tried])):
            return
        end, trajectory = best
        records = tuple(record for record in trajectory if record.id not in self.abandoned)
        for move in route(records, end, self.problems, [*self.accepted, self.head], self.tried):
            if self.history.head is None and self._is_present(move.records[0]):
                self.head = move.config
            else:
                yield self._take(_name("climb", end), move, guidance.for_climb(move, end))

    def jumps(self) -> Iterator[PlannedStep]:
        while len(self.begun) < TRAJECTORIES and (best := self._first_allowed(ranked(self.ends, self.tried))):
            end, trajectory = best
            # A field that goes back to its default has a record only in the head's trajectory.
            by_field = {field: each for each in (*self._in_head(), *trajectory) for field in fields(each)}
            changed = (by_field[field] for field in difference(self.head, end) if field in by_field)
            move = Move(tuple({each.id: each for each in changed}.values()) or trajectory, self.head, end)
            yield self._take(_name("jump", end), move, guidance.for_jump(move))

    def advice(self) -> Iterator[PlannedStep]:
        architecture, in_head = self.problems[0].architecture.name, self._in_head()
        offered = {step.record for step in self.history.steps}
        situations = [{**facts(problem), **settings(self.head)} for problem in self.problems]
        strategies = (each for each in self.repository.select(architecture) if each.kind == "curated")
        records = applicable((each for each in strategies if not each.recipe), situations)
        records.sort(key=lambda record: -sum(memory.gain(record.id) for memory in self.memories))
        for record in records:
            verdicts = {each.id: self.repository.verdict(record, each, architecture) for each in in_head}
            conflicts = any(verdict.verdict == "conflict" for verdict in verdicts.values())
            if not (conflicts or record.id in offered or self._is_present(record)):
                yield PlannedStep(_ADVICE, record, *guidance.for_advice(record, verdicts))

    def _first_allowed(self, ends: Sequence[Config]) -> tuple[Config, Trajectory] | None:
        """The first of these ends that the graphs allow, with its trajectory."""
        return next(((end, way) for end in ends if (way := self.space.leading_to(settings(end)))), None)

    def _in_head(self) -> Trajectory:
        return self.space.leading_to(settings(self.head)) or ()

    def _is_present(self, record: Record) -> bool:
        source = self.history.source.lower()
        return any(primitive.lower() in source for primitive in record.primitives)

    def _take(self, trajectory: str, move: Move, words: tuple[str, str]) -> PlannedStep:
        self.head = move.config
        self.tried.add(move.config)
        self.begun.add(trajectory)
        return PlannedStep(trajectory, move.records[0], *words, move.base, move.config)
