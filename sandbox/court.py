"""The judge itself: it decides what runs where, and turns the workers' answers into reports."""

import os
import secrets
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache, partial

from vibegemm.kernels.architectures import Architecture
from vibegemm.kernels.candidate.header import Header, normalise, parse_header
from vibegemm.kernels.errors import InputError, MachineError
from vibegemm.kernels.runtime.driver import Gpu
from vibegemm.sandbox import analysis, measuring, profilers
from vibegemm.sandbox.build import Build
from vibegemm.sandbox.builder import Builder
from vibegemm.sandbox.checks import shapes
from vibegemm.sandbox.hearing import Hearing
from vibegemm.sandbox.rejection import RejectedError
from vibegemm.sandbox.reports import LIBRARY, Analysis, CheckReport, Measurement, shape_text
from vibegemm.sandbox.task import Task
from vibegemm.sandbox.workers.pool import LocalPool, Pool

MAX_TENSOR_BYTES = 64 * 2**30
MAX_FLOPS = 2**48

_choosing = threading.Lock()


@cache
def _chosen_pool() -> Pool:
    if address := os.environ.get("VIBEGEMM_RAY_ADDRESS"):
        from vibegemm.sandbox.workers.cluster import RayPool

        return RayPool(address)
    return LocalPool()


def target_on(gpu: Gpu, architecture: Architecture) -> Architecture | None:
    """What a source for `architecture` is compiled as, to run on this card. None if it cannot run there."""
    if gpu.capability == architecture.capability:
        return architecture
    if gpu.capability < architecture.capability or architecture.name.endswith("a"):
        return None
    return replace(architecture, name="sm{}{}".format(*gpu.capability), capability=gpu.capability)


