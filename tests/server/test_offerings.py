"""What a client gets beside the tools: the plugin, prompts and resources, with CUDA or without."""

import json
import re
import sys
from typing import get_args

import anyio
import pytest
from mcp import Client, MCPError, StdioServerParameters
from support.manual import ROOT
from support.runs import PLAIN, ask, scripted_judge, start

from vibegemm.sandbox.reports import Bottleneck, Verdict
from vibegemm.server import __version__
from vibegemm.server.adapter import Server
from vibegemm.server.guides import guide

WITHOUT_CUDA_OR_UNIX = """
import sys
# These choose their modules by the platform.
import anyio._backends._asyncio, filelock, mcp.server.mcpserver, psutil
for name in "cuda cupy cutlass_library nvidia torch fcntl grp pwd resource termios".split():
    sys.modules[name] = None
from vibegemm.server.cli import main
main()
"""


def with_client(work):
    async def connected():
        async with Client(Server()) as client:
            return await work(client)

    return anyio.run(connected)


def read(uri):
    async def work(client):
        try:
            return (await client.read_resource(uri)).contents[0].text
        except MCPError as error:
            return error

    return with_client(work)


def test_the_plugin_starts_this_version_of_the_server():
    plugin, market = (
        json.loads((ROOT / f".claude-plugin/{name}.json").read_text()) for name in ("plugin", "marketplace")
    )
    assert plugin["version"] == __version__
    assert market["plugins"] == [{"name": plugin["name"], "source": "./"}]
    assert plugin["mcpServers"]["vibegemm"]["args"][-3:] == ["${CLAUDE_PLUGIN_ROOT}", "vibegemm", "serve"]


def test_the_skill_covers_every_verdict_and_bottleneck_and_calls_real_tools():
    tools = {tool.name: tool for tool in anyio.run(Server().list_tools)}
    skill = guide("workflow")
    assert skill.startswith("# ") and (ROOT / "skills/vibegemm/SKILL.md").read_text().endswith(skill)
    rows = set(re.findall(r"^\| `(\w+)` \|", skill, re.M))
    assert rows == {*get_args(Bottleneck), *get_args(Verdict)} - {"passed", "unchecked"}
    calls = re.findall(r"`(\w+)\((\w+)=", skill)
    assert calls and all(argument in tools[name].input_schema["properties"] for name, argument in calls)


def test_every_tool_fits_claude_codes_limits():
    for tool in anyio.run(Server().list_tools):
        assert 50 < len(tool.description.encode()) < 2048 and tool.title and tool.annotations
        assert not re.search(r'"(anyOf|\$ref)"', json.dumps(tool.input_schema))


def test_prompts_carry_the_task_and_the_workflow():
    async def work(client):
        shape = await client.get_prompt("optimize_shape", {"shape": "16x64x64", "dtype": "fp16"})
        variant = await client.get_prompt("fuse_variant", {"variant": '{"ops": []}', "run_id": "abc"})
        return [each.messages[0].content.text for each in (shape, variant)]

    shape, variant = with_client(work)
    assert "16x64x64" in shape and "in fp16" in shape and shape.endswith(guide("workflow"))
    assert '{"ops": []}' in variant and "run abc" in variant


def test_a_misspelled_argument_of_a_prompt_is_named():
    async def work(client):
        with pytest.raises(MCPError, match=r"no argument 'dtpye'\. It takes shape, dtype"):
            await client.get_prompt("optimize_shape", {"shape": "16x64x64", "dtpye": "fp16"})

    with_client(work)


def test_resources_give_formats_records_and_sources():
    assert "// /// launch" in read("vibegemm://guides/candidates")
    assert '"variant_id"' in read("vibegemm://guides/variants")
    assert json.loads(read("vibegemm://specs/bias_gelu"))["variant_id"] == "bias_gelu"
    found = with_client(lambda client: ask(client, "query_records", text="swizzle"))["records"][0]
    assert json.loads(read(f"vibegemm://records/{found['id']}"))["title"] == found["title"]
    with scripted_judge():
        run_id = start(source=PLAIN)
    assert read(f"vibegemm://runs/{run_id}/sources/head") == PLAIN
    assert "no candidate 'c9'" in read(f"vibegemm://runs/{run_id}/sources/c9").message
    assert "query_records" in read("vibegemm://records/zzz").message


def test_knowledge_and_charts_need_neither_cuda_nor_unix(home):
    with scripted_judge():
        run_id = start(source=PLAIN)

    async def work():
        arguments = ["-P", "-c", WITHOUT_CUDA_OR_UNIX, "serve"]
        server = StdioServerParameters(
            command=sys.executable, args=arguments, env={"VIBEGEMM_HOME": str(home)}
        )
        async with Client(server) as client:
            assert len((await client.list_tools()).tools) > 10
            assert (await ask(client, "query_records", text="stream-k"))["total"]
            pairs = await ask(
                client, "compatible_pairs", architecture="sm90a", level="kernel", verdict="unknown"
            )
            assert (
                await ask(
                    client,
                    "add_knowledge",
                    pair=pairs["pairs"][0]["pair"],
                    verdict="conflict",
                    reason="Seen.",
                )
            )["id"]
            assert (await client.call_tool("view_chart", {"run_id": run_id})).content[0].type == "image"
            refused = await client.call_tool("start_run", {"shapes": ["64x64x64"]})
            assert refused.is_error and "Linux" in refused.content[0].text

    anyio.run(work)
