"""One `vibegemm optimize`: a server in this process, drivers as its clients, and progress on the terminal."""

import math
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from mcp import Client
from rich.console import Console
from rich.text import Text

from vibegemm.kernels.errors import VibeGemmError
from vibegemm.server import display
from vibegemm.server.adapter import Server
from vibegemm.server.drivers.builtin import BuiltinDriver, Reply, Row
from vibegemm.server.drivers.transcript import Transcript
from vibegemm.tools.runs.entries import Goal
from vibegemm.tools.runs.store import read_run

if TYPE_CHECKING:
    from vibegemm.server.drivers.claude import Orders


@dataclass(frozen=True)
class Request:
    goal: Goal | None
    architecture: str | None
    source: str | None
    resume: str | None
    """The id of a run to go on with, where there is no goal."""
    budget: float | None
    out: Path
    claude: "Orders | None" = None


@dataclass
class Result:
    run_id: str
    rows: list[Row]
    exported: Reply = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    usage: dict[str, int] = field(default_factory=dict)
    """Claude's tokens, by kind."""
    failure: str | None = None
    """What stopped Claude. The best kernel so far is exported all the same."""
    candidate: str | None = None
    """What to export, where that is not the run's best or its head."""


def optimize(request: Request) -> Result:
    try:
        return anyio.run(_optimize, request)
    except* VibeGemmError as errors:
        # The client's task groups wrap whatever passes through them.
        error: BaseException = errors
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from None


async def _optimize(request: Request) -> Result:
    console = Console(stderr=True, soft_wrap=True)
    with console.status("Starting") as status:
        async with Client(Server(patience=math.inf)) as client:
            driver = BuiltinDriver(
                client,
                request.budget,
                on_activity=lambda text: status.update(Text(text)),
                on_row=lambda row: console.print(display.progress_line(row)),
            )
            try:
                if request.claude:
                    result = await _with_claude(driver, request, request.claude, console)
                else:
                    result = await _alone(driver, request)
                result.exported = await driver.call(
                    "export_kernel", candidate=result.candidate, directory=str(request.out.resolve())
                )
            except BaseException as error:
                if driver.is_resumable:
                    console.print(Text(f"The run is kept. {_way_on(driver, request)}"))
                elif request.goal and driver.run_id and not isinstance(error, Exception):
                    console.print(
                        f"The variant is not fused yet, so run {driver.run_id} holds only a plain GEMM. "
                        "Give the same command again."
                    )
                raise
            return result


async def _start(driver: BuiltinDriver, request: Request) -> None:
    if request.goal:
        await driver.start(request.goal.spec, request.goal.shapes, request.architecture, request.source)
    else:
        await driver.resume(request.resume or "")


async def _alone(driver: BuiltinDriver, request: Request) -> Result:
    await _start(driver, request)
    await driver.refine()
    result = Result(driver.run_id, driver.rows)
    if driver.out_of_time:
        result.notes.append(f"The time budget ended the search. {_way_on(driver, request)}")
    elif request.goal and len(driver.rows) == 1:
        subject = "your kernel" if request.source else "this spec on this architecture"
        result.notes.append(
            f"No ready proposal fits {subject}. Claude can edit the kernel: add --driver claude."
        )
    return result


async def _with_claude(driver: BuiltinDriver, request: Request, orders: "Orders", console: Console) -> Result:
    from vibegemm.server.drivers.claude import FINISHED, ClaudeDriver, StoppedError, connect

    async with connect() as api:
        await _prepare_for_claude(driver, request)
        spec = _wanted_spec(driver.run_id, request)
        claude = ClaudeDriver(api, orders, driver, spec, on_text=lambda text: console.print(Text(text)))
        result = Result(driver.run_id, driver.rows, usage=claude.usage)
        try:
            ending = await claude.improve()
        except StoppedError as error:
            ending, result.failure = "Claude stopped", f"{error}\n{_way_on(driver, request)}"
    result.notes.append(
        f"{ending}, after {claude.spent:,} tokens and {claude.usage['cache_read_input_tokens']:,} more from "
        f"the cache. The transcript is {claude.transcript.path}."
    )
    run = read_run(driver.run_id)
    # Claude may have been stopped after a rollback, so the head counts only if it chose to end there.
    if run.goal.spec.variant_id != spec or not (run.best or ending == FINISHED):
        kernels = [
            each for each in run.candidates.values() if each.stands and each.goal.spec.variant_id == spec
        ]
        if not kernels:
            raise VibeGemmError(f"{spec} was not fused. {result.failure or ending}")
        result.candidate = (run.best_of(kernels[-1].goal) or kernels[-1]).id
    return result


def _wanted_spec(run_id: str, request: Request) -> str:
    """Claude may have left a resumed run on its backbone."""
    if request.goal:
        return request.goal.spec.variant_id
    spec = read_run(run_id).goal.spec
    return (spec.is_plain and Transcript(run_id).spec()) or spec.variant_id


async def _prepare_for_claude(driver: BuiltinDriver, request: Request) -> None:
    """Go as far as recipes do, so that tokens are spent only where they end."""
    try:
        await _start(driver, request)
    except VibeGemmError:
        # A variant that no proposal fuses leaves its step open, and that is work for Claude.
        step = request.goal and driver.run_id and (await driver.call("run_status", wait=0))["open_step"]
        if isinstance(step, dict) and step["record"] is None:
            return
        raise
    # Where Claude was interrupted, or has yet to fuse, its head and its open step are left as they are.
    is_fused = _wanted_spec(driver.run_id, request) == read_run(driver.run_id).goal.spec.variant_id
    if is_fused and not any(Transcript(driver.run_id).entries("reply")):
        await driver.refine()
        await driver.return_to_best()


def _way_on(driver: BuiltinDriver, request: Request) -> str:
    options = ""
    if orders := request.claude:
        options = f" --driver claude --model {shlex.quote(orders.model)}"
        options += f" --max-tokens {orders.tokens} --max-minutes {orders.seconds / 60:g}"
    if request.out != Path():
        options += f" --out {shlex.quote(str(request.out))}"
    return f"Go on with: vibegemm optimize --resume {driver.run_id}{options}"
