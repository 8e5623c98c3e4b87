"""The tools over MCP, with the prompts and resources."""

import json
import time
from concurrent.futures import wait
from typing import Any

import anyio.to_thread
import mcp_types as types
from mcp import MCPError
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from vibegemm.kernels.errors import VibeGemmError
from vibegemm.server import __version__, prompts, resources
from vibegemm.server.jobs import Job
from vibegemm.tools.catalog import TOOLS, Tool, find_tool

PATIENCE = 45.0
"""Seconds that a call may block. Clients give up from 60 on."""
_HEARTBEAT = 1.0

_INSTRUCTIONS = """\
VibeGEMM helps you write fast CUDA GEMM kernels, and proves them right. You write the CUDA; the server checks
and times it. Call start_run, then repeat next_trajectory_step, compile_and_check and profile until
`done`, then export_kernel. Take a proposal as it is, or edit it; open steps of your own with `idea`.
To fuse other work into the kernel, call localize_patch, compile_and_check and commit_integration.
Every answer ends with `next`, the move to make. A failed candidate is a normal answer, to repair from."""


class Server(MCPServer[None]):
    """Serves the catalog itself: the SDK's tools ignore misspelled arguments, and cannot outlast a call."""

    def __init__(self, patience: float = PATIENCE, **options: Any) -> None:
        options = {"log_level": "WARNING", **options}
        super().__init__("vibegemm", instructions=_INSTRUCTIONS, version=__version__, **options)
        self._patience = patience
        self._outlasting: dict[str, Job] = {}
        prompts.add_to(self)
        resources.add_to(self)

    async def list_tools(self) -> list[types.Tool]:
        return [*map(_described, TOOLS.values()), *await super().list_tools()]

    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Context[None, Any] | None = None
    ) -> types.CallToolResult | types.InputRequiredResult:
        if any(added.name == name for added in await super().list_tools()):
            return await super().call_tool(name, arguments, context)
        try:
            answer = await self._answer(find_tool(name), arguments, context)
        except VibeGemmError as error:
            raise ToolError(str(error)) from None
        text = json.dumps(answer, ensure_ascii=False, separators=(",", ":"))
        return types.CallToolResult(
            content=[types.TextContent(type="text", text=text)], structured_content=answer
        )

    async def get_prompt(
        self, name: str, arguments: dict[str, Any] | None = None, context: Context[None, Any] | None = None
    ) -> types.GetPromptResult | types.InputRequiredResult:
        """The SDK would report a misspelled argument as an internal error."""
        for prompt in await self.list_prompts():
            known = [each.name for each in prompt.arguments or ()]
            if prompt.name == name and (unknown := sorted(set(arguments or ()) - set(known))):
                message = f"{name} has no argument {unknown[0][:60]!r}. It takes {', '.join(known)}."
                raise MCPError(types.INVALID_PARAMS, message)
        return await super().get_prompt(name, arguments, context)

    async def _answer(
        self, tool: Tool, arguments: dict[str, Any], context: Context[None, Any] | None
    ) -> dict[str, Any]:
        run_id = str(arguments.get("run_id") or "").strip() if "run_id" in tool.schema["properties"] else ""
        earlier = self._outlasting.get(run_id)
        if run_id and earlier and not earlier.outcome.done() and not tool.read_only:
            raise ToolError(
                f"{earlier.tool.name} is still at work on this run. Call run_status for its result."
            )
        job, started = Job(tool, arguments, run_id or None), time.monotonic()
        try:
            while True:
                pause = min(_HEARTBEAT, self._patience)
                await anyio.to_thread.run_sync(wait, [job.outcome], pause, abandon_on_cancel=True)
                if job.outcome.done():
                    break
                elapsed = time.monotonic() - started
                if elapsed >= self._patience:
                    self._outlasting[run_id] = job
                    return job.outlast()
                if context:
                    await context.report_progress(round(elapsed, 1), message=job.activity)
        except BaseException:
            job.cancellation.set()
            raise
        outcome = job.outcome.result()
        if outcome.result is None:
            raise ToolError(outcome.error or "")
        return outcome.result


def _described(tool: Tool) -> types.Tool:
    hints = types.ToolAnnotations(
        read_only_hint=tool.read_only,
        destructive_hint=False,
        idempotent_hint=tool.read_only or tool.idempotent,
        open_world_hint=False,
    )
    return types.Tool(
        name=tool.name,
        title=tool.title,
        description=tool.description,
        input_schema=tool.schema,
        annotations=hints,
    )
