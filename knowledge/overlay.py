"""The user's own additions: strategies that won in a run, and verdicts on pairs that were unknown."""

from pathlib import Path
from typing import ClassVar, Literal, get_args

from pydantic import BaseModel, Field

from vibegemm.knowledge.record import Record
from vibegemm.knowledge.stored import Stored, user_folder

Stance = Literal["compatible", "conflict"]


class Opinion(BaseModel, frozen=True, extra="forbid"):
    """A model's verdict on a pair. It counts only while the constraints leave that pair unknown."""

    VERDICTS: ClassVar[tuple[Stance, ...]] = get_args(Stance)

    id: str
    pair: tuple[str, str]
    verdict: Stance
    reason: str


class Overlay(Stored):
    records: dict[str, Record] = Field(default_factory=dict)
    opinions: dict[str, Opinion] = Field(default_factory=dict)


def overlay_path() -> Path:
    return user_folder() / "overlay.json"
