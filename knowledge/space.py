"""Trajectories: one ordered clique from each level, joined from Atom to Device."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from vibegemm.knowledge.compatibility import unmet
from vibegemm.knowledge.facets import NAIVE
from vibegemm.knowledge.graphs import Clique, Cliques, level_graph, maximal_cliques
from vibegemm.knowledge.record import LEVELS, Level, Record, Value
from vibegemm.knowledge.repository import Repository

Trajectory = tuple[Record, ...]
Settings = Mapping[str, Value]
"""A configuration of the kernel family, field by field."""


def fields(record: Record) -> list[str]:
    """The fields of a configuration that the record sets."""
    return [facet for facet in record.constraints.provides if facet in NAIVE]


def expresses(record: Record, settings: Settings) -> bool:
    """Whether the record, with some choice of its parameters, is part of this configuration."""
    provides = record.constraints.provides
    return bool(record.recipe) and all(settings[field] in provides[field] for field in fields(record))


@dataclass(frozen=True)
class Space:
    """Every trajectory over some records. They are only ever made one at a time."""

    cliques: Mapping[Level, Cliques]

    @classmethod
    def of(cls, repository: Repository, records: Iterable[Record], architecture: str) -> Self:
        levels: dict[Level, list[Record]] = {level: [] for level in LEVELS}
        for record in records:
            levels[record.level].append(record)
        return cls(
            {
                level: maximal_cliques(level_graph(repository, members, architecture))
                for level, members in levels.items()
            }
        )

    @property
    def size(self) -> int:
        return math.prod(len(self._orders(level)) for level in LEVELS)

    @property
    def complete(self) -> bool:
        """False if a level has cliques past the budget, so that `size` is a lower bound."""
        return all(cliques.complete for cliques in self.cliques.values())

    def __iter__(self) -> Iterator[Trajectory]:
        return map(_joined, itertools.product(*map(self._orders, LEVELS)))

    def sample(self, generator: random.Random) -> Trajectory:
        """Any trajectory, each as likely as another."""
        return _joined(generator.choice(self._orders(level)) for level in LEVELS)

    def leading_to(self, settings: Settings) -> Trajectory | None:
        """The records that make this configuration, in order; None if no trajectory holds them all."""

        def in_use(clique: Clique) -> Clique:
            return tuple(record for record in clique if expresses(record, settings))

        def covered(records: Iterable[Record]) -> set[str]:
            return {field for record in records for field in record.recipe}

        changed = {field for field, value in settings.items() if value != NAIVE[field]}
        trajectory = _joined(
            max(
                map(in_use, self.cliques[level].found),
                key=lambda each: len(covered(each) & changed),
                default=(),
            )
            for level in LEVELS
        )
        return trajectory if changed <= covered(trajectory) else None

    def _orders(self, level: Level) -> list[Clique]:
        """Each clique forward, then in reverse where that differs."""
        found = self.cliques[level].found
        return [order for each in found for order in ([each, each[::-1]] if len(each) > 1 else [each])] or [
            ()
        ]


def applicable(records: Iterable[Record], problems: Iterable[Settings]) -> list[Record]:
    """Pruned by the problem: those whose constraints the facts of at least one shape meet."""
    facts = list(problems)
    return [record for record in records if any(unmet(record, each) is None for each in facts)]


def _joined(cliques: Iterable[Clique]) -> Trajectory:
    return tuple(itertools.chain.from_iterable(cliques))
