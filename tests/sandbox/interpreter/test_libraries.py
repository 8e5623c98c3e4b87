"""Kernels written with NVIDIA's headers, and not with our own wrappers, run and raise no false alarm."""

import math

import numpy as np
import pytest
from support.executors import Job

_X = np.linspace(0.1, 6, 4096, dtype=np.float32)


def run(includes, body):
    source = f"""// /// launch
// [[kernel]]
// name = "test"
// grid = 1
// block = 128
// args = ["x", "y"]
// ///
{"".join(f"#include <{each}>{chr(10)}" for each in includes)}
extern "C" __global__ void test(const float* x, float* y) {{ const int t = threadIdx.x; {body} }}"""
    return Job(source, {"x": _X, "y": np.zeros_like(_X)}).interpret()["y"]


@pytest.mark.parametrize(
    ("call", "reference", "tolerance"),
    [
        ("erff(v) + tanhf(v) + expf(-v)", lambda v: math.erf(v) + math.tanh(v) + math.exp(-v), 3e-7),
        ("powf(v, 1.5f) + sinf(v * 1048576) + 2", lambda v: v**1.5 + math.sin(v * 2**20) + 2, 3e-7),
        ("log(double(v)) * exp(double(v))", lambda v: math.log(v) * math.exp(v), 1e-7),
        ("hexp(__half(v)) + hsqrt(__half(v))", lambda v: math.exp(v) + math.sqrt(v), 2**-8),
        ("hrcp(__nv_bfloat16(v)) * __nv_bfloat16(3)", lambda v: 3 / v, 2**-6),
        ("__nv_fp8_e4m3(v)", lambda v: v, 2**-4),
    ],
)
def test_mathematical_functions(call, reference, tolerance):
    body = f"for (int i = t; i < 4096; i += 128) {{ const float v = x[i]; y[i] = float({call}); }}"
    found = run(["cuda_fp8.h"], body)
    np.testing.assert_allclose(found, [reference(float(each)) for each in _X], rtol=tolerance)


def test_libcudacxx_barriers_and_cooperative_groups():
    body = """
      namespace groups = cooperative_groups;
      __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
      __shared__ alignas(16) float tile[128];
      auto block = groups::this_thread_block();
      if (t == 0) init(&barrier, 128);
      block.sync();
      cuda::memcpy_async(block, tile, x, cuda::aligned_size_t<16>(512), barrier);
      barrier.arrive_and_wait();
      y[t] = groups::reduce(groups::tiled_partition<16>(block), tile[127 - t], groups::greater<float>());"""
    found = run(["cuda/barrier", "cooperative_groups.h", "cooperative_groups/reduce.h"], body)
    assert found[:128].tolist() == _X[127::-16].repeat(16).tolist()


def test_cooperative_groups_of_several_warps():
    body = """
      namespace groups = cooperative_groups;
      auto pair = groups::tiled_partition<64>(groups::this_thread_block());
      y[t] = groups::reduce(pair, x[t], groups::greater<float>());"""
    found = run(["cooperative_groups.h", "cooperative_groups/reduce.h"], body)
    assert found[:128].tolist() == _X[[63, 127]].repeat(64).tolist()


def test_wmma():
    body = """
      using namespace nvcuda::wmma;
      __shared__ alignas(32) __half tile[1024];
      for (int i = t; i < 1024; i += 128) tile[i] = i % 13;
      __syncthreads();
      fragment<matrix_a, 32, 8, 16, __half, col_major> a;
      fragment<matrix_b, 32, 8, 16, __half, row_major> b;
      fragment<accumulator, 32, 8, 16, float> c;
      load_matrix_sync(a, tile, 32);
      load_matrix_sync(b, tile + 512, 32);
      fill_fragment(c, 1);
      mma_sync(c, a, b, c);
      if (t < 32) store_matrix_sync(y, c, 8, mem_row_major);"""
    a, b = np.arange(1024).reshape(2, 16, 32) % 13
    assert np.array_equal(run(["mma.h"], body)[:256].reshape(32, 8), a.T @ b[:, :8] + 1)


def test_cute_wgmma():
    body = """
      using namespace cute;
      __shared__ alignas(1024) half_t first[4096], second[4096];
      const auto square = Shape<_64, _64>{};
      auto a = make_tensor(make_smem_ptr(first), tile_to_shape(GMMA::Layout_K_SW128_Atom<half_t>{}, square));
      auto b = make_tensor(make_smem_ptr(second), tile_to_shape(GMMA::Layout_MN_SW64_Atom<half_t>{}, square));
      for (int i = t; i < 4096; i += 128) a(i) = half_t(i % 7), b(i) = half_t(i % 11);
      asm volatile("fence.proxy.async;");
      __syncthreads();
      auto mma = make_tiled_mma(SM90_64x64x16_F32F16F16_SS<GMMA::Major::K, GMMA::Major::MN>{});
      auto slice = mma.get_slice(t);
      auto out = slice.partition_C(make_tensor(make_gmem_ptr(y), square));
      auto sums = slice.make_fragment_C(out);
      clear(sums);
      warpgroup_fence_operand(sums);
      warpgroup_arrive();
      gemm(mma, slice.partition_fragment_A(a), slice.partition_fragment_B(b), sums);
      warpgroup_commit_batch();
      warpgroup_wait<0>();
      warpgroup_fence_operand(sums);
      copy(sums, out);"""
    a, b = (np.arange(4096).reshape(64, 64).T % modulus for modulus in (7, 11))
    assert np.array_equal(run(["cute/tensor.hpp"], body).reshape(64, 64).T, a @ b.T)
