"""A run over real stdio, with the real judge, in which an agent makes every kind of mistake."""

import anyio
import pytest
from support.runs import HEADER, PLAIN, ask, stdio_client

from vibegemm.tools.runs.verify import verify

FAULTS = {
    "compile_error": PLAIN.replace("float sum = 0;", "float sum = 0"),
    "wrong_result": PLAIN.replace("int k = 0;", "int k = 1;"),
    "timeout": PLAIN.replace("float sum = 0;", "float sum = 0;\n  while (!ready) {}").replace(
        'extern "C"', '__device__ volatile int ready;\nextern "C"'
    ),
}
TWICE_AS_SLOW = PLAIN.replace("// ///\n", HEADER.removeprefix("// /// launch\n"))


@pytest.mark.parametrize("executor", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_planted_faults_are_repaired_and_rolled_back(executor):
    run_id = anyio.run(drive, executor)
    assert [step.outcome for step in verify(run_id).steps] == [
        "accepted",
        "rolled_back" if executor == "gpu" else "accepted",
    ]


async def drive(executor):
    timed = executor == "gpu"
    async with stdio_client(VIBEGEMM_EXECUTOR=executor) as client:
        shape = "512x512x512" if timed else "32x32x32"
        run_id = (await ask(client, "start_run", shapes=[shape], dtype="fp16", source=PLAIN))["run_id"]
        await ask(client, "next_trajectory_step", run_id=run_id, idea="Stumble, then succeed")
        for left, (verdict, source) in zip(
            (5, 4, 3, 2), {**FAULTS, "passed": PLAIN + "\n"}.items(), strict=True
        ):
            answer = await ask(client, "compile_and_check", run_id=run_id, source=source)
            assert (answer["verdict"], answer["repairs_left"]) == (verdict, left)
            assert bool(answer["diagnostics"]) == (verdict != "passed")
        assert answer["checked_on"] == executor
        assert (await client.call_tool("profile", {"run_id": run_id, "candidate": "c2"})).is_error
        repaired = await ask(client, "profile", run_id=run_id, candidate="c4")
        assert (repaired["decision"], repaired["head"]) == ("accepted" if timed else "provisional", "c4")

        await ask(client, "next_trajectory_step", run_id=run_id, idea="Do it all twice")
        assert (await ask(client, "compile_and_check", run_id=run_id, source=TWICE_AS_SLOW))[
            "verdict"
        ] == "passed"
        slow = await ask(client, "profile", run_id=run_id, candidate="c5")
        assert (slow["decision"], slow["head"]) == (("rolled_back", "c4") if timed else ("provisional", "c5"))
        assert (await ask(client, "rollback", run_id=run_id, candidate="c0"))["head"] == "c0"
    return run_id
