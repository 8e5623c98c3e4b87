"""Finding, creating and changing runs in the state folder."""

import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import ValidationError

from vibegemm.kernels.candidate.header import explain
from vibegemm.kernels.errors import InputError
from vibegemm.kernels.storage import home, sync
from vibegemm.sandbox.cancellation import raise_if_cancelled
from vibegemm.sandbox.task import Task
from vibegemm.tools.runs.entries import ENTRY, Abandoned, Entry, Goal, Opened, Started
from vibegemm.tools.runs.ledger import DamagedError, Ledger
from vibegemm.tools.runs.rules import Candidate, State, Step

_RUN_ID = re.compile(r"[A-Za-z0-9][\w-]{0,99}", re.ASCII)


class Run(State):
    """A ledger, and the state that the rules make of it."""

    def __init__(self, folder: Path) -> None:
        self.id = folder.name
        self.ledger = Ledger(folder)
        self.entries: list[Entry] = []
        try:
            for link in self.ledger.links:
                entry = ENTRY.validate_python(link.entry)
                if self.entries:
                    self.apply(entry)
                elif isinstance(entry, Started):
                    super().__init__(entry)
                else:
                    break
                self.entries.append(entry)
        except (InputError, ValidationError) as error:
            rule = (explain(error) if isinstance(error, ValidationError) else str(error)).rstrip(".")
            raise DamagedError(folder, f"line {len(self.entries) + 1} breaks a rule: {rule}") from None
        if not self.entries:
            raise DamagedError(folder, "the ledger does not begin with the run's start")

    def record(self, *entries: Entry) -> None:
        """Write entries if the rules allow them all. An error leaves the run intact, and this stale."""
        for entry in entries:
            self.apply(entry)
        self.ledger.append([entry.model_dump(mode="json") for entry in entries])
        self.entries += entries

    def open(self, opened: Opened) -> Step:
        """Begin a step, which abandons the open one."""
        self.record(*([Abandoned()] if self.open_step else []), opened)
        return self.steps[-1]

    def text(self, candidate: Candidate) -> str:
        return self.ledger.load(candidate.source)

    def task(self, goal: Goal) -> Task:
        return Task(goal.spec, self.architecture, goal.shapes)


def run_ids() -> list[str]:
    """Newest first."""
    return sorted((path.parent.name for path in home().glob("runs/[!.]*/ledger.jsonl")), reverse=True)


def run_folder(run_id: str) -> Path:
    name = run_id.strip()
    if not _RUN_ID.fullmatch(name) or not (home() / "runs" / name).is_dir():
        raise InputError(
            f"There is no run {run_id[:60]!r}. run_status lists the runs, and start_run makes one."
        )
    return home() / "runs" / name


def create_run(started: Started, source: str) -> str:
    """The folder appears whole or not at all."""
    runs = home() / "runs"
    runs.mkdir(parents=True, exist_ok=True)
    run_id = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
    with tempfile.TemporaryDirectory(dir=runs, prefix=".partial-") as staging:
        ledger = Ledger(Path(staging, run_id))
        ledger.store(source)
        ledger.append([started.model_dump(mode="json")])
        ledger.folder.rename(runs / run_id)
    sync(runs)
    return run_id


def read_run(run_id: str) -> Run:
    """The run as it is now, to look at. It never waits for a writer."""
    return Run(run_folder(run_id))


@contextmanager
def changing(run_id: str) -> Iterator[Run]:
    """The run, to change. Other writers, in any process, wait their turn."""
    folder = run_folder(run_id)
    lock = FileLock(folder / "lock")
    while not lock.is_locked:
        raise_if_cancelled()
        with suppress(Timeout):
            lock.acquire(timeout=0.2, poll_interval=0.01)
    try:
        yield Run(folder)
    finally:
        lock.release()
