import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import networkx as nx
import pytest
from click.testing import CliRunner
from support.runs import call, scripted, scripted_judge, start, take_step

from vibegemm.kernels.errors import InputError, MachineError
from vibegemm.knowledge.extraction.cutlass import find_cutlass
from vibegemm.knowledge.graphs import export_graphml
from vibegemm.knowledge.memory import memory_folder
from vibegemm.knowledge.overlay import Opinion, Overlay, overlay_path
from vibegemm.knowledge.planner import History, remaining_steps
from vibegemm.knowledge.repository import Repository, repository
from vibegemm.server.cli import main
from vibegemm.tools.runs.judging import problems
from vibegemm.tools.runs.store import read_run

UNKNOWN = ["hilbert-order", "banded-order"]


def found(**arguments):
    return [row["id"] for row in call("query_records", **arguments)["records"]]


def verdict(pair):
    return call("compatible_pairs", record_ids=pair)["pairs"][0]


@pytest.mark.parametrize(
    ("text", "strategy"),
    [
        ("wgmma bf16", "wgmma"),
        ("stream-k", "stream-k"),
        ("Stream K", "stream-k"),
        ("bank conflicts", "swizzle"),
        ("small M decode", "swap-operands"),
        ("unaligned operands", "repack"),
        ("how do I hide the epilogue behind the mainloop?", "pingpong"),
        ("wave quantisation", "wave-filling-width"),
        ("warp specialization", "cooperative"),
        ("small K", "pingpong"),
        ("SplitK", "split-k"),
        ("persistant kernel", "persistent"),
        ("threadblock swizzle", "banded-order"),
        ("wgmam", "wgmma"),
        ("spilt-k", "split-k"),
        ("SM90_64x128x16_F32BF16BF16_SS", "wgmma-m64n128k16-bf16-bf16-fp32"),
        ("rms_norm", "fused-row-reduction"),
        ("why is my kernel slow for small batch sizes", "swap-operands"),
        ("wgmma m64n256k16 bf16", "wgmma-m64n256k16-bf16-bf16-fp32"),
    ],
)
def test_search_puts_the_right_strategy_in_the_top_three(text, strategy):
    assert strategy in found(text=text, limit=3)


@pytest.mark.parametrize("text", ['"', "NOT tma", "title:* OR (", "a\0b", "'; DROP TABLE records; --", "½ é"])
def test_text_is_never_query_syntax(text):
    assert call("query_records", text=text)["total"] < len(repository().records)
    assert found(text="swizzle")[0] == "swizzle"


def test_pages_cover_a_filtered_query_exactly_once():
    seen, cursor = [], None
    while True:
        answer = call("query_records", architecture="A100", level=" Tile", limit=1000, cursor=cursor)
        assert "truncated" not in answer
        seen += [row["id"] for row in answer["records"]]
        if not (cursor := answer["cursor"]):
            break
    assert sorted(seen) == sorted(record.id for record in repository().select("sm80", "tile"))
    assert answer["total"] == len(seen) > len(answer["records"])


def test_filters_combine_with_text():
    assert "wgmma" not in found(text="tensor cores", architecture="sm_80")
    assert "prepacked-weights" in found(tag="Quantization", level="tile")
    rows = call("query_records", tag="TMA", kind="parameterized")["records"]
    assert rows
    assert all("tma" in row["tags"] and row["kind"] == "parameterised" for row in rows)


def test_a_card_in_the_text_is_a_filter():
    assert found(text="register spills on A100") == found(
        text="register spills", architecture="A100 SXM4 80GB"
    )
    assert found(text="H100") == found(architecture="sm90a") != found(architecture="sm75")


def test_a_conflict_says_when_the_hardware_is_not_its_cause():
    assert "may fit both" in verdict(["wgmma", "wgmma-m64n256k16-bf16-bf16-fp32"])["reason"]
    assert "in the kernel family" in verdict(["tma-load", "mma-sync"])["reason"]
    assert "alternatives" in verdict(["wgmma", "mma-sync"])["reason"]


