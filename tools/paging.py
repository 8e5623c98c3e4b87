"""Pages of a long list, for the tools that read the knowledge repository."""

import json
from collections.abc import Iterable
from itertools import islice
from typing import Annotated, Any

from pydantic import Field

from vibegemm.kernels.errors import InputError

Limit = Annotated[
    int, Field(ge=1, le=1000, description="The most to return. A page also ends when it is full.")
]
Cursor = Annotated[
    str | None, Field(description="The cursor of the page before, with the same other arguments.")
]
Row = dict[str, Any]

_PAGE_CHARACTERS = 18_000


def first_position(cursor: str | None, total: int) -> int:
    text = (cursor or "").strip() or "0"
    if not (text.isdecimal() and len(text) < 12 and int(text) <= total):
        raise InputError(f"{text[:40]!r} is no cursor of this query. Leave it out to get the first page.")
    return int(text)


def page(rows: Iterable[Row], start: int, limit: int, total: int) -> tuple[list[Row], str | None]:
    """From the rows at and after `start`: those that fit an answer, and the next cursor if any are left."""
    taken: list[Row] = []
    size = 0
    for row in islice(rows, limit):
        size += len(json.dumps(row, ensure_ascii=False)) + len(", ")
        if taken and size > _PAGE_CHARACTERS:
            break
        taken.append(row)
    end = start + len(taken)
    return taken, str(end) if end < total else None
