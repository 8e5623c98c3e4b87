"""The rules of a run, one at a time, at their default limits."""

from pathlib import Path

import pytest
from support.runs import call, entries, scripted, scripted_judge, start, take_step

from vibegemm.kernels.architectures import ARCHITECTURES
from vibegemm.kernels.errors import InputError
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.specs import load_spec
from vibegemm.knowledge.memory import recall
from vibegemm.tools.runs.verify import verify


@pytest.fixture(autouse=True)
def judge():
    with scripted_judge() as stand_in:
        yield stand_in


def standing(run_id):
    status = call("run_status", run_id=run_id)
    return status["head"]["candidate"], status["best"] and status["best"]["candidate"]


def take_proposal(run_id, step, times):
    """Submit a step's proposal, with a script added."""
    text = call("read_source", run_id=run_id, proposal=step["proposal"], region="header")["text"]
    call("compile_and_check", run_id=run_id, source=text + scripted(times=times).splitlines()[-1])
    return call("profile", run_id=run_id)


def test_a_step_takes_one_attempt_and_five_repairs():
    run_id = start()
    assert call("next_trajectory_step", run_id=run_id)["repairs_left"] == 5
    answers = [call("compile_and_check", run_id=run_id, source=scripted("wrong_result")) for _ in range(6)]
    assert [each["repairs_left"] for each in answers] == [5, 4, 3, 2, 1, 0]
    assert [each["step_abandoned"] for each in answers] == [False] * 5 + [True]
    with pytest.raises(InputError, match="next_trajectory_step"):
        call("compile_and_check", run_id=run_id, source=scripted())
    assert standing(run_id) == ("c0", "c0")


def test_what_nothing_can_run_costs_no_repair(judge):
    judge.card = None
    run_id = start(max_repairs=0)
    call("next_trajectory_step", run_id=run_id, idea="An exotic instruction")
    for _ in range(3):
        assert (
            call("compile_and_check", run_id=run_id, source=scripted("unchecked"))["verdict"] == "unchecked"
        )
    assert call("profile", run_id=run_id)["decision"] == "provisional"
    assert "not run" in Path(call("export_kernel", run_id=run_id)["kernel"]).read_text()


def test_five_abandoned_steps_in_a_row_end_the_run():
    run_id = start()
    answers = [call("next_trajectory_step", run_id=run_id, idea="Again") for _ in range(7)]
    assert [each["done"] for each in answers] == [False] * 5 + [True] * 2
    assert "abandoned" in answers[-1]["next"]
    assert call("export_kernel", run_id=run_id)["candidate"] == "c0"


def test_small_losses_do_not_add_up():
    run_id = start()
    decisions = [take_step(run_id, scripted(times=[time]))["decision"] for time in (115, 129, 131)]
    assert decisions == ["accepted", "accepted", "rolled_back"]
    assert standing(run_id) == ("c2", "c0")
    assert entries(run_id)[-1]["rollback_target"] == "c2"


def test_one_slow_shape_rolls_back_a_gain_in_the_mean():
    run_id = start(["256x256x256", "64x64x64"])
    assert take_step(run_id, scripted(times=[10, 140]))["decision"] == "rolled_back"


def test_the_best_changes_only_for_more_than_noise():
    run_id = start()
    take_step(run_id, scripted(times=[99.9]))
    assert standing(run_id) == ("c1", "c0")
    answer = take_step(run_id, scripted(times=[80]))
    assert standing(run_id) == ("c2", "c2")
    ratios = {role: ratio["value"] for role, ratio in answer["speeds"][0]["speedup_over"].items()}
    assert ratios == {"cublas": 0.625, "head": 1.249, "fastest_ancestor": 1.249, "best": 1.25}


def test_the_first_decision_is_final(judge, monkeypatch):
    run_id, source = start(), scripted(times=[200])
    first = take_step(run_id, source)
    monkeypatch.setattr(judge, "script", lambda _: {"verdict": "passed", "times": [100]})
    assert call("profile", run_id=run_id, candidate="c1") == first
    assert take_step(run_id, source)["decision"] == "rolled_back"


