"""How long the quantised kernels take on Hopper: as the backbone does, at their consumers' pace."""

from dataclasses import dataclass

from vibegemm.kernels.cost import hopper
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.quantised.layouts import SLICE, PromotingLayout, UnpackingLayout


@dataclass(frozen=True)
class Paces:
    """In cycles, set from timings on an H100 and an H200."""

    megahertz: float = 1700
    stage: float = 165
    """Of a consumer's wait for a stage, and its first reads."""
    strip: float = 100
    """From a strip's last MMA to the first addition of its sums."""
    addition: float = 1.3
    segment: float = 8
    """Of reading one of B's scales, and multiplying it by A's."""
    halves: float = 0.04
    """The share that a promoting kernel loses to reading A twice."""
    slice_issue: float = 78
    """Of a scheduler, for one slice of 4-bit weights."""
    slice_alone: float = 125
    """Of a warp that nothing hinders."""
    group: float = 10
    team: float = 1500
    """Of adding one more team's sums to a tile's."""


H100 = Paces()


def promoting(layout: PromotingLayout, problem: Problem, segments: int, paces: Paces = H100) -> float:
    width = layout.fragment_columns // layout.pieces
    multiply, add = 2 * max(width, 32), paces.addition * width / 2 + paces.segment * segments
    strip = multiply + paces.strip + add
    cycles = (
        paces.stage + strip + (layout.strips - 1) * (strip if layout.partials == 1 else max(multiply, add))
    )
    lost = paces.halves * (layout.pieces > 1)
    return hopper.microseconds(layout, problem, pace=cycles / paces.megahertz) * (1 + lost)


def unpacking(layout: UnpackingLayout, problem: Problem, group: int, paces: Paces = H100) -> float:
    config, groups = layout.config, paces.group * SLICE / group
    issue = config.consumers * layout.slices * (paces.slice_issue + groups)
    alone = paces.stage + layout.slices * (paces.slice_alone + groups)
    joining = (layout.teams - 1) * paces.team / paces.megahertz
    return hopper.microseconds(layout, problem, pace=max(issue, alone) / paces.megahertz) + joining
