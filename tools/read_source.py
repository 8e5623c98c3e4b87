"""The tool that shows a kernel's text, a page at a time."""

import re
from bisect import bisect_right
from itertools import accumulate
from typing import Annotated, Literal

from pydantic import Field

from vibegemm.kernels.candidate.header import header_span
from vibegemm.kernels.candidate.regions import find_regions, make_diff
from vibegemm.kernels.errors import InputError
from vibegemm.tools.runs.store import Run, read_run
from vibegemm.tools.runs.views import next_move
from vibegemm.tools.toolkit import Answer, RunId, clip

_PAGE_CHARACTERS = 14_000

Part = Literal["source", "diff", "diagnostics"]


class Page(Answer):
    id: str
    first_line: int
    last_line: int
    total_lines: int
    more: bool
    """Whether the lines that were asked for go on past this page."""
    regions: list[str]
    text: str


def read_source(
    run_id: RunId,
    candidate: Annotated[str | None, Field(description="Such as c3, or `best`. Default: the head.")] = None,
    proposal: Annotated[str | None, Field(description="A step's proposal or example, such as p3.")] = None,
    region: Annotated[
        str | None, Field(description="A marked region, such as epilogue, or `header`.")
    ] = None,
    lines: Annotated[str | None, Field(description="Such as 40-120, or 200- for the rest.")] = None,
    part: Annotated[
        Part, Field(description="The source, its diff from the head it was made on, or all its diagnostics.")
    ] = "source",
) -> Page:
    """Read a candidate or a proposal: whole, one marked region, or some lines. It changes nothing.

    The text is exact, so a diff for compile_and_check can quote it. A long one comes in pages, and `next`
    says how to get the rest. `regions` lists the marked regions with their lines.
    """
    if (candidate and proposal) or (region and lines):
        raise InputError("Give candidate or proposal, and region or lines, but not both of a pair.")
    run = read_run(run_id)
    name = proposal.strip().lower() if proposal else run.candidate(candidate or "head").id
    text = _part(run, name, part)
    every = [clip(line, _PAGE_CHARACTERS // 2) for line in text.removesuffix("\n").split("\n")]
    regions = _regions(text) if part == "source" else []
    first, last = _span(regions, region) if region else _range(lines or "1-", len(every))
    wanted = every[first - 1 : last]
    shown = wanted[: bisect_right(list(accumulate(len(line) + 2 for line in wanted)), _PAGE_CHARACTERS)]
    end = first + len(shown) - 1
    return Page(
        id=name,
        first_line=first,
        last_line=end,
        total_lines=len(every),
        more=end < last,
        regions=[
            f"{each}: {f'{start}-{stop}' if start <= stop else f'empty, after line {stop}'}"
            for each, start, stop in regions[:40]
        ],
        text="".join(f"{line}\n" for line in shown),
        next=f"For the rest, call read_source with lines={end + 1}-{last}." if end < last else next_move(run),
    )


def _part(run: Run, name: str, part: Part) -> str:
    source = run.ledger.load(run.blob(name))
    if part == "diagnostics":
        check = run.candidate(name).check
        return "\n".join([check.verdict, *map(str, check.diagnostics), *check.notes, check.printed])
    if part == "diff":
        step = run.candidates[name].step if name in run.candidates else run.offering_step(name)
        return make_diff(run.text(step.parent) if step else "", source)
    return source


def _regions(source: str) -> list[tuple[str, int, int]]:
    start, end = (source.count("\n", 0, offset) + 1 for offset in header_span(source))
    try:
        marked = find_regions(source)
    except InputError:
        # A source whose markers do not match must stay readable, so that it can be repaired.
        marked = []
    return [("header", start, end), *((each.name, each.first_line, each.last_line) for each in marked)]


def _span(regions: list[tuple[str, int, int]], name: str) -> tuple[int, int]:
    """From the first region of this name to the last."""
    found = [(first, last) for each, first, last in regions if each == name.strip().lower()]
    if not found:
        names = ", ".join(dict.fromkeys(each for each, _, _ in regions))
        raise InputError(f"There is no region {name[:40]!r}. This text has: {names or 'none'}.")
    return found[0][0], found[-1][1]


def _range(text: str, total: int) -> tuple[int, int]:
    found = re.fullmatch(r"[\s\[]*(\d{1,9})\s*(?:(-|–|:|,|\.\.)\s*(\d{1,9})?)?[\s\]]*", text)
    if found:
        first = int(found[1])
        last = min(int(found[3] or total) if found[2] else first, total)
        if 1 <= first <= last:
            return first, last
    raise InputError(f"lines is {text[:40]!r}. Write it like 40-120, within this text's 1-{total}.")
