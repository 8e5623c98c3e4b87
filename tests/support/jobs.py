"""Jobs for workers, which must be importable there. `PYTHONPATH` is this package's folder."""

import os
import signal
import subprocess
import time
from pathlib import Path

from vibegemm.kernels.architectures import ARCHITECTURES
from vibegemm.kernels.runtime.compiler import CompileError, compile_source
from vibegemm.kernels.runtime.driver import Gpu
from vibegemm.sandbox.compiling import confined_thread
from vibegemm.sandbox.rejection import RejectedError
from vibegemm.sandbox.workers.child import deadline
from vibegemm.sandbox.workers.pool import LocalPool
from vibegemm.sandbox.workers.process import GPU_VARIABLE

PYTHONPATH = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
LATE = RejectedError.of("timeout", "hang", "Late.")


def named_cards(*names):
    """Cards that exist in name only, which is enough for jobs that never touch one."""
    return [Gpu("Card", name, (9, 0), 132) for name in names]


def pool_of_the_visible_card():
    return LocalPool(lambda: named_cards(f"ray-{os.environ['CUDA_VISIBLE_DEVICES']}"))


def environment() -> dict[str, str]:
    return dict(os.environ)


def chatter(lines) -> int:
    for _ in range(lines):
        os.write(1, b"chatter " * 10 + b"\n")
    return lines


def hang(seconds, pid_file) -> None:
    """With a child of its own."""
    child = subprocess.Popen(["sleep", "60"])
    partial_file = Path(f"{pid_file}.partial")
    partial_file.write_text(f"{os.getpid()} {child.pid}")
    partial_file.replace(pid_file)
    with deadline(seconds, LATE):
        time.sleep(60)


def hoard(size) -> None:
    with deadline(60, LATE):
        held = b"x" * size
        time.sleep(60)
        del held


def die_once(marker, with_parent=False) -> str:
    if not Path(marker).exists():
        Path(marker).touch()
        os.kill(os.getppid() if with_parent else os.getpid(), signal.SIGKILL)
        time.sleep(60)
    return "survived"


def meet(folder, count) -> str:
    """Returns, with its card, only when this many jobs are running at once."""
    Path(folder, str(os.getpid())).touch()
    with deadline(60, LATE):
        while len(list(Path(folder).iterdir())) < count:
            time.sleep(0.01)
    return f"{os.environ.get('CUDA_VISIBLE_DEVICES')}/{os.environ[GPU_VARIABLE]}"


def alone(marker) -> bool:
    """Whether no other such job ran meanwhile."""
    try:
        Path(marker).touch(exist_ok=False)
    except FileExistsError:
        return False
    time.sleep(0.1)
    Path(marker).unlink()
    return True


def compiler_log(source) -> str:
    """Past the check of the source's text, so that Landlock alone stands in the way."""
    try:
        return confined_thread().submit(compile_source, source, ARCHITECTURES["sm80"]).result().log
    except CompileError as error:
        return error.log