def test_an_id_gives_the_whole_record_and_an_excerpt_on_request():
    row = call("query_records", text="TMA-load")["records"][0]
    assert row["content_hash"] == repository().record("tma-load").content_hash
    assert "excerpt" not in row
    excerpt = call("query_records", text="tma-load", excerpt=True)["records"][0]["excerpt"]
    assert ("struct SM90_TMA_LOAD_2D" if find_cutlass() else "not installed") in excerpt


def test_the_tools_need_neither_cuda_nor_cutlass():
    script = """
import importlib.metadata, json, sys
sys.modules.update(cuda=None, cupy=None, cutlass_library=None)
importlib.metadata.distributions = lambda **_: []
from vibegemm.tools.catalog import find_tool
print(json.dumps([
    find_tool("query_records")({"text": "swizzle", "excerpt": True})["records"][0]["excerpt"],
    find_tool("compatible_pairs")({"record_ids": ["wgmma", "swizzle"]})["total"],
]))
"""
    excerpt, pairs = json.loads(subprocess.check_output([sys.executable, "-P", "-c", script]))
    assert "not installed" in excerpt
    assert pairs == 1


def test_a_levels_pairs_are_counted_filtered_and_paged():
    arguments = {"architecture": "sm80", "level": "kernel", "verdict": "unknown"}
    first = call("compatible_pairs", **arguments, limit=5)
    second = call("compatible_pairs", **arguments, limit=5, cursor=first["cursor"])
    size = len(repository().select("sm80", "kernel"))
    assert sum(first["counts"].values()) == size * (size - 1) // 2
    assert first["total"] == first["counts"]["unknown"]
    assert first["pairs"] + second["pairs"] == call("compatible_pairs", **arguments, limit=10)["pairs"]
    assert all(pair["verdict"] == "unknown" and pair["reason"] for pair in first["pairs"])


