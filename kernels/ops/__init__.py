"""The kernels as PyTorch ops. Each built-in spec has a function of its name."""

from vibegemm.kernels.ops.convolution import gemm_conv_silu, ssm_conv_backward, ssm_conv_forward
from vibegemm.kernels.ops.custom import from_spec, load
from vibegemm.kernels.ops.dense import gemm, gemm_addend
from vibegemm.kernels.ops.experts import grouped_silu, moe, moe_int8, pack_experts
from vibegemm.kernels.ops.fused import (
    bias_gelu,
    bias_gelu_erf,
    permute_rope,
    permute_rope_adjacent,
    rmsnorm,
    swiglu,
)
from vibegemm.kernels.ops.int4 import Int4Weights, from_awq, from_gptq, pack_int4, quantise_int4
from vibegemm.kernels.ops.layers import (
    bias_residual,
    bias_softmax,
    geglu,
    relu_squared,
    residual_layernorm,
    softcap,
)
from vibegemm.kernels.ops.quantised import fp8_blockwise, fp8_rowwise, w4a16, w8a8
from vibegemm.kernels.ops.quantisers import quantise_blocks, quantise_rows
from vibegemm.kernels.ops.warming import warm_up

__all__ = [
    "Int4Weights",
    "bias_gelu",
    "bias_gelu_erf",
    "bias_residual",
    "bias_softmax",
    "fp8_blockwise",
    "fp8_rowwise",
    "from_awq",
    "from_gptq",
    "from_spec",
    "geglu",
    "gemm",
    "gemm_addend",
    "gemm_conv_silu",
    "grouped_silu",
    "load",
    "moe",
    "moe_int8",
    "pack_experts",
    "pack_int4",
    "permute_rope",
    "permute_rope_adjacent",
    "quantise_blocks",
    "quantise_int4",
    "quantise_rows",
    "relu_squared",
    "residual_layernorm",
    "rmsnorm",
    "softcap",
    "ssm_conv_backward",
    "ssm_conv_forward",
    "swiglu",
    "w4a16",
    "w8a8",
    "warm_up",
]
