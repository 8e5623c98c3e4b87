"""The user's own additions: strategies that won in a run, and verdicts on pairs that were unknown."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from vibegemm.knowledge.record import Record
from vibegemm.knowledge.stored import Stored, user_folder


class Opinion(BaseModel, frozen=True, extra="forbid"):
    """A model's verdict on a pair. It counts only while the constraints leave that pair unknown."""

    id: str
    pair: tuple[str, str]
    verdict: Literal["compatible", "conflict"]
    reason: str


class Overlay(Stored):
    records: dict[str, Record] = {}
    opinions: dict[str, Opinion] = {}


def overlay_path() -> Path:
    return user_folder() / "overlay.json"
