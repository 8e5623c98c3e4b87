"""Matching a launch's arguments with the parameters that the compiled kernel declares."""

import struct

from vibegemm.kernels.architectures import Architecture
from vibegemm.kernels.candidate.plan import Argument, Launch, LaunchError, Pointer, Scalar, TensorMap
from vibegemm.kernels.runtime.compiler import Binary, Parameter

TENSOR_MAP_BYTES = 128
_FLOAT_FORMATS = {"f32": "<f", "f64": "<d"}


def check_launch(binary: Binary, launch: Launch, architecture: Architecture) -> None:
    """Raise `LaunchError` unless the binary has this kernel, and it can take these arguments."""
    entry = binary.entries.get(launch.name)
    if entry is None:
        found = ", ".join(list(binary.entries)[:8]) or "no kernel"
        raise LaunchError(
            f'There is no extern "C" __global__ function {launch.name}. The source defines {found}.'
        )
    if len(entry.parameters) != len(launch.arguments):
        raise LaunchError(
            f"{launch.name} takes {len(entry.parameters)} parameters, and args lists {len(launch.arguments)}."
        )
    for position, (argument, parameter) in enumerate(zip(launch.arguments, entry.parameters, strict=True), 1):
        if fault := _mismatch(argument, parameter):
            raise LaunchError(f"{launch.name}: parameter {position} ({parameter.size} bytes) {fault}.")
    shared = launch.shared_memory + entry.static_shared_memory
    if shared > architecture.shared_memory:
        raise LaunchError(
            f"{launch.name} uses {shared} bytes of shared memory; "
            f"the limit on {architecture.name} is {architecture.shared_memory}."
        )


def _mismatch(argument: Argument, parameter: Parameter) -> str | None:
    is_float = parameter.type in _FLOAT_FORMATS
    match argument:
        case TensorMap() if parameter.size != TENSOR_MAP_BYTES:
            return "is given a tensor map, so it must be a const __grid_constant__ structure of 128 bytes"
        case Pointer(buffer) if parameter.size != 8 or is_float:
            return f"is given the address of {buffer}, so it must be a pointer"
        case Scalar() | float() if not is_float:
            return "is given a real number, so it must be a float"
        case int() if parameter.size > 8:
            return f"is a structure, and is given the number {argument}"
        case int() if not -(2 ** (8 * parameter.size - 1)) <= argument < 2 ** (8 * parameter.size - 1):
            return f"cannot hold {argument}"
    return None


def pack_number(value: float, parameter: Parameter) -> bytes:
    """A number as the bytes of the parameter that receives it."""
    if parameter.type in _FLOAT_FORMATS:
        return struct.pack(_FLOAT_FORMATS[parameter.type], value)
    return int(value).to_bytes(parameter.size, "little", signed=True)
