"""How soon do ranked trajectories, and random ones, come near the best known kernel?

Each distinct kernel is timed once, briefly, and both searches are replayed over that table.
"""

import math
import random
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from vibegemm.kernels.architectures import Architecture
from vibegemm.kernels.cost.search import shortlist
from vibegemm.kernels.errors import MachineError
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.family.render import render
from vibegemm.kernels.specs import load_spec, parse_shape
from vibegemm.knowledge.memory import Memory, observe
from vibegemm.knowledge.planner import History, PastStep, remaining_steps
from vibegemm.knowledge.ranking import family_space
from vibegemm.knowledge.repository import repository
from vibegemm.knowledge.route import route, settings
from vibegemm.sandbox.judge import Judge, Task
from vibegemm.sandbox.reports import Report
from vibegemm.tools.runs.entries import Limits

SHAPES = (
    "5120x5120x5120",
    "8192x3072x512",
    "1536x1536x1536",
    "8x11008x4096",
    "384x384x32768",
    "3001x2999x1031",
)
NEAR = 1.02
_HEAT = 36
_FAVOURITES = 16
_FINALISTS = 8
_SEEDS = 101
_EVERY = 10**6


class Comparison(Report):
    """Evaluations until a kernel within 2% of the best known is found. The random figures are medians."""

    shape: str
    timed: int
    rejected: int
    ranked: int | None
    """None if the planner's trajectories ran out first."""
    ranked_gap: float
    """The time of the planner's best, when it stopped, over the best known's."""
    rolled_back: tuple[str, ...]
    random: float
    """For random trajectories that are taken a record at a time, with shared prefixes evaluated once."""
    random_jumps: float
    """If each random trajectory after the first were taken in one step, as ranked ones are."""
    random_found: bool
    """False if no kernel of the sample came near, so that both figures are lower bounds."""


class Contest:
    """One shape. Making it starts its compilation."""

    def __init__(self, judge: Judge, architecture: Architecture, text: str, count: int, seed: int) -> None:
        spec, gpu = load_spec("gemm", "bf16"), judge.gpu(architecture)
        shape = parse_shape(spec, text)
        self.judge, self.text, self.seed = judge, text, seed
        self.task = Task(spec, architecture, (shape,))
        self.problem = Problem.of(spec, architecture, shape, gpu.sms if gpu else None)
        every = [config for config in shortlist(self.problem, _EVERY) if config != Config()]
        self.sample = random.Random(seed).sample(every, min(count, len(every)))
        planned = remaining_steps([self.problem], History(Config()))
        steps = (step.config for step in planned if step.config)
        self.entrants = list(dict.fromkeys([*steps, *every[:_FAVOURITES], *self.sample]))
        self.anchor = every[0]
        self.times: dict[Config, float] = {}
        """As multiples of the anchor's, which runs in every heat."""
        judge.precompile(self.task, list(map(self.source, self.entrants)))

    def source(self, config: Config) -> str:
        return render(config, self.task.spec, self.task.architecture)

    def decide(self) -> Comparison:
        for start in range(0, len(self.entrants), _HEAT):
            self._time(self.entrants[start : start + _HEAT])
        # The least of many brief timings is too low, so the leaders run again, for longer.
        self._time(sorted(self.times, key=self.times.__getitem__)[:_FINALISTS])
        steps = list(self._ranked())
        best = min(self.times.values())
        near = {config for config, time in self.times.items() if time <= NEAR * best}
        costs = [self._random(near, random.Random(self.seed + number)) for number in range(_SEEDS)]
        return Comparison(
            shape=self.text,
            timed=len(self.times),
            rejected=list(self.times.values()).count(math.inf),
            ranked=next((number for number, step in enumerate(steps, 1) if step.config in near), None),
            ranked_gap=min(self.times[step.config] for step in steps if step.config) / best,
            rolled_back=tuple(step.record for step in steps if step.outcome == "rolled_back"),
            random=statistics.median(stepwise for stepwise, _ in costs),
            random_jumps=statistics.median(jumps for _, jumps in costs),
            random_found=not near.isdisjoint(self.sample),
        )

    def _time(self, configs: Iterable[Config]) -> None:
        heat = {str(number): config for number, config in enumerate(dict.fromkeys([self.anchor, *configs]))}
        while True:
            measured = self.judge.measure(
                self.task, {label: self.source(each) for label, each in heat.items()}
            )
            if measured.failed is None:
                break
            if measured.failed == "0":
                raise MachineError(
                    f"The first choice at {self.text} is wrong. Try `vibegemm optimize` on it."
                )
            self.times[heat.pop(measured.failed)] = math.inf
        self.times |= {config: measured.speedup("0", label).value for label, config in heat.items()}

    def _ranked(self) -> Iterator[PastStep]:
        """The planner under the rules of a run, with a memory that starts empty, until it comes near."""
        history, memory, fastest = History(Config()), Memory(format=1), math.inf
        while (step := next(remaining_steps([self.problem], history, [memory]), None)) and step.config:
            if step.config not in self.times:
                self._time([step.config])
            time = self.times[step.config]
            accepted = time < math.inf and time <= (1 + Limits().max_slowdown) * fastest
            if step.base in self.times:
                gain = self.times[step.base] / time or None
                memory.observations.append(
                    observe(self.problem, step.record.id, step.base, step.config, gain)
                )
            past = PastStep(
                step.trajectory, step.record.id, step.config, "accepted" if accepted else "rolled_back"
            )
            history = replace(
                history, head=step.config if accepted else history.head, steps=[*history.steps, past]
            )
            fastest = min(fastest, time)
            yield past
            if time <= NEAR * min(self.times.values()):
                return

    def _random(self, near: set[Config], generator: random.Random) -> tuple[int, int]:
        """The evaluations of one random order of the sample, taken by steps and by jumps."""
        evaluated: set[Config] = set()
        jumps = 0
        for end in generator.sample(self.sample, len(self.sample)):
            evaluated.update(self._paths[end])
            jumps += 1 if jumps else len(evaluated)
            if not near.isdisjoint(self._paths[end]):
                break
        return len(evaluated), jumps

    @cached_property
    def _paths(self) -> dict[Config, Sequence[Config]]:
        space = family_space(repository(), (self.problem,))
        return {
            end: [
                move.config
                for move in route(space.leading_to(settings(end)) or (), end, [self.problem], [Config()])
            ]
            or [end]
            for end in self.sample
        }
