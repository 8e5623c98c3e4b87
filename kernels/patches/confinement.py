"""What an integration may change of its backbone, and its change as one patch for each group."""

import difflib
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from vibegemm.kernels.candidate.header import header_span
from vibegemm.kernels.candidate.regions import REGIONS, find_regions, merge
from vibegemm.kernels.errors import InputError

KERNEL = re.compile(
    r"__global__(?:[\w\s]|__\((?:[^()]|\([^()]*\))*\)){0,300}?\b(?!__)(?P<name>\w+)\s*\((?P<parameters>[^()]*)\)\s*\{"
)

Outline = list[tuple[int, str]]
"""The lines that an integration must keep, with their numbers."""


def _outline(source: str, opened: Collection[str]) -> Outline:
    """Without the header and the contents of the `opened` regions, and so without what a patch may change."""
    if "parameters" not in opened:
        source = KERNEL.sub(_without_parameters, source)
    start, end = header_span(source)
    hidden = set(range(source.count("\n", 0, start) + 1, source.count("\n", 0, end) + 2))
    for region in find_regions(source):
        if region.name in opened:
            hidden.update(range(region.first_line, region.last_line + 1))
        else:
            hidden.update((region.first_line - 1, region.last_line + 1))
    lines = (
        (number, line.rstrip()) for number, line in enumerate(source.split("\n"), 1) if number not in hidden
    )
    keeps_shared = "shared_storage" in opened
    return [(number, line) for number, line in lines if line and (keeps_shared or "__shared__" not in line)]


def _without_parameters(kernel: re.Match[str]) -> str:
    head = kernel.string[kernel.start() : kernel.start("parameters")]
    return head + ") {" + "\n" * kernel.string.count("\n", kernel.start("parameters"), kernel.end())


def _definitions(outline: Outline) -> Iterator[Outline]:
    """Cut at each line that ends something at the top level."""
    depth, pending = 0, []
    for number, line in outline:
        code = re.sub(r'"(?:[^"\\]|\\.)*"|//.*', "", line).strip()
        depth += code.count("{") - code.count("}")
        pending.append((number, line))
        if depth <= 0 and (code.endswith((";", "}")) or (len(pending) == 1 and code[:1] in ("", "#"))):
            yield pending
            pending = []
    yield pending


def _without_additions(outline: Outline, original: Outline) -> Outline:
    """Where no region is marked for them, new functions, kernels and includes may go at the top level."""

    def title(definition: Outline) -> str:
        return next(
            (line for _, line in definition if "(" in line), "".join(line for _, line in definition[:1])
        )

    awaited = [title(each) for each in _definitions(original)][::-1]
    kept: Outline = []
    for definition in _definitions(outline):
        if awaited and title(definition) == awaited[-1]:
            kept += definition
            awaited.pop()
    return kept


def fixed_text(source: str, backbone: str) -> str:
    """What of a source lies outside the parts that localisation opens in this backbone."""
    return "\n".join(line for _, line in _fixed(source, backbone))


def _fixed(source: str, backbone: str) -> Outline:
    opened = {region.name for region in find_regions(backbone)} & set(REGIONS)
    outline = _outline(source, opened)
    if {"helpers", "appended_kernels"} <= opened:
        return outline
    return _without_additions(outline, _outline(backbone, opened))


def require_confined(backbone: str, candidate: str, proposed: str) -> None:
    """Outside what is opened, the candidate may differ only as the `fixed_text` of the proposal does."""
    before, outline = fixed_text(backbone, backbone), _fixed(candidate, backbone)
    lines = [line for _, line in outline]
    if merge(before, proposed, "\n".join(lines)) == proposed:
        return
    allowed = {*before.split("\n"), *proposed.split("\n")}
    matcher = difflib.SequenceMatcher(None, before.split("\n"), lines, autojunk=False)
    changes = [change for change in matcher.get_opcodes() if change[0] != "equal"]
    nearest = min(changes[0][3], len(outline) - 1)
    number, line = next(
        (each for each in outline if each[1] not in allowed), outline[nearest] if outline else (1, "")
    )
    raise InputError(
        f"The candidate changes the backbone outside what localisation opened, at line {number}: "
        f"{line.strip()[:100]!r}. "
        "Undo that and submit again. Once the variant is committed, any line may change."
    )


@dataclass(frozen=True)
class Claim:
    """A patch group, and the regions in which its work may be done, likeliest first."""

    group: str
    regions: tuple[str, ...]


def stages(backbone: str, candidate: str, claims: Sequence[Claim]) -> list[str]:
    """The text after each group's patch, which ends as the candidate. A group must have one."""
    old, new = backbone.split("\n"), candidate.split("\n")
    places = {
        index: region.name
        for region in find_regions(candidate)
        for index in range(region.first_line - 1, region.last_line + 1)
    }
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
    hunks = [
        (tag, old[i:i_end], new[j:j_end], _place(places, new, j, j_end))
        for tag, i, i_end, j, j_end in matcher.get_opcodes()
    ]
    changed = {place for tag, _, _, place in hunks if tag != "equal"}
    owners: dict[str | None, int] = {}
    for index, claim in enumerate(claims):
        region = next((name for name in claim.regions if name in changed), None)
        if region is None:
            raise InputError(
                f"The group {claim.group} has no patch, and every group needs one. "
                f"Change one of {', '.join(dict.fromkeys(claim.regions))}."
            )
        owners.setdefault(region, index)
    # What all groups need, such as the header and the parameters, goes with the first.
    return [
        "\n".join(
            line
            for _, before, after, place in hunks
            for line in (after if owners.get(place, 0) <= index else before)
        )
        for index in range(len(claims))
    ]


def _place(places: dict[int, str], lines: list[str], start: int, end: int) -> str | None:
    """The region of a hunk. A new kernel is appended work, marked or not."""
    marked = next((places[index] for index in range(start, max(end, start + 1)) if index in places), None)
    adds_kernel = end - start > 2 and any("__global__" in line for line in lines[start:end])
    return marked or ("appended_kernels" if adds_kernel else None)
