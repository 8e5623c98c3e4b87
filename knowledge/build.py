"""Building the corpus from a CUTLASS tree. The same inputs always give the same bytes."""

from dataclasses import dataclass
from pathlib import Path

from vibegemm.kernels.errors import InputError
from vibegemm.knowledge.derived import GRAPHS_FILE, derive
from vibegemm.knowledge.extraction.atoms import atom_records
from vibegemm.knowledge.extraction.curated import curated_records
from vibegemm.knowledge.extraction.cutlass import Cutlass
from vibegemm.knowledge.extraction.generated import generated_records
from vibegemm.knowledge.extraction.methods import method_records
from vibegemm.knowledge.repository import CORPUS_FILE, SHIPPED, Corpus, curated_hash


@dataclass(frozen=True)
class Changes:
    added: list[str]
    removed: list[str]
    changed: list[str]


def build(cutlass: Cutlass) -> Corpus:
    extractors = (curated_records, method_records, atom_records, generated_records)
    records = [record for extract in extractors for record in extract(cutlass)]
    if not any(record.kind == "parameterised" for record in records):
        raise InputError(f"{cutlass.source} has none of CUTLASS's GEMM headers. Is the checkout whole?")
    return Corpus(
        format=1,
        cutlass=cutlass.version,
        inputs=dict(sorted(cutlass.hashes.items())),
        curated=curated_hash(),
        records=records,
        hashes={record.id: record.content_hash for record in records},
    )


def compare(new: Corpus) -> Changes:
    """With the corpus that ships."""
    old = Corpus.read(SHIPPED / CORPUS_FILE)
    return Changes(
        added=[name for name in new.hashes if name not in old.hashes],
        removed=[name for name in old.hashes if name not in new.hashes],
        changed=[name for name, content in new.hashes.items() if old.hashes.get(name, content) != content],
    )


def save(corpus: Corpus, folder: Path) -> None:
    derive(corpus).write(folder / GRAPHS_FILE)
    corpus.write(folder / CORPUS_FILE)
