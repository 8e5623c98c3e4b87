"""A candidate's marked regions, and the line-wise merging and patching of its text."""

import difflib
import re
from dataclasses import dataclass

from merge3 import Merge3

from vibegemm.kernels.errors import InputError

COMPUTE_REGIONS = ("mainloop_input_movement", "mma_accumulation_loop", "epilogue")
SUPPORT_REGIONS = ("helpers", "parameters", "shared_storage", "appended_kernels")
REGIONS = (*COMPUTE_REGIONS, *SUPPORT_REGIONS)

_MARKER = re.compile(r"\s*//\s*(?:region\s+(\w+)|endregion(?:\s+\w+)?)\s*")
_HUNK = re.compile(r"^@@(?: -(\d+))?.*$\n?", re.MULTILINE)


@dataclass(frozen=True)
class Region:
    """The lines between `// region NAME` and `// endregion`, counted from 1. A name may mark several."""

    name: str
    first_line: int
    last_line: int
    text: str


def find_regions(source: str) -> list[Region]:
    """The marked regions by their first line. They may nest. Raises `InputError` for an unmatched marker."""
    lines = source.split("\n")
    regions: list[Region] = []
    opened: list[tuple[str, int]] = []
    for number, line in enumerate(lines, 1):
        marker = _MARKER.fullmatch(line)
        if marker and marker[1]:
            opened.append((marker[1], number))
        elif marker and not opened:
            raise InputError(f"Line {number} ends a region, and none is open. Open it with '// region NAME'.")
        elif marker:
            name, start = opened.pop()
            regions.append(Region(name, start + 1, number - 1, "\n".join(lines[start : number - 1])))
    if opened:
        name, start = opened[-1]
        raise InputError(f"The region {name} of line {start} never ends. Close it with '// endregion'.")
    return sorted(regions, key=lambda region: region.first_line)


class _Matcher(difflib.SequenceMatcher[str]):
    """CUDA repeats lines such as a closing brace so often that difflib would take them for junk."""

    def __init__(self, isjunk: None, a: list[str], b: list[str]) -> None:
        super().__init__(isjunk, a, b, autojunk=len(b) > 4000)


def merge(old: str, new: str, head: str) -> str | None:
    """`head` with the change from `old` to `new` made in it, or None where the two conflict."""
    if head == old:
        return new
    merged: list[str] = []
    texts = (text.split("\n") for text in (old, new, head))
    for kind, *sides in Merge3(*texts, sequence_matcher=_Matcher).merge_groups():
        lines = _side_by_side(*sides) if kind == "conflict" else sides[0]
        if lines is None:
            return None
        merged += lines
    return "\n".join(merged)


def _side_by_side(old: list[str], new: list[str], head: list[str]) -> list[str] | None:
    """Lines that the head only adds next to a change, or at the same place, are no conflict."""
    if head[len(head) - len(old) :] == old:
        return head[: len(head) - len(old)] + new
    return new + head[len(old) :] if head[: len(old)] == old else None


def make_diff(old: str, new: str, context: int = 3) -> str:
    """The unified diff that `apply_diff` takes."""
    lines = difflib.unified_diff(
        old.split("\n"), new.split("\n"), "head.cu", "new.cu", n=context, lineterm=""
    )
    return "".join(f"{line}\n" for line in lines)


def apply_diff(source: str, diff: str) -> str:
    """Apply a unified diff. A hunk is placed by its text; its line number only chooses among equal places."""
    _, *parts = _HUNK.split(diff.removeprefix("\ufeff").replace("\r\n", "\n"))
    if not parts:
        raise InputError("The diff has no hunk. Write a unified diff, whose hunks start with '@@'.")
    lines = source.split("\n")
    result: list[str] = []
    position = 0
    for number, (stated, body) in enumerate(zip(parts[::2], parts[1::2], strict=True), 1):
        before, after = _sides(number, body)
        start = _locate(number, lines, before, position, None if stated is None else int(stated[:9]))
        result += [*lines[position:start], *after]
        position = start + len(before)
    return "\n".join([*result, *lines[position:]])


def _sides(number: int, body: str) -> tuple[list[str], list[str]]:
    # Editors strip the space that starts an empty context line.
    lines = [line or " " for line in body.rstrip("\n").split("\n") if not line.startswith("\\")]
    for line in lines:
        if line[0] not in " +-":
            raise InputError(f"In hunk {number}, the line {line[:60]!r} must start with a space, + or -.")
    return [line[1:] for line in lines if line[0] != "+"], [line[1:] for line in lines if line[0] != "-"]


def _locate(number: int, lines: list[str], before: list[str], earliest: int, stated: int | None) -> int:
    if not before and stated is not None and earliest <= stated <= len(lines):
        return stated
    text, wanted = [line.rstrip() for line in lines], [line.rstrip() for line in before]
    places = [
        start
        for start in range(earliest, len(text))
        if wanted and text[start] == wanted[0] and text[start : start + len(wanted)] == wanted
    ]
    if len(places) == 1 or (stated is not None and stated - 1 in places):
        return places[0] if len(places) == 1 or stated is None else stated - 1
    if places:
        found = ", ".join(str(place + 1) for place in places[:6])
        raise InputError(f"Hunk {number} fits at lines {found}. Give it its line number, or more context.")
    absent = set(wanted) - set(text)
    cause = next((f"it has no line {line[:80]!r}" for line in wanted if line in absent), "the order differs")
    raise InputError(
        f"Hunk {number} does not fit the source: {cause}. Read the source again with read_source."
    )
