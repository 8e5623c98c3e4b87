"""Compiling an untrusted source in a worker, and boiling the compiler's log down to what needs repair."""

import os
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from vibegemm.kernels.architectures import ARCHITECTURES, Architecture
from vibegemm.kernels.runtime.compiler import (
    SOURCE_NAME,
    Binary,
    CompileError,
    compile_source,
    include_folders,
)
from vibegemm.sandbox.confinement import check_file_names, confine_this_thread, has_landlock
from vibegemm.sandbox.interpreter.syntax import source_line
from vibegemm.sandbox.rejection import RejectedError, Rejection
from vibegemm.sandbox.reports import Diagnostic
from vibegemm.sandbox.workers.child import deadline
from vibegemm.sandbox.workers.process import MAX_MEMORY

COMPILE_SECONDS = 60
MAX_BINARY_BYTES = 32 * 2**20
_MAX_ERRORS = 8
_MAX_TEXT = 300

_ERROR = re.compile(
    r"^(?:(?P<file>[^\n(]+)\((?P<line>\d+)\): )?"
    r"(?:ptxas[^\n:]*?(?:line (?P<ptx_line>\d+); )?|catastrophic |internal )?(?:error|fatal)"
    r"(?: #[\w-]+)? *: (?P<text>[^\n]*)(?P<context>(?:\n[ \t][^\n]*)*)",
    re.MULTILINE | re.IGNORECASE,
)
_ADVICE = {
    r'identifier "u?int(\d+|ptr)_t" is undefined': "Include <cstdint>",
    r'identifier "FLT_\w+" is undefined': "Include <cfloat>",
    r'identifier "CUtensorMap" is undefined': "Include <cuda.h>",
    r"Parsing error near": "Look for a missing semicolon or brace in this inline PTX, or in the one before",
    r"cannot open source file": "There are only the device headers of CUDA, CCCL and CUTLASS",
}


@cache
def confined_thread() -> ThreadPoolExecutor:
    """The one thread of this worker that compiles. Landlock binds a thread, so the others stay free."""
    compile_source("", ARCHITECTURES["sm80"])  # NVRTC loads its own libraries on first use.
    os.chdir(include_folders()[0])  # It also looks for headers in the working folder.
    thread = ThreadPoolExecutor(1)
    if has_landlock():
        thread.submit(confine_this_thread, include_folders()).result()
    return thread


def compile_confined(source: str, architecture: Architecture) -> Binary:
    """A worker's job. Raises `RejectedError`."""
    thread = confined_thread()
    limits = f"The compiler needed more than {COMPILE_SECONDS} s or {MAX_MEMORY >> 30} GiB. Unroll less."
    with deadline(COMPILE_SECONDS, RejectedError.of("compile_error", "compiler_limit", limits)):
        check_file_names(source)
        try:
            binary = thread.submit(compile_source, source, architecture).result()
        except CompileError as error:
            diagnostics = _errors_in(error, source)
            raise RejectedError(Rejection(verdict="compile_error", diagnostics=diagnostics)) from None
    if len(binary.cubin) + len(binary.ptx) > MAX_BINARY_BYTES:
        message = f"The compiled code and data are larger than {MAX_BINARY_BYTES >> 20} MiB. Unroll less."
        raise RejectedError.of("compile_error", "compiler_limit", message)
    return binary


def _errors_in(error: CompileError, source: str) -> tuple[Diagnostic, ...]:
    """The first few different errors, each with its line of the source."""
    lines = source.split("\n")
    folders = tuple(map(str, include_folders()))
    first_lines: dict[str, int | None] = {}
    counts: Counter[str] = Counter()
    for found in _ERROR.finditer(error.log):
        text, file, line = found["text"][:_MAX_TEXT], found["file"], None
        if file == SOURCE_NAME:
            line = int(found["line"])
        elif file is None:
            if found["ptx_line"] and text not in counts and len(counts) < _MAX_ERRORS:
                line = source_line(error.ptx, int(found["ptx_line"]))
        elif file.startswith(folders):
            text = f"{text} (in {file.rpartition('include/')[2]}:{found['line']})"
            through = re.search(rf"at line (\d+) of \W?{SOURCE_NAME}", found["context"])
            line = int(through[1]) if through else None
        else:
            continue  # What is said of any other file could quote it.
        if "aborted due to errors" not in text:
            first_lines.setdefault(text, line)
            counts[text] += 1
    diagnostics = []
    for text, line in list(first_lines.items())[:_MAX_ERRORS]:
        again = f" (and {counts[text] - 1} more like it)" if counts[text] > 1 else ""
        advice = next((f". {remedy}" for pattern, remedy in _ADVICE.items() if re.search(pattern, text)), "")
        code = f"\n    {lines[line - 1].strip()[:_MAX_TEXT]}" if line and line <= len(lines) else ""
        diagnostics.append(Diagnostic(kind="compiler", message=f"{text}{again}{advice}{code}", line=line))
    if len(counts) > _MAX_ERRORS:
        diagnostics.append(Diagnostic(kind="compiler", message=f"{len(counts) - _MAX_ERRORS} other errors."))
    return tuple(diagnostics) or (Diagnostic(kind="compiler", message="The source does not compile."),)
