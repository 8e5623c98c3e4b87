"""One GPU as the ops use it: its context, its loaded kernels, and the memory that launches borrow."""

import ctypes
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Protocol

import torch
from torch._C._dynamo import guards

from vibegemm.kernels.architectures import ARCHITECTURES, Architecture, native_architecture
from vibegemm.kernels.candidate.plan import Workspace
from vibegemm.kernels.errors import InputError, MachineError
from vibegemm.kernels.expressions import cdiv
from vibegemm.kernels.registry.kernel import Kernel, Request
from vibegemm.kernels.runtime.arguments import check_launch
from vibegemm.kernels.runtime.compiler import compile_cached
from vibegemm.kernels.runtime.driver import Gpu, api, checked, describe
from vibegemm.kernels.runtime.launch import Launcher, Module, failure, library

type Enqueue = Callable[[dict[str, int], Mapping[str, float]], None]
"""Launches on the current stream, given the tensors' addresses and the scalars, by name."""

_WORKSPACE_ALIGNMENT = 512
_LARGEST_KEPT_FOR_A_GRAPH = 2**20


class Device(Protocol):
    gpu: Gpu
    architecture: Architecture

    def is_current(self) -> bool:
        """Whether this thread may call `empty` and an `Enqueue` as it is."""

    def within(self, work: Callable[[], Sequence[torch.Tensor]]) -> Sequence[torch.Tensor]:
        """Make it current for this work."""

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, /) -> torch.Tensor:
        """A new tensor."""

    def prepare(self, request: Request, kernel: Kernel) -> Enqueue:
        """Compile and load the kernel if it is new, and work out its launches."""


@cache
def device_at(place: torch.device) -> Device:
    if place.type != "cuda":
        raise InputError(
            f"The ops run on NVIDIA GPUs, and the tensors are on {place}. Move them with .cuda()."
        )
    return CudaDevice(place.index)


class _ThreadState(threading.local):
    has_context = False
    """A new thread has none, though PyTorch already names a current device for it."""


class CudaDevice:
    def __init__(self, index: int) -> None:
        self.gpu = describe(index)
        architecture = native_architecture(self.gpu.capability)
        if architecture is None:
            raise MachineError(
                f"{self.gpu.name} is none of {', '.join(ARCHITECTURES)}, so it has no kernels."
            )
        self.architecture = architecture
        # What Inductor's own code allocates with, in half the time of torch.empty.
        self.empty = guards._empty_strided_cuda  # type: ignore[attr-defined]
        self._index = index
        self._context = checked(api().cuDevicePrimaryCtxRetain(checked(api().cuDeviceGet(index))))
        self._thread = _ThreadState()
        self._modules: dict[str, Module] = {}
        self._zeroed: dict[tuple[int, int, int], tuple[int, int]] = {}

    def is_current(self) -> bool:
        return self._thread.has_context and torch._C._cuda_getDevice() == self._index

    def within(self, work: Callable[[], Sequence[torch.Tensor]]) -> Sequence[torch.Tensor]:
        with self._current():
            return work()

    @contextmanager
    def _current(self) -> Iterator[None]:
        with torch.cuda.device(self._index):
            checked(api().cuCtxSetCurrent(self._context))
            self._thread.has_context = True
            yield

    def prepare(self, request: Request, kernel: Kernel) -> Enqueue:
        plan = kernel.plan(request)
        with self._current():
            if kernel.source not in self._modules:
                # Never unloaded, since a captured graph may hold its kernels.
                self._modules[kernel.source] = Module(compile_cached(kernel.source, self.architecture))
            module = self._modules[kernel.source]
            for each in plan.launches:
                check_launch(module.binary, each, self.architecture)
            launch = Launcher(module, plan)
        scratch_offsets, scratch_size = _packed([each for each in plan.workspaces if not each.zeroed])
        zeroed_offsets, zeroed_size = _packed([each for each in plan.workspaces if each.zeroed])
        index, current_stream = self._index, torch._C._cuda_getCurrentRawStream

        def enqueue(addresses: dict[str, int], scalars: Mapping[str, float]) -> None:
            stream = current_stream(index)
            # PyTorch's allocator knows about streams and graphs, so scratch memory is borrowed from it.
            if scratch_offsets:
                scratch = self.empty((scratch_size,), (1,), torch.uint8)
                _place(addresses, scratch.data_ptr(), scratch_offsets)
            if zeroed_offsets:
                capture = _capture_id(stream) if torch._C._cuda_isCurrentStreamCapturing() else -1
                if capture >= 0 and zeroed_size > _LARGEST_KEPT_FOR_A_GRAPH:
                    zeros = self.empty((zeroed_size,), (1,), torch.uint8).zero_()
                    _place(addresses, zeros.data_ptr(), zeroed_offsets)
                else:
                    _place(addresses, self._kept_zeros(stream, capture, zeroed_size), zeroed_offsets)
            launch(addresses, stream, scalars)

        return enqueue

    def _kept_zeros(self, stream: int, capture: int, size: int) -> int:
        """The address of zeros that no launch which can run beside this one is using.

        Kernels leave such memory zeroed, so it is cleared only once. Each captured graph has its own, because
        graphs of one stream may be replayed on several. None is freed: a graph may hold an outgrown one.
        """
        user = threading.get_ident(), stream, capture
        address, capacity = self._zeroed.get(user, (0, -1))
        if capacity < size:
            capacity = max(size, 2 * capacity, _WORKSPACE_ALIGNMENT)
            address = _allocate_zeros(capacity)
            self._zeroed[user] = address, capacity
        return address


def _packed(workspaces: Sequence[Workspace]) -> tuple[list[tuple[str, int]], int]:
    """Each workspace's offset in one allocation, and the size of that."""
    offsets, size = [], 0
    for workspace in workspaces:
        offsets.append((workspace.name, size))
        size += cdiv(workspace.bytes, _WORKSPACE_ALIGNMENT) * _WORKSPACE_ALIGNMENT
    return offsets, size


def _place(addresses: dict[str, int], base: int, offsets: Sequence[tuple[str, int]]) -> None:
    for name, offset in offsets:
        addresses[name] = base + offset


def _capture_id(stream: int) -> int:
    state, capture = ctypes.c_int(), ctypes.c_uint64()
    if status := library().cuStreamGetCaptureInfo_v3(
        ctypes.c_void_p(stream), ctypes.byref(state), ctypes.byref(capture), None, None, None, None
    ):
        raise failure(status)
    return capture.value


def _allocate_zeros(size: int) -> int:
    """From the driver and on a stream of its own, so that a capture in progress records nothing of it."""
    driver = api()
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = checked(driver.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        address = checked(driver.cuMemAlloc(size))
        stream = checked(driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        checked(driver.cuMemsetD8Async(address, 0, size, stream))
        checked(driver.cuStreamSynchronize(stream))
        checked(driver.cuStreamDestroy(stream))
    finally:
        checked(driver.cuThreadExchangeStreamCaptureMode(mode))
    return int(address)
