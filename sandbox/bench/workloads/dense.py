"""The plain GEMM: large, middling, decode, deep, ragged and unaligned."""

from torch.nn.functional import linear

from vibegemm.kernels import ops
from vibegemm.sandbox.bench.workload import Row, Workload

_ROWS = (
    Row("8192x8192x8192", 1.03, "fp16"),
    Row("8192x8192x8192", 1.03),
    Row("4096x4096x4096", 1.03),
    Row("2048x2048x2048", 1.03),
    Row("1024x1024x1024", 1.1),
    Row("4096x14336x4096", 1.04),
    Row("512x4096x4096", 1.05),
    Row("128x4096x14336", 1.12),
    Row("16x4096x4096", 1.2),
    Row("1x14336x4096", 1.02),
    Row("256x256x65536", 1.1),
    Row("2100x5000x3000", 1.08),
    Row("4096x50257x768", 5),
    Row("4095x4097x4099", 3.5),
)

WORKLOADS = (Workload("gemm", _ROWS, ops.gemm, eager=linear, library=linear),)
