"""Clients share runs while their servers are killed. `VIBEGEMM_STRESS=1` gives 8 clients and 1,000 calls."""

import os
import random
import time
from contextlib import suppress

import anyio
import psutil
import pytest
from mcp.shared.exceptions import MCPError
from support.runs import PLAIN, ask, stdio_client

from vibegemm.tools.runs.store import run_ids
from vibegemm.tools.runs.verify import verify

CLIENTS, CALLS = (8, 125) if os.environ.get("VIBEGEMM_STRESS") else (2, 24)
MOVES = [
    ("next_trajectory_step", {"idea": "Another"}),
    ("compile_and_check", {"source": PLAIN}),
    ("compile_and_check", {"source": PLAIN}),
    ("compile_and_check", {"source": PLAIN.replace("k = 0", "k = 1")}),
    ("profile", {}),
    ("profile", {}),
    ("rollback", {"candidate": "c0"}),
    ("run_status", {}),
    ("export_kernel", {}),
]
START = {"shapes": ["16x16x16"], "dtype": "fp16", "source": PLAIN}


def server_of(folder):
    """The child of this process that was started with this folder among its options."""
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if str(folder) in child.cmdline():
                return child
    raise AssertionError("The server is not running.")


def survivors(processes, seconds=10):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    end = time.monotonic() + seconds
    while (left := list(filter(alive, processes))) and time.monotonic() < end:
        time.sleep(0.05)
    return left


async def kill_soon(server, seconds, seen):
    await anyio.sleep(seconds)
    # Stopped first, so that it starts no worker that the list would miss.
    server.suspend()
    seen += [server, *server.children(recursive=True)]
    server.kill()


async def use(folder, seed, acknowledged, seen):
    chance, calls = random.Random(seed), 0
    while calls < CALLS:
        async with stdio_client("--allow", str(folder), "--max-abandoned", "1000") as client:
            doomed_from = min(calls + chance.randint(8, 24), CALLS - 1)
            async with anyio.create_task_group() as killer:
                with suppress(MCPError):
                    while True:
                        if calls == doomed_from:
                            killer.start_soon(kill_soon, server_of(folder), chance.random() / 4, seen)
                        calls += 1
                        await move(client, chance, acknowledged)


async def move(client, chance, acknowledged):
    if not run_ids() or chance.random() < 0.02:
        acknowledged.append(((await ask(client, "start_run", **START))["run_id"], {}))
        return
    run_id, (tool, arguments) = chance.choice(run_ids()[:2]), chance.choice(MOVES)
    result = await client.call_tool(tool, {"run_id": run_id, **arguments})
    if result.is_error:
        assert not any(word in result.content[0].text for word in ("damaged", "fault in VibeGEMM"))
    else:
        acknowledged.append((run_id, result.structured_content))


@pytest.mark.timeout(1200)
def test_kills_leave_every_ledger_whole_and_no_process_behind(tmp_path):
    acknowledged, seen = [], []

    async def crowd():
        async with anyio.create_task_group() as clients:
            for seed in range(CLIENTS):
                (tmp_path / str(seed)).mkdir()
                clients.start_soon(use, tmp_path / str(seed), seed, acknowledged, seen)

    anyio.run(crowd)
    assert len(seen) > CLIENTS and not survivors(seen)
    runs = {run_id: verify(run_id) for run_id in run_ids()}
    assert any("checked_shapes" in answer for _, answer in acknowledged)
    for run_id, answer in acknowledged:
        run = runs[run_id]
        if "verdict" in answer:
            assert run.candidates[answer["candidate"]].check.verdict == answer["verdict"]
        if "decision" in answer:
            assert run.candidates[answer["candidate"]].decision == answer["decision"]
        if "last_hash" in answer:
            assert answer["last_hash"] in [link.hash for link in run.ledger.links]
        if answer.get("step"):
            assert len(run.steps) >= answer["step"]
    print(f"{len(acknowledged)} acknowledged calls, {len(runs)} runs, {len(seen)} processes ended")


def test_a_client_that_leaves_in_the_middle_of_a_call_takes_the_workers_along(tmp_path):
    async def leave():
        async with stdio_client("--allow", str(tmp_path)) as client, anyio.create_task_group() as calls:
            server = server_of(tmp_path)
            calls.start_soon(
                client.call_tool, "start_run", {**START, "source": PLAIN + "// Not compiled yet.\n"}
            )
            while not (workers := server.children(recursive=True)):
                await anyio.sleep(0.01)
            calls.cancel_scope.cancel()
        return [server, *workers]

    assert not survivors(anyio.run(leave))
    assert not run_ids()
