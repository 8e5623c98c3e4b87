"""The inside of a worker: it runs the jobs that its parent sends, and dies with it.

Jobs arrive pickled. Replies are JSON, since a worker handles untrusted text and its parent does not trust it.
"""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Any, Literal, get_type_hints

from pydantic import TypeAdapter

from vibegemm.kernels.errors import InputError, MachineError
from vibegemm.sandbox.rejection import RejectedError, Rejection
from vibegemm.sandbox.reports import Report

_parent: Connection | None = None


class Message(Report):
    kind: Literal["result", "rejected", "input_error", "machine_error", "deadline", "in_time"]
    text: str = ""
    rejection: Rejection | None = None
    seconds: float = 0


@cache
def result_type(function: Any) -> TypeAdapter[Any]:
    return TypeAdapter(get_type_hints(function)["return"])


@contextmanager
def deadline(seconds: float, otherwise: RejectedError) -> Iterator[None]:
    """If the block takes longer, the parent kills this worker and raises `otherwise`."""
    _send(Message(kind="deadline", seconds=seconds, rejection=otherwise.rejection))
    try:
        yield
    finally:
        _send(Message(kind="in_time"))


def _send(message: Message) -> None:
    if _parent is not None:
        _parent.send_bytes(message.model_dump_json().encode())


def _answer(job: partial[Any]) -> Message:
    try:
        return Message(kind="result", text=result_type(job.func).dump_json(job()).decode())
    except RejectedError as error:
        return Message(kind="rejected", rejection=error.rejection)
    except InputError as error:
        return Message(kind="input_error", text=str(error))
    except MachineError as error:
        return Message(kind="machine_error", text=str(error))
    except Exception:
        text = f"The judge failed, which is no fault of the candidate:\n{traceback.format_exc()[-1500:]}"
        return Message(kind="machine_error", text=text)


def _die_with_parent() -> None:
    os.read(0, 1)  # The parent never writes to this pipe, so the call returns when the parent is gone.
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    global _parent
    threading.Thread(target=_die_with_parent, daemon=True).start()
    _parent = Connection(int(sys.argv[1]))
    while True:
        _send(_answer(_parent.recv()))
