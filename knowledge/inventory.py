"""How much the repository in use holds."""

from collections import Counter

from pydantic import BaseModel

from vibegemm.kernels.errors import MachineError
from vibegemm.knowledge.derived import GRAPHS_FILE, Derived, LevelGraph
from vibegemm.knowledge.overlay import Overlay, overlay_path
from vibegemm.knowledge.record import KINDS, LEVELS, Level, digest
from vibegemm.knowledge.repository import CORPUS_FILE, REBUILD, Corpus, corpus_folder


class GraphCounts(BaseModel):
    records: int
    compatible: int
    conflict: int
    unknown: int
    cliques: int
    complete: bool


class HierarchyCounts(BaseModel):
    trajectories: int
    graphs: dict[Level, GraphCounts]


class Inventory(BaseModel):
    format: int = 1
    cutlass: str
    records: int
    own: int
    """Strategies and verdicts in the overlay, which the other figures leave out."""
    levels: dict[Level, dict[str, int]]
    architectures: dict[str, HierarchyCounts]


def take_inventory() -> Inventory:
    folder = corpus_folder()
    corpus, derived = Corpus.read(folder / CORPUS_FILE), Derived.read(folder / GRAPHS_FILE)
    if derived.records != digest(corpus.hashes):
        raise MachineError(f"The graphs in {folder} were derived from other records. {REBUILD}")
    overlay = Overlay.read_or_empty(overlay_path())
    counts = Counter((record.level, record.kind) for record in corpus.records)
    return Inventory(
        cutlass=corpus.cutlass,
        records=len(corpus.records),
        own=len(overlay.records) + len(overlay.opinions),
        levels={level: {kind: counts[level, kind] for kind in KINDS} for level in LEVELS},
        architectures={
            name: HierarchyCounts(
                trajectories=hierarchy.size,
                graphs={level: _counts(graph) for level, graph in hierarchy.levels.items()},
            )
            for name, hierarchy in derived.architectures.items()
        },
    )


def _counts(graph: LevelGraph) -> GraphCounts:
    return GraphCounts(
        records=len(graph.members),
        compatible=len(graph.compatible),
        conflict=graph.conflicts,
        unknown=len(graph.unknown),
        cliques=len(graph.forward),
        complete=graph.complete,
    )
