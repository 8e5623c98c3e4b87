"""The configurations worth considering for a problem, best first."""

import heapq
import math
from collections.abc import Callable, Iterable

from vibegemm.kernels.cost import ampere_space, hopper_space
from vibegemm.kernels.cost.model import estimate
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.feasibility import lay_out
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.family.specialists import specialist_of

_SPACES: dict[str, Callable[[Problem], Iterable[Config]]] = {
    **dict.fromkeys(("sm75", "sm80", "sm86", "sm89", "sm90"), ampere_space.space),
    "sm90a": hopper_space.space,
}


def shortlist(problem: Problem, count: int) -> list[Config]:
    """Up to `count` feasible configurations. The naive kernel is the last resort."""
    if isinstance(lay_out(Config(), problem.spec, problem.architecture), str):
        return []
    space = _SPACES[problem.architecture.name](problem)
    if specialist := specialist_of(problem.spec):
        space = specialist.space(problem, space)
    costs = {config: estimate(config, problem) for config in (*space, Config())}
    return heapq.nsmallest(count, (each for each in costs if costs[each] < math.inf), key=costs.__getitem__)
