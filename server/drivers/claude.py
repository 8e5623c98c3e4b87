"""The Claude driver: a model goes on, over the same MCP tools, where the recipes end.

The ledger holds all that matters, so a conversation can be dropped at any time. The next begins with the
run's status and the model's latest remarks. That is how the context stays bounded, and how a run resumes.
"""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import anthropic
import anyio
from anthropic.lib.streaming import BetaAsyncMessageStream
from anthropic.lib.tools import BetaAsyncFunctionTool
from anthropic.lib.tools.mcp import async_mcp_tool
from anthropic.types.beta import BetaMessage, BetaMessageParam

from vibegemm.kernels.errors import InputError, VibeGemmError
from vibegemm.server.drivers.builtin import BuiltinDriver, Reply, Row
from vibegemm.server.drivers.transcript import Transcript
from vibegemm.server.guides import guide

CONTEXT_TOKENS = 120_000
"""A conversation that has grown past this is replaced by a new one."""
FINISHED = "Claude finished"
_REPLY_TOKENS = 32_000
_REMARK_CHARACTERS = 6000
_REQUEST_RETRIES = 6
"""The SDK's own, with its back-off and the API's retry-after. They cover rate limits and overloads."""
_MISHAPS = 3
"""Replies in a row that may be cut off or broken, which the SDK does not retry."""
_PAUSE = 2.0
_WITHHELD = ("start_run", "export_kernel")
"""A new run would escape this one's limits, and the export is the driver's."""
_COUNTED = ("input_tokens", "cache_creation_input_tokens", "output_tokens")

_SYSTEM = """\
You are an expert in CUDA kernels, and work unattended on one run of VibeGEMM. Its ready proposals have been
taken already, so gains now come from your own edits. The driver starts the run and exports its best kernel:
wherever you are told to export, end your turn with a short summary instead.

This conversation may be replaced at any time by a new one, which sees only the run's status and your latest
remarks. So after each step, say in a sentence or two what you learnt and what you will try next.

"""
_CUT_OFF = (
    "Your reply was cut off at its length limit, and none of its tool calls ran. Think less at a time, and "
    "send a small diff in place of a whole source."
)


class StoppedError(VibeGemmError):
    """Claude cannot go on. What the run has gained is kept."""


@dataclass(frozen=True)
class Orders:
    model: str
    tokens: int
    """Input and output together, less what is read from the cache."""
    seconds: float


def connect() -> anthropic.AsyncAnthropic:
    """A client with credentials. Nothing is sent."""
    way_out = "The claude driver needs credentials: set ANTHROPIC_API_KEY, or use --driver builtin."
    try:
        api = anthropic.AsyncAnthropic(max_retries=_REQUEST_RETRIES)
    except anthropic.AnthropicError as error:
        raise InputError(f"{way_out} {error}") from None
    if not (api.api_key or api.auth_token or api.credentials):
        raise InputError(way_out)
    return api


