"""Jobs on a Ray cluster. Each still runs in a killable worker of the machine that takes it."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from threading import Lock
from typing import Any

from vibegemm.kernels.errors import MachineError, VibeGemmError
from vibegemm.kernels.runtime.driver import Gpu
from vibegemm.sandbox.cancellation import CancelledError, raise_if_cancelled
from vibegemm.sandbox.workers.pool import LocalPool
from vibegemm.sandbox.workers.process import Done

_ATTEMPTS = 3
_START_SECONDS = 30
_JOB_SECONDS = 900
_POLL_SECONDS = 0.05


@cache
def _pool_of_this_process() -> LocalPool:
    return LocalPool()


def _run_on_a_core[T](job: partial[T]) -> Done[T]:
    return _pool_of_this_process().run(job)


class _Station:
    """An actor that holds one card, the only one that Ray lets it see."""

    def __init__(self, make_pool: Callable[[], LocalPool]) -> None:
        self._pool = make_pool()

    def card(self) -> Gpu | None:
        return next(iter(self._pool.gpus), None)

    def run[T](self, job: partial[T]) -> Done[T]:
        return self._pool.run(job, self.card())


class RayPool:
    def __init__(self, address: str, make_pool: Callable[[], LocalPool] = LocalPool) -> None:
        """Join a running cluster, and hold those of its GPUs that are free until this process ends."""
        try:
            import ray
        except ImportError as error:
            raise MachineError("A Ray address is set, and Ray is missing. Install vibegemm[ray].") from error
        self._ray: Any = ray
        # Ray would report lost workers on standard output, which carries JSON. It has no public switch.
        self._ray._private.worker._worker_logs_enabled = False
        try:
            ray.init(address, ignore_reinit_error=True, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise MachineError(f"No Ray cluster answers at {address[:80]!r}: {str(error)[:200]}") from error
        self.cores = max(int(self._ray.cluster_resources().get("CPU", 1)), 1)
        self._on_a_core = self._ray.remote(max_retries=0)(_run_on_a_core)
        self._stations = self._hold_cards(make_pool)
        self.gpus = [gpu for _, gpu, _ in self._stations]

    def prepare(self, gpu: Gpu) -> None:
        """The stations are running already."""

    def run[T](self, job: partial[T], gpu: Gpu | None = None) -> Done[T]:
        errors = self._ray.exceptions
        lost: list[Any] = []
        for _ in range(_ATTEMPTS):
            try:
                if gpu is None:
                    reference = self._on_a_core.remote(job)
                    return self._await(reference, partial(self._ray.cancel, reference, force=True))
                with self._station(gpu, lost) as station:
                    lost.append(station)
                    return self._await(
                        station.run.remote(job), partial(self._ray.kill, station, no_restart=False)
                    )
            except errors.RayTaskError as error:
                if isinstance(error.cause, VibeGemmError):
                    raise error.cause from None
                raise MachineError(
                    f"A Ray worker failed. Has it this VibeGEMM? {str(error)[-400:]}"
                ) from None
            except errors.RayError as error:
                reason = str(error)[:300]
        raise MachineError(f"Ray lost the job {_ATTEMPTS} times. {reason}")

    def _hold_cards(self, make_pool: Callable[[], LocalPool]) -> list[tuple[Any, Gpu, Lock]]:
        ray = self._ray
        actor = ray.remote(num_gpus=1, num_cpus=0, max_restarts=-1)(_Station)
        stations = [actor.remote(make_pool) for _ in range(int(ray.available_resources().get("GPU", 0)))]
        asked = {station.card.remote(): station for station in stations}
        answered, _ = ray.wait(list(asked), num_returns=len(asked), timeout=_START_SECONDS)
        try:
            return [(asked[each], gpu, Lock()) for each in answered if (gpu := ray.get(each))]
        except ray.exceptions.RayError as error:
            raise MachineError(f"A Ray worker failed. Has it this VibeGEMM? {str(error)[-400:]}") from None

    @contextmanager
    def _station(self, kind: Gpu, lost: list[Any]) -> Iterator[Any]:
        """A free station with this kind of card, and not one that lost the job, if there is another."""
        able = [(station, lock) for station, gpu, lock in self._stations if gpu.name == kind.name]
        able = [each for each in able if not any(each[0] is station for station in lost)] or able
        while True:
            for station, lock in able:
                if lock.acquire(blocking=False):
                    try:
                        yield station
                    finally:
                        lock.release()
                    return
            raise_if_cancelled()
            time.sleep(_POLL_SECONDS)

    def _await(self, reference: Any, stop: Callable[[], object]) -> Done[Any]:
        end = time.monotonic() + _JOB_SECONDS
        try:
            while not self._ray.wait([reference], timeout=_POLL_SECONDS)[0]:
                raise_if_cancelled()
                if time.monotonic() > end:
                    raise MachineError(f"The Ray cluster did not answer within {_JOB_SECONDS} s. Is it full?")
        except (CancelledError, MachineError):
            stop()
            raise
        done: Done[Any] = self._ray.get(reference)
        return done
