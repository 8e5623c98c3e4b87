"""Tuning: time the kernels that could serve a shape, check the winner, and have the dispatcher use it."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from vibegemm.kernels.architectures import ARCHITECTURES, Architecture
from vibegemm.kernels.cost.search import shortlist
from vibegemm.kernels.errors import InputError, MachineError
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.feasibility import obstacle
from vibegemm.kernels.family.render import render
from vibegemm.kernels.registry import registered, tuned
from vibegemm.kernels.registry.descriptor import describe, largest_band, most_splits
from vibegemm.kernels.registry.dispatch import modelled
from vibegemm.kernels.registry.kernel import Kernel, Request
from vibegemm.kernels.runtime.driver import Gpu
from vibegemm.kernels.specs import Spec, format_shape
from vibegemm.sandbox.judge import Judge, Task
from vibegemm.sandbox.reports import LIBRARY, CheckReport, Estimate, Report, Shape, ShapeTiming

_HEAT = 8
"""Contenders that race at once. More would leave each too few rounds."""
_REFINED = 2
_FINALISTS = 3
_SHAPES_AT_ONCE = 8


class Tuned(Report):
    shape: str
    kernel: str
    microseconds: float
    over_model: Estimate | None
    """Its speed over the cost model's choice. None where that failed."""
    over_library: Estimate | None
    tried: int
    rejected: tuple[str, ...]
    """The kernels that the judge refused, each with the reason."""


def tune(judge: Judge, spec: Spec, shapes: Sequence[Shape], count: int) -> Iterator[Tuned]:
    """Tune each shape among `count` of the family's kernels, their launch variants and those registered."""
    architecture, gpu = _card(judge)
    contests = [_Contest(judge, Request.dense(spec, shape, architecture, gpu), count) for shape in shapes]
    # The judge gives each card one job at a time, and spreads the rest over its other cards.
    with ThreadPoolExecutor(_SHAPES_AT_ONCE) as threads:
        yield from threads.map(_Contest.decide, contests)


def register(judge: Judge, path: Path, shapes: Sequence[Shape], count: int) -> Iterator[Tuned]:
    """Check an exported kernel on this GPU, keep it, and tune these shapes, or its own, with it."""
    text, export = registered.read(path)
    architecture, gpu = _card(judge)
    shapes = tuple(shapes or export.shapes)
    if not shapes:
        raise InputError(f"{path} was checked at no shape. Give one with --shape.")
    for shape in shapes:
        if reason := registered.refusal(export, Request.dense(export.spec, shape, architecture, gpu)):
            raise InputError(f"{path} cannot serve {format_shape(export.spec, shape)}: {reason}.")
    report = judge.check(Task(export.spec, architecture, shapes), export.source)
    if report.verdict != "passed":
        raise InputError(f"{path} was not registered: {_reason(report)}")
    registered.add(text, export)
    return tune(judge, export.spec, shapes, count)


def _card(judge: Judge) -> tuple[Architecture, Gpu]:
    for architecture in reversed(ARCHITECTURES.values()):
        if gpu := judge.gpu(architecture):
            return architecture, gpu
    raise MachineError(
        "Tuning takes measurements, so it needs a GPU. `vibegemm doctor` says what is missing."
    )


def _reason(report: CheckReport) -> str:
    return " ".join([f"{report.verdict}.", *map(str, report.diagnostics[:1])])


