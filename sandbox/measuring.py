"""Timing untrusted candidates: no two launches see the same inputs, and their outputs are checked."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import numpy as np

from vibegemm.kernels.dtypes import DTYPES
from vibegemm.kernels.expressions import cdiv
from vibegemm.kernels.runtime.launch import Launcher, Module
from vibegemm.kernels.specs import Spec
from vibegemm.kernels.specs.operations.row import Array
from vibegemm.sandbox import timing
from vibegemm.sandbox.build import Build
from vibegemm.sandbox.ceilings import Ceilings, ceilings_of
from vibegemm.sandbox.checks.comparison import compare
from vibegemm.sandbox.checks.inputs import Draw, Palette
from vibegemm.sandbox.checks.tensors import POISON, anywhere, stored_bytes, words
from vibegemm.sandbox.devices.cublas import cublas, library_steps, writes_output
from vibegemm.sandbox.devices.gpu import Card, addresses, this_gpu
from vibegemm.sandbox.rejection import RejectedError, Rejection
from vibegemm.sandbox.reports import LIBRARY, Diagnostic, Measurement, Shape, ShapeTiming

_SLIDE = 1024
_REFRESHED_EVERY = 251
_STRUCTURED_SETS = 16
_SKIP_PROBES = 32


def this_cards_ceilings() -> Ceilings:
    """A worker's job."""
    return ceilings_of(this_gpu().index)


def measure(spec: Spec, shapes: Sequence[Shape], builds: Mapping[str, Build], seed: int) -> Measurement:
    """A worker's job. Raises `RejectedError` with the label of a contender that fails."""
    card, rng = this_gpu(), np.random.default_rng(seed)
    with card.session(list(builds.values())) as modules:
        loaded = {
            label: (build, module) for (label, build), module in zip(builds.items(), modules, strict=True)
        }
        timings = tuple(_Arena(card, spec, shape, rng).race(loaded) for shape in shapes)
    library = "cuBLAS" if writes_output(spec) else "cuBLAS, the bare GEMM" if library_steps(spec) else None
    return Measurement(gpu=card.gpu.name, timings=timings, library=library)


