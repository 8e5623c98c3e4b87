"""The CUDA driver, with its status codes turned into exceptions."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from vibegemm.kernels.errors import MachineError, VibeGemmError


class CudaError(VibeGemmError):
    """A driver call failed. `name` is the status, such as `CUDA_ERROR_ILLEGAL_ADDRESS`."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name


@dataclass(frozen=True)
class Gpu:
    name: str
    uuid: str
    capability: tuple[int, int]
    sms: int


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned beside its status."""
    status, *values = result
    if status:
        raise CudaError(status.name)
    return values[0] if len(values) == 1 else values


@cache
def api() -> Any:
    """The initialised `cuda.bindings.driver`. Raises `MachineError` where there is no usable GPU."""
    try:
        from cuda.bindings import driver

        checked(driver.cuInit(0))
    except (ImportError, RuntimeError, CudaError) as error:
        reason = (
            str(error).splitlines()[0][:120] if isinstance(error, CudaError) else "no driver can be loaded"
        )
        raise MachineError(
            f"No usable NVIDIA GPU ({reason}). `vibegemm doctor` says what is missing."
        ) from error
    version = checked(driver.cuDriverGetVersion())
    if version < 13000:
        raise MachineError(
            f"The NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, "
            "and VibeGEMM needs 13.0. Install driver 580 or later."
        )
    return driver


def attribute(index: int, name: str) -> int:
    """One of a device's `CU_DEVICE_ATTRIBUTE_` values."""
    driver = api()
    key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(driver.cuDeviceGetAttribute(key, checked(driver.cuDeviceGet(index)))))


@cache
def describe(index: int) -> Gpu:
    driver = api()
    device = checked(driver.cuDeviceGet(index))
    return Gpu(
        name=checked(driver.cuDeviceGetName(128, device)).split(b"\0")[0].decode(),
        uuid=bytes(checked(driver.cuDeviceGetUuid(device)).bytes).hex(),
        capability=(
            attribute(index, "COMPUTE_CAPABILITY_MAJOR"),
            attribute(index, "COMPUTE_CAPABILITY_MINOR"),
        ),
        sms=attribute(index, "MULTIPROCESSOR_COUNT"),
    )


def gpus() -> list[Gpu]:
    """The GPUs that this process can use, by their index."""
    try:
        return [describe(index) for index in range(checked(api().cuDeviceGetCount()))]
    except MachineError:
        return []
