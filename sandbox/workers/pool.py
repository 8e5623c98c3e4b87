"""Where jobs run: the interface, and the workers of this machine."""

import atexit
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Protocol

from filelock import Timeout

from vibegemm.kernels.errors import MachineError
from vibegemm.kernels.runtime import driver
from vibegemm.kernels.runtime.driver import Gpu
from vibegemm.sandbox.cancellation import acquired, raise_if_cancelled
from vibegemm.sandbox.locks import gpu_lock
from vibegemm.sandbox.workers.process import Done, Worker, WorkerLostError

_WAIT_SECONDS = 0.01


class Pool(Protocol):
    @property
    def gpus(self) -> list[Gpu]: ...

    @property
    def cores(self) -> int: ...

    def prepare(self, gpu: Gpu) -> None:
        """A job for this kind of card is coming. Returns at once."""

    def run[T](self, job: partial[T], gpu: Gpu | None = None) -> Done[T]:
        """Run a module's function in a worker, alone on any one card of `gpu`'s kind if that is given.

        The function's return annotation must be one that pydantic can carry as JSON. A job whose worker
        is lost is run again.
        """


def _warm_gpu() -> None:
    from vibegemm.sandbox.devices.gpu import this_gpu

    with suppress(MachineError):  # The first job will meet it again, and report it.
        this_gpu()


class LocalPool:
    def __init__(self, find_gpus: Callable[[], list[Gpu]] = driver.gpus) -> None:
        self._find_gpus = find_gpus
        self._idle: defaultdict[int | None, list[Worker]] = defaultdict(list)
        """By the index of their GPU."""
        self._busy: set[int | None] = set()
        self._guard = threading.Lock()
        self._free_cores = threading.Semaphore(self.cores + 1)
        atexit.register(self.close)

    @cached_property
    def gpus(self) -> list[Gpu]:
        return self._find_gpus()

    @property
    def cores(self) -> int:
        return min(os.cpu_count() or 1, 16)

    def prepare(self, gpu: Gpu) -> None:
        self._stock(self.gpus.index(gpu))

    def run[T](self, job: partial[T], gpu: Gpu | None = None) -> Done[T]:
        with acquired(self._free_cores) if gpu is None else self._card(gpu) as index:
            try:
                return self._run_once(job, index)
            except WorkerLostError:
                return self._run_once(job, index)

    def close(self) -> None:
        with self._guard:
            for workers in self._idle.values():
                while workers:
                    workers.pop().kill()

    def _run_once[T](self, job: partial[T], index: int | None) -> Done[T]:
        self._stock(index)
        with self._guard:
            worker = self._idle[index].pop() if self._idle[index] else Worker(index)
            self._busy.add(index)
        try:
            return worker.run(job)
        finally:
            with self._guard:
                self._busy.discard(index)
                if worker.alive:
                    self._idle[index].append(worker)

    def _stock(self, index: int | None) -> None:
        """Keep a spare beside a GPU's worker, so that a hang or a fault does not delay the next verdict."""
        with self._guard:
            idle = self._idle[index] = [worker for worker in self._idle[index] if worker.alive]
            while index is not None and len(idle) + (index in self._busy) < 2:
                idle.insert(0, Worker(index, partial(_warm_gpu)))

    @contextmanager
    def _card(self, kind: Gpu) -> Iterator[int]:
        locks = {index: gpu_lock(gpu) for index, gpu in enumerate(self.gpus) if gpu.name == kind.name}
        while True:
            for index, lock in locks.items():
                try:
                    held = lock.acquire(blocking=False)
                except Timeout:
                    continue
                with held:
                    yield index
                return
            raise_if_cancelled()
            time.sleep(_WAIT_SECONDS)
