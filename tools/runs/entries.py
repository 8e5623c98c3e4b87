"""What a ledger says. Each entry is one thing that happened, with the evidence that the rules need."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from vibegemm.kernels.family.config import Config
from vibegemm.kernels.specs import Spec
from vibegemm.sandbox.reports import CheckReport, Measurement, Shape

Blob = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
"""The SHA-256 of a text in the run's folder."""
Decision = Literal["accepted", "rolled_back", "provisional"]


class Fact(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Limits(Fact):
    max_repairs: int = Field(default=5, ge=0)
    max_slowdown: float = Field(default=0.3, ge=0)
    """How much longer than the fastest kernel in its ancestry a candidate may take, as a fraction."""
    max_submissions: int = Field(default=200, ge=0)
    max_abandoned: int = Field(default=5, ge=1)
    """In a row."""


class Goal(Fact):
    """What a kernel must compute. Kernels are compared only within one goal."""

    spec: Spec
    shapes: tuple[Shape, ...]


class Transition(Fact):
    """One patch group's part of an integration."""

    group: str
    parent: Blob
    patch: Blob
    result: Blob


class _Entry(Fact):
    @property
    def blobs(self) -> list[str]:
        return []


class Started(_Entry):
    kind: Literal["started"] = "started"
    architecture: str
    limits: Limits
    goal: Goal
    source: Blob
    config: Config | None
    """The member of the family that the source descends from, if any."""
    check: CheckReport

    @property
    def blobs(self) -> list[str]:
        return [self.source]


class Opened(_Entry):
    """A step begins, on top of the head."""

    kind: Literal["opened"] = "opened"
    title: str
    guidance: str
    trajectory: str | None = None
    record: str | None = None
    record_hash: str | None = None
    config: Config | None = None
    """The member of the family that the step leads to."""
    proposal: Blob | None = None
    example: Blob | None = None
    """The family's own kernel with this step, where the step cannot be merged into the head."""
    variant: Goal | None = None
    """Makes it an integration: candidates are checked against this goal, and committed instead of timed."""
    localisation: Blob | None = None

    @property
    def blobs(self) -> list[str]:
        return [blob for blob in (self.proposal, self.example, self.localisation) if blob]


class Submitted(_Entry):
    kind: Literal["submitted"] = "submitted"
    candidate: str
    source: Blob
    check: CheckReport

    @property
    def blobs(self) -> list[str]:
        return [self.source]


class Abandoned(_Entry):
    """The agent left the open step. One whose submissions are spent needs no entry to be abandoned."""

    kind: Literal["abandoned"] = "abandoned"


class Decided(_Entry):
    kind: Literal["decided"] = "decided"
    candidate: str
    decision: Decision
    measurement: Measurement | None = None
    rollback_target: str | None = None
    """The kernel that it leaves in its place, if it is rolled back."""


class Committed(_Entry):
    """A variant's kernel becomes the head, and its goal the run's."""

    kind: Literal["committed"] = "committed"
    candidate: str
    transitions: tuple[Transition, ...]

    @property
    def blobs(self) -> list[str]:
        return [blob for each in self.transitions for blob in (each.parent, each.patch, each.result)]


class Rechecked(_Entry):
    """A later verdict: on a new card, or from launches that failed while they were timed."""

    kind: Literal["rechecked"] = "rechecked"
    candidate: str
    check: CheckReport


class Moved(_Entry):
    """The run meets a card. What another kind of card measured becomes provisional again."""

    kind: Literal["moved"] = "moved"
    gpu: str


class RolledBack(_Entry):
    kind: Literal["rolled_back"] = "rolled_back"
    rollback_target: str


Entry = Started | Opened | Submitted | Abandoned | Decided | Committed | Rechecked | Moved | RolledBack
ENTRY: TypeAdapter[Entry] = TypeAdapter(Annotated[Entry, Field(discriminator="kind")])
