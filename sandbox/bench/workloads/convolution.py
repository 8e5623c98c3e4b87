"""Causal depthwise convolutions. `torch.compile` does best with shifted sums, and eager with `conv1d`."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import conv1d, linear, pad, silu

from vibegemm.kernels import ops
from vibegemm.kernels.specs import Spec
from vibegemm.sandbox.bench.workload import Row, Workload, random_inputs


def _shifted_sum(x: Tensor, w: Tensor) -> Tensor:
    """Of x `[sequences, width - 1 + tokens, channels]`."""
    tokens = x.shape[1] - w.shape[1] + 1
    terms = [x[:, j : j + tokens] * w[:, j] for j in range(w.shape[1])]
    return sum(terms[1:], terms[0])


def _forward(x: Tensor, w: Tensor) -> Tensor:
    return _shifted_sum(x.mT, w).contiguous()


def _library_forward(x: Tensor, w: Tensor) -> Tensor:
    return conv1d(x, w[:, None], groups=len(w)).mT.contiguous()


def _backward(d_out: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    tokens, width = d_out.shape[1], w.shape[1]
    d_x = _shifted_sum(pad(d_out, (0, 0, width - 1, width - 1)), w.flip(1)).mT.contiguous()
    return d_x, torch.stack([(d_out.mT * x[..., j : j + tokens]).sum((0, 2)) for j in range(width)], 1)


def _library_backward(d_out: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    d_x, d_w, _ = torch.ops.aten.convolution_backward(
        d_out.mT, x, w[:, None], None, [1], [0], [1], False, [0], len(w), [True, True, False]
    )
    return d_x, d_w[:, 0]


def _fused(a: Tensor, b: Tensor, w: Tensor) -> Tensor:
    return silu(_shifted_sum(pad(linear(a, b), (0, 0, w.shape[1] - 1, 0)), w))


def _library_fused(a: Tensor, b: Tensor, w: Tensor) -> Tensor:
    convolved = conv1d(linear(a, b).mT, w[:, None], padding=w.shape[1] - 1, groups=len(w))
    return silu(convolved[..., : a.shape[1]]).mT.contiguous()


def _without_state(spec: Spec, dimensions: Mapping[str, int]) -> list[Tensor]:
    """Carrying a state would cost the baselines a concatenation, and ours next to nothing."""
    return random_inputs(spec, dimensions)[:3]


WORKLOADS = (
    Workload(
        "gemm_conv_silu",
        (Row("4096x8192x2048", 1.25),),
        ops.gemm_conv_silu,
        _fused,
        _library_fused,
        inputs=_without_state,
    ),
    Workload(
        "ssm_conv_forward",
        (Row("s2 c8192 t2048", 1.15), Row("s32 c8192 t1", 1.4)),
        ops.ssm_conv_forward,
        _forward,
        _library_forward,
    ),
    Workload(
        "ssm_conv_backward",
        (Row("s2 c8192 t2048", 1.7),),
        ops.ssm_conv_backward,
        _backward,
        _library_backward,
    ),
)
