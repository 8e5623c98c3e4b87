"""Runs the ops on CPU tensors through the interpreter, so that one test serves with a GPU and without."""

import ctypes

import numpy as np
import pytest
import torch

from vibegemm.kernels.architectures import ARCHITECTURES
from vibegemm.kernels.ops import calls
from vibegemm.kernels.runtime.arguments import check_launch
from vibegemm.kernels.runtime.compiler import compile_cached
from vibegemm.kernels.runtime.driver import Gpu

PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class InterpretedDevice:
    gpu = Gpu("Interpreted", "0", (9, 0), sms=4)
    architecture = ARCHITECTURES["sm90a"]

    def is_current(self):
        return True

    def empty(self, shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype)

    def prepare(self, request, kernel):
        from vibegemm.sandbox.interpreter import execute

        plan, binary = kernel.plan(request), compile_cached(kernel.source, self.architecture)
        for launch in plan.launches:
            check_launch(binary, launch, self.architecture)

        def enqueue(addresses, scalars):
            buffers = {name: _memory(addresses[name], view) for name, view in request.views.items()}
            for each in plan.workspaces:
                buffers[each.name] = np.full(each.bytes, 0 if each.zeroed else 0xFF, np.uint8)
            execute(binary, plan, buffers, scalars, sms=self.gpu.sms, deadline=None)

        return enqueue


def _memory(address, view):
    last = sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
    return np.ctypeslib.as_array(
        (ctypes.c_uint8 * (all(view.shape) * (last + 1) * view.dtype.size)).from_address(address)
    )


@pytest.fixture(params=PLACES)
def place(request, monkeypatch):
    """Where a test's tensors go."""
    torch.manual_seed(0)
    if request.param == "cpu":
        monkeypatch.setattr(calls, "device_at", lambda _: InterpretedDevice())
    return request.param


def normal(place, *shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=place).to(dtype)


def assert_gemm(result, a, b, c=None, alpha=1.0, beta=1.0):
    """Each element is the exact one rounded once, give or take what FP32 sums lose."""
    exact, size = alpha * (a.double() @ b.double().mT), abs(alpha) * (a.double().abs() @ b.double().abs().mT)
    if c is not None:
        exact, size = exact + beta * c.double(), size + (beta * c.double()).abs()
    assert (result.shape, result.dtype) == (exact.shape, a.dtype)
    bound = torch.finfo(result.dtype).eps / 2 * exact.abs() + 2**-19 * size + 2**-24
    wrong = ~((result.double() - exact).abs() <= bound)
    assert not wrong.any(), f"{int(wrong.sum())} wrong elements, the first at {wrong.nonzero()[0].tolist()}"
