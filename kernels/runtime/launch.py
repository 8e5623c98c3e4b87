"""Launching a plan on the GPU whose context is current.

A launch is on the path of every op call, so each kernel's parameters are laid out once, and a call rewrites
only those that changed. The two driver functions that it needs are called through ctypes on that memory.
"""

import ctypes
import threading
from collections.abc import Mapping
from functools import cache
from typing import Any

from vibegemm.kernels.candidate.plan import Launch, Plan, Pointer, Scalar, TensorMap
from vibegemm.kernels.runtime.arguments import TENSOR_MAP_BYTES, pack_number
from vibegemm.kernels.runtime.compiler import Binary
from vibegemm.kernels.runtime.driver import CudaError, api, checked

_NO_SCALARS: Mapping[str, float] = {}


@cache
def library() -> ctypes.CDLL:
    """The initialised driver, with no wrapper around its functions."""
    api()
    return ctypes.CDLL("libcuda.so.1")


def failure(status: int) -> CudaError:
    """The error for a status that a function of `library` returned."""
    return CudaError(api().CUresult(status).name)


class Module:
    """A binary loaded into the current context, where it stays until `unload`."""

    def __init__(self, binary: Binary) -> None:
        self.binary = binary
        self._handle = checked(api().cuModuleLoadData(binary.cubin))
        self._shared_memory: dict[str, int] = {}
        self._lock = threading.Lock()

    def function(self, name: str, shared_memory: int = 0) -> Any:
        """A kernel, allowed to use at least this much dynamic shared memory."""
        driver = api()
        function = checked(driver.cuModuleGetFunction(self._handle, name.encode()))
        with self._lock:
            if shared_memory > self._shared_memory.get(name, 0):
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                checked(driver.cuFuncSetAttribute(function, limit, shared_memory))
                self._shared_memory[name] = shared_memory
        return function

    def unload(self) -> None:
        checked(api().cuModuleUnload(self._handle))


class Launcher:
    """A plan made ready to launch many times. Its launches must have passed `check_launch`."""

    def __init__(self, module: Module, plan: Plan) -> None:
        self._kernels = [_Kernel(module, launch) for launch in plan.launches]
        self._lock = threading.Lock()

    def __call__(
        self, addresses: Mapping[str, int], stream: int, scalars: Mapping[str, float] | None = None
    ) -> None:
        """Enqueue the kernels. `addresses` has every tensor and workspace, by name."""
        with self._lock:
            for kernel in self._kernels:
                kernel.launch(addresses, stream, scalars or _NO_SCALARS)


class _Kernel:
    """One launch, with a slot of host memory for each parameter. The driver copies them as it enqueues."""

    def __init__(self, module: Module, launch: Launch) -> None:
        count = len(launch.arguments)
        self._memory = ctypes.create_string_buffer((count + 1) * TENSOR_MAP_BYTES)
        first = ctypes.addressof(self._memory) + -ctypes.addressof(self._memory) % TENSOR_MAP_BYTES
        slots = [first + index * TENSOR_MAP_BYTES for index in range(count)]
        self._pointers: list[tuple[str, ctypes.c_uint64]] = []
        self._scalars: list[tuple[str, ctypes.c_float | ctypes.c_double]] = []
        self._maps: list[_Map] = []
        parameters = module.binary.entries[launch.name].parameters
        for argument, parameter, slot in zip(launch.arguments, parameters, slots, strict=True):
            match argument:
                case TensorMap():
                    self._maps.append(_Map(argument, slot))
                case Pointer(buffer):
                    self._pointers.append((buffer, ctypes.c_uint64.from_address(slot)))
                case Scalar(name) if parameter.size == 4:
                    self._scalars.append((name, ctypes.c_float.from_address(slot)))
                case Scalar(name):
                    self._scalars.append((name, ctypes.c_double.from_address(slot)))
                case _:
                    ctypes.memmove(slot, pack_number(argument, parameter), parameter.size)
        self._config = _launch_config(launch)
        self._stream = ctypes.c_uint64.from_address(self._config.hStream.getPtr())
        self._enqueue = library().cuLaunchKernelEx
        self._arguments = (
            ctypes.c_void_p(self._config.getPtr()),
            ctypes.c_void_p(int(module.function(launch.name, launch.shared_memory))),
            (ctypes.c_void_p * count)(*slots),
            None,
        )

    def launch(self, addresses: Mapping[str, int], stream: int, scalars: Mapping[str, float]) -> None:
        for tensor_map in self._maps:
            if addresses[tensor_map.buffer] != tensor_map.address:
                tensor_map.move(addresses[tensor_map.buffer])
        for name, pointer in self._pointers:
            pointer.value = addresses[name]
        for name, scalar in self._scalars:
            scalar.value = scalars[name]
        self._stream.value = int(stream)
        if status := self._enqueue(*self._arguments):
            raise failure(status)


class _Map:
    """A tensor map in its slot: encoded at the first launch, and after that only given new addresses."""

    def __init__(self, described: TensorMap, slot: int) -> None:
        self.buffer = described.buffer
        self.address: int | None = None
        self._described = described
        self._slot = ctypes.c_void_p(slot)
        self._base = ctypes.c_void_p()
        self._replace = library().cuTensorMapReplaceAddress

    def move(self, address: int) -> None:
        if self.address is None:
            encoded = _encode(self._described, address)
            ctypes.memmove(self._slot, encoded.getPtr(), TENSOR_MAP_BYTES)
        else:
            self._base.value = address + self._described.offset
            if status := self._replace(self._slot, self._base):
                raise failure(status)
        self.address = address


def _launch_config(launch: Launch) -> Any:
    driver = api()
    attributes = []
    if launch.cluster != (1, 1, 1):
        cluster = driver.CUlaunchAttribute()
        cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = launch.cluster
        attributes.append(cluster)
    if launch.dependent_launch:
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        attributes.append(early)
    if launch.cooperative:
        together = driver.CUlaunchAttribute()
        together.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        together.value.cooperative = 1
        attributes.append(together)
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
    config.sharedMemBytes = launch.shared_memory
    config.attrs = attributes
    config.numAttrs = len(attributes)
    return config


def _encode(tensor_map: TensorMap, address: int) -> Any:
    driver = api()
    swizzle, promotion = tensor_map.swizzle, tensor_map.l2_promotion
    return checked(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{tensor_map.dtype.tensor_map}"),
            len(tensor_map.shape),
            address + tensor_map.offset,
            [driver.cuuint64_t(size) for size in tensor_map.shape],
            [driver.cuuint64_t(stride) for stride in tensor_map.strides or (0,)],
            [driver.cuuint32_t(side) for side in tensor_map.box],
            [driver.cuuint32_t(1) for _ in tensor_map.box],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(
                driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{swizzle}B' if swizzle else 'NONE'}"
            ),
            getattr(
                driver.CUtensorMapL2promotion,
                f"CU_TENSOR_MAP_L2_PROMOTION_{f'L2_{promotion}B' if promotion else 'NONE'}",
            ),
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
