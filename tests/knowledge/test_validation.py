import json
import shutil
from functools import cache

import pytest
from click.testing import CliRunner

from vibegemm.knowledge.derived import GRAPHS_FILE, Derived, derive
from vibegemm.knowledge.extraction.cutlass import find_cutlass
from vibegemm.knowledge.overlay import Opinion, Overlay
from vibegemm.knowledge.record import Record, digest
from vibegemm.knowledge.repository import CORPUS_FILE, SHIPPED, Corpus
from vibegemm.knowledge.validation import validate
from vibegemm.server.cli import main


def run(*arguments):
    return CliRunner().invoke(main, ["knowledge", *map(str, arguments)])


def test_what_ships_is_valid():
    result = run("validate", "--json")
    assert json.loads(result.output)["faults"] == []
    assert result.exit_code == 0


def test_the_inventory_accounts_for_every_pair():
    inventory = json.loads(run("inventory", "--json").output)
    assert inventory["records"] == sum(sum(kinds.values()) for kinds in inventory["levels"].values())
    for graph in inventory["architectures"]["sm90a"]["graphs"].values():
        pairs = graph["records"] * (graph["records"] - 1) // 2
        assert graph["compatible"] + graph["conflict"] + graph["unknown"] == pairs


def test_a_torn_file_is_a_fault_and_no_traceback(tmp_path):
    shutil.copy(SHIPPED / GRAPHS_FILE, tmp_path)
    (tmp_path / CORPUS_FILE).write_bytes((SHIPPED / CORPUS_FILE).read_bytes()[:5000])
    result = run("validate", "--folder", tmp_path)
    assert result.exit_code == 1
    assert result.output.startswith("structure: ")


@cache
def small():
    """A valid repository of few records, as JSON, so that each corruption starts from a new copy."""
    corpus = Corpus.read(SHIPPED / CORPUS_FILE)
    records = corpus.records[:75:2] + corpus.records[-1:]
    inputs = {cited.file: cited.sha256 for record in records for cited in record.source}
    hashes = {record.id: record.content_hash for record in records}
    corpus = corpus.model_copy(update={"records": records, "hashes": hashes, "inputs": inputs})
    return corpus.model_dump_json(), derive(corpus).model_dump_json()


class Parts:
    def __init__(self):
        self.corpus, self.derived = map(json.loads, small())
        self.overlay = Overlay(format=1)
        self.hierarchy = self.derived["architectures"]["sm90a"]
        self.graph = self.hierarchy["levels"]["atom"]
        self.last = self.corpus["records"][-1]

    def rehash(self):
        """As a careful forger would."""
        self.corpus["hashes"] = {each["id"]: Record(**each).content_hash for each in self.corpus["records"]}
        self.derived["records"] = digest(self.corpus["hashes"])

    def checks(self):
        return {
            fault.check
            for fault in validate(
                Corpus(**self.corpus), Derived(**self.derived), self.overlay, find_cutlass()
            )
        }

    def longest(self):
        return max(self.graph["forward"], key=len)


def override(parts):
    pair = ("wgmma", "ldmatrix")
    parts.overlay.opinions["mine"] = Opinion(id="mine", pair=pair, verdict="compatible", reason="Hope.")


CORRUPTIONS = {
    "an edited record": ("structure", lambda p: p.last.update(title="Other")),
    "a lost record": ("structure", lambda p: p.corpus["records"].pop()),
    "a repeated id": ("structure", lambda p: p.corpus["records"].append(p.last)),
    "padding": ("structure", lambda p: (p.corpus["records"].append(p.last | {"id": "twin"}), p.rehash())),
    "an unknown facet": (
        "structure",
        lambda p: (p.last["constraints"].update(requires={"x": [1]}), p.rehash()),
    ),
    "a mistyped recipe": ("structure", lambda p: (p.last.update(recipe={"stages": "four"}), p.rehash())),
    "older curated texts": ("freshness", lambda p: p.corpus.update(curated="0")),
    "graphs of other records": ("freshness", lambda p: p.derived.update(records="0")),
    "no evidence": ("evidence", lambda p: (p.last.update(source=[]), p.rehash())),
    "a wrong file hash": ("evidence", lambda p: (p.last["source"][0].update(sha256="0"), p.rehash())),
    "lines backwards": ("evidence", lambda p: (p.last["source"][0].update(lines=[9, 3]), p.rehash())),
    "a lost member": ("membership", lambda p: p.graph["members"].pop()),
    "a member of another level": ("membership", lambda p: p.graph["members"].append(p.last["id"])),
    "a lost level": ("membership", lambda p: p.hierarchy["levels"].pop("tile")),
    "a lost edge": ("coverage", lambda p: p.graph["compatible"].pop()),
    "an unknown taken as an edge": (
        "coverage",
        lambda p: p.graph["compatible"].append(p.graph["unknown"].pop()),
    ),
    "an uncounted conflict": ("coverage", lambda p: p.graph.update(conflicts=p.graph["conflicts"] - 1)),
    "a clique that is not maximal": ("cliques", lambda p: p.longest().pop()),
    "a clique that is none": ("cliques", lambda p: p.graph["forward"].append(["wgmma", "ldmatrix"])),
    "a lost clique": ("cliques", lambda p: (p.graph["forward"].pop(), p.graph["reverse"].pop())),
    "a wrong forward order": ("orders", lambda p: p.longest().reverse()),
    "a wrong reverse order": ("orders", lambda p: max(p.graph["reverse"], key=len).reverse()),
    "Device before Atom": ("concatenation", lambda p: p.hierarchy["trajectories"][0].reverse()),
    "a lost step": ("concatenation", lambda p: p.hierarchy["trajectories"][0].pop()),
    "a wrong size": ("concatenation", lambda p: p.hierarchy.update(size=1)),
    "an overridden constraint": ("overlay", override),
}
if find_cutlass():
    CORRUPTIONS |= {
        "another CUTLASS": (
            "freshness",
            lambda p: p.corpus["inputs"].update({"include/cutlass/version.h": "0"}),
        ),
        "lines past the end": (
            "evidence",
            lambda p: (p.last["source"][0].update(lines=[1, 10**6]), p.rehash()),
        ),
    }


def test_the_small_repository_is_valid_to_begin_with():
    assert Parts().checks() == set()


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_a_planted_corruption_is_found(name):
    check, corrupt = CORRUPTIONS[name]
    parts = Parts()
    corrupt(parts)
    assert check in parts.checks()
