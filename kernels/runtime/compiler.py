"""NVRTC: from a source to a cubin, its PTX, and what ptxas said about each kernel."""

import hashlib
import importlib.metadata
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from vibegemm.kernels.architectures import Architecture
from vibegemm.kernels.errors import InputError, MachineError
from vibegemm.kernels.runtime.standard_headers import HEADERS, PRELUDE
from vibegemm.kernels.storage import home, write_atomically

SOURCE_NAME = "candidate.cu"
_REINSTALL = "Reinstall VibeGEMM on Linux, which brings NVRTC and the CUDA headers as wheels."


class CompileError(InputError):
    """The source does not compile. `log` is all that the compiler printed, and `ptx` what ptxas refused."""

    def __init__(self, log: str, ptx: str = "") -> None:
        super().__init__(log)
        self.log = log
        self.ptx = ptx


class Parameter(BaseModel, frozen=True):
    type: str
    """As PTX declares it: `u64`, `f32`, or `b8` for a structure."""
    size: int


class Entry(BaseModel, frozen=True):
    """One `__global__` function."""

    parameters: tuple[Parameter, ...]
    registers: int
    spill_bytes: int
    stack_bytes: int
    static_shared_memory: int


class Binary(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    cubin: bytes
    ptx: str
    log: str
    entries: dict[str, Entry]

    @property
    def notes(self) -> list[str]:
        """What ptxas mentions in passing, though it costs speed: serialised wgmma, ignored setmaxnreg."""
        return list(
            dict.fromkeys(re.findall(r"^ptxas.*?: (.*(?:wgmma|setmaxnreg).*)$", self.log, re.MULTILINE))
        )


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise MachineError(f"NVRTC cannot be loaded ({str(error)[:200]}). {_REINSTALL}") from error
    return nvrtc


def compiler_version() -> str:
    _, major, minor = _nvrtc().nvrtcVersion()
    return f"nvrtc-{major}.{minor}"


@cache
def include_folders() -> tuple[Path, ...]:
    """Where a candidate's headers come from: CUDA, CCCL and, where it is installed, CUTLASS."""
    _nvrtc()
    from cuda.pathfinder import find_nvidia_header_directory

    folders = [Path(found) for name in ("cudart", "cccl") if (found := find_nvidia_header_directory(name))]
    if not any((folder / "cuda_fp16.h").exists() for folder in folders):
        raise MachineError(f"The CUDA headers are missing. {_REINSTALL}")
    folders += [
        Path(str(package.locate_file("cutlass_library/source/include")))
        for package in importlib.metadata.distributions(name="nvidia-cutlass")
    ]
    return tuple(dict.fromkeys(folders))


def _options(architecture: Architecture) -> list[str]:
    return [
        f"--gpu-architecture={architecture.target}",
        "--std=c++17",
        "--no-cache",
        "--generate-line-info",
        "--device-as-default-execution-space",
        "--ptxas-options=--verbose",
    ]


def compile_source(source: str, architecture: Architecture) -> Binary:
    """Compile here. NVRTC reads whatever a source includes, so an agent's goes through the sandbox."""
    nvrtc = _nvrtc()
    includes = (*(f"--include-path={folder}" for folder in include_folders()), f"--pre-include={PRELUDE}")
    options = [option.encode() for option in (*_options(architecture), *includes)]
    texts, names = ([each.encode() for each in side] for side in (HEADERS.values(), HEADERS))
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), SOURCE_NAME.encode(), len(names), texts, names)

    def fetch(what: str) -> bytes:
        _, size = getattr(nvrtc, f"nvrtcGet{what}Size")(program)
        buffer = bytearray(size)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        ptx = fetch("PTX").rstrip(b"\0").decode(errors="replace")
        if status == nvrtc.nvrtcResult.NVRTC_ERROR_COMPILATION:
            raise CompileError(log, ptx)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise MachineError(f"NVRTC failed with {status.name}: {log[:400]} {_REINSTALL}")
        return Binary(cubin=fetch("CUBIN"), ptx=ptx, log=log, entries=_entries(ptx, log))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cache_path(source: str, architecture: Architecture) -> Path:
    """Where the binary of this source is kept. The folder may be deleted at any time."""
    # The CUDA headers are released with NVRTC, and the others are pinned, so no folder is in the key.
    key = "\0".join([source, compiler_version(), *_options(architecture)])
    return home() / "cache" / "binaries-1" / f"{hashlib.sha256(key.encode()).hexdigest()}.json"


def compile_cached(
    source: str, architecture: Architecture, compiler: Callable[[str, Architecture], Binary] = compile_source
) -> Binary:
    """What `compiler` gives, remembered on disk."""
    path = cache_path(source, architecture)
    try:
        return Binary.model_validate_json(path.read_bytes())
    except (FileNotFoundError, ValidationError):
        binary = compiler(source, architecture)
    write_atomically(path, binary.model_dump_json().encode(), durable=False)
    return binary


def _entries(ptx: str, log: str) -> dict[str, Entry]:
    reports = dict(
        re.findall(r"Compiling entry function '([^']+)'(.*?Used \d+ registers[^\n]*)", log, re.DOTALL)
    )

    def figure(name: str, unit: str) -> int:
        found = re.search(rf"(\d+) {unit}", reports.get(name, ""))
        return int(found[1]) if found else 0

    return {
        name: Entry(
            parameters=tuple(
                Parameter(type=kind + bits, size=int(bits) // 8 * int(count or 1))
                for kind, bits, count in re.findall(
                    r"\.([busf])(8|16|32|64)\b[^,\[]*(?:\[(\d+)\])?", declarations
                )
            ),
            registers=figure(name, "registers"),
            spill_bytes=figure(name, "bytes spill stores"),
            stack_bytes=figure(name, "bytes stack frame"),
            static_shared_memory=figure(name, "bytes smem"),
        )
        for name, declarations in re.findall(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)", ptx)
    }
