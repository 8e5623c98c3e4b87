"""The rules of a run. Its state is a fold over the ledger, and `apply` refuses what they do not allow.

Tools and `vibegemm verify` go through the same fold, so there is no second statement of the rules.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal

from vibegemm.kernels.architectures import parse_architecture
from vibegemm.kernels.errors import InputError
from vibegemm.kernels.family.config import Config
from vibegemm.sandbox.reports import CheckReport, Measurement
from vibegemm.tools.runs.entries import (
    Abandoned,
    Committed,
    Decided,
    Decision,
    Entry,
    Goal,
    Moved,
    Opened,
    Rechecked,
    RolledBack,
    Started,
    Submitted,
)


@dataclass(eq=False)
class Candidate:
    id: str
    source: str
    """Its blob."""
    goal: Goal
    config: Config | None
    check: CheckReport
    """The latest."""
    step: "Step | None" = None
    """None for the kernel that the run started from."""
    decision: Decision | None = None
    measurement: Measurement | None = None
    """The one that its decision rests on."""
    rivals: dict[str, "Candidate"] = field(default_factory=dict)
    """What it was measured beside, by role."""
    outran_ancestry: bool = False

    @property
    def parent(self) -> "Candidate | None":
        return self.step.parent if self.step else None

    @property
    def failed(self) -> bool:
        return self.check.verdict not in ("passed", "unchecked")

    @property
    def stands(self) -> bool:
        """Whether it was once the head, and nothing has told against it since."""
        return self.decision in ("accepted", "provisional") and not self.failed

    @property
    def is_proven(self) -> bool:
        """Whether it was checked, timed and accepted on the run's card."""
        return self.decision == "accepted" and not self.failed

    def ancestry(self) -> Iterator["Candidate"]:
        """Nearest first."""
        ancestor = self.parent
        while ancestor:
            yield ancestor
            ancestor = ancestor.parent


@dataclass(eq=False)
class Step:
    number: int
    opened: Opened
    parent: Candidate
    candidates: list[Candidate] = field(default_factory=list)
    attempts: int = 0
    """Its submissions, less those that nothing here could run."""
    chosen: Candidate | None = None
    """The candidate whose decision closed it."""

    @property
    def goal(self) -> Goal:
        return self.opened.variant or self.parent.goal

    @property
    def proposal(self) -> str | None:
        """The id by which tools name its proposal."""
        return f"p{self.number}" if self.opened.proposal else None

    @property
    def example(self) -> str | None:
        return f"e{self.number}" if self.opened.example else None

    @property
    def offers(self) -> dict[str, str]:
        """The blobs of its proposal or example, by their ids."""
        offered = {self.proposal: self.opened.proposal, self.example: self.opened.example}
        return {name: blob for name, blob in offered.items() if name and blob}

    @property
    def outcome(self) -> Literal["accepted", "rolled_back", "abandoned"]:
        """Of a closed step."""
        if self.chosen is None:
            return "abandoned"
        return "accepted" if self.chosen.stands else "rolled_back"


def _require(condition: object, broken_rule: str) -> None:
    if not condition:
        raise InputError(broken_rule)


