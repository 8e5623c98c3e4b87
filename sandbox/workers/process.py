"""A worker as its parent sees it: limits on time, memory and output, and a kill that takes its children."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import wait
from typing import Any

import psutil

from vibegemm.kernels.errors import InputError, MachineError
from vibegemm.sandbox.cancellation import raise_if_cancelled
from vibegemm.sandbox.rejection import RejectedError
from vibegemm.sandbox.workers.child import Message, result_type

GPU_VARIABLE = "VIBEGEMM_WORKER_GPU"
MAX_PRINTED = 2000
MAX_MEMORY = 8 * 2**30
_MAX_SECONDS = 600
"""For the judge's own work. What a candidate controls runs under a much shorter `deadline`."""
_POLL_SECONDS = 0.05
_INHERITED = {
    *("PATH", "HOME", "TMPDIR", "LANG", "LD_LIBRARY_PATH", "PYTHONPATH", "CONDA_PREFIX"),
    *("CUDA_HOME", "CUDA_PATH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUPY_CACHE_DIR"),
}


class WorkerLostError(MachineError):
    """The worker died without an answer."""


@dataclass(frozen=True)
class Done[T]:
    result: T
    printed: str


class Worker:
    def __init__(self, gpu_index: int | None = None, warm_up: partial[Any] | None = None) -> None:
        """Returns at once, while the process starts and runs `warm_up`."""
        self._connection, theirs = Pipe()
        environment = {name: value for name, value in os.environ.items() if name in _INHERITED}
        # CuPy's CUB reductions take seconds each to compile, and gain nothing that matters here.
        environment |= {GPU_VARIABLE: str(gpu_index), "OMP_NUM_THREADS": "1", "CUPY_ACCELERATORS": ""}
        start = "from vibegemm.sandbox.workers.child import main; main()"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-W", "ignore", "-c", start, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        assert self._process.stdout is not None
        self._output = self._process.stdout.fileno()
        self._printed = b""
        self._warming = warm_up is not None
        if warm_up is not None:
            self._connection.send(warm_up)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def run[T](self, job: partial[T]) -> Done[T]:
        """Raises what the job raised. A worker that may be damaged is dead afterwards."""
        try:
            if self._warming:
                self._warming = False
                self._result()
            self._printed = b""
            self._connection.send(job)
            return Done(result_type(job.func).validate_json(self._result()), self._printed_text())
        except RejectedError as error:
            if error.rejection.verdict == "runtime_error":  # A fault leaves a CUDA context unusable.
                self.kill()
            raise error.amended(printed=error.rejection.printed or self._printed_text()) from None
        except InputError:
            raise
        except (EOFError, ConnectionError):
            self.kill()
            raise WorkerLostError(
                f"A worker died with status {self._process.returncode}. {self._printed_text()[-400:]}"
            ) from None
        except BaseException:
            self.kill()
            raise

    def kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._connection.close()
        self._process.__exit__(None, None, None)

    def _result(self) -> str:
        message = Message(kind="in_time")
        while message.kind in ("deadline", "in_time"):
            message = self._next_message(message)
        if message.rejection is not None:
            raise RejectedError(message.rejection)
        if message.kind != "result":
            raise (InputError if message.kind == "input_error" else MachineError)(message.text)
        return message.text

    def _next_message(self, last: Message) -> Message:
        end = time.monotonic() + (last.seconds if last.kind == "deadline" else _MAX_SECONDS)
        while True:
            raise_if_cancelled()
            ready = wait([self._connection, self._output], _POLL_SECONDS)
            # Output is drained first, so that all of a job's text is in hand when its answer is.
            if self._output in ready and (text := os.read(self._output, 2**20)):
                self._printed = (self._printed + text)[: MAX_PRINTED + 1]
            elif ready:
                return Message.model_validate_json(self._connection.recv_bytes())
            late = time.monotonic() > end
            if late or psutil.Process(self._process.pid).memory_info().rss > MAX_MEMORY:
                self.kill()
                if last.rejection is not None:
                    raise RejectedError(last.rejection)
                limit = f"{_MAX_SECONDS} s" if late else f"{MAX_MEMORY >> 30} GiB of memory"
                raise MachineError(f"The judge needed more than {limit}. Try a smaller shape.")

    def _printed_text(self) -> str:
        return clip(self._printed.decode(errors="replace"))


def clip(printed: str) -> str:
    return printed if len(printed) <= MAX_PRINTED else f"{printed[:MAX_PRINTED]}\n[the rest was cut]"
