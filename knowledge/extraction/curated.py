"""Our own strategies, from curated/LEVEL.toml."""

import re
import tomllib
from collections.abc import Iterator
from typing import Any

from vibegemm.knowledge.extraction.cutlass import Cutlass
from vibegemm.knowledge.naming import since
from vibegemm.knowledge.record import LEVELS, Constraints, Record, Value
from vibegemm.knowledge.repository import CURATED


def read_tables(name: str) -> dict[str, Any]:
    tables = tomllib.loads((CURATED / f"{name}.toml").read_text(encoding="utf-8"))
    del tables["format"]
    return tables


def curated_records(cutlass: Cutlass) -> Iterator[Record]:
    for level in LEVELS:
        for name, table in read_tables(level).items():
            stated = {key: table.pop(key) for key in Constraints.model_fields if key in table}
            parameters = {field: _values(each) for field, each in table.pop("parameters", {}).items()}
            # A recipe provides what it sets.
            fixed = {field: (value,) for field, value in table.get("recipe", {}).items()}
            stated["provides"] = fixed | parameters | stated.get("provides", {})
            cited = (cutlass.cite(file, words) for file, words in table.pop("cites", {}).items())
            yield Record(
                id=name,
                level=level,
                kind="curated",
                architectures=since(table.pop("since", "sm75")),
                parameters=parameters,
                constraints=Constraints(**stated),
                source=tuple(filter(None, cited)),
                model_labelled=True,
                **table,
            )


def _values(written: str | list[Value]) -> tuple[Value, ...]:
    """A list, or a range such as `8..256/8`."""
    if isinstance(written, list):
        return tuple(written)
    first, last, *step = map(int, re.split(r"\.\.|/", written))
    return tuple(range(first, last + 1, *step))
