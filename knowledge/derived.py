"""What is derived from the records and stored beside them: graphs, cliques, orders and first trajectories."""

import itertools
from typing import ClassVar

from pydantic import BaseModel

from vibegemm.knowledge.graphs import Clique, level_graph, maximal_cliques
from vibegemm.knowledge.record import LEVELS, Level, digest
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
    levels, cliques = {}, {}
    for level in LEVELS:
        records = repository.select(architecture, level)
        graph = level_graph(repository, records, architecture)
        cliques[level] = maximal_cliques(graph, STORED_CLIQUES)
        pairs = len(records) * (len(records) - 1) // 2
        levels[level] = LevelGraph(
            members=_ids(tuple(records)),
            compatible=sorted(graph.edges),
            unknown=sorted(graph.graph["unknown"]),
            conflicts=pairs - graph.number_of_edges() - len(graph.graph["unknown"]),
            forward=[_ids(clique) for clique in cliques[level].found],
            reverse=[_ids(clique[::-1]) for clique in cliques[level].found],
            complete=cliques[level].complete,
        )
    space = Space(cliques)
    first = itertools.islice(space, STORED_TRAJECTORIES)
    return Hierarchy(levels=levels, size=space.size, trajectories=[_ids(each) for each in first])


def _ids(records: Clique) -> Ids:
    return [record.id for record in records]
