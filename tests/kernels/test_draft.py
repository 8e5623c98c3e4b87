"""The header that is drafted for a kernel without one."""

import pytest
from support.runs import BODY

from vibegemm.kernels.candidate.draft import require_header
from vibegemm.kernels.candidate.header import MAX_SOURCE_BYTES, MissingHeaderError, parse_header
from vibegemm.kernels.specs import load_spec

TUTORIAL = """
#include <cstdio>
#include <cuda_fp16.h>
#define TILE 32  // __global__ void old(int x) {
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
constexpr int kRows = TILE / 4;

__global__ void __launch_bounds__((TILE * 8)) matmul(int m, int n, int k, float alpha,
                       const half* __restrict__ x, const half *w, int lda, half* C) {
  extern __shared__ half tile[];
}

int main() {
  int m = 4096, n = 4096, k = 4096;
  dim3 block(TILE, kRows);
  dim3 grid((n + block.x - 1) / block.x, CEIL_DIV(m, TILE));
  matmul<<<grid, block, 2 * TILE * TILE>>>(m, n, k, 1.f, x, w, k, C);
}
"""


def drafted(source):
    with pytest.raises(MissingHeaderError) as error:
        require_header(source, load_spec("gemm"))
    return str(error.value)


def test_the_draft_follows_the_host_codes_launch():
    message = drafted(TUTORIAL)
    (kernel,) = parse_header(message).kernel
    assert (kernel.name, kernel.block, kernel.shared_memory) == ("matmul", (32, 8), 2048)
    assert kernel.grid == ("(N + 32 - 1) / 32", "cdiv(M, 32)")
    assert kernel.args == ("M", "N", "K", 1.0, "A", "B", "A.pitch", "D")
    assert 'Declare matmul as extern "C"' in message and "main()" in message and "FILL_IN" not in message


def test_what_cannot_be_guessed_is_left_to_fill_in():
    message = drafted(BODY)
    (kernel,) = parse_header(message).kernel
    assert (kernel.grid, kernel.args) == (("FILL_IN",), tuple("ABDMNK"))
    assert "Replace each FILL_IN" in message and "Declare" not in message and "host code" not in message


def test_tensor_maps_and_templates_are_pointed_out():
    message = drafted(
        "template <int T> __global__ void f(const __grid_constant__ CUtensorMap tma_b, half* a) {}"
    )
    header = parse_header(message)
    assert (header.kernel[0].args, header.tensor_map[0].tensor) == (("B_map", "A"), "B")
    assert "is a template" in message


@pytest.mark.timeout(30)
@pytest.mark.parametrize("piece", ["__global__ ", "/* ", "(", " \n", "__launch_bounds__(", "f<<<g,"])
def test_a_large_odd_file_is_answered_briefly(piece):
    source = "__global__ void f(int* a) {} f<<<g, g>>>();" + piece * (MAX_SOURCE_BYTES // len(piece))
    assert len(drafted(source)) < 2000
