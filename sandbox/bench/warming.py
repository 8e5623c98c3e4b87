"""Compiling everything that a benchmark needs, in parallel and before anything is timed."""

import importlib
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import torch

from vibegemm.kernels.expressions import cdiv
from vibegemm.kernels.runtime.driver import describe
from vibegemm.sandbox.bench.cases import bind
from vibegemm.sandbox.bench.results import Case
from vibegemm.sandbox.bench.workload import Contender
from vibegemm.sandbox.bench.workloads import workloads
from vibegemm.sandbox.locks import gpu_lock

_BYTES_A_WORKER = 4 * 2**30


def compiled(eager: Contender) -> Contender:
    """The strongest form of the baseline, for one shape."""

    def function(*inputs: Any) -> Any:
        return eager(*inputs)

    torch.compiler.reset()
    return torch.compile(function, mode="max-autotune-no-cudagraphs", dynamic=False)


def warm(cases: Sequence[Case], *, with_compile: bool) -> None:
    """Fill our cache of binaries, and Inductor's. A failure here recurs, and is reported, in its own row."""
    cores = len(os.sched_getaffinity(0))
    count = max(1, min(cores, len(cases), torch.cuda.mem_get_info()[0] // _BYTES_A_WORKER))
    context = multiprocessing.get_context("spawn")
    # NVRTC releases the interpreter's lock, so threads serve it. torch.compile needs processes.
    with ProcessPoolExecutor(count, context, _start_worker, (cdiv(cores, count),)) as processes:
        if with_compile and count > 1:
            for case in cases:
                processes.submit(_compile, case)
        with gpu_lock(describe(0)), ThreadPoolExecutor(count) as threads:
            for case in cases:
                threads.submit(_call, case, workloads()[case.spec].ours)
        torch.cuda.empty_cache()
        if with_compile:
            # This takes seconds, which would otherwise be spent once the workers have finished.
            importlib.import_module("torch._inductor.compile_fx")


def _call(case: Case, contender: Contender) -> None:
    contender(*workloads()[case.spec].inputs(*bind(case)))


def _compile(case: Case) -> None:
    _call(case, compiled(workloads()[case.spec].eager))
    torch.cuda.empty_cache()


def _start_worker(threads: int) -> None:
    from torch._inductor import config
    from torch._inductor.runtime.benchmarking import benchmarker

    config.compile_threads = threads
    config.autotune_num_choices_displayed = 0
    lock, unlocked = gpu_lock(describe(0)), benchmarker.benchmark_gpu

    def alone(*arguments: Any, **options: Any) -> Any:
        """Timed beside another worker's kernels, Inductor would pick a slower baseline than it can."""
        with lock.acquire(poll_interval=0.005):
            return unlocked(*arguments, **options)

    benchmarker.benchmark_gpu = alone  # type: ignore[method-assign]
