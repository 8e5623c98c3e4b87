"""The run tools as an agent meets them: its arguments, its edits and its mistakes."""

import json
from pathlib import Path

import pytest
from support.runs import BODY, HEADER, PLAIN, call, ledger, scripted, scripted_judge, start, take_step

from vibegemm.kernels.candidate.regions import make_diff
from vibegemm.kernels.errors import InputError
from vibegemm.sandbox.reports import CheckReport, Diagnostic
from vibegemm.tools.catalog import MAX_ANSWER_CHARACTERS, TOOLS
from vibegemm.tools.runs.store import read_run, run_ids


@pytest.fixture(autouse=True)
def judge():
    with scripted_judge() as stand_in:
        yield stand_in


@pytest.fixture
def run_id():
    """A run of a foreign kernel, with a step open."""
    run_id = start(source=PLAIN)
    call("next_trajectory_step", run_id=run_id, idea="An idea")
    return run_id


def text_of(run_id, name):
    run = read_run(run_id)
    return run.ledger.load(run.blob(name))


def test_every_tool_describes_itself_flatly():
    for tool in TOOLS.values():
        assert 100 < len(tool.description.encode()) < 2048, tool.name
        for name, field in tool.schema["properties"].items():
            assert field["description"], (tool.name, name)
            assert field["type"] in ("string", "integer", "number", "boolean", "array"), (tool.name, name)


def test_arguments_are_read_as_clients_send_them():
    clean = call(
        "start_run", shapes=["64x64x64"], dtype="fp16", architecture="sm90a", max_repairs=2, source=PLAIN
    )
    saved = "\ufeff" + PLAIN.replace("\n", "\r\n")
    for shapes in ('["64 x 64 x 64"]', "M=64,N=64,K=64", ["64x64x64", "64X64X64"]):
        answer = call(
            "start_run",
            shapes=shapes,
            dtype="FLOAT16",
            architecture="H100",
            max_repairs="2",
            source=saved,
            path=None,
        )
        assert {**answer, "run_id": None} == {**clean, "run_id": None}
        assert text_of(answer["run_id"], "c0") == PLAIN


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shape": ["64x64x64"]}, "Did you mean 'shapes'"),
        ({"spec": "gem"}, "Unknown spec"),
        ({"shapes": ["64x64"]}, "Write it like"),
        ({"shapes": [f"{size}x64x64" for size in range(1, 10)]}, "at most 8"),
        ({"max_repairs": "many"}, "max_repairs"),
        ({"max_repairs": -1}, "max_repairs"),
        ({"max_slowdown": "nan"}, "max_slowdown"),
        ({"source": BODY}, 'name = "gemm"'),
        ({"source": scripted("wrong_result")}, "must pass its check"),
        ({"source": PLAIN, "path": "kernel.cu"}, "not both"),
    ],
)
def test_a_bad_start_is_explained_and_makes_no_run(arguments, message):
    with pytest.raises(InputError, match=message):
        call("start_run", **arguments)
    assert not run_ids()


@pytest.mark.parametrize(
    ("tool", "arguments", "message"),
    [
        ("compile_and_check", {}, "exactly one"),
        ("compile_and_check", {"source": PLAIN, "proposal": "p1"}, "exactly one"),
        ("compile_and_check", {"proposal": "p1"}, "no proposal"),
        ("compile_and_check", {"source": PLAIN + " " * 600_000}, "limit of 512 KiB"),
        ("compile_and_check", {"source": PLAIN.replace("[16, 16]", "[16, ")}, "not valid TOML"),
        ("compile_and_check", {"source": BODY}, "Put this draft"),
        ("compile_and_check", {"diff": "@@\n-absent\n+present\n"}, "does not fit"),
        ("profile", {"candidate": "c9"}, "no candidate 'c9'"),
        ("rollback", {"candidate": "p1"}, "no candidate"),
        ("read_source", {"region": "prologue"}, "header, mma_accumulation_loop"),
        ("read_source", {"lines": "900-910"}, "within this text's 1-17"),
        ("run_status", {"run_id": "../runs"}, "no run"),
    ],
)
def test_a_bad_call_is_explained_and_changes_nothing(run_id, tool, arguments, message):
    before = ledger(run_id).read_bytes()
    with pytest.raises(InputError, match=message):
        call(tool, **{"run_id": run_id, **arguments})
    assert ledger(run_id).read_bytes() == before


