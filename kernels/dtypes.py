"""Element types, with their names in CUDA, NumPy, PyTorch and the driver's tensor maps."""

import re
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from vibegemm.kernels.errors import InputError


@dataclass(frozen=True)
class DType:
    name: str
    numpy: np.dtype[Any]
    """Its `name` is also the dtype's name in PyTorch."""
    cuda: str
    include: str | None
    """The header that declares `cuda`."""
    ptx: str
    tensor_map: str
    """The suffix of its `CU_TENSOR_MAP_DATA_TYPE_` constant."""

    @property
    def size(self) -> int:
        """Bytes an element."""
        return self.numpy.itemsize

    @property
    def is_integer(self) -> bool:
        return self.numpy.kind in "iu"


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("fp16", np.dtype(np.float16), "__half", "cuda_fp16.h", "f16", "FLOAT16"),
        DType("bf16", np.dtype(ml_dtypes.bfloat16), "__nv_bfloat16", "cuda_bf16.h", "bf16", "BFLOAT16"),
        DType("fp32", np.dtype(np.float32), "float", None, "f32", "FLOAT32"),
        DType("e4m3", np.dtype(ml_dtypes.float8_e4m3fn), "__nv_fp8_e4m3", "cuda_fp8.h", "e4m3", "UINT8"),
        DType("e5m2", np.dtype(ml_dtypes.float8_e5m2), "__nv_fp8_e5m2", "cuda_fp8.h", "e5m2", "UINT8"),
        DType("int8", np.dtype(np.int8), "signed char", None, "s8", "UINT8"),
        DType("uint8", np.dtype(np.uint8), "unsigned char", None, "u8", "UINT8"),
        DType("int32", np.dtype(np.int32), "int", None, "s32", "INT32"),
        DType("int64", np.dtype(np.int64), "long long", None, "s64", "INT64"),
    )
}

_ALIASES = {
    **{name: dtype for dtype in DTYPES.values() for name in (dtype.name, dtype.ptx)},
    **{dtype.numpy.name.replace("_", ""): dtype for dtype in DTYPES.values()},
    "half": DTYPES["fp16"],
    "float": DTYPES["fp32"],
    "fp8": DTYPES["e4m3"],
    "fp8e4m3": DTYPES["e4m3"],
    "fp8e5m2": DTYPES["e5m2"],
}


def parse_dtype(text: str) -> DType:
    """Read `bf16`, `BF16`, `bfloat16`, `torch.bfloat16` and the like."""
    found = _ALIASES.get(re.sub(r"[\s_-]", "", text.lower()).removeprefix("torch."))
    if found is None:
        raise InputError(f"Unknown dtype {text[:40]!r}. Use one of {', '.join(DTYPES)}.")
    return found
