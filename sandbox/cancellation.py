"""Stopping the judge's work from another thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from vibegemm.kernels.errors import VibeGemmError

_events: ContextVar[tuple[threading.Event, ...]] = ContextVar("cancellation", default=())


class CancelledError(VibeGemmError):
    """The work was stopped, and its worker killed."""


@contextmanager
def cancellable(event: threading.Event) -> Iterator[None]:
    """Within this block, setting `event` makes the judge raise `CancelledError` in a moment."""
    token = _events.set((*_events.get(), event))
    try:
        yield
    finally:
        _events.reset(token)


def raise_if_cancelled() -> None:
    if any(event.is_set() for event in _events.get()):
        raise CancelledError("The call was cancelled. Nothing was judged, so it can be made again.")


@contextmanager
def acquired(semaphore: threading.Semaphore) -> Iterator[None]:
    """Hold a semaphore. The wait for it can be cancelled."""
    while not semaphore.acquire(timeout=0.05):
        raise_if_cancelled()
    try:
        yield
    finally:
        semaphore.release()
