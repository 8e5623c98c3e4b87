"""`vibegemm optimize`: the built-in driver, against scripted timings and on the real judge."""

import json
import shlex
import signal
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.runs import BODY, PLAIN, call, command, scripted_judge

from vibegemm.kernels.export import read_export
from vibegemm.kernels.specs import load_spec
from vibegemm.server.cli import main
from vibegemm.tools.runs.verify import verify


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def optimize(*arguments):
    return CliRunner().invoke(main, ["optimize", *arguments], catch_exceptions=False)


def test_the_climb_has_ten_timed_steps_and_ends_in_a_table():
    with scripted_judge():
        result = optimize("gemm", "--shape", "4096 x 4096 x 4096", "--dtype", "BF16")
    assert result.exit_code == 0, result.output
    assert result.stdout.count("accepted") > 10 and "0.500x cuBLAS" in result.stdout
    assert Path(result.stdout.rsplit("Kernel: ", 1)[1].strip()).parent == Path.cwd()


def test_a_spent_budget_ends_the_search_and_another_machine_resumes_it():
    with scripted_judge() as judge:
        judge.card = None
        first = json.loads(optimize("gemm", "--budget", "0", "--json").stdout)
        assert (len(first["steps"]), first["timed"]) == (1, False) and "--resume" in first["notes"][0]
        judge.card = "Card A"
        second = json.loads(optimize("--resume", first["run_id"], "--json", "--out", "new/folder").stdout)
    assert second["run_id"] == first["run_id"] and second["timed"] and len(second["steps"]) > 10


def interrupted(monkeypatch, *arguments):
    """What is said after Ctrl-C during the first check of a wgmma kernel."""

    def check(task, source):
        if "wgmma.mma_async" in source:
            signal.raise_signal(signal.SIGINT)
        return original(task, source)

    with scripted_judge() as judge:
        original = judge.check
        monkeypatch.setattr(judge, "check", check)
        result = optimize(*arguments)
    assert result.exit_code == 1
    return result.stderr


def test_an_interrupted_run_says_how_to_go_on(monkeypatch):
    said = interrupted(monkeypatch, "gemm", "--out", "my kernels")
    way_on = shlex.split(said.split("Go on with: vibegemm optimize")[1].splitlines()[0])
    with scripted_judge():
        resumed = json.loads(optimize(*way_on, "--json").stdout)
    assert Path(resumed["kernel"]).parent.name == "my kernels"
    assert resumed["run_id"] in way_on and any("wgmma" in step["title"] for step in resumed["steps"])


def test_a_variant_interrupted_before_it_is_fused_is_not_offered_for_resuming(monkeypatch):
    said = interrupted(monkeypatch, "bias_gelu")
    assert "Give the same command again" in said and "--resume" not in said


def test_a_variants_file_is_fused_into_a_refined_backbone():
    variant = load_spec("bias_gelu").revised(variant_id="mine")
    Path("mine.json").write_text("\ufeff" + variant.text)
    with scripted_judge():
        result = json.loads(optimize("mine.json", "--shape", "2048x2048x2048", "--json").stdout)
    assert read_export(Path(result["kernel"]).read_text()).spec == variant
    goals = [step.goal.spec.variant_id for step in verify(result["run_id"]).steps]
    assert goals.index("mine") >= 10 and goals[-2:] == ["mine", "mine"]


def test_a_variant_is_fused_into_an_exported_gemm_and_into_no_other_export():
    with scripted_judge() as judge:
        judge.card = None
        plain = json.loads(optimize("gemm", "--shape", "16x512x512", "--json").stdout)["kernel"]
        options = ("--shape", "16x512x512", "--budget", "0", "--json", "--source")
        fused = json.loads(optimize("bias_gelu", *options, plain).stdout)["kernel"]
    exported = read_export(Path(fused).read_text())
    assert (exported.spec.variant_id, exported.config.mma) == ("bias_gelu", "wgmma")
    assert "an export of bias_gelu, not of gemm" in optimize("gemm", *options, fused).stderr


def test_a_spec_that_has_no_recipe_on_an_architecture_says_so():
    with scripted_judge():
        result = optimize("fp8_rowwise", "--shape", "256x256x256", "--arch", "A100")
    assert "No ready proposal fits this spec on this architecture" in result.stdout


def test_an_edited_export_is_not_replaced():
    with scripted_judge():
        first = json.loads(optimize("gemm", "--budget", "0", "--json").stdout)
        Path(first["kernel"]).write_text("mine")
        again = [call("export_kernel", run_id=first["run_id"], directory=".")["kernel"] for _ in range(2)]
    assert Path(first["kernel"]).read_text() == "mine"
    assert again == [first["kernel"].replace(".cu", "-2.cu")] * 2


def test_files_are_found_as_people_name_and_save_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    Path("user").mkdir()
    Path("user/mine.cu").write_text(PLAIN, encoding="utf-16", newline="\r\n")
    Path("user/mine.json").write_text(load_spec("gemm").text, encoding="utf-16")
    with scripted_judge():
        result = json.loads(optimize("~/mine.json", "--source=~/mine.cu", "--out=~/a:b", "--json").stdout)
    assert Path(result["kernel"]).parent == tmp_path / "user/a:b"
    assert read_export(Path(result["kernel"]).read_text()).source == PLAIN


def test_a_failed_patch_is_made_on_the_naive_kernel(monkeypatch):
    with scripted_judge() as judge:
        script, failing = judge.script, {"verdict": "wrong_result"}
        judge.card = None
        monkeypatch.setattr(
            judge, "script", lambda text: failing if "bias" in text and "wgmma" in text else script(text)
        )
        result = json.loads(optimize("bias_gelu", "--shape", "16x512x512", "--json").stdout)
    fusions = [step["outcome"] for step in result["steps"] if step["title"] == "Fuse bias_gelu"]
    assert fusions == ["wrong_result", "provisional"]
    assert read_export(Path(result["kernel"]).read_text()).spec.variant_id == "bias_gelu"


def test_a_users_kernel_is_kept_and_one_without_a_header_gets_a_draft():
    Path("bare.cu").write_text(BODY)
    Path("mine.cu").write_text(PLAIN)
    with scripted_judge():
        refused = optimize("gemm", "--source", "bare.cu")
        kept = json.loads(optimize("gemm", "--source", "mine.cu", "--json").stdout)
    assert refused.exit_code == 1 and "// [[kernel]]" in refused.stderr
    assert read_export(Path(kept["kernel"]).read_text()).source == PLAIN and "proposal" in kept["notes"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "Give a SPEC"), (["absent.json"], "no file absent.json"), (["--resume", "absent"], "no run")],
)
def test_a_mistake_is_named(arguments, message):
    result = optimize(*arguments)
    assert result.exit_code != 0 and message in result.stderr


@pytest.mark.gpu
def test_the_main_job_exports_a_timed_kernel():
    result = json.loads(
        command("optimize", "gemm", "--shape", "1024x1024x1024", "--budget", "15", "--json").stdout
    )
    assert (result["verdict"], result["checked_on"], result["timed"]) == ("passed", "gpu", True)
    assert verify(result["run_id"]).best.id == result["candidate"] != "c0"
