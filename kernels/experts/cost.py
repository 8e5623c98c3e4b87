"""How long the passes of a spec take."""

from vibegemm.kernels.experts.layouts import Engine, HopperEngine, ScalarEngine
from vibegemm.kernels.family.problem import Problem


def microseconds(layout: Engine, problem: Problem, groups: int) -> float:
    if isinstance(layout, ScalarEngine):
        return 1e9
    rows = problem.m / groups
    slow = 1 if isinstance(layout, HopperEngine) else 2 + (layout.config.load == "threads")
    return slow * 1000 + abs(layout.config.tile_m - min(2 * rows, 160))
