"""Quantised GEMMs beside PyTorch's calls for them. Normal values are quantised outside the timing."""

from collections.abc import Mapping

import torch
from torch import Tensor

from vibegemm.kernels import ops
from vibegemm.kernels.ops.layouts import torch_dtype
from vibegemm.kernels.ops.quantisers import split
from vibegemm.kernels.specs import Spec
from vibegemm.sandbox.bench.workload import Row, Workload

_GROUP = 128
_INNER_K_TILES = 8
_LEAST_INT_MM_ROWS = 17


def _normal(dimensions: Mapping[str, int]) -> list[Tensor]:
    return [torch.randn(dimensions[rows], dimensions["K"], device="cuda") for rows in "MN"]


def _by_rows(spec: Spec, dimensions: Mapping[str, int]) -> list[Tensor]:
    dtype = torch_dtype(spec.core.dtype)
    (a, a_scale), (b, b_scale) = (ops.quantise_rows(each, dtype) for each in _normal(dimensions))
    return [a, b, a_scale, b_scale]


def _by_blocks(_spec: Spec, dimensions: Mapping[str, int]) -> list[Tensor]:
    x, weight = _normal(dimensions)
    (a, a_scale), (b, b_scale) = ops.quantise_blocks(x), ops.quantise_blocks(weight, 128)
    # cuBLAS wants rows of B's scales that start on 16 bytes.
    blocks = b_scale.shape[1]
    return [a, b, a_scale, torch.nn.functional.pad(b_scale, (0, -blocks % 4))[:, :blocks]]


def _in_both_packings(spec: Spec, dimensions: Mapping[str, int]) -> list[Tensor]:
    """A, our weights, and the same as PyTorch packs them: its values are `(code - 8) * scale + offset`."""
    dtype = torch_dtype(spec.core.dtype)
    x, weight = _normal(dimensions)
    weights = ops.quantise_int4(weight, _GROUP, dtype)
    scale, zero = weights.groups.float().unbind(-1)
    levels = split(weights.dequantise(x.shape[1]), _GROUP) / scale.T[..., None] + zero.T[..., None]
    codes = levels.round().flatten(1).to(torch.uint8)
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], _INNER_K_TILES)
    return [x.to(dtype), *weights[:2], packed, torch.stack([scale, (8 - zero) * scale], -1).to(dtype)]


def _rowwise(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    return torch._scaled_mm(a, b.T, a_scale[:, None], b_scale[None], out_dtype=torch.bfloat16)


def _blockwise(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    return torch._scaled_mm(a, b.T, a_scale, b_scale.T, out_dtype=torch.bfloat16)


def _int_mm(a: Tensor, b: Tensor) -> Tensor:
    missing = _LEAST_INT_MM_ROWS - len(a)
    return torch._int_mm(torch.nn.functional.pad(a, (0, 0, 0, missing)) if missing > 0 else a, b.T)[: len(a)]


def _w8a8(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    return (_int_mm(a, b) * a_scale[:, None] * b_scale).to(torch.bfloat16)


def _int4pack(a: Tensor, _codes: Tensor, _groups: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    return torch._weight_int4pack_mm(a, packed, _GROUP, scales)


WORKLOADS = (
    Workload(
        "fp8_rowwise",
        (Row("4096x8192x8192", 1.02), Row("16x14336x4096", 1.15)),
        ops.fp8_rowwise,
        _rowwise,
        _rowwise,
        inputs=_by_rows,
    ),
    Workload(
        "fp8_blockwise",
        (Row("4096x4096x7168", 1.15), Row("64x4096x7168", 1.7)),
        ops.fp8_blockwise,
        _blockwise,
        _blockwise,
        inputs=_by_blocks,
    ),
    Workload(
        "w4a16",
        (Row("1x14336x4096", 1.25), Row("16x14336x4096", 4.3), Row("64x14336x4096", 12)),
        lambda a, codes, groups, *_: ops.w4a16(a, codes, groups),
        _int4pack,
        _int4pack,
        inputs=_in_both_packings,
    ),
    # The library's call leaves its INT32 sums unscaled, and so does less than ours.
    Workload(
        "w8a8",
        (Row("4096x8192x8192"), Row("32x14336x4096")),
        ops.w8a8,
        _w8a8,
        lambda a, b, *_: _int_mm(a, b),
        inputs=_by_rows,
    ),
)
