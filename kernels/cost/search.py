"""The configurations worth considering for a problem, best first."""

import heapq
import math
from collections.abc import Callable, Iterable

from vibegemm.kernels.cost import ampere, hopper
from vibegemm.kernels.cost.model import estimate
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.problem import Problem

_SPACES: dict[str, Callable[[Problem], Iterable[Config]]] = {
    **dict.fromkeys(("sm75", "sm80", "sm86", "sm89", "sm90"), ampere.space),
    "sm90a": hopper.space,
}


def shortlist(problem: Problem, count: int) -> list[Config]:
    """Up to `count` feasible configurations. The naive kernel is the last resort."""
    space = _SPACES.get(problem.architecture.name)
    costs = {config: estimate(config, problem) for config in (*(space(problem) if space else ()), Config())}
    return heapq.nsmallest(count, (each for each in costs if costs[each] < math.inf), key=costs.__getitem__)
