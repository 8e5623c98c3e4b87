"""Timing one case through the public op, beside its baselines, with the judge's paired loop."""

import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.nn.functional import linear

from vibegemm.kernels import ops
from vibegemm.kernels.errors import InputError, MachineError
from vibegemm.kernels.ops.device import device_at
from vibegemm.kernels.registry.descriptor import describe
from vibegemm.kernels.registry.dispatch import dispatch
from vibegemm.kernels.registry.kernel import NoKernelError, Request
from vibegemm.kernels.runtime import driver
from vibegemm.kernels.runtime.compiler import compiler_version
from vibegemm.sandbox.bench.cases import bind
from vibegemm.sandbox.bench.results import OURS, Case, Result, Results
from vibegemm.sandbox.bench.warming import compiled
from vibegemm.sandbox.bench.workload import Contender, Workload
from vibegemm.sandbox.bench.workloads import workloads
from vibegemm.sandbox.locks import gpu_lock
from vibegemm.sandbox.reports import ShapeTiming
from vibegemm.sandbox.timing import Enqueue, input_sets, race

_TOLERANCE = 0.05
"""How far an element may be from the reference's, as a share of its size plus that of a typical one."""
_HOST_SHAPE = {"M": 16, "N": 4096, "K": 4096}
_HOST_ROUNDS = 31
_HOST_CALLS = 100
"""Few enough for the launch queue, so that no call waits for the GPU."""


def no_results() -> Results:
    """The heading of a benchmark on this machine."""
    driver.api()
    if not torch.cuda.is_available():
        raise MachineError(f"PyTorch {torch.__version__} cannot use the GPU. Install a build for CUDA 13.")
    return Results(gpu=driver.describe(0).name, software=f"PyTorch {torch.__version__}, {compiler_version()}")


def measure(case: Case, baselines: Collection[str]) -> Result:
    """A case that cannot run, or whose result is wrong, has an error in place of its timing."""
    try:
        with gpu_lock(driver.describe(0)), torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            return _measure(case, workloads()[case.spec], baselines)
    except (InputError, torch.OutOfMemoryError) as error:
        return Result(case=case, error=str(error)[:300])
    finally:
        torch.cuda.empty_cache()


def _measure(case: Case, workload: Workload, baselines: Collection[str]) -> Result:
    spec, dimensions = bind(case)
    sets = [workload.inputs(spec, dimensions) for _ in range(input_sets(workload.traffic(spec, dimensions)))]
    theirs = _baselines(workload, baselines)
    workload.ours(*sets[0])
    try:
        expected = (workload.reference or workload.eager)(*sets[0])
        for baseline in theirs.values():
            baseline(*sets[0])
    except RuntimeError as error:
        return Result(case=case, error=f"PyTorch cannot run this shape: {' '.join(str(error).split())[:200]}")
    contenders = {OURS: workload.ours, **theirs}
    outputs: dict[str, dict[int, Any]] = {label: {} for label in contenders}
    rotating = {label: _rotating(contender, sets, outputs[label]) for label, contender in contenders.items()}
    rounds = race(rotating, torch.cuda.current_stream().cuda_stream, capture=_capture)
    if fault := disagreement(outputs[OURS][0], expected, _TOLERANCE):
        return Result(case=case, error=fault)
    timing = ShapeTiming(shape=dimensions, flops=spec.flops(dimensions), rounds=_rounded(rounds))
    return Result(case=case, timing=timing, kernel=_chosen(case))


def _baselines(workload: Workload, wanted: Collection[str]) -> dict[str, Contender]:
    found = {"library": workload.library} if workload.library and "library" in wanted else {}
    if "eager" in wanted and workload.eager not in found.values():
        found["eager"] = workload.eager
    if "compile" in wanted:
        found["compile"] = compiled(workload.eager)
    return found


def _rotating(contender: Contender, sets: Sequence[Sequence[Any]], outputs: dict[int, Any]) -> Enqueue:
    """Outputs are kept until their set's next turn, or all would go to one place, which stays in L2."""

    def enqueue(launch: int) -> None:
        if launch == 0:
            outputs.clear()
        outputs[launch % len(sets)] = contender(*sets[launch % len(sets)])

    return enqueue


def _capture(enqueue: Callable[[], None], _stream: int) -> Callable[[], object]:
    # torch.cuda.graph would also collect garbage and empty the cache, which takes longer than a round.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        enqueue()
    finally:
        graph.capture_end()
    return graph.replay


def disagreement(ours: Any, theirs: Any, tolerance: float) -> str | None:
    """A guard against timing a wrong result. The judge's bounds are far tighter."""
    pairs = zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]
    for result, expected in pairs:
        size = expected.float().abs()
        typical = size.square().mean().sqrt()
        right = (result.float() - expected).abs() <= tolerance * (size + typical)
        if wrong := right.numel() - int(right.count_nonzero()):
            return f"{wrong} of {right.numel()} elements differ from eager PyTorch's"
    return None


def _chosen(case: Case) -> str:
    device = device_at(torch.device("cuda", 0))
    request = Request.dense(*bind(case), device.architecture, device.gpu)
    try:
        kernel = dispatch(request)
    except NoKernelError:
        return ""
    return f"{kernel.origin}: {describe(kernel, request)}"


def _rounded(rounds: dict[str, Any]) -> dict[str, tuple[float, ...]]:
    return {label: tuple(round(each, 4) for each in times) for label, times in rounds.items()}


def host_cost() -> ShapeTiming:
    """The host's time for a warm call. Operands alternate, so that their tensor maps change address."""
    spec, _ = bind(Case(spec="gemm", shape="1x1x1", dtype="bf16"))
    sets = [workloads()["gemm"].inputs(spec, _HOST_SHAPE) for _ in range(2)] * (_HOST_CALLS // 2)
    contenders: dict[str, Contender] = {OURS: ops.gemm, "library": linear}
    rounds: dict[str, list[float]] = {label: [] for label in contenders}
    with gpu_lock(driver.describe(0)):
        for _ in range(_HOST_ROUNDS + 1):
            for label, contender in contenders.items():
                torch.cuda.synchronize()
                start = time.perf_counter()
                for a, b in sets:
                    contender(a, b)
                rounds[label].append((time.perf_counter() - start) * 1e6 / _HOST_CALLS)
    warm = {label: times[1:] for label, times in rounds.items()}
    return ShapeTiming(shape=_HOST_SHAPE, flops=spec.flops(_HOST_SHAPE), rounds=_rounded(warm))
