"""More variants, at shapes that nothing was tuned on. They have no targets."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, linear

from vibegemm.kernels import ops
from vibegemm.kernels.specs import Spec
from vibegemm.sandbox.bench.workload import Row, Workload, random_inputs


def _bias_residual(a: Tensor, b: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    return linear(a, b, bias) + residual


def _residual_layernorm(
    a: Tensor, b: Tensor, bias: Tensor, residual: Tensor, gamma: Tensor, beta: Tensor
) -> Tensor:
    return layer_norm(linear(a, b, bias) + residual, gamma.shape, gamma, beta)


def _bias_softmax(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    return linear(a, b, bias).softmax(-1)


def _classifier_inputs(spec: Spec, dimensions: Mapping[str, int]) -> list[Tensor]:
    """Logits of a usual size. PyTorch rounds them to 16 bits, which softmax would magnify in large ones."""
    a, b, bias = random_inputs(spec, dimensions)
    return [a, b * b.shape[-1] ** -0.5, bias]


def _geglu(a: Tensor, b: Tensor) -> Tensor:
    gate, up = linear(a, b).chunk(2, -1)
    return gelu(gate, approximate="tanh") * up


def _relu_squared(a: Tensor, b: Tensor) -> Tensor:
    return linear(a, b).relu().square()


def _softcap(a: Tensor, b: Tensor) -> Tensor:
    return 30 * torch.tanh(linear(a, b) / 30)


WORKLOADS = (
    Workload("bias_residual", (Row("4096x4096x11008"),), ops.bias_residual, _bias_residual),
    Workload("residual_layernorm", (Row("16384x768x3072"),), ops.residual_layernorm, _residual_layernorm),
    Workload(
        "bias_softmax", (Row("8192x1000x2048"),), ops.bias_softmax, _bias_softmax, inputs=_classifier_inputs
    ),
    Workload("geglu", (Row("M=4096,N=9216,K=2304"),), ops.geglu, _geglu),
    Workload("relu_squared", (Row("2048x9216x3072"),), ops.relu_squared, _relu_squared),
    Workload("softcap", (Row("48x64000x2304"),), ops.softcap, _softcap),
)
