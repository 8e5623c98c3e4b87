"""Which trajectories to try first: those whose ends the cost model, corrected by memory, likes best."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache

from vibegemm.kernels.cost.model import estimate
from vibegemm.kernels.cost.search import shortlist
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.problem import Problem
from vibegemm.knowledge.facets import facts
from vibegemm.knowledge.memory import Memory
from vibegemm.knowledge.repository import Repository
from vibegemm.knowledge.route import difference, is_feasible, settings
from vibegemm.knowledge.space import Space, applicable

_SHORTLISTED = 64
_NOVELTY = 0.004
_MOST_NOVEL = 4
"""Like kernels share the model's errors, so each field in which one differs from all tried is worth 0.4%."""


@lru_cache(maxsize=16)
def family_space(repository: Repository, problems: tuple[Problem, ...]) -> Space:
    """The trajectories over those curated strategies that have a recipe and suit the problems."""
    architecture = problems[0].architecture.name
    records = (each for each in repository.select(architecture) if each.kind == "curated" and each.recipe)
    return Space(repository, applicable(records, map(facts, problems)), architecture)


@lru_cache(maxsize=16)
def ends(problems: tuple[Problem, ...]) -> dict[Config, float]:
    """Each shape's shortlist, where it serves all shapes, with the logarithm of its predicted mean time."""
    return {
        config: sum(math.log(estimate(config, problem)) for problem in problems) / len(problems)
        for config in dict.fromkeys(_shortlisted(problems))
        if config != Config() and is_feasible(config, problems)
    }


def expected(problems: tuple[Problem, ...], memories: Sequence[Memory]) -> dict[Config, float]:
    """The ends' predictions, corrected by a memory for each problem."""
    surprises = [memory.surprises() for memory in memories]

    def better(config: Config) -> float:
        return sum(each.get(choice, 0) for each in surprises for choice in settings(config).items())

    return {config: time - better(config) / len(problems) for config, time in ends(problems).items()}


def ranked(times: Mapping[Config, float], tried: Collection[Config]) -> list[Config]:
    """Those not yet tried, the most promising first."""

    def novelty(config: Config) -> int:
        return min([_MOST_NOVEL, *(len(difference(each, config)) for each in tried)])

    untried = (config for config in times if config not in tried)
    return sorted(untried, key=lambda config: times[config] - _NOVELTY * novelty(config))


def _shortlisted(problems: Sequence[Problem]) -> Iterator[Config]:
    lists = [shortlist(problem, _SHORTLISTED) for problem in problems]
    repack = any(each and each[0].repack for each in lists)
    for config in (config for each in lists for config in each):
        # An aligned shape's favourite can serve an unaligned one too, with that one's remedies.
        remedied = config.apply({"repack": repack, "repacked": "both"})
        forms = (config, remedied, remedied.apply({"store": "staged", "defer_store": False}))
        yield next((form for form in forms if is_feasible(form, problems)), config)
