"""From a candidate's code, its launch and its time to what most likely holds it back."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from vibegemm.kernels.architectures import Architecture
from vibegemm.kernels.candidate.plan import Launch
from vibegemm.kernels.expressions import cdiv
from vibegemm.kernels.specs import Spec
from vibegemm.sandbox.build import Build
from vibegemm.sandbox.ceilings import Ceilings
from vibegemm.sandbox.reports import Analysis, Bottleneck, KernelAnalysis, Shape

_LISTED_OPCODES = 8
_COMPUTE_CEILING = 0.6
"""Under its power limit a card holds about two thirds of its top clock, and cuBLAS gets no more."""
_MEMORY_CEILING = 0.8
_FLOPS_A_BYTE = 64
"""Below this, a GEMM is limited by memory on every card."""
_SHORT_MICROSECONDS = 8
_FULL_WAVES = 0.9
_ASYNCHRONOUS_LOADS = {"LDGSTS", "UTMALDG", "UBLKCP"}


@dataclass(frozen=True)
class Machine:
    architecture: Architecture
    sms: int
    ceilings: Ceilings | None


def analyse(
    spec: Spec,
    shape: Shape,
    build: Build,
    machine: Machine,
    mixes: Mapping[str, Mapping[str, int]],
    microseconds: float | None,
) -> Analysis:
    launches = build.plan(spec, shape, machine.sms).launches
    kernels = tuple(_kernel(build, launch, machine, mixes[launch.name]) for launch in launches)
    compute = memory = None
    if microseconds is not None and machine.ceilings is not None:
        compute = machine.ceilings.compute_floor(spec, spec.flops(shape)) / microseconds
        memory = spec.traffic(shape) / machine.ceilings.bandwidth / microseconds
    is_streaming = not spec.has_core or spec.flops(shape) < _FLOPS_A_BYTE * spec.traffic(shape)

    def suspects() -> Iterator[tuple[Bottleneck, str]]:
        if compute is not None and compute > _COMPUTE_CEILING:
            yield (
                "at_ceiling",
                f"It reaches {compute:.0%} of the tensor cores' peak at the top clock, where power sets the "
                "limit. What is left comes from moving fewer bytes through L2, shared memory and registers.",
            )
        if memory is not None and memory > _MEMORY_CEILING:
            yield "at_ceiling", f"It moves its tensors at {memory:.0%} of the memory's peak bandwidth."
        yield from _faults_of_the_code(build, kernels, machine, needs_tensor_cores=not is_streaming)
        if microseconds is not None and microseconds < _SHORT_MICROSECONDS:
            yield (
                "launch_overhead",
                "The launch is so short that starting and draining it are most of the time.",
            )
        if is_streaming:
            yield "memory_bandwidth", "The work is bound by memory. Keep more loads in flight, on every SM."
        opcodes = {opcode.partition(".")[0] for launch in launches for opcode in mixes[launch.name]}
        yield "data_movement", _why_waiting(opcodes, machine, is_timed=microseconds is not None)

    bottleneck, explanation = next(suspects())
    return Analysis(
        shape=shape,
        kernels=kernels,
        compute_share=compute,
        memory_share=memory,
        bottleneck=bottleneck,
        explanation=explanation,
        notes=tuple(_partial_waves(kernels)),
    )


def _why_waiting(opcodes: set[str], machine: Machine, *, is_timed: bool) -> str:
    if machine.architecture.capability >= (8, 0) and not opcodes & _ASYNCHRONOUS_LOADS:
        return "There is no cp.async or TMA, so the tensor cores wait for loads that pass through registers."
    if machine.architecture.name == "sm90a" and not any(opcode.endswith("GMMA") for opcode in opcodes):
        return "The operands pass through registers to mma.sync. On this card only wgmma reaches the peak."
    if not is_timed:
        return "Nothing in the code stands out, and nothing was timed. Only a GPU can say what holds it back."
    return (
        "The tensor cores most likely wait for operands or for the epilogue. Overlap those with the "
        "multiplies, and reuse each loaded byte more."
    )


def _partial_waves(kernels: tuple[KernelAnalysis, ...]) -> Iterator[str]:
    for kernel in kernels:
        if kernel.waves > 1 and (filled := kernel.waves / math.ceil(kernel.waves)) < _FULL_WAVES:
            yield f"{kernel.kernel} runs in {kernel.waves:.2f} waves, so they are only {filled:.0%} full."


def _kernel(build: Build, launch: Launch, machine: Machine, mix: Mapping[str, int]) -> KernelAnalysis:
    resources, limits = build.resources(launch), machine.architecture
    blocks, threads = math.prod(launch.grid), math.prod(launch.block)
    whole_warps = cdiv(threads, 32) * 32
    resident = build.blocks_per_sm(launch, limits)
    opcodes = [*itertools.islice(mix, _LISTED_OPCODES), *(opcode for opcode in mix if "MMA" in opcode)]
    return KernelAnalysis(
        **dict(resources),
        blocks=blocks,
        threads=threads,
        blocks_per_sm=resident,
        occupancy=resident * whole_warps / limits.threads_per_sm,
        waves=blocks / (resident * machine.sms),
        instructions={opcode: mix[opcode] for opcode in opcodes},
    )


def _faults_of_the_code(
    build: Build, kernels: tuple[KernelAnalysis, ...], machine: Machine, *, needs_tensor_cores: bool
) -> Iterator[tuple[Bottleneck, str]]:
    multiplying = [kernel for kernel in kernels if any("MMA" in opcode for opcode in kernel.instructions)]
    if needs_tensor_cores and not multiplying:
        yield "no_tensor_cores", "The code has no MMA instruction, so the tensor cores are idle."
    for note in build.binary.notes:
        if "serialized" in note:
            yield "serialised_mma", f"ptxas makes each wgmma wait for the one before: {note[:300]}"
    for kernel in multiplying or kernels:
        if kernel.spill_bytes:
            yield "spills", f"{kernel.kernel} spills {kernel.spill_bytes} bytes a thread to local memory."
        busy = kernel.blocks / (cdiv(kernel.blocks, machine.sms) * machine.sms)
        if busy < 0.8:
            yield (
                "idle_sms",
                f"{kernel.kernel} has {kernel.blocks} blocks for {machine.sms} SMs, which keeps them "
                f"{busy:.0%} busy. Change the tile, or split K.",
            )