class State:
    def __init__(self, started: Started) -> None:
        self.architecture = parse_architecture(started.architecture)
        self.limits = started.limits
        self.gpu: str | None = None
        """The kind of card that the standing decisions were measured on."""
        self.steps: list[Step] = []
        self.open_step: Step | None = None
        start = Candidate("c0", started.source, started.goal, started.config, started.check)
        _require(not start.failed, "A run cannot start from a kernel that fails its check.")
        start.decision = "provisional"
        self.candidates = {start.id: start}
        self._tip = start
        self._records: list[Candidate] = []
        """Each kernel that became the best of its goal, oldest first."""

    @property
    def standing_head(self) -> Candidate | None:
        """The head, or None if later checks have failed every kernel of its line."""
        return next((each for each in (self._tip, *self._tip.ancestry()) if each.stands), None)

    @property
    def head(self) -> Candidate:
        if self.standing_head is None:
            faults = " ".join(map(str, self._tip.check.diagnostics[:2]))
            raise InputError(
                f"The run has no head: {self._tip.id} and its ancestors failed later checks "
                f"({self._tip.check.verdict}). {faults} Call start_run with a repaired kernel."
            )
        return self.standing_head

    @property
    def goal(self) -> Goal:
        return (self.standing_head or self._tip).goal

    @property
    def best(self) -> Candidate | None:
        return self.best_of(self.goal)

    def best_of(self, goal: Goal) -> Candidate | None:
        return next((each for each in reversed(self._records) if each.is_proven and each.goal == goal), None)

    @property
    def submissions_left(self) -> int:
        return self.limits.max_submissions - (len(self.candidates) - 1)

    @property
    def next_candidate_id(self) -> str:
        return f"c{len(self.candidates)}"

    @property
    def repairs_left(self) -> int:
        """The submissions that the open step still takes after its first."""
        if self.open_step is None:
            return 0
        repairs = self.limits.max_repairs - max(self.open_step.attempts - 1, 0)
        return max(min(repairs, self.submissions_left - (not self.open_step.attempts)), 0)

    @property
    def takes_submissions(self) -> bool:
        step = self.open_step
        return step is not None and step.attempts <= self.limits.max_repairs and self.submissions_left > 0

    @property
    def exhaustion(self) -> str | None:
        """Why no further step may open. The open step counts as abandoned, for opening one would leave it."""
        if self.submissions_left <= 0:
            return f"The run's {self.limits.max_submissions} submissions are spent."
        in_a_row = len(list(takewhile(lambda step: step.chosen is None, reversed(self.steps))))
        if in_a_row >= self.limits.max_abandoned:
            return f"{in_a_row} steps in a row were abandoned, which is the run's limit."
        return None

    def candidate(self, name: str) -> Candidate:
        """By its id, or as `head` or `best`."""
        wanted = name.strip().lower()
        if wanted == "best" and self.best is None:
            raise InputError("The run has no best, for nothing was timed. Use the head, or a candidate's id.")
        found = (
            self.head if wanted == "head" else self.best if wanted == "best" else self.candidates.get(wanted)
        )
        if found is None:
            raise InputError(
                f"The run has no candidate {name[:40]!r}. It has c0 to c{len(self.candidates) - 1}; "
                "compile_and_check gives a source its id."
            )
        return found

    def offering_step(self, name: str) -> Step:
        """The step whose proposal or example has this id."""
        wanted = name.strip().lower()
        for step in self.steps:
            if wanted in step.offers:
                return step
        raise InputError(f"The run has no proposal {name[:40]!r}. run_status shows the open step's.")

    def blob(self, name: str) -> str:
        """Of a candidate, a proposal or an example."""
        wanted = name.strip().lower()
        if wanted.startswith(("p", "e")):
            return self.offering_step(wanted).offers[wanted]
        return self.candidate(wanted).source

    def submitting_step(self) -> Step:
        """The step that takes the next submission."""
        if self.open_step is None:
            way_out = self.exhaustion or "Call next_trajectory_step to open one."
            raise InputError(f"No step is open, so nothing can be submitted. {way_out}")
        _require(
            self.takes_submissions,
            "The step's submissions are spent. Go on with one that passed, or call next_trajectory_step.",
        )
        return self.open_step

    def deciding_step(self, candidate: Candidate) -> Step:
        """The open step, if this candidate may close it."""
        _require(
            not candidate.failed,
            f"{candidate.id} failed its check ({candidate.check.verdict}), so it cannot go on. "
            "Submit a repair to compile_and_check, or call next_trajectory_step.",
        )
        if self.open_step is None or candidate.step is not self.open_step:
            raise InputError(
                f"The step of {candidate.id} is closed. Submit its source again in an open step."
            )
        return self.open_step

    def rivals(self, candidate: Candidate) -> dict[str, Candidate]:
        """The kernels that a candidate is timed beside, by their roles."""
        line = [each for each in candidate.ancestry() if each.is_proven and each.goal == candidate.goal]
        nearest = line[0] if line else None
        roles = {
            "head": nearest,
            "fastest_ancestor": next((each for each in line if each.outran_ancestry), nearest),
            "best": self.best_of(candidate.goal),
        }
        return {role: rival for role, rival in roles.items() if rival}

    def decide(self, candidate: Candidate, measurement: Measurement | None) -> Decided:
        """The entry that the rules call for, given a measurement or the lack of a card to take one."""
        decision: Decision = "provisional" if measurement is None else "accepted"
        if measurement and (rival := self.rivals(candidate).get("fastest_ancestor")):
            slowest = min(timing.speedup(candidate.id, rival.id).value for timing in measurement.timings)
            if 1 / slowest > 1 + self.limits.max_slowdown:
                decision = "rolled_back"
        # Submitting the same text on the same head again is no second chance.
        if any(
            (each.decision, each.source, each.parent) == ("rolled_back", candidate.source, candidate.parent)
            for each in self.candidates.values()
        ):
            decision = "rolled_back"
        target = next((each.id for each in candidate.ancestry() if each.stands), None)
        return Decided(
            candidate=candidate.id,
            decision=decision,
            measurement=measurement,
            rollback_target=target if decision == "rolled_back" else None,
        )

    def apply(self, entry: Entry) -> None:
        """Raises `InputError` for an entry that breaks a rule."""
        match entry:
            case Started():
                raise InputError("A run starts only once.")
            case Opened():
                _require(self.open_step is None, "A step is open already.")
                _require(not self.exhaustion, f"{self.exhaustion} Call export_kernel, or start a new run.")
                self.open_step = Step(len(self.steps) + 1, entry, self.head)
                self.steps.append(self.open_step)
            case Submitted():
                self._submit(entry)
            case Abandoned():
                _require(self.open_step, "No step is open to abandon.")
                self.open_step = None
            case Decided():
                self._decide(entry)
            case Committed():
                self._commit(entry)
            case Rechecked():
                candidate = self.candidate(entry.candidate)
                _require(not candidate.failed, f"{candidate.id} has failed, and that is final.")
                candidate.check = entry.check
            case Moved():
                self._move(entry.gpu)
            case RolledBack():
                self._roll_back(self.candidate(entry.rollback_target))
        step = self.open_step
        if step and not self.takes_submissions and all(each.failed for each in step.candidates):
            self.open_step = None

    def _submit(self, entry: Submitted) -> None:
        step = self.submitting_step()
        _require(entry.candidate == self.next_candidate_id, "Candidates are numbered in order.")
        in_family = step.parent.config or entry.source in step.offers.values()
        config = (step.opened.config or step.parent.config) if in_family else None
        candidate = Candidate(entry.candidate, entry.source, step.goal, config, entry.check, step)
        self.candidates[candidate.id] = candidate
        step.candidates.append(candidate)
        step.attempts += entry.check.verdict != "unchecked"

    def _decide(self, entry: Decided) -> None:
        candidate, measurement = self.candidate(entry.candidate), entry.measurement
        is_first = candidate.decision is None
        if is_first:
            step = self.deciding_step(candidate)
            _require(not step.opened.variant, "A variant's kernel goes to commit_integration.")
        else:
            is_due = candidate.decision == "provisional" and candidate.stands and measurement
            _require(is_due, f"The decision on {candidate.id} is final.")
        rivals = self.rivals(candidate)
        if measurement:
            self._require_evidence(candidate, measurement, {rival.id for rival in rivals.values()})
        _require(
            entry == self.decide(candidate, measurement), "The decision does not follow from its timing."
        )
        candidate.decision, candidate.measurement, candidate.rivals = entry.decision, measurement, rivals
        if is_first:
            self._close(step, candidate)
        if measurement and candidate.is_proven:
            fastest, best = rivals.get("fastest_ancestor"), rivals.get("best")
            candidate.outran_ancestry = not fastest or measurement.speedup(candidate.id, fastest.id).value > 1
            if not best or measurement.speedup(candidate.id, best.id).is_gain:
                self._records.append(candidate)

    def _require_evidence(self, candidate: Candidate, measurement: Measurement, rivals: set[str]) -> None:
        _require(
            candidate.check.verdict == "passed" and candidate.check.gpu == measurement.gpu == self.gpu,
            f"{candidate.id} must pass its check on the run's card before it is timed.",
        )
        _require(
            tuple(timing.shape for timing in measurement.timings) == candidate.goal.shapes
            and all(
                min(timing.rounds.get(label) or [0]) > 0
                for timing in measurement.timings
                for label in (candidate.id, *rivals)
            ),
            f"{candidate.id} must be timed at every shape, beside its fastest ancestor and the best.",
        )

    def _commit(self, entry: Committed) -> None:
        candidate = self.candidate(entry.candidate)
        step = self.deciding_step(candidate)
        _require(step.opened.variant, f"{candidate.id} integrates no variant. Call localize_patch first.")
        _require(step.parent is self.head, "The backbone is no longer the head. Call localize_patch again.")
        _require(
            [step.parent.source, *(each.result for each in entry.transitions)]
            == [*(each.parent for each in entry.transitions), candidate.source],
            "The transitions must lead from the backbone to the candidate.",
        )
        candidate.decision = "provisional"
        self._close(step, candidate)

    def _close(self, step: Step, chosen: Candidate) -> None:
        step.chosen, self.open_step = chosen, None
        if chosen.stands:
            self._tip = chosen

    def _move(self, gpu: str) -> None:
        _require(gpu != self.gpu, "The run is on that card already.")
        self.gpu = gpu
        self._records.clear()
        for candidate in self.candidates.values():
            if candidate.decision == "accepted":
                candidate.decision, candidate.measurement = "provisional", None

    def _roll_back(self, target: Candidate) -> None:
        heads = [each.id for each in self.candidates.values() if each.stands]
        _require(
            target.stands,
            f"Only a kernel that was once the head, and still stands, is a rollback target. {target.id} is "
            f"not; these are: {', '.join(heads[-40:])}.",
        )
        self._tip, self.open_step = target, None
