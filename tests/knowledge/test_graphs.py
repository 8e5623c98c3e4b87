import itertools
import random

import networkx as nx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vibegemm.knowledge.compatibility import decide
from vibegemm.knowledge.graphs import export_graphml, forward, level_graph, maximal_cliques
from vibegemm.knowledge.record import LEVELS, Constraints, Record
from vibegemm.knowledge.repository import Repository, repository
from vibegemm.knowledge.space import Space


def made(name, architectures=("sm80", "sm90a"), **constraints):
    return Record(
        id=name,
        level="tile",
        kind="curated",
        title=name,
        strategy=name,
        architectures=architectures,
        constraints=Constraints(**constraints),
    )


@pytest.mark.parametrize(
    ("first", "second", "verdict", "words"),
    [
        ("wgmma", "mma-sync", "conflict", "both decide mma"),
        ("wgmma", "ldmatrix", "conflict", "requires mma = mma_sync"),
        ("data-parallel", "cluster-split-k", "conflict", "excludes"),
        ("wgmma-m64n64k16-bf16-bf16-fp32", "fp8-tensor-cores", "conflict", "a_type"),
        ("swizzle", "tma-load", "compatible", "provides the swizzle"),
        ("stmatrix", "cp-async", "compatible", "One rewrites"),
        ("hilbert-order", "banded-order", "unknown", "Both rewrite the tiling"),
    ],
)
def test_a_verdict_comes_with_its_reason(first, second, verdict, words):
    found = decide(repository().record(first), repository().record(second))
    assert found.verdict == verdict
    assert words in found.reason


def test_resources_add_up_against_the_architecture():
    ring = made("ring", shared_memory=150_000, registers=200, parts=["load"])
    output = made("output", shared_memory=64_000, parts=["epilogue"])
    assert decide(ring, output, "sm90a").verdict == "compatible"
    assert "shared memory" in decide(ring, output, "sm80").reason
    assert "registers" in decide(ring, made("second", registers=64, parts=["multiply"])).reason
    assert decide(ring, made("turing", ["sm75"], parts=["launch"])).verdict == "conflict"


facets = st.dictionaries(
    st.sampled_from(["stages", "band", "splits"]),
    st.lists(st.integers(1, 3), min_size=1, max_size=2),
    max_size=2,
)
constraints = st.fixed_dictionaries(
    {
        "provides": facets,
        "requires": facets,
        "excludes": facets,
        "parts": st.lists(st.sampled_from(["load", "multiply", "epilogue"]), max_size=1),
    }
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(constraints, min_size=1, max_size=7))
def test_graphs_and_cliques_agree_with_brute_force(drawn):
    records = [made(f"r{number}", **each) for number, each in enumerate(drawn)]
    for first, second in itertools.combinations(records, 2):
        assert decide(first, second).verdict == decide(second, first).verdict
    subsets = (each for size in range(1, 8) for each in itertools.combinations(records, size))
    cliques = {
        frozenset(record.id for record in each)
        for each in subsets
        if all(decide(*pair).verdict == "compatible" for pair in itertools.combinations(each, 2))
    }
    maximal = {each for each in cliques if not any(each < other for other in cliques)}
    graph = level_graph(Repository(records), records, "sm80")
    found = maximal_cliques(graph, len(maximal))
    assert found.complete
    assert {frozenset(record.id for record in each) for each in found.found} == maximal
    assert not maximal_cliques(graph, len(maximal) - 1).complete


def test_the_forward_order_puts_a_record_after_what_it_requires():
    clique = [repository().record(name) for name in ("tma-load", "stmatrix", "wgmma", "swizzle")]
    for order in itertools.permutations(clique):
        assert [each.id for each in forward(order)] == ["wgmma", "swizzle", "tma-load", "stmatrix"]


def test_a_space_counts_its_trajectories_without_making_them():
    names = "wgmma mma-sync swizzle tall-tile wide-tile multistage persistent split-k stream-k"
    small = Space(repository(), map(repository().record, names.split()), "sm90a")
    every = [tuple(record.id for record in each) for each in small]
    assert small.size == len(set(every)) == len(every) == 4 * 2 * 2
    whole = Space(repository(), repository().select("sm80"), "sm80", budget=50)
    assert whole.size > 10**9
    for trajectory in (next(iter(whole)), whole.sample(random.Random(0))):
        levels = [LEVELS.index(record.level) for record in trajectory]
        assert levels == sorted(levels)
        assert len(set(levels)) == len(LEVELS)


def test_graphml_holds_the_reasons_and_no_edge_between_levels(tmp_path):
    curated = Repository(each for each in repository().records.values() if each.kind == "curated")
    export_graphml(curated, "sm90a", tmp_path / "graph.graphml")
    graph = nx.read_graphml(tmp_path / "graph.graphml")
    assert set(graph) == set(curated.records)
    assert all(graph.nodes[first]["level"] == graph.nodes[second]["level"] for first, second in graph.edges)
    assert "swizzle" in graph.edges["swizzle", "tma-load"]["reason"]
    assert graph.has_edge("swizzle", "wgmma") and graph.has_edge("swizzle", "mma-sync")
    assert not graph.has_edge("wgmma", "mma-sync")
