"""The kernels as PyTorch ops. Each built-in spec has a function of its name."""

from vibegemm.kernels.ops.convolution import gemm_conv_silu, ssm_conv_backward, ssm_conv_forward
from vibegemm.kernels.ops.custom import from_spec, load
from vibegemm.kernels.ops.dense import gemm, gemm_addend
from vibegemm.kernels.ops.fused import (
    bias_gelu,
    bias_gelu_erf,
    permute_rope,
    permute_rope_adjacent,
    rmsnorm,
    swiglu,
)
from vibegemm.kernels.ops.layers import (
    bias_residual,
    bias_softmax,
    geglu,
    relu_squared,
    residual_layernorm,
    softcap,
)
from vibegemm.kernels.ops.warming import warm_up

__all__ = [
    "bias_gelu",
    "bias_gelu_erf",
    "bias_residual",
    "bias_softmax",
    "from_spec",
    "geglu",
    "gemm",
    "gemm_addend",
    "gemm_conv_silu",
    "load",
    "permute_rope",
    "permute_rope_adjacent",
    "relu_squared",
    "residual_layernorm",
    "rmsnorm",
    "softcap",
    "ssm_conv_backward",
    "ssm_conv_forward",
    "swiglu",
    "warm_up",
]
