"""Answers must not crowd an agent's context, however long its run."""

import re

import anyio
from mcp import Client
from support.runs import scripted_judge

from vibegemm.server.adapter import Server

MOST_TOKENS = 8000
SHAPES = [f"{4096 + 128 * index}x4096x4096" for index in range(8)]


def tokens(text):
    """Claude's tokenizer is not public. This counts as a small vocabulary would, and so errs high."""
    return len(re.findall(r" ?[A-Za-z]{1,5}|\d{1,2}|[^\w\s]{1,2}|_|\s{1,8}|\S", text))


def test_every_answer_in_a_run_of_fifty_steps_is_short():
    answers = []

    async def work():
        async with Client(Server()) as client:
            about = {}

            async def ask(tool, **arguments):
                result = await client.call_tool(tool, about | arguments)
                answers.append((tokens(result.content[0].text), tool, result.content[0].text))
                assert not result.is_error, result.content[0].text
                return result.structured_content

            about["run_id"] = (await ask("start_run", shapes=SHAPES, architecture="sm90a"))["run_id"]
            for number in range(1, 50):
                step = await ask(
                    "next_trajectory_step", **({"idea": "A long idea. " * 150} if number > 12 else {})
                )
                if step["proposal"]:
                    await ask("read_source", proposal=step["proposal"], part="diff")
                    await ask("compile_and_check", proposal=step["proposal"])
                else:
                    await ask("compile_and_check", diff=f"@@ -0,0 +1 @@\n+// Step {number}\n")
                await ask("profile")
            located = await ask("localize_patch", variant="rmsnorm")
            checked = await ask("compile_and_check", proposal=located["proposal"])
            await ask("commit_integration", candidate=checked["candidate"])
            page = {"more": True, "last_line": 0}
            while page["more"]:
                page = await ask("read_source", lines=f"{page['last_line'] + 1}-")
            await ask("next_trajectory_step", idea="A long idea. " * 150)
            assert (await ask("run_status"))["total"] == 51
            await ask("export_kernel")
            about.clear()
            await ask("run_status")
            for limit in (10, 1000):
                await ask("query_records", text="tma epilogue", limit=limit)
                await ask("compatible_pairs", architecture="sm90a", level="kernel", limit=limit)

    with scripted_judge():
        anyio.run(work)
    assert [(size, tool) for size, tool, _ in answers if size >= MOST_TOKENS] == []
    assert [tool for _, tool, text in answers if '"truncated":' in text] == []
