"""Do the proposals that the graphs allow compile and pass?"""

import itertools
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from vibegemm.kernels.architectures import Architecture
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.family.render import render
from vibegemm.kernels.specs import load_spec, parse_shape
from vibegemm.knowledge.compatibility import unmet
from vibegemm.knowledge.facets import facts
from vibegemm.knowledge.ranking import ends, family_space
from vibegemm.knowledge.repository import repository
from vibegemm.knowledge.route import is_feasible, settings
from vibegemm.knowledge.space import Space, Trajectory, applicable
from vibegemm.sandbox.judge import Judge, Task
from vibegemm.sandbox.reports import CheckReport

CASES = (("bf16", "520x776x456"), ("fp16", "257x263x311"), ("bf16", "16x1024x2048"), ("fp16", "1024x768x512"))
_TRAJECTORIES = 4
_DRAWS = 10
_AT_ONCE = 8


@dataclass(frozen=True)
class Proposal:
    task: Task
    config: Config

    @property
    def source(self) -> str:
        return render(self.config, self.task.spec, self.task.architecture)


def sample(architecture: Architecture, count: int, seed: int) -> list[Proposal]:
    """Distinct ends of random trajectories, drawn in turn from each case."""
    generator = random.Random(seed)
    draws = []
    for dtype, text in CASES:
        spec = load_spec("gemm", dtype)
        shape = parse_shape(spec, text)
        problem = Problem.of(spec, architecture, shape)
        draws.append((Task(spec, architecture, (shape,)), _random_ends(problem, generator)))
    found: dict[Config, Proposal] = {}
    for task, configs in itertools.islice(itertools.cycle(draws), 10 * count):
        config = next(configs)
        found.setdefault(config, Proposal(task, config))
        if len(found) == count:
            break
    return list(found.values())


def judge_all(judge: Judge, proposals: list[Proposal]) -> Iterator[tuple[Proposal, CheckReport]]:
    for proposal in proposals:
        judge.precompile(proposal.task, [proposal.source])
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        reports = threads.map(lambda proposal: judge.check(proposal.task, proposal.source), proposals)
        yield from zip(proposals, reports, strict=True)


def _random_ends(problem: Problem, generator: random.Random) -> Iterator[Config]:
    """In turn: from all records with a recipe, from the curated ones, and from what the planner ranks."""
    known, architecture = repository(), problem.architecture.name
    records = (record for record in known.select(architecture) if record.recipe)
    whole = Space(known, applicable(records, [facts(problem)]), architecture)
    curated = family_space(known, (problem,))
    while True:
        for space in (whole, curated):
            # Most random trajectories prune down to a plain kernel, and those are easy, so take the richest.
            drawn = (_end(space.sample(generator), problem, generator) for _ in range(_TRAJECTORIES))
            yield max(drawn, key=lambda each: len(each.recipe()))
        yield generator.choice([*ends((problem,))] or [Config()])


def _end(trajectory: Trajectory, problem: Problem, generator: random.Random) -> Config:
    """Take each record once it fits, alone or with another. One that never does is pruned."""
    config = Config()
    waiting = {record.id: record for record in trajectory}
    for record in trajectory * _DRAWS:
        if record.id in waiting:
            records = [record, *generator.sample(list(waiting.values()), generator.randint(0, 1))]
            changed = config
            for each in records:
                drawn = {field: generator.choice(values) for field, values in each.parameters.items()}
                changed = changed.apply(each.recipe | generator.choice([drawn, {}]))
            if not any(unmet(each, settings(changed)) for each in records) and is_feasible(
                changed, [problem]
            ):
                config = changed
                for each in records:
                    waiting.pop(each.id, None)
    return config
