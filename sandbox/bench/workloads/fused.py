"""GEMMs with fused epilogues."""

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, rms_norm, silu

from vibegemm.kernels import ops
from vibegemm.sandbox.bench.workload import Row, Workload


def _bias_gelu(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    return gelu(linear(a, b, bias), approximate="tanh")


def _cublaslt_bias_gelu(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    return torch._addmm_activation(bias, a, b.T, use_gelu=True)


def _rmsnorm(a: Tensor, b: Tensor, gamma: Tensor) -> Tensor:
    return rms_norm(linear(a, b), gamma.shape, gamma, 1e-6)


def _swiglu(a: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return silu(linear(a, gate)) * linear(a, up)


def _permute_rope(a: Tensor, b: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = torch.unflatten(linear(a, b), -1, (-1, 128)).transpose(1, 2).chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1).contiguous()


WORKLOADS = (
    Workload(
        "bias_gelu",
        (Row("16384x3072x768", 1.15), Row("4096x16384x4096", 1.02), Row("16x16384x4096", 1.03)),
        ops.bias_gelu,
        _bias_gelu,
        _cublaslt_bias_gelu,
    ),
    Workload(
        "rmsnorm",
        (Row("16384x1024x1024", 1.3), Row("4096x4096x4096", 1.08), Row("16x4096x4096", 1.2)),
        ops.rmsnorm,
        _rmsnorm,
    ),
    Workload(
        "swiglu",
        (Row("4096x14336x4096", 1.08), Row("8192x3072x1024", 1.3), Row("16x14336x4096", 1.04)),
        ops.swiglu,
        _swiglu,
    ),
    Workload(
        "permute_rope",
        (Row("b2 s4096 h32 k4096", 1.05), Row("b8 s2048 h16 k1024", 1.35), Row("b16 s1 h32 k4096", 1.2)),
        ops.permute_rope,
        _permute_rope,
    ),
)
