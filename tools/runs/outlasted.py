"""Work that outlasted its call. It leaves a note in the run's folder, where run_status finds the result."""

import os
import time
from pathlib import Path
from typing import Any, Literal

import psutil
from pydantic import BaseModel, Field, ValidationError

from vibegemm.kernels.storage import home, write_atomically
from vibegemm.sandbox.cancellation import raise_if_cancelled
from vibegemm.tools.runs.store import run_folder


class Outlasted(BaseModel):
    format: Literal[1] = 1
    tool: str
    state: Literal["working", "finished", "failed", "interrupted"]
    result: dict[str, Any] | None = None
    error: str | None = None
    process: int = Field(default_factory=os.getpid)


def _path(run_id: str | None) -> Path:
    """Work that belongs to no run yet, as start_run's does, has its note in the state folder."""
    return (run_folder(run_id) if run_id else home()) / "outlasted.json"


def leave(run_id: str | None, note: Outlasted) -> None:
    write_atomically(_path(run_id), note.model_dump_json().encode(), durable=False)


def forget(run_id: str | None) -> None:
    _path(run_id).unlink(missing_ok=True)


def collect(run_id: str | None, wait: float = 0) -> Outlasted | None:
    """The note, as soon as its work has ended or `wait` seconds have passed."""
    deadline = time.monotonic() + wait
    while True:
        try:
            note = Outlasted.model_validate_json(_path(run_id).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None
        if note.state == "working" and not psutil.pid_exists(note.process):
            note.state = "interrupted"
        if note.state != "working" or time.monotonic() >= deadline:
            return note
        raise_if_cancelled()
        time.sleep(0.1)
