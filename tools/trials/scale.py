"""How fast are queries and planning, with the corpus as it is and with many times its records?"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from vibegemm.kernels.architectures import ARCHITECTURES
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.specs import load_spec
from vibegemm.knowledge.planner import History, remaining_steps
from vibegemm.knowledge.repository import CORPUS_FILE, SHIPPED, Corpus, repository
from vibegemm.knowledge.stored import user_folder
from vibegemm.sandbox.reports import Report
from vibegemm.tools.query_records import query_records

QUERIES = ("wgmma bf16", "stream-k", "bank conflicts", "small M decode", "wgmma", "")
_REPEATS = 9


class Speeds(Report):
    """Milliseconds, in a new process that has done its imports."""

    records: int
    first_trajectory: float
    """Reading the corpus, building the graphs, ranking, and every step of a run."""
    first_query: float
    """With building the index."""
    warm_query: float
    """The median of the slowest query, through the tool."""


def measure(times: int) -> Speeds:
    with tempfile.TemporaryDirectory() as home:
        corpus = multiplied(Corpus.read(SHIPPED / CORPUS_FILE), times)
        corpus.write(Path(home, user_folder().name, CORPUS_FILE))
        command = [sys.executable, "-P", "-m", __name__]
        printed = subprocess.check_output(command, env={**os.environ, "VIBEGEMM_HOME": home})
    return Speeds.model_validate_json(printed)


def multiplied(corpus: Corpus, times: int) -> Corpus:
    """With copies of every record, curated ones too, under new ids."""
    copies = [
        record.model_copy(update={"id": f"{record.id}-{number}"})
        for number in range(1, times)
        for record in corpus.records
    ]
    return corpus.model_copy(update={"records": corpus.records + copies})


def _speeds() -> Speeds:
    problem = Problem.of(load_spec("gemm"), ARCHITECTURES["sm90a"], dict.fromkeys("MNK", 4096))
    return Speeds(
        first_trajectory=_milliseconds(lambda: list(remaining_steps([problem], History(Config())))),
        first_query=_milliseconds(query_records, QUERIES[0]),
        warm_query=max(
            statistics.median(_milliseconds(query_records, text) for _ in range(_REPEATS)) for text in QUERIES
        ),
        records=len(repository().records),
    )


def _milliseconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return (time.perf_counter() - start) * 1000


if __name__ == "__main__":
    print(_speeds().model_dump_json())
