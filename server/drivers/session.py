"""One `vibegemm optimize`: a server in this process, a driver as its client, and progress on the terminal."""

import math
from dataclasses import dataclass
from pathlib import Path

import anyio
from mcp import Client
from rich.console import Console
from rich.text import Text

from vibegemm.kernels.errors import VibeGemmError
from vibegemm.server import display
from vibegemm.server.adapter import Server
from vibegemm.server.drivers.builtin import BuiltinDriver, Reply, Row
from vibegemm.tools.runs.entries import Goal


@dataclass(frozen=True)
class Request:
    goal: Goal | None
    architecture: str | None
    source: str | None
    resume: str | None
    """The id of a run to go on with, where there is no goal."""
    budget: float | None
    out: Path


@dataclass(frozen=True)
class Result:
    run_id: str
    rows: list[Row]
    exported: Reply
    notes: list[str]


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
                return await _drive(driver, request)
            except BaseException:
                if driver.rows:
                    console.print(f"The run is kept. Go on with: vibegemm optimize --resume {driver.run_id}")
                raise


async def _drive(driver: BuiltinDriver, request: Request) -> Result:
    if request.goal:
        await driver.start(request.goal.spec, request.goal.shapes, request.architecture, request.source)
    else:
        await driver.resume(request.resume or "")
    await driver.refine()
    notes = []
    if driver.out_of_time:
        notes.append(
            f"The time budget ended the search. Go on with: vibegemm optimize --resume {driver.run_id}"
        )
    elif request.source and len(driver.rows) == 1:
        notes.append(
            "No ready proposal fits your kernel. An agent can improve it through the tools' guidance."
        )
    exported = await driver.call("export_kernel", directory=str(request.out.resolve()))
    return Result(driver.run_id, driver.rows, exported, notes)
