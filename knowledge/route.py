"""From a trajectory to steps that can be taken: each feasible, and none expected to lose much."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from vibegemm.kernels.cost.model import estimate
from vibegemm.kernels.expressions import cdiv
from vibegemm.kernels.family.config import Config, Recipe
from vibegemm.kernels.family.feasibility import obstacle
from vibegemm.kernels.family.problem import Problem
from vibegemm.knowledge.record import Record
from vibegemm.knowledge.space import Trajectory, fields

TOLERATED_LOSS = 1.08
"""Well inside the slowdown that ends a trajectory, since the cost model errs too."""
_FEW = 2
_LARGEST_SHARING_TILE = 128 * 128
"""The registers of an SM hold two blocks of this tile, and only one of a larger."""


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

    def is_safe(records: Sequence[Record]) -> bool:
        config = applied(records)
        return config not in tried and all(
            config == target
            or (
                not obstacle(config, problem)
                and not _starves(head, config, problem)
                and estimate(config, problem) <= TOLERATED_LOSS * time
            )
            for problem, time in zip(problems, fastest, strict=True)
        )

    def smallest_step(own: Record, later: list[Record]) -> list[Record] | None:
        few = ([own, *each] for count in range(_FEW + 1) for each in itertools.combinations(later, count))
        records = next(filter(is_safe, itertools.chain(few, [[own, *later]])), None)
        # Where it takes more than a few, leave out all that can be.
        for record in reversed(later):
            if (
                records
                and record in records
                and is_safe(fewer := [each for each in records if each != record])
            ):
                records = fewer
        return records

    pending = list(trajectory)
    while pending := [record for record in pending if applied([record]) != head]:
        if records := smallest_step(pending.pop(0), pending):
            move = Move(tuple(records), head, applied(records))
            yield move
            head = move.config
            fastest = [min(time, estimate(head, each)) for each, time in zip(problems, fastest, strict=True)]


def _starves(base: Config, config: Config, problem: Problem) -> bool:
    """Whether the tile outgrows a kernel with one stage, whose loads hide only behind other blocks' work.

    The cost model is fitted to pipelined kernels, and misses this cliff.
    """
    area = config.tile_m * config.tile_n
    tiles = problem.batch * cdiv(problem.m, config.tile_m) * cdiv(problem.n, config.tile_n)
    is_alone = area > _LARGEST_SHARING_TILE or tiles * config.splits < 2 * problem.sms
    return config.load == "tma" and config.stages == 1 and area > base.tile_m * base.tile_n and is_alone
