"""`optimize --driver claude`, against a stand-in for the Messages endpoint."""

import asyncio
import json
import os
import re
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest
from click.testing import CliRunner
from support.messages import Endpoint, error, reply, text, use
from support.runs import PLAIN, call, scripted, scripted_judge, start, take_step

from vibegemm.kernels.candidate.regions import make_diff
from vibegemm.sandbox.cancellation import raise_if_cancelled
from vibegemm.sandbox.judge import judge
from vibegemm.server.cli import main
from vibegemm.server.drivers import claude
from vibegemm.tools.runs.store import run_folder, run_ids
from vibegemm.tools.runs.verify import verify

THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "signed"}
DONE = reply(text("No more ideas."))


@pytest.fixture(autouse=True)
def endpoint(monkeypatch, tmp_path):
    """The only API that these tests can reach, and the only credentials that they can see."""
    for name in list(os.environ):
        if name.startswith("ANTHROPIC_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with Endpoint() as stand_in:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", stand_in.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "not-a-key")
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
        monkeypatch.setattr(claude, "_PAUSE", 0)
        monkeypatch.chdir(tmp_path)
        yield stand_in
        stand_in.shutdown()


@pytest.fixture
def run_id():
    with scripted_judge():
        yield start(source=PLAIN)


def optimize(*arguments):
    return CliRunner().invoke(main, ["optimize", *arguments, "--driver", "claude"], catch_exceptions=False)


def resume(run_id, *options):
    return optimize("--resume", run_id, *options)


def transcript(run_id):
    return [json.loads(line) for line in (run_folder(run_id) / "claude.jsonl").read_text().splitlines()]


def test_claude_edits_and_repairs_a_real_kernel(endpoint):
    def calling(tool, *blocks, **arguments):
        return lambda: reply(*blocks, use(tool, run_id=run_ids()[0], **arguments))

    Path("mine.cu").write_text(PLAIN)
    wrong, right = (PLAIN.replace("++k)", step) for step in ("k += 2)", "k += 1)"))
    endpoint.script = [
        calling("next_trajectory_step", THOUGHT, text("I will [bold]stride."), idea="Stride"),
        calling("compile_and_check", diff=make_diff(PLAIN, wrong)),
        calling("profile"),
        calling("compile_and_check", diff=make_diff(wrong, right)),
        calling("profile"),
        DONE,
    ]
    result = optimize("gemm", "--shape", "32x32x32", "--dtype", "fp16", "--source", "mine.cu", "--json")
    answer = json.loads(result.stdout)
    assert result.exit_code == 0 and "I will [bold]stride." in result.stderr
    assert [(step["candidate"], step["title"]) for step in answer["steps"][1:]] == [
        ("c1", "Stride"),
        ("c2", "Stride"),
    ]
    assert answer["steps"][1]["outcome"] == "wrong_result"
    assert verify(answer["run_id"]).candidates["c2"].stands
    assert (answer["usage"]["input_tokens"], answer["usage"]["output_tokens"]) == (600, 60)

    first, last = endpoint.requests[0], endpoint.requests[-1]
    assert first["model"] == "claude-opus-5" and first["stream"] and "thread" not in first
    assert first["cache_control"] and first["system"][0]["cache_control"]
    assert (first["system"], first["tools"]) == (last["system"], last["tools"])
    offered = {tool["name"] for tool in first["tools"]}
    assert "compile_and_check" in offered and "start_run" not in offered
    assert last["messages"][1]["content"][0] == THOUGHT
    assert last["messages"][6]["content"][0]["is_error"]

    entries = transcript(answer["run_id"])
    assert [entry["kind"] for entry in entries] == ["conversation", *["prompt", "reply"] * 6]
    assert entries[0]["model"] == "claude-opus-5" and entries[0]["system"] == first["system"][0]["text"]
    assert entries[2]["model"] == "stand-in" and entries[2]["usage"]["output_tokens"] == 10
    assert "not-a-key" not in json.dumps(entries)


def test_claude_begins_from_the_best_that_recipes_reach(endpoint):
    endpoint.script = [DONE]
    with scripted_judge():
        answer = json.loads(optimize("gemm", "--shape", "64x64x64", "--model", "other", "--json").stdout)
    status = json.loads(endpoint.requests[0]["messages"][0]["content"].partition("run_status: ")[2])
    assert endpoint.requests[0]["model"] == "other" and len(answer["steps"]) > 3
    assert status["total"] == len(answer["steps"]) and status["head"] == status["best"]


