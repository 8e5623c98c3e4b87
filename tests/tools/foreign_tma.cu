// A TMA kernel that owes nothing to the family: 32x32 tiles, 32 columns of K at a time, on CUDA cores.
// /// launch
// preconditions = ["K % 8 == 0"]
// [[tensor_map]]
// name = "left"
// tensor = "A"
// box = [32, 32]
// [[tensor_map]]
// name = "right"
// tensor = "B"
// box = [32, 32]
// [[kernel]]
// name = "product"
// grid = ["cdiv(N, 32)", "cdiv(M, 32)"]
// block = [32, 8]
// args = ["left", "right", "D", "M", "N", "K"]
// ///
#include <cuda_fp16.h>

struct alignas(64) Map {
  char bytes[128];
};

__device__ unsigned at(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ void fetch(void* tile, const Map* map, int x, int y, unsigned barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               :
               : "r"(at(tile)), "l"(map), "r"(x), "r"(y), "r"(barrier)
               : "memory");
}

extern "C" __global__ void __launch_bounds__(256)
    product(const __grid_constant__ Map left, const __grid_constant__ Map right, __half* out, int rows, int cols,
            int depth) {
  __shared__ alignas(128) __half a[32][32], b[32][32];
  __shared__ unsigned long long arrived;
  const bool leads = threadIdx.x == 0 && threadIdx.y == 0;
  if (leads) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async;" ::"r"(at(&arrived)) : "memory");
  float total[4] = {};
  for (int k = 0; k < depth; k += 32) {
    __syncthreads();
    // region mainloop_input_movement
    if (leads) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 4096;" ::"r"(at(&arrived)) : "memory");
      fetch(a, &left, k, blockIdx.y * 32, at(&arrived));
      fetch(b, &right, k, blockIdx.x * 32, at(&arrived));
    }
    // endregion
    asm volatile("{ .reg .pred p; spin: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra spin; }"
                 :
                 : "r"(at(&arrived)), "r"(k / 32 % 2)
                 : "memory");
    // region mma_accumulation_loop
    for (int i = 0; i < 32; ++i) {
      const int step = i;
      for (int r = 0; r < 4; ++r) total[r] += float(a[4 * threadIdx.y + r][step]) * float(b[threadIdx.x][step]);
    }
    // endregion
  }
  const int x = blockIdx.x * 32 + threadIdx.x;
  // region epilogue
  for (int r = 0; r < 4; ++r) {
    const int y = blockIdx.y * 32 + 4 * threadIdx.y + r;
    if (y < rows && x < cols) out[(size_t)y * cols + x] = __float2half_rn(total[r]);
  }
  // endregion
}
