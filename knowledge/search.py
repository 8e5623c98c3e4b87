"""Filters and ranked text search over records, by SQLite's full-text index."""

import re
import sqlite3
import threading
from collections.abc import Iterable

from vibegemm.knowledge.record import Record

_COLUMN_WEIGHTS = {"title": 6.0, "tags": 3.0, "names": 2.0, "body": 1.0}
_KIND_WEIGHTS = {"curated": 2.0, "parameterised": 1.2, "concrete": 1.0}
_MAX_WORDS = 24


class Index:
    def __init__(self, records: Iterable[Record]) -> None:
        # With no text to rank by, strategies come before the thousands of instances.
        self._records = sorted(records, key=lambda record: -_KIND_WEIGHTS[record.kind])
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None

    def find(
        self,
        text: str = "",
        *,
        architecture: str | None = None,
        level: str | None = None,
        kind: str | None = None,
        tag: str | None = None,
    ) -> list[Record]:
        """Best first. Records that have all of the words; or, if none has, those that have any."""

        def admitted(records: Iterable[Record]) -> list[Record]:
            return [
                record
                for record in records
                if (not architecture or architecture in record.architectures)
                and (not level or level == record.level)
                and (not kind or kind == record.kind)
                and (not tag or tag in record.tags)
            ]

        if not text.strip():
            return admitted(self._records)
        # Quoted, so that nothing typed is query syntax. "stream-k" stays one phrase.
        words = [f'"{word}"' for word in re.findall(r"[^\W_]+(?:[-._][^\W_]+)*", text)[:_MAX_WORDS]]
        if not words:
            return []
        return admitted(self._ranked(" AND ".join(words))) or admitted(self._ranked(" OR ".join(words)))

    def _ranked(self, query: str) -> list[Record]:
        weights = ", ".join(map(str, _COLUMN_WEIGHTS.values()))
        with self._lock:
            self._database = self._database or self._build()
            rows = self._database.execute(
                f"SELECT rowid, bm25(records, {weights}) FROM records WHERE records MATCH ?", (query,)
            ).fetchall()
        rows.sort(key=lambda row: row[1] * _KIND_WEIGHTS[self._records[row[0]].kind])
        return [self._records[position] for position, _ in rows]

    def _build(self) -> sqlite3.Connection:
        database = sqlite3.connect(":memory:", check_same_thread=False)
        columns = ", ".join(_COLUMN_WEIGHTS)
        database.execute(f"CREATE VIRTUAL TABLE records USING fts5({columns}, tokenize=porter, content='')")
        database.executemany(
            f"INSERT INTO records (rowid, {columns}) VALUES (?, ?, ?, ?, ?)",
            (
                (
                    position,
                    record.title,
                    " ".join(record.tags),
                    " ".join((record.id, *record.primitives, *record.recipe)),
                    " ".join((record.strategy, record.pays, record.pitfalls, record.credit)),
                )
                for position, record in enumerate(self._records)
            ),
        )
        return database
