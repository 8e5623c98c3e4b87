"""Launching a plan on the GPU whose context is current."""

import ctypes
import threading
from collections.abc import Mapping
from typing import Any

from vibegemm.kernels.candidate.plan import Launch, Plan, Pointer, Scalar, TensorMap
from vibegemm.kernels.runtime.arguments import TENSOR_MAP_BYTES, pack_number
from vibegemm.kernels.runtime.compiler import Binary
from vibegemm.kernels.runtime.driver import api, checked


class Module:
    """A binary loaded into the current context, where it stays until `unload`."""

    def __init__(self, binary: Binary) -> None:
        self.binary = binary
        self._handle = checked(api().cuModuleLoadData(binary.cubin))
        self._shared_memory: dict[str, int] = {}

    def function(self, name: str, shared_memory: int = 0) -> Any:
        """A kernel, allowed to use at least this much dynamic shared memory."""
        driver = api()
        function = checked(driver.cuModuleGetFunction(self._handle, name.encode()))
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
                kernel.launch(addresses, stream, scalars or {})


class _Kernel:
    """One launch, with a slot of host memory for each parameter."""

    def __init__(self, module: Module, launch: Launch) -> None:
        self._function = module.function(launch.name, launch.shared_memory)
        self._config = _launch_config(launch)
        self._parameters = module.binary.entries[launch.name].parameters
        self._arguments = launch.arguments
        count = len(launch.arguments)
        self._memory = ctypes.create_string_buffer((count + 1) * TENSOR_MAP_BYTES)
        first = ctypes.addressof(self._memory) + -ctypes.addressof(self._memory) % TENSOR_MAP_BYTES
        self._slots = [first + index * TENSOR_MAP_BYTES for index in range(count)]
        self._table = (ctypes.c_void_p * count)(*self._slots)

    def launch(self, addresses: Mapping[str, int], stream: int, scalars: Mapping[str, float]) -> None:
        driver = api()
        for argument, parameter, slot in zip(self._arguments, self._parameters, self._slots, strict=True):
            match argument:
                case TensorMap():
                    encoded = _encode(argument, addresses[argument.buffer])
                    ctypes.memmove(slot, encoded.getPtr(), TENSOR_MAP_BYTES)
                case Pointer(buffer):
                    ctypes.c_uint64.from_address(slot).value = addresses[buffer]
                case Scalar(name):
                    ctypes.memmove(slot, pack_number(scalars[name], parameter), parameter.size)
                case _:
                    ctypes.memmove(slot, pack_number(argument, parameter), parameter.size)
        self._config.hStream = driver.CUstream(stream)
        checked(driver.cuLaunchKernelEx(self._config, self._function, ctypes.addressof(self._table), 0))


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
            driver.CUtensorMapDataType[f"CU_TENSOR_MAP_DATA_TYPE_{tensor_map.dtype.tensor_map}"],
            len(tensor_map.shape),
            address + tensor_map.offset,
            [driver.cuuint64_t(size) for size in tensor_map.shape],
            [driver.cuuint64_t(stride) for stride in tensor_map.strides or (0,)],
            [driver.cuuint32_t(side) for side in tensor_map.box],
            [driver.cuuint32_t(1) for _ in tensor_map.box],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle[f"CU_TENSOR_MAP_SWIZZLE_{f'{swizzle}B' if swizzle else 'NONE'}"],
            driver.CUtensorMapL2promotion[
                f"CU_TENSOR_MAP_L2_PROMOTION_{f'L2_{promotion}B' if promotion else 'NONE'}"
            ],
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
