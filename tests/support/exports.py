"""Exported kernels, as a run would write them."""

from vibegemm.kernels.architectures import ARCHITECTURES
from vibegemm.kernels.export import Export
from vibegemm.kernels.specs import load_spec

SOURCE = """\
// /// launch
// PRECONDITIONS
// [[kernel]]
// name = "gemm"
// grid = ["cdiv(N, 16)", "cdiv(M, 16)"]
// block = [16, 16]
// args = ["A", "B", "D", "M", "N", "K"]
// ///
#include <cuda_bf16.h>
using Element = __nv_bfloat16;
extern "C" __global__ void gemm(const Element* A, const Element* B, Element* D, int M, int N, int K) {
  const int row = blockIdx.y * 16 + threadIdx.y, column = blockIdx.x * 16 + threadIdx.x;
  if (row >= M || column >= N) return;
  float sum = 0;
  for (int k = 0; k < K; ++k) sum += float(A[row * K + k]) * float(B[column * K + k]);
  D[row * N + column] = sum;
}
"""


def write_export(folder, shapes, preconditions=None, architecture="sm80"):
    """A plain kernel that knows nothing of strides."""
    source = SOURCE.replace(
        "PRECONDITIONS", "" if preconditions is None else f"preconditions = {preconditions}"
    )
    export = Export(load_spec("gemm"), ARCHITECTURES[architecture], tuple(shapes), None, source)
    path = folder / "exported.cu"
    path.write_text(export.text(["Written for a test."], launcher=""))
    return path