def test_a_head_that_fails_as_a_rival_gives_way_to_its_parent(judge, monkeypatch):
    run_id, unreliable = start(), scripted(times=[50])
    take_step(run_id, unreliable)
    script = judge.script
    monkeypatch.setattr(
        judge, "script", lambda text: script(scripted("flaky") if text == unreliable else text)
    )
    assert take_step(run_id, scripted(times=[200]))["decision"] == "rolled_back"
    assert standing(run_id) == ("c0", "c0")
    with pytest.raises(InputError, match="no export"):
        call("export_kernel", run_id=run_id, candidate="c1")


def test_limits_are_tightened_only_and_bind_later_processes(monkeypatch):
    with pytest.raises(InputError, match="only tighten"):
        start(max_repairs=6)
    monkeypatch.setenv("VIBEGEMM_MAX_REPAIRS", "1")
    run_id = start(max_slowdown=0.05)
    monkeypatch.setenv("VIBEGEMM_MAX_REPAIRS", "50")
    assert call("next_trajectory_step", run_id=run_id)["repairs_left"] == 1
    assert take_step(run_id, scripted(times=[106]))["decision"] == "rolled_back"


def test_a_rollback_ends_the_trajectory_and_is_remembered(judge):
    run_id = start(["4096x4096x4096"])
    first = call("next_trajectory_step", run_id=run_id)
    assert take_proposal(run_id, first, [200])["decision"] == "rolled_back"
    assert call("next_trajectory_step", run_id=run_id)["trajectory"] != first["trajectory"]
    problem = Problem.of(load_spec("gemm", "fp16"), ARCHITECTURES["sm90a"], dict.fromkeys("MNK", 4096), 132)
    assert recall(problem, judge.card).gain(first["record"]["id"]) < recall(problem, "Card B").gain(
        first["record"]["id"]
    )


def test_without_a_gpu_heads_are_provisional_and_nothing_is_best(judge):
    judge.card = None
    run_id = start()
    answer = take_step(run_id, scripted(times=[900]))
    assert (answer["decision"], answer["timed"], answer["speeds"], answer["tflops"]) == (
        "provisional",
        False,
        [],
        None,
    )
    assert standing(run_id) == ("c1", None)
    assert "TFLOPS" not in Path(call("export_kernel", run_id=run_id)["kernel"]).read_text()


def test_without_a_gpu_proposals_end_with_the_climb(judge):
    judge.card = None
    run_id, trajectories = start(["4096x4096x4096"]), []
    while not (step := call("next_trajectory_step", run_id=run_id, proposals_only=True))["done"]:
        trajectories.append(step["trajectory"])
        call("compile_and_check", run_id=run_id, proposal=step["proposal"])
        call("profile", run_id=run_id)
    assert len(trajectories) >= 10 and len(set(trajectories)) == 1
    again = start(["4096x4096x4096"], path=call("export_kernel", run_id=run_id)["kernel"])
    assert call("next_trajectory_step", run_id=again, proposals_only=True)["done"]


def test_a_run_carried_to_a_gpu_is_checked_and_timed_there(judge):
    judge.card = None
    run_id = start()
    for source in (
        scripted(times=[200]),
        scripted(times=[40]),
        scripted(times=[60]),
        scripted("cpu_only", [1]),
    ):
        take_step(run_id, source)
    assert standing(run_id) == ("c4", None)
    judge.card = "Card A"
    exported = call("export_kernel", run_id=run_id)
    assert (exported["candidate"], exported["checked_on"], exported["timed"]) == ("c2", "gpu", True)
    assert call("run_status", run_id=run_id)["rollback_targets"] == ["c0", "c2"]
    verify(run_id)


def test_another_card_times_everything_again(judge, monkeypatch):
    run_id = start()
    take_step(run_id, scripted(times=[80]))
    judge.card, script = "Card B", judge.script
    monkeypatch.setattr(
        judge, "script", lambda text: {**script(text), "times": [1e4 / script(text)["times"][0]]}
    )
    assert call("profile", run_id=run_id)["gpu"] == "Card B"
    assert standing(run_id) == ("c1", "c0")
