"""What runs measured, kept for each card and kind of shape, and how it corrects the cost model."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel, Field

from vibegemm.kernels.cost.model import estimate
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.problem import Problem
from vibegemm.knowledge.facets import shape_kind
from vibegemm.knowledge.naming import slug
from vibegemm.knowledge.record import Value
from vibegemm.knowledge.route import difference
from vibegemm.knowledge.stored import Stored, user_folder

_KEPT = 400
_FAILURE = 0.9
"""A failure counts as this gain: it may be the agent's slip as well as the strategy's fault."""
_SMALL_STEP = 0.1
"""As a logarithm. A step predicted to change the time by far more says little about the last few percent."""
_CAUTION = 0.5
"""How many observations of "no effect" each choice starts with."""

Choice = tuple[str, Value]


class Observation(BaseModel, extra="forbid"):
    record: str
    before: dict[str, Value] = {}
    after: dict[str, Value] = {}
    """The fields that the step changed."""
    predicted: float = 1.0
    gain: float | None
    """Old time over new time, or None for a step that could not be made to pass."""


class Memory(Stored):
    observations: list[Observation] = Field(default_factory=list)

    def gain(self, record: str) -> float:
        """The record's mean gain, or 1 if it was never tried."""
        gains = [each.gain or _FAILURE for each in self.observations if each.record == record]
        return math.prod(gain ** (1 / len(gains)) for gain in gains)

    def surprises(self) -> Mapping[Choice, float]:
        """For each choice, the logarithm of how much better it did than predicted, by ridge regression."""
        steps = [each for each in self.observations if each.after]
        if not steps:
            return {}
        import numpy as np

        choices = list(
            dict.fromkeys(c for each in steps for c in (*each.before.items(), *each.after.items()))
        )
        taken = np.array(
            [[(c in each.after.items()) - (c in each.before.items()) for c in choices] for each in steps],
            float,
        )
        errors = np.log([each.gain / each.predicted if each.gain else _FAILURE for each in steps])
        weighted = taken.T / (1 + (np.log([each.predicted for each in steps]) / _SMALL_STEP) ** 2)
        effects = np.linalg.solve(
            weighted @ taken + _CAUTION * np.eye(len(choices)),
            weighted @ errors.clip(-2 * _SMALL_STEP, 2 * _SMALL_STEP),
        )
        return dict(zip(choices, effects.tolist(), strict=True))


def observe(
    problem: Problem, record: str, base: Config | None, config: Config | None, gain: float | None
) -> Observation:
    if (
        base is None
        or config is None
        or not 0 < estimate(base, problem) / estimate(config, problem) < math.inf
    ):
        return Observation(record=record, gain=gain)
    return Observation(
        record=record,
        before=dict(difference(config, base)),
        after=dict(difference(base, config)),
        predicted=estimate(base, problem) / estimate(config, problem),
        gain=gain,
    )


def remember(
    problems: Sequence[Problem],
    gpu: str | None,
    record: str,
    base: Config | None,
    config: Config | None,
    speedups: Sequence[float] | None,
) -> None:
    """Keep what a step showed: its speedup on each shape, or None for a failure."""
    for index, problem in enumerate(problems if gpu else ()):
        observation = observe(problem, record, base, config, speedups[index] if speedups else None)
        with Memory.editing(_path(problem, gpu)) as memory:
            memory.observations = [*memory.observations, observation][-_KEPT:]


def recall(problem: Problem, gpu: str | None) -> Memory:
    return Memory.read_or_empty(_path(problem, gpu)) if gpu else Memory(format=1)


def _path(problem: Problem, gpu: str | None) -> Path:
    # A fused epilogue changes which tile wins, so each spec has a memory of its own.
    name = slug(gpu, problem.architecture.name, problem.spec.variant_id, shape_kind(problem))
    return user_folder() / "memory" / f"{name}.json"
