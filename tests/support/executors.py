"""Running a source on given arrays, in the interpreter or on the GPU, with no judge in between."""

import time
from dataclasses import dataclass, field

import numpy as np

from vibegemm.kernels.architectures import ARCHITECTURES
from vibegemm.kernels.candidate.header import parse_header
from vibegemm.kernels.candidate.plan import View, resolve, scope
from vibegemm.kernels.dtypes import DTYPES
from vibegemm.kernels.runtime.arguments import check_launch
from vibegemm.kernels.runtime.compiler import compile_cached
from vibegemm.sandbox.interpreter import Trace, execute

_DTYPES = {dtype.numpy: dtype for dtype in DTYPES.values()}


@dataclass
class Job:
    """A source with a launch header, and the tensors that the header names. They are never changed."""

    source: str
    tensors: dict[str, np.ndarray]
    dimensions: dict[str, int] = field(default_factory=dict)
    scalars: dict[str, float] = field(default_factory=dict)
    architecture: str = "sm90a"
    sms: int = 4
    printed: str = ""
    trace: Trace = field(default_factory=Trace)

    def interpret(self, seconds=120):
        """The tensors after a run on the CPU."""
        binary, plan, buffers = self._prepare()
        deadline = time.monotonic() + seconds
        self.trace = Trace()
        self.printed = execute(
            binary, plan, buffers, self.scalars, sms=self.sms, deadline=deadline, trace=self.trace
        )
        return self._tensors(buffers)

    def launch(self):
        """The tensors after a run on the GPU."""
        import cupy

        from vibegemm.kernels.runtime.launch import Launcher, Module

        binary, plan, buffers = self._prepare()
        resident = {name: cupy.asarray(data) for name, data in buffers.items()}
        addresses = {name: data.data.ptr for name, data in resident.items()}
        Launcher(Module(binary), plan)(addresses, 0, self.scalars)
        return self._tensors({name: data.get() for name, data in resident.items()})

    def _prepare(self):
        architecture, header = ARCHITECTURES[self.architecture], parse_header(self.source)
        binary = compile_cached(self.source, architecture)
        views = {
            name: View.contiguous(_DTYPES.get(each.dtype, DTYPES["uint8"]), each.shape)
            for name, each in self.tensors.items()
        }
        plan = resolve(header, scope(header, self.dimensions, views, self.sms), views, list(self.scalars))
        for launch in plan.launches:
            check_launch(binary, launch, architecture)
        buffers = {name: each.flatten().view(np.uint8) for name, each in self.tensors.items()}
        buffers |= {
            each.name: np.full(each.bytes, 0 if each.zeroed else 0xFF, np.uint8) for each in plan.workspaces
        }
        return binary, plan, buffers

    def _tensors(self, buffers):
        return {
            name: buffers[name].view(each.dtype).reshape(each.shape) for name, each in self.tensors.items()
        }
