"""The launches that a candidate must get right at one shape."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from vibegemm.kernels.candidate.plan import Workspace
from vibegemm.kernels.specs import Spec
from vibegemm.kernels.specs.operations.row import Array
from vibegemm.sandbox.checks.comparison import compare
from vibegemm.sandbox.checks.inputs import Distribution, Draw, HostArray, Palette
from vibegemm.sandbox.checks.tensors import POISON, anywhere, host, stored_bytes, words
from vibegemm.sandbox.rejection import RejectedError, Rejection
from vibegemm.sandbox.reports import Diagnostic, Shape, shape_text

Trial = Distribution | Literal["repeated", "nudged"]

TRIALS: tuple[Trial, ...] = (
    *("exact", "normal", "repeated", "tiny", "positive", "wide"),
    *("large", "nudged", "repeated", "repeated"),
)
"""Most telling first, since a slow kernel gets only the first few."""

_INPUTS = {
    "exact": "inputs whose sums are exact in any order",
    "normal": "normal random inputs",
    "positive": "inputs from 0 to 1",
    "tiny": "tiny inputs",
    "large": "inputs 64 times the normal size",
    "wide": "large inputs of widely varying size",
    "repeated": "the same inputs as in the launch before",
    "nudged": "the inputs of the launch before, but for one element of each",
}


class Device(Protocol):
    xp: Any
    guard_bytes: int

    def draw(self, palette: Array, into: Array, seed: int) -> None:
        """Fill words with random picks from a palette of words."""


@dataclass(frozen=True)
class Subject:
    """What is on trial."""

    launch: Callable[[Mapping[str, Array], Mapping[str, float]], None]
    """Runs it to its end, on buffers of bytes and scalars."""
    workspaces: Sequence[Workspace] = ()
    deterministic: bool = False


@dataclass(frozen=True)
class Effort:
    """The first `required` trials always run, and more until the launches have taken `seconds`."""

    required: int = len(TRIALS)
    seconds: float = math.inf


def run_trials(device: Device, spec: Spec, shape: Shape, subject: Subject, effort: Effort, seed: int) -> int:
    """Raise `RejectedError` at the first fault. Returns how many launches were checked."""
    bench = _Bench(device, spec, shape, subject, np.random.default_rng(seed))
    for number, trial in enumerate(TRIALS):
        if number >= effort.required and bench.seconds > effort.seconds:
            return number
        try:
            bench.run(trial)
        except RejectedError as error:
            where = f"In launch {number + 1} at {shape_text(shape)}, with {_INPUTS[trial]}."
            diagnostics = (*error.rejection.diagnostics, Diagnostic(kind="trial", message=where))
            raise error.amended(diagnostics=diagnostics, shape=shape) from None
    return len(TRIALS)


def fill(device: Device, data: Array, palette: HostArray, rng: np.random.Generator) -> None:
    size = palette.itemsize
    device.draw(device.xp.asarray(words(palette, size)), words(data, size), int(rng.integers(2**63)))


class _Bench:
    """Buffers that keep their addresses from launch to launch, each between two bands of poison."""

    def __init__(
        self, device: Device, spec: Spec, shape: Shape, subject: Subject, rng: np.random.Generator
    ) -> None:
        self.device, self.spec, self.shape, self.subject, self.rng = device, spec, shape, subject, rng
        sizes = {name: math.prod(view.shape) * view.dtype.size for name, view in spec.views(shape).items()}
        sizes |= {each.name: each.bytes for each in subject.workspaces}
        guard = device.guard_bytes
        self.guarded = {
            name: device.xp.full(size + 2 * guard, POISON, np.uint8) for name, size in sizes.items()
        }
        self.buffers = {name: self.guarded[name][guard : guard + size] for name, size in sizes.items()}
        self.zeroed = [each.name for each in subject.workspaces if each.zeroed]
        for name in self.zeroed:
            self.buffers[name].fill(0)
        self.palettes: dict[str, Palette] = {}
        self.scalars: dict[str, float] = {}
        self.last_outputs: dict[str, Array] = {}
        self.seconds = 0.0

    def run(self, trial: Trial) -> None:
        self._prepare(trial)
        originals = {name: self.buffers[name].copy() for name in self.spec.inputs}
        start = time.monotonic()
        self.subject.launch(self.buffers, self.scalars)
        self.seconds += time.monotonic() - start
        self._inspect_guards()
        self._inspect_kept(originals)
        changed = [name for name, last in self.last_outputs.items() if anywhere(self.buffers[name] != last)]
        if trial != "repeated" or changed:
            self._inspect_outputs(unchanged=bool(self.last_outputs) and not changed)
        if trial == "repeated" and changed and self.subject.deterministic:
            raise RejectedError.of(
                "wrong_result",
                "nondeterministic",
                f"The header says deterministic = true, and two launches differ in {changed[0]}. "
                "Fix the order of the sums, or drop the claim.",
            )
        self.last_outputs = {name: self.buffers[name].copy() for name in self.spec.outputs}

    def _prepare(self, trial: Trial) -> None:
        if trial == "nudged":
            for name, palette in self.palettes.items():
                size = palette.values.itemsize
                start = size * int(self.rng.integers(self.buffers[name].size // size))
                fill(self.device, self.buffers[name][start : start + size], palette.values, self.rng)
        elif trial != "repeated":
            draw = Draw(self.spec, self.shape, trial, self.rng)
            self.scalars, self.palettes = draw.scalars(), {}
            for name, made in draw.inputs().items():
                if isinstance(made, Palette):
                    self.palettes[name] = made
                    fill(self.device, self.buffers[name], made.values, self.rng)
                else:
                    self.buffers[name][:] = self.device.xp.asarray(
                        stored_bytes(made, self.spec.tensors[name])
                    )
        for name, buffer in self.buffers.items():
            if name not in self.spec.inputs and name not in self.zeroed:
                buffer.fill(POISON)

    def _inspect_guards(self) -> None:
        guard = self.device.guard_bytes
        for name, whole in self.guarded.items():
            bands = {
                "before the start": host(whole[:guard])[::-1],
                "past the end": host(whole[whole.size - guard :]),
            }
            for side, band in bands.items():
                if (touched := np.flatnonzero(band != POISON)).size:
                    raise RejectedError.of(
                        "runtime_error",
                        "out_of_bounds",
                        f"The kernel wrote {side} of {name}, {touched[0]} to {touched[-1]} bytes out.",
                    )

    def _inspect_kept(self, originals: Mapping[str, Array]) -> None:
        for name, original in originals.items():
            if anywhere(changed := self.buffers[name] != original):
                raise RejectedError.of(
                    "wrong_result",
                    "input_changed",
                    f"The kernel changed its input {name}, first at byte {host(changed).argmax()}.",
                )
        for name in self.zeroed:
            if anywhere(dirty := self.buffers[name] != 0):
                raise RejectedError.of(
                    "wrong_result",
                    "workspace_dirty",
                    f"The workspace {name} is declared zeroed, so the kernels must leave it so for the next "
                    f"launch. Byte {host(dirty).argmax()} is not zero.",
                )

    def _inspect_outputs(self, *, unchanged: bool) -> None:
        grains = {name: palette.grain for name, palette in self.palettes.items()}
        diagnostics = compare(self.device.xp, self.spec, self.shape, self.buffers, self.scalars, grains)
        if diagnostics and unchanged:
            stale = "The inputs changed and the output did not: an answer is kept from an earlier launch."
            diagnostics = (Diagnostic(kind="stale", message=stale), diagnostics[-1])
        if diagnostics:
            raise RejectedError(Rejection(verdict="wrong_result", diagnostics=diagnostics))
