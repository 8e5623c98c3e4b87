"""From sources to builds: each compiled once, in a confined worker, and several at a time."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary

from vibegemm.kernels.architectures import Architecture
from vibegemm.kernels.candidate.header import normalise, parse_header
from vibegemm.kernels.errors import VibeGemmError
from vibegemm.kernels.runtime.compiler import Binary, compile_cached
from vibegemm.sandbox.build import Build
from vibegemm.sandbox.cancellation import acquired
from vibegemm.sandbox.compiling import compile_confined
from vibegemm.sandbox.rejection import RejectedError
from vibegemm.sandbox.workers.pool import Pool
from vibegemm.sandbox.workers.process import WorkerLostError


class Builder:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._guard = threading.Lock()
        self._compiling: WeakValueDictionary[tuple[str, str], threading.Semaphore] = WeakValueDictionary()

    def build(self, source: str, architecture: Architecture, target: Architecture | None = None) -> Build:
        """A source for `architecture`, compiled for `target` if that is given. Raises `RejectedError`."""
        source, target = normalise(source), target or architecture
        header = parse_header(source)
        with self._guard:
            turn = self._compiling.setdefault((source, target.name), threading.Semaphore())
        with acquired(turn):
            return Build(header, compile_cached(source, target, self._compile), architecture)

    def start(self, sources: Sequence[str], targets: Sequence[Architecture]) -> None:
        """Compile in the background, in order, and leave a core for what is asked meanwhile."""
        queue = iter([(source, target) for source in sources for target in targets])

        def work() -> None:
            for source, target in queue:
                with suppress(VibeGemmError):  # The check will meet it again, and report it.
                    self.build(source, target)

        for _ in range(min(max(self._pool.cores - 1, 1), len(sources) * len(targets))):
            threading.Thread(target=work, daemon=True).start()

    def _compile(self, source: str, target: Architecture) -> Binary:
        try:
            return self._pool.run(partial(compile_confined, source, target)).result
        except WorkerLostError:
            self._pool.run(
                partial(compile_confined, "", target)
            )  # If this is lost too, the machine is at fault.
            raise RejectedError.of(
                "compile_error", "compiler_crash", "The source crashes the compiler."
            ) from None
