"""cuBLAS as the baseline, called as PyTorch calls it. Nothing that the product ships uses it."""

import ctypes
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from vibegemm.kernels.errors import MachineError
from vibegemm.kernels.expressions import evaluate
from vibegemm.kernels.specs import Spec, Step
from vibegemm.sandbox.devices.gpu import Card, this_gpu
from vibegemm.sandbox.reports import Shape

_TYPES = {"fp32": 0, "fp16": 2, "bf16": 14}
_COMPUTE_32F = 68
_DEFAULT_ALGORITHM = -1
_NO_REDUCED_PRECISION_REDUCTION = 16
_WORKSPACE_BYTES = 32 * 2**20


def library_steps(spec: Spec) -> list[Step]:
    """The spec's products, if cuBLAS can compute every one from the inputs as they are stored."""
    steps = [step for step in spec.steps if step.operation.extents or step.operation.flops]

    def fits(step: Step) -> bool:
        if step.operation.name != "gemm" or not set(step.names) <= set(spec.inputs):
            return False
        a, b = (spec.tensors[name] for name in step.names)
        return a.dtype in _TYPES and (a.layout == "row" or len(a.shape) == len(b.shape))

    return steps if all(map(fits, steps)) else []


def writes_output(spec: Spec) -> bool:
    """Whether cuBLAS computes the spec itself. Otherwise it stores bare products, in the operands' dtype."""
    if not (spec.has_core and spec.core.is_plain and library_steps(spec)):
        return False
    output = spec.tensors[spec.core.output]
    return output.dtype in (spec.core.dtype, "fp32") and (output.layout == "row" or len(output.shape) == 2)


class Cublas:
    def __init__(self, card: Card, *, fp32_reduction: bool = False) -> None:
        """By default cuBLAS may add up a split K in 16 bits, which the judge would not accept of a kernel."""
        from cuda.pathfinder import load_nvidia_dynamic_lib

        try:
            self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        except (RuntimeError, OSError) as error:
            raise MachineError(
                f"cuBLAS cannot be loaded ({str(error)[:200]}). Reinstall VibeGEMM."
            ) from error
        self._handle = ctypes.c_void_p()
        self._workspace = card.xp.cuda.Memory(_WORKSPACE_BYTES)
        self._one, self._zero = ctypes.c_float(1), ctypes.c_float(0)
        self._call("cublasCreate_v2", ctypes.byref(self._handle))
        self._call("cublasSetStream_v2", self._handle, ctypes.c_void_p(card.stream))
        workspace = ctypes.c_void_p(self._workspace.ptr), ctypes.c_size_t(_WORKSPACE_BYTES)
        self._call("cublasSetWorkspace_v2", self._handle, *workspace)
        self._call("cublasSetMathMode", self._handle, _NO_REDUCED_PRECISION_REDUCTION * fp32_reduction)

    def product(self, spec: Spec, step: Step, shape: Shape) -> Callable[[Mapping[str, int]], None]:
        """A function that enqueues one product, given the addresses of its operands and its result."""
        assert step.operation.extents is not None
        extents = step.operation.extents(step.operand_types(spec.values), step.attributes)
        batch, m, n, k = (evaluate(size, shape) for size in extents)
        output = spec.tensors[step.output] if writes_output(spec) else None
        # cuBLAS is column-major, so a row-major D is its transpose: B comes first.
        operands = [(step.names[1], n), (step.names[0], m)]
        if output is not None and output.layout == "column":
            operands.reverse()
        (first, rows), (second, columns) = operands
        dtype = spec.tensors[first].dtype

        first_k_major, second_k_major = (spec.tensors[name].layout == "row" for name in (first, second))

        def enqueue(addresses: Mapping[str, int]) -> None:
            def matrix(name: str, stored_as: str, leading: int, elements: int) -> list[Any]:
                described = [ctypes.c_void_p(addresses[name]), _TYPES[stored_as], leading]
                return [*described, ctypes.c_longlong(elements)] if batch > 1 else described

            self._call(
                "cublasGemmStridedBatchedEx" if batch > 1 else "cublasGemmEx",
                self._handle,
                *(int(first_k_major), int(not second_k_major), rows, columns, k),
                ctypes.byref(self._one),
                *matrix(first, dtype, k if first_k_major else rows, rows * k),
                *matrix(second, dtype, k if second_k_major else columns, columns * k),
                ctypes.byref(self._zero),
                *matrix(step.output, output.dtype if output else dtype, rows, rows * columns),
                *([batch] if batch > 1 else []),
                *(_COMPUTE_32F, _DEFAULT_ALGORITHM),
            )

        return enqueue

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise MachineError(f"{function} failed with status {status}.")


@cache
def cublas() -> Cublas:
    return Cublas(this_gpu())