class ClaudeDriver:
    def __init__(
        self,
        api: anthropic.AsyncAnthropic,
        orders: Orders,
        builtin: BuiltinDriver,
        spec: str,
        on_text: Callable[[str], None],
    ) -> None:
        self.usage: Counter[str] = Counter()
        self.transcript = Transcript(builtin.run_id)
        self._api, self._orders, self._builtin, self._on_text = api, orders, builtin, on_text
        self._spec = spec
        self._tools: list[BetaAsyncFunctionTool[Any]] = []
        self._messages: list[BetaMessageParam] = []
        self._system = _SYSTEM + guide("workflow")
        self._shown: set[str] = set()
        self._mishaps = 0
        self._is_streaming = False
        """The SDK retries a request only until its reply begins."""

    @property
    def spent(self) -> int:
        return sum(self.usage[name] for name in _COUNTED)

    async def improve(self) -> str:
        """Work until Claude is content or a budget is spent, and say which. Raises `StoppedError`."""
        client = self._builtin.client
        offered = (tool for tool in (await client.list_tools()).tools if tool.name not in _WITHHELD)
        self._tools = [async_mcp_tool(tool, client.session) for tool in offered]
        self._shown = {
            each["candidate"] for each in (await self._status())["candidates"] if _is_settled(each)
        }
        with anyio.move_on_after(self._orders.seconds):
            while self.spent < self._orders.tokens:
                if not self._messages:
                    await self._begin()
                if await self._converse() == "end_turn":
                    return FINISHED
            return "Claude's token budget is spent"
        return "Claude's time budget is spent"

    async def _status(self) -> Reply:
        return await self._builtin.call("run_status", wait=0)

    async def _begin(self) -> None:
        self.transcript.add("conversation", model=self._orders.model, spec=self._spec, system=self._system)
        remarks = "\n".join(self.transcript.remarks())[-_REMARK_CHARACTERS:]
        self._say(
            f"Make this run's best {self._spec} kernel faster. If a step is open, finish it first. "
            f"You have about {self._orders.tokens - self.spent:,} tokens.\n\n"
            f"run_status: {json.dumps(await self._status())}"
            + (f"\n\nYour latest remarks, from earlier conversations:\n{remarks}" if remarks else "")
        )

    def _say(self, text: str) -> None:
        self._messages.append({"role": "user", "content": text})
        self.transcript.add("prompt", content=text)

    async def _converse(self) -> str | None:
        """Take turns until one needs more than tool results. Deal with it, and give its stop reason."""
        try:
            reply = await self._take_turns()
        except (anthropic.AnthropicError, EOFError) as error:
            fault = _explain(error, self._orders.model)
            self.transcript.add("error", message=fault)
            if isinstance(error, anthropic.BadRequestError) and "prompt is too long" in error.message:
                self._start_afresh()
                return None
            if not self._is_streaming:
                raise StoppedError(fault) from None
            self._is_streaming = False
            await self._recover(fault)
            return None
        match reply.stop_reason:
            case "refusal":
                reason = getattr(reply.stop_details, "explanation", None)
                raise StoppedError(f"Claude declined to go on. {reason or 'It gave no reason.'}")
            case "max_tokens":
                self._count_mishap("Claude's replies were cut off at their length limit.")
                self._say(_CUT_OFF)
            case "model_context_window_exceeded":
                self._start_afresh()
            case "end_turn" | "tool_use":
                pass
            case other:
                await self._recover(f"The API's reply stopped for {other}.")
        return reply.stop_reason

    async def _take_turns(self) -> BetaMessage:
        runner = self._api.beta.messages.tool_runner(
            model=self._orders.model,
            max_tokens=_REPLY_TOKENS,
            thinking={"type": "adaptive"},
            # One breakpoint ends the tools and the system prompt, which all conversations share. The other
            # moves with the last message.
            system=[{"type": "text", "text": self._system, "cache_control": {"type": "ephemeral"}}],
            cache_control={"type": "ephemeral"},
            tools=self._tools,
            messages=self._messages,
            stream=True,
            thread=False,
        )
        try:
            async for stream in runner:
                reply = await self._receive(stream)
                results = reply.stop_reason == "tool_use" and await runner.generate_tool_call_response()
                if not results:
                    break
                self._mishaps = 0
                # The API may send a blank text, but takes none. Only a new runner leaves it out.
                said = [each for each in reply.content if each.type != "text" or each.text.strip()]
                is_edited = len(said) < len(reply.content)
                turn = reply.model_copy(update={"content": said}).to_param()
                self._messages = [*self._messages, turn, results]
                self.transcript.add("prompt", content=results["content"])
                await self._show_progress()
                if sum(_usage(reply).values()) > CONTEXT_TOKENS:
                    self._messages = []
                if is_edited or not self._messages or self.spent >= self._orders.tokens:
                    break
        finally:
            with anyio.CancelScope(shield=True):
                await runner.close()
        return reply

    async def _receive(self, stream: BetaAsyncMessageStream[None]) -> BetaMessage:
        reply, self._is_streaming = None, True
        try:
            async for event in stream:
                reply = stream.current_message_snapshot
                if event.type == "text":
                    self._builtin.on_activity(f"Claude: {' '.join(event.snapshot.split())[-70:]}")
                elif event.type == "content_block_start":
                    doing = getattr(event.content_block, "name", event.content_block.type)
                    self._builtin.on_activity(f"Claude: {doing} ({self.spent:,} tokens so far)")
                elif event.type == "content_block_stop" and event.content_block.type == "text":
                    self._on_text(event.content_block.text)
        except ValueError:
            raise EOFError("A reply held a tool call that is not JSON.") from None
        finally:
            # A reply that broke off was paid for too.
            if reply:
                self.usage.update(_usage(reply))
                self.transcript.add("reply", **reply.to_dict(mode="json"))
        if reply is None or reply.stop_reason is None:
            raise EOFError("A reply broke off before its end.")
        self._is_streaming = False
        return reply

    async def _show_progress(self) -> None:
        for kernel in reversed((await self._status())["candidates"]):
            if _is_settled(kernel) and kernel["candidate"] not in self._shown:
                self._shown.add(kernel["candidate"])
                self._builtin.add(Row.of(kernel["title"], kernel))

    def _count_mishap(self, fault: str) -> None:
        self._mishaps += 1
        if self._mishaps > _MISHAPS:
            raise StoppedError(fault)

    def _start_afresh(self) -> None:
        self._count_mishap("The model's context is too small for this work.")
        self._messages = []

    async def _recover(self, fault: str) -> None:
        self._count_mishap(fault)
        self._builtin.on_activity(f"{fault} Trying again")
        await anyio.sleep(_PAUSE * 2 ** (self._mishaps - 1))


def _is_settled(kernel: Reply) -> bool:
    return bool(kernel["decision"]) or kernel["verdict"] not in ("passed", "unchecked")


def _usage(reply: BetaMessage) -> dict[str, int]:
    return {name: getattr(reply.usage, name) or 0 for name in (*_COUNTED, "cache_read_input_tokens")}


def _explain(error: Exception, model: str) -> str:
    if isinstance(error, EOFError):
        return str(error)
    if not isinstance(error, anthropic.APIStatusError):
        return f"The connection to the API failed. {error}"
    advice = {
        "authentication_error": "The API refused the key. Check ANTHROPIC_API_KEY.",
        "not_found_error": f"The API does not know the model {model}. Choose another with --model.",
        "rate_limit_error": "The rate limit outlasted every retry.",
        "overloaded_error": "The API is overloaded.",
    }.get(error.type or "", "The API gave an error.")
    return f"{advice} It said: {error.api_message or error.message}"
