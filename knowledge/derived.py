"""What is derived from the records and stored beside them: graphs, cliques, orders and first trajectories."""

import itertools
import math
from collections.abc import Iterable
from typing import ClassVar

from pydantic import BaseModel

from vibegemm.knowledge.record import Level, Record, digest
from vibegemm.knowledge.repository import REBUILD, Corpus, Repository
from vibegemm.knowledge.space import Space
from vibegemm.knowledge.stored import Stored

GRAPHS_FILE = "graphs.json.xz"
STORED_ARCHITECTURES = ("sm80", "sm90", "sm90a")
STORED_CLIQUES = 500
STORED_TRAJECTORIES = 100

Ids = list[str]


class LevelGraph(BaseModel, extra="forbid"):
    members: Ids
    compatible: list[tuple[int, int]]
    unknown: list[tuple[int, int]]
    """Pairs of positions among the members."""
    conflicts: int
    """How many pairs are neither."""
    forward: list[Ids]
    reverse: list[Ids]
    """The maximal cliques, in each of their two orders."""
    complete: bool


class Hierarchy(BaseModel, extra="forbid"):
    levels: dict[Level, LevelGraph]
    size: int
    """Of the space that the stored cliques span: the whole space, if every level is complete."""
    trajectories: list[Ids]
    """Its first few."""


class Derived(Stored):
    remedy: ClassVar[str] = REBUILD

    records: str
    """The hash of the records that it was derived from."""
    architectures: dict[str, Hierarchy]


def derive(corpus: Corpus) -> Derived:
    repository = Repository(corpus.records)
    hierarchies = {name: _hierarchy(repository, name) for name in STORED_ARCHITECTURES}
    return Derived(format=1, records=digest(corpus.hashes), architectures=hierarchies)


def _hierarchy(repository: Repository, architecture: str) -> Hierarchy:
    space = Space(repository, repository.select(architecture), architecture, STORED_CLIQUES)
    levels = {}
    for level, graph in space.graphs.items():
        cliques, unknown = space.cliques[level], graph.graph["unknown"]
        levels[level] = LevelGraph(
            members=ids(space.members[level]),
            compatible=sorted(graph.edges),
            unknown=sorted(unknown),
            conflicts=math.comb(len(graph), 2) - graph.number_of_edges() - len(unknown),
            forward=[ids(clique) for clique in cliques.found],
            reverse=[ids(reversed(clique)) for clique in cliques.found],
            complete=cliques.complete,
        )
    first = itertools.islice(space, STORED_TRAJECTORIES)
    return Hierarchy(levels=levels, size=space.size, trajectories=list(map(ids, first)))


def ids(records: Iterable[Record]) -> Ids:
    return [record.id for record in records]
