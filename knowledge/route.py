"""From a trajectory to steps that can be taken: each feasible, and none expected to lose much."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from vibegemm.kernels.cost.model import estimate
from vibegemm.kernels.family.config import Config, Recipe
from vibegemm.kernels.family.feasibility import obstacle
from vibegemm.kernels.family.problem import Problem
from vibegemm.knowledge.record import Record
from vibegemm.knowledge.space import Trajectory, fields

TOLERATED_LOSS = 1.08
"""Well inside the slowdown that ends a trajectory, since the cost model errs too."""
_MOST_COMPANIONS = 2


@dataclass(frozen=True)
class Move:
    records: tuple[Record, ...]
    """The first is the step's own. Any others are later ones that it cannot do without."""
    base: Config
    config: Config


def settings(config: Config) -> Recipe:
    return vars(config)


def difference(base: Config, config: Config) -> Recipe:
    return {field: value for field, value in settings(config).items() if value != settings(base)[field]}


def is_feasible(config: Config, problems: Sequence[Problem]) -> bool:
    return not any(obstacle(config, problem) for problem in problems)


def route(
    trajectory: Trajectory,
    target: Config,
    problems: Sequence[Problem],
    ancestry: Sequence[Config],
    tried: Collection[Config] = (),
) -> Iterator[Move]:
    """Steps from the last of `ancestry` towards `target`, one for each record where that can be."""
    head = ancestry[-1]
    fastest = [min(estimate(config, problem) for config in ancestry) for problem in problems]

    def applied(records: Sequence[Record]) -> Config:
        return head.apply({field: settings(target)[field] for record in records for field in fields(record)})

    def is_safe(config: Config) -> bool:
        return config not in tried and (
            config == target
            or (
                is_feasible(config, problems)
                and all(
                    estimate(config, problem) <= TOLERATED_LOSS * time
                    for problem, time in zip(problems, fastest, strict=True)
                )
            )
        )

    pending = list(trajectory)
    while pending := [record for record in pending if applied([record]) != head]:
        own = pending.pop(0)
        few = (itertools.combinations(pending, count) for count in range(_MOST_COMPANIONS + 1))
        groups = ((own, *companions) for companions in itertools.chain(*few, [pending]))
        if records := next((group for group in groups if is_safe(applied(group))), None):
            move = Move(records, head, applied(records))
            yield move
            head = move.config
            fastest = [min(time, estimate(head, each)) for each, time in zip(problems, fastest, strict=True)]