@pytest.mark.parametrize(
    ("tool", "arguments", "words"),
    [
        ("query_records", {"level": "warp"}, "Use one of atom"),
        ("query_records", {"architecture": "sm12"}, "Unknown architecture"),
        ("query_records", {"cursor": "-3"}, "no cursor"),
        ("query_records", {"cursor": "999999"}, "no cursor"),
        ("query_records", {"limit": 0}, "limit"),
        ("query_records", {"text": "two words", "excerpt": True}, "one record"),
        ("compatible_pairs", {"architecture": "sm80"}, "both architecture and level"),
        ("compatible_pairs", {"record_ids": ["wgmma", "swizle"]}, "Did you mean swizzle"),
        ("compatible_pairs", {"record_ids": ["wgmma", "WGMMA"]}, "two different"),
        ("add_knowledge", {}, "either a strategy"),
        ("add_knowledge", {"strategy": "Go faster."}, "run_id"),
        ("add_knowledge", {"strategy": "Go faster.", "run_id": "none"}, "no run"),
        ("add_knowledge", {"pair": UNKNOWN}, "needs its reason"),
        ("add_knowledge", {"pair": UNKNOWN, "reason": "They conflict."}, "needs its verdict"),
        ("add_knowledge", {"pair": ["wgmma"], "reason": "So."}, "two different"),
        ("add_knowledge", {"pair": UNKNOWN, "reason": "So.", "verdict": "maybe"}, "Unknown verdict"),
        ("add_knowledge", {"pair": ["wgmma", "ldmatrix"], "reason": "So."}, "cannot be overridden"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(tool, arguments, words):
    with pytest.raises(InputError, match=words):
        call(tool, **arguments)
    assert not overlay_path().exists()


def test_a_verdict_settles_an_unknown_pair_and_is_marked():
    assert verdict(UNKNOWN)["verdict"] == "unknown"
    call("add_knowledge", pair=UNKNOWN, verdict="compatible", reason="A first guess.")
    call("add_knowledge", pair=UNKNOWN[::-1], verdict="Conflict", reason="Both order the tiles.")
    assert verdict(UNKNOWN) == {
        "pair": UNKNOWN,
        "verdict": "conflict",
        "reason": "Both order the tiles.",
        "model_labelled": True,
    }


def test_an_edited_overlay_cannot_override_a_constraint():
    forged = Opinion(id="forged", pair=("wgmma", "ldmatrix"), verdict="compatible", reason="Hope.")
    Overlay(format=1, opinions={"forged": forged}).write(overlay_path())
    assert verdict(["wgmma", "ldmatrix"])["verdict"] == "conflict"


@pytest.mark.parametrize(("content", "message"), [("{ torn", "cannot be read"), ('{"format": 2}', "Upgrade")])
def test_an_unreadable_overlay_is_named_and_kept(content, message):
    overlay_path().parent.mkdir()
    overlay_path().write_text(content)
    with pytest.raises(MachineError, match=rf"overlay\.json.*{message}"):
        call("add_knowledge", pair=UNKNOWN, verdict="conflict", reason="So.")
    assert overlay_path().read_text() == content


def test_a_damaged_memory_is_found_by_validate_and_by_the_doctor():
    memory_folder().mkdir(parents=True)
    (memory_folder() / "torn.json").write_text("{")
    for arguments in (["knowledge", "validate"], ["doctor"]):
        ran = CliRunner().invoke(main, arguments)
        assert ran.exit_code == 1 and "torn.json" in ran.output and "build --write" not in ran.output


def test_a_pasted_log_leaves_the_graph_valid(tmp_path):
    call("add_knowledge", pair=UNKNOWN, verdict="compatible", reason="\x1b[32mpassed")
    records = Repository(map(repository().record, UNKNOWN), Overlay.read(overlay_path()).opinions.values())
    export_graphml(records, "sm90a", tmp_path / "own.graphml")
    assert nx.read_graphml(tmp_path / "own.graphml").edges[UNKNOWN]["reason"] == " [32mpassed"


def test_additions_at_the_same_time_are_all_kept():
    rows = call("compatible_pairs", architecture="sm90a", level="kernel", verdict="unknown", limit=6)["pairs"]
    with ThreadPoolExecutor(6) as threads:
        list(
            threads.map(
                lambda row: call("add_knowledge", pair=row["pair"], verdict="conflict", reason="Seen."), rows
            )
        )
    assert len(Overlay.read(overlay_path()).opinions) == 6


def test_a_strategy_is_saved_only_if_it_won_and_is_then_offered_first():
    with scripted_judge():
        run_id = start(source=scripted(times=[100]))
        take_step(run_id, scripted(times=[100], name="no better"))
        with pytest.raises(InputError, match="no gain"):
            call("add_knowledge", strategy="Hope.", run_id=run_id, candidate="head")
        take_step(run_id, scripted(times=[80]))
        added = call("add_knowledge", strategy="Unroll the zigzag loop twice.", run_id=run_id)

        row = call("query_records", text="zigzag")["records"][0]
        assert (row["id"], row["model_labelled"]) == (added["id"], True)
        assert "1.250×" in row["pays"]

        run = read_run(run_id)
        steps = remaining_steps(problems(run, run.goal), History(None, gpu=run.gpu))
        assert next(step for step in steps if step.config is None).record.id == added["id"]


def test_a_strategy_that_wins_on_another_architecture_keeps_its_first_record():
    with scripted_judge():
        for architecture in ("sm90a", "sm80"):
            run_id = start(source=scripted(times=[100]), architecture=architecture)
            take_step(run_id, scripted(times=[80]))
            call("add_knowledge", strategy="Unroll the zigzag loop twice.", run_id=run_id)
    assert [len(found(text="zigzag", architecture=each)) for each in ("sm90a", "sm80")] == [1, 1]
