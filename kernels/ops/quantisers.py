"""From floats to 8-bit codes and their scales. They are plain PyTorch, which `torch.compile` fuses."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from vibegemm.kernels.errors import InputError
from vibegemm.kernels.specs.operations.quantised import BLOCK

_LARGEST = {torch.float8_e4m3fn: 448.0, torch.int8: 127.0}


def quantise_rows(x: Tensor, dtype: torch.dtype = torch.float8_e4m3fn) -> tuple[Tensor, Tensor]:
    """Codes of `x[..., K]` in e4m3 or int8, and one scale for each row: for `fp8_rowwise` and `w8a8`."""
    if dtype not in _LARGEST:
        raise InputError(f"Rows are quantised to torch.float8_e4m3fn or torch.int8, not {dtype}.")
    values = as_floats(x)
    scale = _scale(pad(values, (0, int(x.shape[-1] == 0))), -1, dtype)
    return _codes(values / scale, dtype), scale.squeeze(-1)


def quantise_blocks(x: Tensor, rows: int = 1) -> tuple[Tensor, Tensor]:
    """Codes and scales for `fp8_blockwise`, in blocks of `rows` by 128: 1 for A, and 128 for weights."""
    if rows != 1 and (rows != BLOCK or x.dim() != 2):
        raise InputError(f"A block has 1 row, or {BLOCK} rows of a matrix, not {rows} of {list(x.shape)}.")
    values = as_floats(x).unsqueeze(0).flatten(0, -2)
    height, depth = values.shape
    blocks = torch.unflatten(split(pad(values, (0, 0, 0, -height % rows)), BLOCK), 0, (-1, rows))
    scale = _scale(blocks, (1, 3), torch.float8_e4m3fn)
    scaled = (blocks / scale).flatten(2).flatten(0, 1)[:height, :depth]
    codes, scale = _codes(scaled, torch.float8_e4m3fn).reshape(x.shape).contiguous(), scale[:, 0, :, 0]
    if rows == BLOCK:
        return codes, scale
    # A tile reads one block's scales of many rows at once, so those are stored together.
    return codes, scale.T.contiguous().T.reshape(*x.shape[:-1], scale.shape[1])


def as_floats(x: Tensor) -> Tensor:
    if not x.is_floating_point() or x.dim() == 0:
        raise InputError(
            f"Only rows of floats can be quantised, not {x.dtype} with the shape {list(x.shape)}."
        )
    return x.detach().float()


def split(matrix: Tensor, size: int) -> Tensor:
    """Each row in pieces of this size, the last of them filled up with zeros."""
    return torch.unflatten(pad(matrix, (0, -matrix.shape[1] % size)), 1, (-1, size))


def _scale(values: Tensor, axes: int | tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Never zero, so that zeros stay zeros."""
    largest = values.abs().amax(axes, keepdim=True)
    return (largest / _LARGEST[dtype]).clamp(min=torch.finfo(torch.float32).tiny)


def _codes(scaled: Tensor, dtype: torch.dtype) -> Tensor:
    rounded = scaled if dtype.is_floating_point else scaled.round()
    return rounded.clamp(-_LARGEST[dtype], _LARGEST[dtype]).to(dtype)
