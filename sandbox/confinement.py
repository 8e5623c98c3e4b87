"""Keeping the compiler away from the user's files. It reads whatever a source names, and prints it in errors.

Landlock is what enforces this. The rule on how a source may name a file gives a clear message, and is the
only guard on a kernel that lacks Landlock.
"""

import ctypes
import os
import re
import struct
from collections.abc import Iterable
from pathlib import Path

from vibegemm.kernels.errors import MachineError
from vibegemm.sandbox.rejection import RejectedError

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_PR_SET_NO_NEW_PRIVS = 38
_PATH_BENEATH = 1
_READ = 0b1100
_EVERY_ACCESS = 2**13 - 1
"""All that the first version of Landlock knows."""

_NAMING_A_FILE = re.compile(
    r"(?:^|\*/)[^\S\n]*(?:#|%:|\?\?=)[^\S\n]*(?P<word>/\*|\?\?/|include\w*|import|embed|line\b|\d)"
    r"|__has_include\w*\s*\(",
    re.MULTILINE,
)
_PLAIN_NAME = re.compile(r'[ \t]*[<"](?:[\w+-]+/)*[\w+-]+(?:\.[\w+-]+)*[>"]')
_PLAIN_LINE = re.compile(r"[ \t\d]*$", re.MULTILINE)


def check_file_names(source: str) -> None:
    """Raise `RejectedError` unless every file that the source names is a plain path below a header folder."""
    joined = re.sub(r"\\[^\S\n]*\n", "", source)
    for found in _NAMING_A_FILE.finditer(joined):
        word = found["word"] or "include"
        allowed = _PLAIN_NAME if word == "include" else _PLAIN_LINE if word == "line" else None
        if allowed is None or not allowed.match(joined, found.end()):
            raise RejectedError.of(
                "compile_error",
                "forbidden_include",
                "A source may include only the CUDA and CUTLASS headers, each by a plain relative name such "
                "as <cuda_fp16.h>. Paste anything else into the source.",
                joined.count("\n", 0, found.end()) + 1,
            )


def _system_call(number: int, *arguments: int | bytes | None) -> int:
    widened = [ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments)]
    return int(ctypes.CDLL(None, use_errno=True).syscall(*widened))


def has_landlock() -> bool:
    return _system_call(_CREATE_RULESET, None, 0, 1) > 0


def confine_this_thread(readable: Iterable[Path]) -> None:
    """From now on the calling thread can write nothing, and read only below these folders."""

    def require(result: int) -> int:
        if result < 0:
            raise MachineError(f"The compiler cannot be confined: {os.strerror(ctypes.get_errno())}.")
        return result

    ruleset = require(_system_call(_CREATE_RULESET, struct.pack("=Q", _EVERY_ACCESS), 8, 0))
    for folder in readable:
        descriptor = os.open(folder, os.O_PATH)
        require(_system_call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", _READ, descriptor), 0))
        os.close(descriptor)
    require(ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    require(_system_call(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)