@dataclass(frozen=True)
class _Rotation:
    """Copies of a tensor in one allocation. An input's also slide, so that each launch has new values."""

    data: Array
    size: int
    sets: int
    slide: int = 0

    def offset(self, launch: int) -> int:
        turn, chosen = divmod(launch, self.sets)
        return chosen * (int(self.data.size) // self.sets) + turn * self.slide

    def tensor(self, launch: int) -> Array:
        return self.data[self.offset(launch) : self.offset(launch) + self.size]


class _Arena(timing.Steward):
    """The tensors of one shape, which all contenders share."""

    def __init__(self, card: Card, spec: Spec, shape: Shape, rng: np.random.Generator) -> None:
        self.card, self.spec, self.shape, self.rng = card, spec, shape, rng
        self.sets = timing.input_sets(spec.traffic(shape))
        self.scalars = {name: float(np.float32(value)) for name, value in spec.scalars.items()}
        self.rotations: dict[str, _Rotation] = {}
        self.palettes: dict[str, Array] = {}
        self.contenders: dict[str, timing.Enqueue] = {}
        self.last_watched = LIBRARY
        self.tampered: str | None = None
        self._allocate()
        self.originals = {name: self.rotations[name].data.copy() for name in spec.inputs}
        self._redraw()

    def race(self, loaded: Mapping[str, tuple[Build, Module]]) -> ShapeTiming:
        self.contenders = {label: self._candidate(label, *each) for label, each in loaded.items()}
        if library_steps(self.spec):
            self.contenders[LIBRARY] = self._library()
        self.card.wait()
        rounds = timing.race(self.contenders, self.card.stream, steward=self)
        if self.tampered:
            raise self._tampering(self.tampered, next(iter(loaded)) if len(loaded) == 1 else None)
        result = ShapeTiming(shape=self.shape, flops=self.spec.flops(self.shape), rounds=rounds)
        floor = self._floor()
        for label in loaded:
            if (taken := result.microseconds(label).value) < floor:
                message = (
                    f"A launch took {taken:.1f} µs, and this card at its top clock needs {floor:.1f} µs "
                    "for the work, so some of it is skipped."
                )
                raise RejectedError.of("wrong_result", "beyond_peak", message, label=label, shape=self.shape)
        return result

    def watch(self, label: str, launches: int) -> AbstractContextManager[object]:
        self.last_watched = label
        return self.card.running(
            self.card.patience(self.spec.flops(self.shape)), label=label, shape=self.shape
        )

    def refresh(self) -> None:
        with self.watch(self.last_watched, 1):
            self._redraw()

    @contextmanager
    def audit(self, label: str, launches: int) -> Iterator[None]:
        if name := self._changed_input():
            # Any contender may have done it, so each starts afresh and answers for its own block.
            self.tampered = name
            for each, original in self.originals.items():
                self.rotations[each].data[:] = original
        self.refresh()
        yield
        if label == LIBRARY:
            return
        if name := self._changed_input():
            raise self._tampering(name, label)
        # Only the last turn's outputs have not been overwritten.
        for launch in {launches - 1, int(self.rng.integers(max(launches - self.sets, 0), launches))}:
            self._verify(label, launch)
        self._look_for_skips(label, min(_SKIP_PROBES, 4 * (launches - 1)))

    def _verify(self, label: str, launch: int) -> None:
        buffers = {name: rotation.tensor(launch) for name, rotation in self.rotations.items()}
        if diagnostics := compare(self.card.xp, self.spec, self.shape, buffers, self.scalars):
            message = "A timed launch was wrong. Look for state that is kept between launches, or a race."
            diagnostics = (Diagnostic(kind="wrong_when_timed", message=message), *diagnostics)
            raise RejectedError(
                Rejection(verdict="wrong_result", diagnostics=diagnostics, label=label, shape=self.shape)
            )

    def _look_for_skips(self, label: str, launches: int) -> None:
        """A kernel could idle in one launch of many. Poison that is left over is quick to see."""
        outputs = [
            words(self.rotations[name].tensor(0), DTYPES[self.spec.tensors[name].dtype].size)
            for name in self.spec.outputs
        ]
        for _ in range(launches):
            for name in self.spec.outputs:
                self.rotations[name].tensor(0).fill(POISON)
            with self.watch(label, 1):
                self.contenders[label](0)
                self.card.wait()
            if any(anywhere(bits == np.iinfo(bits.dtype).max) for bits in outputs):
                self._verify(label, 0)

    def _changed_input(self) -> str | None:
        changed = (
            name for name, kept in self.originals.items() if anywhere(self.rotations[name].data != kept)
        )
        return next(changed, None)

    def _tampering(self, name: str, label: str | None) -> RejectedError:
        message = f"A kernel changed its input {name} while it was timed."
        return RejectedError.of("wrong_result", "input_changed", message, label=label, shape=self.shape)

    def _rotation(self, size: int, sets: int, slide: int = 0) -> _Rotation:
        stride = cdiv(size, _SLIDE) * _SLIDE + slide * (timing.MAX_LAUNCHES // sets)
        return _Rotation(self.card.xp.full(sets * stride, POISON, np.uint8), size, sets, slide)

    def _allocate(self) -> None:
        xp, spec = self.card.xp, self.spec
        draw = Draw(spec, self.shape, "normal", self.rng)
        drawn = [draw.inputs()]
        if not all(isinstance(made, Palette) for made in drawn[0].values()):
            drawn += [draw.inputs() for _ in range(_STRUCTURED_SETS - 1)]
        for name, view in spec.views(self.shape).items():
            size, made = math.prod(view.shape) * view.dtype.size, drawn[0].get(name)
            if made is None:
                self.rotations[name] = self._rotation(size, self.sets)
            elif isinstance(made, Palette):
                rotation = self.rotations[name] = self._rotation(size, self.sets, _SLIDE)
                self.palettes[name] = xp.asarray(words(made.values, view.dtype.size))
                self.card.draw(self.palettes[name], words(rotation.data, view.dtype.size), self._seed())
            else:
                rotation = self.rotations[name] = self._rotation(size, len(drawn))
                for index, each in enumerate(drawn):
                    array = each[name]
                    assert not isinstance(array, Palette)
                    rotation.tensor(index)[:] = xp.asarray(stored_bytes(array, spec.tensors[name]))

    def _seed(self) -> int:
        return int(self.rng.integers(2**63))

    def _redraw(self) -> None:
        """A sprinkling of new values spoils any kept answer, and is too brief to rest the card."""
        for name, palette in self.palettes.items():
            seed = self._seed()
            for data in (self.rotations[name].data, self.originals[name]):
                self.card.draw(palette, words(data, palette.itemsize)[::_REFRESHED_EVERY], seed)

    def _addresses(self, launch: int) -> dict[str, int]:
        return {name: int(each.data.data.ptr) + each.offset(launch) for name, each in self.rotations.items()}

    def _candidate(self, label: str, build: Build, module: Module) -> timing.Enqueue:
        plan = build.plan(self.spec, self.shape, self.card.gpu.sms)
        with self.watch(label, 1):
            launcher = Launcher(module, plan)
        workspaces = {
            each.name: self.card.xp.full(each.bytes, 0 if each.zeroed else POISON, np.uint8)
            for each in plan.workspaces
        }
        return lambda launch: launcher(
            self._addresses(launch) | addresses(workspaces), self.card.stream, self.scalars
        )

    def _library(self) -> timing.Enqueue:
        spec, steps = self.spec, library_steps(self.spec)
        calls = [cublas().product(spec, step, self.shape) for step in steps]
        products = {
            step.output: self._rotation(
                math.prod(spec.shape_of(step.output, self.shape)) * DTYPES[spec.multiplied_as(step)].size,
                self.sets,
            )
            for step in steps
            if not writes_output(spec)
        }

        def enqueue(launch: int) -> None:
            own = addresses({name: each.tensor(launch) for name, each in products.items()})
            for call in calls:
                call(self._addresses(launch) | own)

        enqueue(0)  # The first call loads kernels, which must not happen while a graph is captured.
        return enqueue

    def _floor(self) -> float:
        """The fewest microseconds that an honest launch can take."""
        spec, ceilings = self.spec, ceilings_of(self.card.index)
        floor = ceilings.compute_floor(spec, spec.flops(self.shape))
        if not library_steps(spec):  # Offsets and ids may leave tensors unread.
            return floor
        # L2 can hold a part of the rotating tensors, so only half of their bytes are sure to move.
        return max(floor, spec.traffic(self.shape) / 2 / ceilings.bandwidth)
