"""The tool that says which records can be in one kernel, and why."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Annotated, get_args

from pydantic import Field

from vibegemm.kernels.architectures import parse_architecture
from vibegemm.kernels.errors import InputError
from vibegemm.knowledge.compatibility import Ruling, open_pairs
from vibegemm.knowledge.record import LEVELS, parse_choice
from vibegemm.knowledge.repository import Repository, repository
from vibegemm.tools.paging import Cursor, Limit, Row, first_position, page
from vibegemm.tools.toolkit import Answer

_RULINGS: tuple[Ruling, ...] = get_args(Ruling)


class Pairs(Answer):
    total: int
    counts: dict[str, int]
    """Of each verdict among all the pairs, on this page or not."""
    pairs: list[Row]
    cursor: str | None = None


def compatible_pairs(
    record_ids: Annotated[list[str] | None, Field(max_length=100, description="Two or more ids.")] = None,
    architecture: Annotated[str | None, Field(description="Such as sm80, sm90a or H100.")] = None,
    level: Annotated[str | None, Field(description=f"One of {', '.join(LEVELS)}.")] = None,
    verdict: Annotated[str | None, Field(description=f"Show only one of {', '.join(_RULINGS)}.")] = None,
    limit: Limit = 40,
    cursor: Cursor = None,
) -> Pairs:
    """Say whether techniques can be in one kernel: every pair of `record_ids`, or of an architecture's level.

    Each pair is `compatible`, in `conflict` or `unknown`, with the reason. Verdicts follow from what the
    records provide, require and exclude. Where a run has shown you the answer for an unknown pair, save it
    with add_knowledge.
    """
    known = repository()
    target = parse_architecture(architecture).name if architecture else None
    wanted = parse_choice("verdict", verdict, _RULINGS) if verdict else None
    if record_ids:
        names = tuple(dict.fromkeys(known.record(name).id for name in record_ids))
    elif target and level:
        names = tuple(each.id for each in known.select(target, parse_choice("level", level, LEVELS)))
    else:
        raise InputError("Give record_ids, or both architecture and level.")
    if len(names) < 2:
        raise InputError("A pair takes two different records. Give another id; query_records finds them.")
    rulings = _rulings(known, names, target)
    counts: Counter[str] = Counter(rulings.values())
    counts["conflict"] += math.comb(len(names), 2) - len(rulings)
    total = counts[wanted] if wanted else counts.total()
    start = first_position(cursor, total)
    # In this order the pairs among the first records, which are the curated ones, come before all others.
    every = ((first, second) for second in range(len(names)) for first in range(second))
    chosen = (pair for pair in every if wanted in (None, rulings.get(pair, "conflict")))

    def rows() -> Iterator[Row]:
        for first, second in itertools.islice(chosen, start, None):
            found = known.verdict(known.records[names[first]], known.records[names[second]], target)
            yield {"pair": [names[first], names[second]], **found._asdict()}

    pairs, following = page(rows(), start, limit, total)
    return Pairs(
        total=total,
        counts={ruling: counts[ruling] for ruling in _RULINGS},
        pairs=pairs,
        cursor=following,
        next="Read a record by giving its id to query_records, or try one with next_trajectory_step's idea.",
    )


@lru_cache(maxsize=8)
def _rulings(known: Repository, names: tuple[str, ...], target: str | None) -> dict[tuple[int, int], Ruling]:
    """Of every pair but the alternatives, which all conflict."""
    records = [known.records[name] for name in names]
    return {
        (first, second): known.verdict(records[first], records[second], target).verdict
        for first, second in open_pairs(records)
    }