def test_paths_stay_inside_the_allowed_folders(run_id, tmp_path, monkeypatch):
    project, elsewhere = tmp_path / "project", tmp_path / "project-elsewhere"
    for folder in (project, elsewhere):
        folder.mkdir()
        (folder / "kernel.cu").write_text(PLAIN)
    (project / "link").symlink_to(elsewhere)
    monkeypatch.chdir(project)
    for outside in (str(elsewhere), "../project-elsewhere", "link"):
        with pytest.raises(InputError, match="outside the folders"):
            call("compile_and_check", run_id=run_id, path=f"{outside}/kernel.cu")
        with pytest.raises(InputError, match="outside the folders"):
            call("export_kernel", run_id=run_id, directory=f"{outside}/new")
    assert [each.name for each in elsewhere.iterdir()] == ["kernel.cu"]
    assert call("compile_and_check", run_id=run_id, path="kernel.cu")["verdict"] == "passed"
    monkeypatch.setenv("HOME", str(project))
    with pytest.raises(InputError, match="outside the folders"):
        call("compile_and_check", run_id=run_id, path="kernel.cu")
    monkeypatch.setenv("VIBEGEMM_ALLOW", str(elsewhere))
    assert Path(call("export_kernel", run_id=run_id, directory="link")["kernel"]).parent == elsewhere


def test_a_diff_repairs_the_last_submission_unless_told_otherwise(run_id):
    broken = scripted("compile_error")
    call("compile_and_check", run_id=run_id, source=broken)
    diff = make_diff(PLAIN, PLAIN.replace("float sum = 0;", "float sum = 0.f;"), context=1)
    assert call("compile_and_check", run_id=run_id, diff=diff)["verdict"] == "compile_error"
    assert call("compile_and_check", run_id=run_id, diff=diff, base="head")["verdict"] == "passed"
    assert "+  float sum = 0.f;" in call("read_source", run_id=run_id, candidate="c3", part="diff")["text"]


def test_an_agents_edit_survives_later_proposals():
    run_id = start(["4096x4096x4096"])
    for number in range(1, 13):
        step = call("next_trajectory_step", run_id=run_id)
        source = text_of(run_id, step["proposal"]) + ("// My own edit.\n" if number == 2 else "")
        call("compile_and_check", run_id=run_id, source=source)
        call("profile", run_id=run_id)
    assert text_of(run_id, "head").count("// My own edit.") == 1


def test_a_foreign_kernel_gets_guidance_and_the_familys_diff():
    run_id = start(source=PLAIN)
    assert call("next_trajectory_step", run_id=run_id, proposals_only=True)["done"]
    step = call("next_trajectory_step", run_id=run_id)
    assert step["proposal"] is None and step["guidance"] and step["diff"].startswith("--- ")
    call("compile_and_check", run_id=run_id, proposal=step["example"])
    call("profile", run_id=run_id)
    assert call("next_trajectory_step", run_id=run_id)["proposal"]


def test_an_export_starts_a_run_where_its_own_ended():
    run_id = start(["4096x4096x4096"])
    for _ in range(2):
        call("next_trajectory_step", run_id=run_id)
        call("compile_and_check", run_id=run_id, proposal=True)
        call("profile", run_id=run_id)
    again = start(["4096x4096x4096"], path=call("export_kernel", run_id=run_id, candidate="head")["kernel"])
    assert text_of(again, "c0") == text_of(run_id, "head")
    assert call("next_trajectory_step", run_id=again)["proposal"]


def test_a_long_source_is_read_whole_in_pages(run_id):
    source = PLAIN + "".join(f'// Line "{number}" of many.\n' for number in range(3000))
    take_step(run_id, source)
    pages = [call("read_source", run_id=run_id)]
    while pages[-1]["more"]:
        pages.append(call("read_source", run_id=run_id, lines=f"{pages[-1]['last_line'] + 1}-"))
    assert len(pages) > 3 and "".join(page["text"] for page in pages) == source
    assert call("read_source", run_id=run_id, region="header")["text"] == HEADER


def test_a_flood_of_diagnostics_gives_a_short_answer_and_the_rest_on_request(run_id, judge, monkeypatch):
    flood = [Diagnostic(kind="error", message=f"Fault {line} " + "x" * 3000, line=line) for line in range(40)]
    report = CheckReport(verdict="compile_error", diagnostics=flood, printed="y" * 50_000)
    monkeypatch.setattr(judge, "check", lambda *_: report)
    answer = call("compile_and_check", run_id=run_id, source=PLAIN)
    assert next(iter(answer)) == "verdict" and len(json.dumps(answer)) <= MAX_ANSWER_CHARACTERS
    assert (
        "Fault 39" in call("read_source", run_id=run_id, candidate="c1", part="diagnostics", lines=41)["text"]
    )