def test_a_faster_kernel_of_claudes_is_the_one_exported(endpoint, run_id):
    endpoint.script = [
        reply(
            use("next_trajectory_step", run_id=run_id, idea="Faster"),
            use("compile_and_check", run_id=run_id, source=scripted(times=[40])),
            use("profile", run_id=run_id),
            use("view_chart", run_id=run_id),
        ),
        DONE,
    ]
    result = resume(run_id)
    assert result.exit_code == 0 and "1.250x" in result.stdout and list(Path().glob("*-c1.cu"))
    assert endpoint.requests[1]["messages"][-1]["content"][3]["content"][0]["type"] == "image"


def test_a_missing_key_stops_before_any_work(endpoint, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    result = optimize("gemm", "--shape", "64x64x64")
    assert result.exit_code == 1 and "ANTHROPIC_API_KEY" in result.stderr
    assert not run_ids() and not endpoint.requests


def test_claudes_options_need_its_driver():
    result = CliRunner().invoke(main, ["optimize", "gemm", "--model", "other"])
    assert result.exit_code == 2 and "--driver claude" in result.stderr


@pytest.mark.parametrize(
    "mishap",
    [
        (429, error("rate_limit_error")),
        (529, error("overloaded_error")),
        [*reply(text("Half a"))[:3], error("overloaded_error")],
        reply(use("next_trajectory_step", idea="Never opened"))[:-2],
        [],
        reply(use("compile_and_check") | {"input": '{"source": "two\nlines"}'}),
    ],
    ids=["rate limit", "overload", "overload in the stream", "dropped stream", "empty stream", "not JSON"],
)
def test_a_passing_fault_is_retried_with_the_same_conversation(endpoint, run_id, mishap):
    endpoint.script = [reply(use("run_status", run_id=run_id)), mishap, mishap, DONE]
    assert resume(run_id).exit_code == 0
    assert len(endpoint.requests) == 4 and endpoint.requests[1] == endpoint.requests[3]


@pytest.mark.parametrize(
    ("answer", "requests", "message"),
    [
        ((401, error("authentication_error")), 1, "Check ANTHROPIC_API_KEY"),
        ((404, error("not_found_error")), 1, "--model"),
        ((429, error("rate_limit_error")), 7, "rate limit"),
        ([error("overloaded_error")], 4, "overloaded"),
        (reply(stop="refusal", details={"type": "refusal", "explanation": "A policy."}), 1, "A policy."),
        (reply(text("On and on"), stop="max_tokens"), 4, "cut off"),
    ],
    ids=["bad key", "unknown model", "rate limit", "overload", "refusal", "truncation"],
)
def test_a_lasting_fault_is_named_and_the_best_is_still_exported(endpoint, run_id, answer, requests, message):
    endpoint.script = [answer] * 10
    result = resume(run_id)
    assert result.exit_code == 1 and len(endpoint.requests) == requests
    assert message in result.stderr and f"--resume {run_id} --driver claude" in result.stderr
    assert list(Path().glob("*-c0.cu"))


def test_a_blank_text_is_not_sent_back(endpoint, run_id):
    look = use("run_status", run_id=run_id)
    endpoint.script = [reply(THOUGHT, text("\n\n"), look), DONE]
    assert resume(run_id).exit_code == 0
    assert [block["type"] for block in endpoint.requests[1]["messages"][1]["content"]] == [
        "thinking",
        "tool_use",
    ]


def test_the_way_on_keeps_the_budgets_and_recipes_go_first_until_claude_has_replied(endpoint):
    endpoint.script = [(401, error("authentication_error")), DONE]
    limits = "--max-tokens 2000 --max-minutes 2"
    with scripted_judge():
        assert limits in optimize("gemm", "--shape", "64x64x64", "--budget", "0", *limits.split()).stderr
        assert len(json.loads(resume(run_ids()[0], "--json").stdout)["steps"]) > 3


@pytest.mark.parametrize("card", [None, "Card A"])
def test_a_variant_is_exported_though_claude_went_back_to_its_backbone(endpoint, card):
    endpoint.script = [lambda: reply(use("rollback", run_id=run_ids()[0], candidate="c0")), DONE]
    with scripted_judge() as scripted_one:
        scripted_one.card = card
        stopped = optimize("bias_gelu", "--shape", "64x64x64", "--budget", "0", "--max-tokens", "1")
        resumed = resume(run_ids()[0])
    assert "bias_gelu kernel" in endpoint.requests[1]["messages"][0]["content"]
    assert all(re.search(r"bias_gelu-\S+-c1\.cu", each.stdout) for each in (stopped, resumed))


def test_without_timings_a_rollback_counts_only_if_claude_ends_there(endpoint):
    with scripted_judge() as scripted_one:
        scripted_one.card = None
        take_step(run_id := start(source=PLAIN), scripted())
        endpoint.script = [reply(use("rollback", run_id=run_id, candidate="c0")), DONE]
        assert "-c1.cu" in resume(run_id, "--max-tokens", "1").stdout
        assert "-c0.cu" in resume(run_id).stdout


def test_a_truncated_call_is_not_run_and_claude_is_told(endpoint, run_id):
    endpoint.script = [reply(use("next_trajectory_step", run_id=run_id, idea="Cut"), stop="max_tokens"), DONE]
    assert resume(run_id).exit_code == 0
    assert "cut off" in endpoint.requests[1]["messages"][-1]["content"]
    assert not verify(run_id).steps


@pytest.mark.parametrize(
    "overflow", [{"cached": claude.CONTEXT_TOKENS}, {"stop": "model_context_window_exceeded"}]
)
def test_a_full_context_gives_way_to_the_status_and_the_remarks(endpoint, run_id, overflow):
    look = use("run_status", run_id=run_id)
    endpoint.script = [reply(text("Wider tiles lost."), look), reply(look, **overflow), DONE]
    assert resume(run_id).exit_code == 0
    assert [len(request["messages"]) for request in endpoint.requests] == [1, 3, 1]
    assert "Wider tiles lost." in endpoint.requests[2]["messages"][0]["content"]


def test_a_prompt_that_is_too_long_starts_a_new_conversation_but_not_for_ever(endpoint, run_id):
    refusal = (400, error("invalid_request_error", "prompt is too long: 208310 tokens > 200000 maximum"))
    endpoint.script = [reply(use("run_status", run_id=run_id)), refusal, DONE, *[refusal] * 10]
    assert resume(run_id).exit_code == 0
    assert [len(request["messages"]) for request in endpoint.requests] == [1, 3, 1]
    stopped = resume(run_id)
    assert stopped.exit_code == 1 and "context is too small" in stopped.stderr


def test_the_token_budget_ends_the_work(endpoint, run_id):
    endpoint.script = [reply(use("run_status", run_id=run_id), cached=5000)] * 10
    result = resume(run_id, "--max-tokens", "300")
    assert result.exit_code == 0 and len(endpoint.requests) == 3
    assert "token budget is spent, after 330 tokens and 15,000 more" in result.stdout


def test_the_time_budget_interrupts_a_reply(endpoint, run_id):
    release = threading.Event()
    endpoint.script = [lambda: release.wait(60) and []]
    result = resume(run_id, "--max-minutes", "0.005")
    release.set()
    assert result.exit_code == 0 and "time budget is spent" in result.stdout


def test_the_time_budget_cancels_a_tool_and_costs_no_repair(endpoint, run_id, monkeypatch):
    def endless_check(task, source):
        loop.call_soon_threadsafe(scope.cancel)
        while True:
            raise_if_cancelled()
            time.sleep(0.01)

    def budget(seconds):
        nonlocal loop, scope
        loop, scope = asyncio.get_running_loop(), anyio.CancelScope()
        return scope

    loop = scope = None
    # The budget runs out exactly while the check is at work.
    monkeypatch.setattr(claude, "anyio", SimpleNamespace(**vars(anyio) | {"move_on_after": budget}))
    monkeypatch.setattr(judge(), "check", endless_check)
    opening = use("next_trajectory_step", run_id=run_id, idea="Slow")
    endpoint.script = [reply(opening, use("compile_and_check", run_id=run_id, source=scripted()))]
    assert "time budget is spent" in resume(run_id).stdout
    assert verify(run_id).open_step.attempts == 0


def test_a_run_resumes_in_its_open_step_even_after_a_torn_transcript(endpoint, run_id):
    take_step(run_id, scripted(times=[110]))
    endpoint.script = [
        reply(text("Next, unroll."), use("next_trajectory_step", run_id=run_id, idea="Unroll")),
        DONE,
    ]
    resume(run_id, "--max-tokens", "1")
    assert call("run_status", run_id=run_id)["head"]["candidate"] == "c0"
    with (run_folder(run_id) / "claude.jsonl").open("a") as file:
        file.write('{"format": 1, "kind": "rep')
    assert resume(run_id).exit_code == 0
    brief = endpoint.requests[-1]["messages"][0]["content"]
    assert "Next, unroll." in brief and '"open_step": {"step": 2, "title": "Unroll"' in brief


def test_a_variant_that_no_proposal_fuses_is_left_to_claude(endpoint, monkeypatch):
    for maker in ("merged", "scalar_patch"):
        monkeypatch.setattr(f"vibegemm.tools.localize_patch.{maker}", lambda *arguments: None)
    endpoint.script = [DONE, DONE]
    with scripted_judge():
        result = optimize("bias_gelu", "--shape", "64x64x64", "--budget", "0")
        assert "was not fused" in resume(run_ids()[0]).stderr
    assert '"title": "Fuse bias_gelu"' in endpoint.requests[0]["messages"][0]["content"]
    assert result.exit_code == 1 and "was not fused" in result.stderr and not list(Path().glob("*.cu"))