class Court:
    def __init__(self, pool: Pool | None = None) -> None:
        with _choosing:  # A second pool would find a cluster's GPUs all taken by the first.
            self.pool = pool or _chosen_pool()
        self.builder = Builder(self.pool)
        self._ceilings = cache(lambda gpu: self.pool.run(partial(measuring.this_cards_ceilings), gpu).result)
        self._mixes = lru_cache(32)(
            lambda cubin: self.pool.run(partial(profilers.instruction_mixes, cubin)).result
        )

    def gpu(self, architecture: Architecture) -> Gpu | None:
        executor = os.environ.get("VIBEGEMM_EXECUTOR", "").lower()
        if executor not in ("", "cpu", "gpu"):
            raise MachineError(f"VIBEGEMM_EXECUTOR is {executor[:40]!r}. Set it to cpu or gpu, or unset it.")
        if executor == "cpu":
            return None
        able = [gpu for gpu in self.pool.gpus if target_on(gpu, architecture)]
        if executor == "gpu" and not able:
            raise MachineError(
                f"No GPU here runs {architecture.name}. `vibegemm doctor` says what is missing."
            )
        return min(able, key=lambda gpu: (gpu.capability, -gpu.sms), default=None)

    def precompile(self, task: Task, sources: Sequence[str]) -> None:
        self.builder.start(sources, self._targets(task))

    def check(self, task: Task, source: str, *, thorough: bool = False) -> CheckReport:
        _admit(task, parse_header(normalise(source)), self.gpu(task.architecture))
        own, *newer = self._targets(task)
        self.builder.start([source], newer)
        hearing = Hearing(self.pool, task, thorough)
        try:
            build = self.builder.build(source, own)
            if (gpu := self.gpu(own)) is None:
                hearing.on_cpu(build)
            else:
                runnable = self._runnable(task, source)
                threading.Thread(target=self._disassemble_early, args=[runnable], daemon=True).start()
                hearing.on_gpu(build, runnable, gpu)
        except RejectedError as error:
            if error.rejection.verdict == "wrong_result":
                hearing.notes += _other_dtype(task, source)
            return hearing.report(error.rejection)
        return hearing.report(None)

    def measure(self, task: Task, contenders: Mapping[str, str]) -> Measurement:
        gpu = self._required_gpu(task)
        if LIBRARY in contenders:
            raise InputError(f"The label {LIBRARY!r} is the baseline's. Choose another.")
        for source in contenders.values():
            _admit(task, parse_header(normalise(source)), gpu)
        builds = {label: self._runnable(task, source) for label, source in contenders.items()}
        job = partial(measuring.measure, task.spec, task.shapes, builds, secrets.randbits(62))
        try:
            return self.pool.run(job, gpu).result
        except RejectedError as error:
            rejection = error.rejection
            if rejection.label not in contenders:
                raise MachineError(
                    f"The measurement failed, and no one contender is to blame. {error}"
                ) from None
            failure = CheckReport(
                verdict=rejection.verdict,
                checked_on="gpu",
                gpu=gpu.name,
                diagnostics=rejection.diagnostics,
                printed=rejection.printed,
            )
            return Measurement(gpu=gpu.name, failed=rejection.label, failure=failure)

    def analyse(
        self,
        task: Task,
        source: str,
        microseconds: Sequence[float] | None = None,
        *,
        counters: bool = False,
    ) -> tuple[Analysis, ...]:
        gpu, build = self.gpu(task.architecture), self._runnable(task, source)
        ceilings, mixes = self._ceilings(gpu) if gpu else None, self._mixes(build.binary.cubin)
        machine = analysis.Machine(self._targets(task)[-1], _sms(task, gpu), ceilings)
        reports = []
        for index, shape in enumerate(task.shapes):
            taken = microseconds[index] if microseconds else None
            report = analysis.analyse(task.spec, shape, build, machine, mixes, taken)
            if counters:
                job = partial(profilers.counters, task.spec, build, shape)
                found, note = self.pool.run(job, gpu).result if gpu else ({}, "Counters need a GPU.")
                report = report.model_copy(update={"counters": found, "notes": (*report.notes, note)})
            reports.append(report)
        return tuple(reports)

    def _disassemble_early(self, build: Build) -> None:
        """While the GPU is busy, so that `analyse` need not wait. It will meet any error again."""
        with suppress(MachineError):
            self._mixes(build.binary.cubin)

    def _targets(self, task: Task) -> list[Architecture]:
        """The task's architecture, then the card's if that is newer. The card's workers are started too."""
        if (gpu := self.gpu(task.architecture)) is None:
            return [task.architecture]
        self.pool.prepare(gpu)
        return list(
            dict.fromkeys([task.architecture, target_on(gpu, task.architecture) or task.architecture])
        )

    def _runnable(self, task: Task, source: str) -> Build:
        return self.builder.build(source, task.architecture, self._targets(task)[-1])

    def _required_gpu(self, task: Task) -> Gpu:
        if (gpu := self.gpu(task.architecture)) is None:
            raise MachineError(
                f"Timing needs a GPU that runs {task.architecture.name}, and there is none here."
            )
        return gpu


def _sms(task: Task, gpu: Gpu | None) -> int:
    return gpu.sms if gpu else task.architecture.typical_sms


def _other_dtype(task: Task, source: str) -> list[str]:
    """Pointers carry no type, so a kernel written for the other 16-bit format merely gives nonsense."""
    stated = {tensor.dtype for tensor in task.spec.tensors.values()}
    for ours, other in (("fp16", "bf16"), ("bf16", "fp16")):
        if ours in stated and f"cuda_{other}.h" in source and f"cuda_{ours}.h" not in source:
            return [f"The tensors are {ours}, and the source seems written for {other}. Check the dtype."]
    return []


def _admit(task: Task, header: Header, gpu: Gpu | None) -> None:
    for shape in task.shapes:
        if task.spec.traffic(shape) > MAX_TENSOR_BYTES or task.spec.flops(shape) > MAX_FLOPS:
            raise InputError(
                f"The shape {shape_text(shape)} is past the limit of {MAX_TENSOR_BYTES >> 30} GiB of tensors "
                f"or {MAX_FLOPS:.1e} FLOPs. Use a smaller one."
            )
        if unmet := shapes.refusal(header, task.spec, shape, _sms(task, gpu)):
            raise InputError(
                f"The header's precondition {unmet!r} refuses the shape {shape_text(shape)}. "
                "A candidate must admit every shape that it is judged on."
            )