def launch_variants(config: Config, request: Request) -> list[Config]:
    """Its neighbours in splits and band, where the cost model is least sure."""
    splits = min(2 * config.splits, most_splits(config, request))
    band = min(2 * config.band, largest_band(config, request))
    variants = [replace(config, splits=each) for each in (max(1, config.splits // 2), splits)]
    variants += [replace(config, band=each) for each in (max(1, config.band // 2), band)]
    return [
        each for each in dict.fromkeys(variants) if each != config and not obstacle(each, request.problem)
    ]


@dataclass(frozen=True)
class _Entrant:
    kernel: Kernel
    source: str
    """With its own splits and band written in, since the judge launches a header as it stands."""


class _Contest:
    """The kernels of one shape. Making it starts their compilation."""

    def __init__(self, judge: Judge, request: Request, count: int) -> None:
        self._judge, self._request = judge, request
        self._task = Task(request.spec, request.architecture, (dict(request.dimensions),))
        self._entrants: dict[str, _Entrant] = {}
        self._rejected: dict[str, str] = {}
        family = self._of_family(shortlist(request.problem, count))
        self._incumbent, *_ = self._enter(
            [modelled(request), *family, *registered.admitting(request).values()]
        )

    def decide(self) -> Tuned:
        leaders = self._leaders(list(self._entrants))
        configs = [config for label in leaders[:_REFINED] if (config := self._entrants[label].kernel.config)]
        variants = [each for config in configs for each in launch_variants(config, self._request)]
        if fresh := self._enter(self._of_family(variants)):
            leaders = self._leaders([*leaders, *fresh])
        finalists = list(dict.fromkeys([self._incumbent, *leaders]))
        while timing := self._race(finalists):
            winner = min(self._standing(finalists), key=lambda label: timing.microseconds(label).value)
            # A gain within the noise is not worth a binary that the neighbouring shapes do not share.
            if self._incumbent in timing.rounds and not timing.speedup(winner, self._incumbent).is_gain:
                winner = self._incumbent
            report = self._judge.check(self._task, self._entrants[winner].source)
            if report.verdict == "passed":
                return self._store(winner, timing)
            self._reject(winner, report)
        faults = " ".join(list(self._rejected.values())[:3])
        raise MachineError(f"No kernel passed at {self._shape}, so nothing was stored. {faults}")

    @property
    def _shape(self) -> str:
        return format_shape(self._request.spec, self._request.dimensions)

    def _of_family(self, configs: Sequence[Config]) -> list[Kernel]:
        return [
            Kernel.of_family(each, self._request.spec, self._request.architecture, "tuned")
            for each in configs
        ]

    def _enter(self, kernels: Sequence[Kernel]) -> list[str]:
        """The labels of those that are new."""
        labels = []
        for kernel in kernels:
            source = (
                render(kernel.config, self._task.spec, self._task.architecture)
                if kernel.config
                else kernel.source
            )
            if all(source != each.source for each in self._entrants.values()):
                labels.append(f"k{len(self._entrants)}")
                self._entrants[labels[-1]] = _Entrant(kernel, source)
        self._judge.precompile(self._task, [self._entrants[label].source for label in labels])
        return labels

    def _standing(self, labels: Sequence[str]) -> list[str]:
        return [label for label in labels if label not in self._rejected]

    def _reject(self, label: str, report: CheckReport) -> None:
        self._rejected[label] = f"{describe(self._entrants[label].kernel, self._request)}: {_reason(report)}"

    def _race(self, labels: Sequence[str]) -> ShapeTiming | None:
        """Of those whose timed launches are right. None if there are none."""
        while standing := self._standing(labels):
            measured = self._judge.measure(
                self._task, {label: self._entrants[label].source for label in standing}
            )
            if measured.failed is None or measured.failure is None:
                return measured.timings[0]
            self._reject(measured.failed, measured.failure)
        return None

    def _leaders(self, labels: Sequence[str]) -> list[str]:
        """The fastest few, in order. Each heat's leaders run in the next, so all times are paired."""
        leaders: list[str] = []
        waiting = list(labels)
        while waiting:
            room = _HEAT - len(leaders)
            heat, waiting = [*leaders, *waiting[:room]], waiting[room:]
            timing = self._race(heat)
            times = {label: timing.microseconds(label).value for label in self._standing(heat) if timing}
            leaders = sorted(times, key=times.__getitem__)[:_FINALISTS]
        return leaders

    def _store(self, winner: str, timing: ShapeTiming) -> Tuned:
        kernel, microseconds = self._entrants[winner].kernel, timing.microseconds(winner).value
        tuned.store(self._request, kernel, microseconds)
        over_model, over_library = (
            timing.speedup(winner, other) if other in timing.rounds else None
            for other in (self._incumbent, LIBRARY)
        )
        return Tuned(
            shape=self._shape,
            kernel=describe(kernel, self._request),
            microseconds=microseconds,
            over_model=over_model,
            over_library=over_library,
            tried=len(self._entrants),
            rejected=tuple(self._rejected.values()),
        )
