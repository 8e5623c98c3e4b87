// Exported by VibeGEMM: gemm for sm90a.
//
// It passed on the CPU interpreter at 259x264x144; 3x24x8; 17x40x656. It was not run on a GPU, and not timed.
// Candidate c13 of run 20270108-111618-3c27ac, whose ledger then ended with the hash
// e767594e1a434664630f8a693f42ed74700f47f9de7f0b3baf8f913b4375a749.
// Build: nvcc -std=c++17 -O3 --expt-relaxed-constexpr -gencode arch=compute_90a,code=sm_90a -c FILE.cu
// The C++ launcher is at the end.

// gemm: 128x256x64 tiles on Hopper's wgmma, with FP32 sums.
//
// /// launch
// preconditions = ["A.alignment >= 16", "B.alignment >= 16", "D.alignment >= 16", "N % 8 == 0"]
// deterministic = true
//
// [constants]
// band = 16
// tiles = "cdiv(M, 128) * cdiv(N, 512)"
// resident = "max(1, SMS / 2)"
// workers = "cdiv(tiles, cdiv(tiles, resident))"
//
// [[tensor_map]]
// name = "a_map"
// tensor = "A"
// shape = ["M", "K"]
// strides = ["A.pitch"]
// box = [64, 64]
// swizzle = 128
// l2_promotion = 128
//
// [[tensor_map]]
// name = "a_edge"
// tensor = "A"
// shape = ["M", "K"]
// strides = ["A.pitch"]
// box = ["(M - 1) % 64 + 1", 64]
// swizzle = 128
// l2_promotion = 128
//
// [[tensor_map]]
// name = "b_map"
// tensor = "B"
// shape = ["N", "K"]
// strides = ["B.pitch"]
// box = [256, 64]
// swizzle = 128
// l2_promotion = 128
//
// [[tensor_map]]
// name = "b_edge"
// tensor = "B"
// shape = ["N", "K"]
// strides = ["B.pitch"]
// box = ["(N - 1) % 256 + 1", 64]
// swizzle = 128
// l2_promotion = 128
//
// [[tensor_map]]
// name = "d_map"
// tensor = "D"
// shape = ["M", "N"]
// strides = ["D.pitch"]
// box = [16, 64]
// swizzle = 128
// l2_promotion = 128
//
// [[kernel]]
// name = "gemm"
// grid = ["workers * 2"]
// block = [384]
// cluster = [2]
// shared_memory = 229760
// dependent_launch = true
// args = [
//   "a_map", "a_edge",
//   "b_map", "b_edge",
//   "d_map",
//   "M", "N", "K", "band",
// ]
// ///
#include <cuda_bf16.h>

using Element = __nv_bfloat16;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

__device__ constexpr int cdiv(int a, int b) { return (a - 1) / b + 1; }

constexpr int TILE_M = 128;
[[maybe_unused]] constexpr int TILE_N = 256;
constexpr int TILE_K = 64;
constexpr int TILE_COLUMNS = 256;  // of the output
constexpr int THREADS = 384;
constexpr int CLUSTER_M = 1;
constexpr int CLUSTER_N = 2;
constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;

// A warp sums FRAGMENTS strips of 16 rows, FRAGMENT_STRIDE rows apart. Within a strip, accumulator i
// of a lane is at row lane / 4 + (i & 2) * 4 and column i / 4 * 8 + lane % 4 * 2 + i % 2.
[[maybe_unused]] constexpr int TILE_WARPS = 8;
constexpr int FRAGMENTS = 1;
constexpr int FRAGMENT_STRIDE = 64;
constexpr int ACCUMULATORS = 128;
constexpr int RESULTS = 128;  // that a lane stores of each strip

__device__ __forceinline__ u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// Rounds two sums to the elements of one 32-bit word.
__device__ __forceinline__ u32 pack(float2 pair) {
  u32 word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(pair.y), "f"(pair.x));
  return word;
}

// Waits until the kernels before this one have finished, and lets the next one start its prologue.
__device__ __forceinline__ void await_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
}

// An operand's tile is kept as it lies in global memory, cut into panels this many elements wide.
constexpr int PANEL = 64;

// Makes this thread's writes to shared memory visible to wgmma and TMA.
__device__ __forceinline__ void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// True for one lane of the warp, always the same one.
__device__ __forceinline__ bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// An mbarrier. A phase ends when `count` threads have arrived and all expected bytes have landed.
struct Barrier {
  u64 state;

  __device__ __forceinline__ void init(int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory");
  }
  __device__ __forceinline__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  // Arrives at this barrier's twin in another block of the cluster.
  __device__ __forceinline__ void arrive_at(int rank) {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(shared_address(this)), "r"(rank)
        : "memory");
  }
  __device__ __forceinline__ void wait(int parity) {
    asm volatile(
        "{ .reg .pred ready; again: mbarrier.try_wait.parity.shared::cta.b64 ready, [%0], %1;"
        "  @!ready bra again; }" ::"r"(shared_address(this)), "r"(parity)
        : "memory");
  }
};

__device__ __forceinline__ void prefetch_descriptor(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Loads one box, with zeros outside the matrix, and counts its bytes on the barrier.
__device__ __forceinline__ void tma_load(Element* tile, const TensorMap& map, Barrier& barrier, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4}], [%2];"
      :
      : "r"(shared_address(tile)), "l"(&map), "r"(shared_address(&barrier)), "r"(x), "r"(y)
      : "memory");
}

// Loads one box to the same place in each block of the mask `blocks`, and counts its bytes on each one's barrier.
__device__ __forceinline__ void tma_multicast(Element* tile, const TensorMap& map, Barrier& barrier, int x, int y,
    unsigned short blocks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4}], [%2], %5;"
      :
      : "r"(shared_address(tile)), "l"(&map), "r"(shared_address(&barrier)), "r"(x), "r"(y), "h"(blocks)
      : "memory");
}

// Stores four 8x8 matrices from their MMA layout. Each lane gives the address of one row.
__device__ __forceinline__ void store_matrices(u32 address, const u32* words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

__device__ __forceinline__ void tma_store(const TensorMap& map, u32 source, int x, int y) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
               :
               : "l"(&map), "r"(source), "r"(x), "r"(y)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;");
}

// Waits until all but this thread's last PENDING stores have read their shared memory.
template <int PENDING>
__device__ __forceinline__ void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Where wgmma finds a tile: its address, and the bytes between groups of 8x8 core matrices.
__device__ __forceinline__ u64 describe(const Element* tile, u32 leading_bytes, u32 stride_bytes) {
  const u64 fields = u64(leading_bytes / 16) << 16 | u64(stride_bytes / 16) << 32 | 1ull << 62;  // 128-byte swizzle
  return fields | (shared_address(tile) & 0x3ffff) / 16;
}

// d = x * y + (accumulate ? d : 0), for 64 x 16 by 16 x 256, by the four warps of a warpgroup.
__device__ __forceinline__ void wgmma(float (&d)[ACCUMULATORS], u64 x, u64 y, bool accumulate) {
#define FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %130, 0;"
      "  wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {"
      "    %0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
      "    %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31,"
      "    %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47,"
      "    %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63,"
      "    %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79,"
      "    %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95,"
      "    %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111,"
      "    %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
      "  }, %128, %129, p, 1, 1, 0, 0; }"
      : FOUR(0), FOUR(4), FOUR(8), FOUR(12), FOUR(16), FOUR(20), FOUR(24), FOUR(28),
        FOUR(32), FOUR(36), FOUR(40), FOUR(44), FOUR(48), FOUR(52), FOUR(56), FOUR(60),
        FOUR(64), FOUR(68), FOUR(72), FOUR(76), FOUR(80), FOUR(84), FOUR(88), FOUR(92),
        FOUR(96), FOUR(100), FOUR(104), FOUR(108), FOUR(112), FOUR(116), FOUR(120), FOUR(124)
      : "l"(x), "l"(y), "r"(int(accumulate)));
#undef FOUR
}

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Stops the compiler from reading the accumulators before the wait that completes them.
__device__ __forceinline__ void settle(float (&acc)[FRAGMENTS][ACCUMULATORS]) {
#pragma unroll
  for (int i = 0; i < FRAGMENTS * ACCUMULATORS; ++i) {
    asm volatile("" : "+f"(acc[i / ACCUMULATORS][i % ACCUMULATORS])::"memory");
  }
}

// One output tile, and the K blocks that this thread block sums for it.
struct Work {
  int m, n;
  int k_begin, k_end;
};

// Hands a worker, which is one cluster, its tiles in turn.
struct Scheduler {
  int tiles_m, tiles_n, k_blocks, band;
  int unit = blockIdx.x / CLUSTER, units;
  int workers = gridDim.x / CLUSTER;

  __device__ Scheduler(int M, int N, int K, int band)
      : tiles_m(cdiv(M, TILE_M * CLUSTER_M)),
        tiles_n(cdiv(N, TILE_COLUMNS * CLUSTER_N)),
        k_blocks(cdiv(K, TILE_K)),
        band(cdiv(band, CLUSTER_M)) {
    units = tiles_m * tiles_n;
  }

  __device__ bool done() const { return unit >= units; }

  __device__ bool next(Work& work) {
    if (done()) return false;
    const int tile = unit;
    work.k_begin = 0;
    work.k_end = k_blocks;
    place(tile, work);
    unit += workers;
    return true;
  }

  __device__ void place(int tile, Work& work) const {
    // Tiles go down the columns of a band of rows, and every other band runs right to left.
    const int band_index = tile / (band * tiles_n), within = tile % (band * tiles_n);
    const int rows = min(band, tiles_m - band_index * band);
    const int tile_m = band_index * band + within % rows;
    const int tile_n = band_index % 2 ? tiles_n - 1 - within / rows : within / rows;
    work.m = (tile_m * CLUSTER_M + blockIdx.x % CLUSTER_M) * TILE_M;
    work.n = (tile_n * CLUSTER_N + blockIdx.x / CLUSTER_M % CLUSTER_N) * TILE_COLUMNS;
  }
};

// region shared_storage
constexpr int STAGES = 4;
constexpr int CHUNK_COLUMNS = 64;
constexpr int BUFFERS = 2;  // of output chunks, for each warp

struct Stage {
  Element a[TILE_M * TILE_K];
  Element b[TILE_N * TILE_K];
};

struct Shared {
  Stage stages[STAGES];
  Element staging[8][BUFFERS * 16 * CHUNK_COLUMNS];
  Barrier full[STAGES];
  Barrier empty[STAGES];
};
static_assert(sizeof(Shared) <= 229760, "raise shared_memory in the header");
// endregion

// Writes a warp's strips through shared memory, a chunk of 16 rows at a time. Each warp has buffers of
// its own, so warps never wait for one another, and TMA clips whatever lies outside the matrix.
struct Writer {
  static constexpr int WORDS = CHUNK_COLUMNS / 4;
  static constexpr int STRIP_CHUNKS = 2 * RESULTS / CHUNK_COLUMNS;
  static constexpr int CHUNKS = FRAGMENTS * STRIP_CHUNKS;
  u32 buffers;
  int buffer = 0;
  // Chunks that find no free buffer wait in registers until the next tile's MMAs are under way.
  static constexpr int HELD = CHUNKS - BUFFERS;
  u32 held[HELD][WORDS];
  const TensorMap* held_map = nullptr;
  int held_row, held_column;

  __device__ explicit Writer(Element* staging) : buffers(shared_address(staging)) {}

  // Puts a chunk in the next buffer, once that has been read, and returns the buffer's address.
  __device__ __forceinline__ u32 stage(const u32 (&words)[WORDS]) {
    const int lane = threadIdx.x % 32;
    const u32 address = buffers + buffer * 16 * CHUNK_COLUMNS * sizeof(Element);
    buffer = buffer + 1 == BUFFERS ? 0 : buffer + 1;
    wait_for_store_reads<BUFFERS - 1>();
    __syncwarp();
#pragma unroll
    for (int step = 0; step < cdiv(CHUNK_COLUMNS, 16); ++step) {
      u32 offset = (lane % 16 * CHUNK_COLUMNS + step * 16 + lane / 16 * 8) * sizeof(Element);
      offset ^= offset >> 3 & 0x70;  // 128-byte swizzle
      store_matrices(address + offset, &words[4 * step]);
    }
    fence_async_proxy();
    __syncwarp();
    return address;
  }

  __device__ __forceinline__ void send(const u32 (&words)[WORDS], const TensorMap& map, int row,
                                       int column, int chunk) {
    const u32 address = stage(words);
    row += chunk / STRIP_CHUNKS * FRAGMENT_STRIDE;
    column += chunk % STRIP_CHUNKS * CHUNK_COLUMNS;
    if (elect_one()) tma_store(map, address, column, row);
  }

  // `pair(f, i)` gives results i and i + 1 of strip f.
  template <class Pair>
  __device__ __forceinline__ void write(const TensorMap& map, int row, int column, Pair pair) {
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      u32 at_once[WORDS];
      u32(&words)[WORDS] = chunk < BUFFERS ? at_once : held[chunk - BUFFERS];
#pragma unroll
      for (int w = 0; w < WORDS; ++w) words[w] = pack(pair(chunk / STRIP_CHUNKS,
          2 * (chunk % STRIP_CHUNKS * WORDS + w)));
      if (chunk < BUFFERS) send(words, map, row, column, chunk);
    }
    held_map = &map, held_row = row, held_column = column;
  }

  // Sends what `write` held back. It must be called before the next `write`.
  __device__ __forceinline__ void flush() {
    if (held_map == nullptr) return;
#pragma unroll
    for (int h = 0; h < HELD; ++h) send(held[h], *held_map, held_row, held_column, BUFFERS + h);
    held_map = nullptr;
  }
};

// region helpers
// endregion

extern "C" __global__ void __launch_bounds__(THREADS, 1) gemm(
    const __grid_constant__ TensorMap a_map,
    const __grid_constant__ TensorMap a_edge,
    const __grid_constant__ TensorMap b_map,
    const __grid_constant__ TensorMap b_edge,
    // region parameters
    const __grid_constant__ TensorMap d_map,
    // endregion
    int M, int N, int K, int band) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  // The shuffle tells the compiler that the whole warp agrees on this value.
  const int warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0);
  Scheduler scheduler(M, N, K, band);
  Work work{};

  const int rank_m = blockIdx.x % CLUSTER_M, rank_n = blockIdx.x / CLUSTER_M % CLUSTER_N;

  // Brings K block `k` of the current tile into a stage.
  const auto load = [&](int k, int index) {
    Stage& stage = shared.stages[index];
    // region mainloop_input_movement
    // TMA is slow to fill rows with zeros, so a ragged tile loads only the rows that exist. The sums of the
    // others are garbage, and are never stored.
    const int a_rows = max(0, min(M - work.m, TILE_M));
    const int b_rows = max(0, min(N - work.n, TILE_COLUMNS));
    shared.full[index].arrive_expecting((a_rows + b_rows) * TILE_K * sizeof(Element));
#pragma unroll
    for (int panel = 0; panel < 1 && work.m + rank_n * 64 < M; ++panel) {
      const TensorMap& map = work.m + rank_n * 64 + 64 <= M ? a_map : a_edge;
      Element* const box = stage.a + (panel * 128 + rank_n * 64) * PANEL;
      tma_multicast(box, map, shared.full[index], k * TILE_K + panel * PANEL, work.m + rank_n * 64, 0b11 << rank_m);
    }
#pragma unroll
    for (int panel = 0; panel < 1 && work.n < N; ++panel) {
      const TensorMap& map = work.n + 256 <= N ? b_map : b_edge;
      Element* const box = stage.b + (panel * 256) * PANEL;
      tma_load(box, map, shared.full[index], k * TILE_K + panel * PANEL, work.n);
    }
    // endregion
  };

  if (warp == 0 && elect_one()) {
    prefetch_descriptor(a_map);
    if (M % 64) prefetch_descriptor(a_edge);
    prefetch_descriptor(b_map);
    if (N % 256) prefetch_descriptor(b_edge);
    for (int index = 0; index < STAGES; ++index) {
      shared.full[index].init(1);
      shared.empty[index].init(TILE_WARPS * CLUSTER);
    }
    fence_async_proxy();
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");

  // The producer: one thread keeps every free stage loading.
  if (warp >= 8) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp > 8 || !elect_one()) return;
    bool more = scheduler.next(work);
    await_previous_kernel();
    int index = 0, phase = 1;
    for (; more; more = scheduler.next(work)) {
      for (int k = work.k_begin; k < work.k_end; ++k) {
        shared.empty[index].wait(phase);
        load(k, index);
        if (++index == STAGES) index = 0, phase ^= 1;
      }
    }
    // This block must outlive the last arrivals from its peers.
    for (int i = 0; i < STAGES; ++i) {
      shared.empty[index].wait(phase);
      if (++index == STAGES) index = 0, phase ^= 1;
    }
    return;
  }

  asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
  await_previous_kernel();
  const int tile_warp = warp;
  const int group_row = tile_warp / 4 * FRAGMENTS * 64, warp_row = group_row + tile_warp % 4 * 16;
  Writer writer(shared.staging[warp]);
  const auto release = [&](int index) {
    if (threadIdx.x % 32 < CLUSTER) shared.empty[index].arrive_at(threadIdx.x % 32);
  };
  float acc[FRAGMENTS][ACCUMULATORS];
  int index = 0, phase = 0;

  while (scheduler.next(work)) {
    const int row = work.m + warp_row, column = work.n;
    int previous = 0;
    for (int k = work.k_begin; k < work.k_end; ++k) {
      shared.full[index].wait(phase);
      const Stage& stage = shared.stages[index];
      // region mma_accumulation_loop
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < TILE_K / 16; ++step) {
#pragma unroll
        for (int f = 0; f < FRAGMENTS; ++f) {
          const u64 x = describe(stage.a, 16, 1024) + (step * 16 / PANEL * 128 * PANEL + step * 16 % PANEL
              + (group_row + f * 64) * PANEL) / 8;
          const u64 y = describe(stage.b, 16, 1024) + (step * 16 / PANEL * 256 * PANEL + step * 16 % PANEL) / 8;
          wgmma(acc[f], x, y, step > 0 || k > work.k_begin);
        }
      }
      wgmma_commit();
      // endregion
      wgmma_wait<1>();
      if (k > work.k_begin) release(previous);
      previous = index;
      if (k == min(work.k_begin + 3, work.k_end - 1)) writer.flush();
      if (++index == STAGES) index = 0, phase ^= 1;
    }
    wgmma_wait<0>();
    release(previous);
    settle(acc);

    // region epilogue
    writer.write(d_map, row, column,
        [&](int f, int i) { return make_float2(acc[f][i], acc[f][i + 1]); });
    // endregion
  }
  writer.flush();
  wait_for_store_reads<0>();
}

// region appended_kernels
// endregion

#ifndef __CUDACC_RTC__  // The launcher, generated from the launch header.
#include <cuda_runtime.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <initializer_list>
#include <numeric>
#include <type_traits>

// Guarded, so that several exports can be included in one translation unit.
#ifndef VIBEGEMM_LAUNCHER_1
#define VIBEGEMM_LAUNCHER_1
namespace vibegemm_launcher {

using Size = long long;
using Sizes = std::initializer_list<Size>;

inline Size floor_mod(Size left, Size right) { return (left % right + right) % right; }
inline Size floor_div(Size left, Size right) { return (left - floor_mod(left, right)) / right; }
inline Size cdiv(Size left, Size right) { return -floor_div(-left, right); }
inline Size padded(Size bytes) { return cdiv(bytes, 256) * 256; }
inline bool usable(const void* address) { return address && reinterpret_cast<size_t>(address) % 16 == 0; }

inline int multiprocessors() {
  int device = 0, count = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
  return count;
}

// The driver's names are restated here, since cuda.h would clash with a kernel's own CUtensorMap.
struct alignas(128) Descriptor {
  unsigned char bytes[128];
};
enum class Element { kUINT8 = 0, kINT32 = 3, kINT64 = 5, kFLOAT16 = 6, kFLOAT32 = 7, kBFLOAT16 = 9 };

// Lists run from the contiguous dimension outwards. The offset and the strides count elements.
inline bool encode(Descriptor& map, const void* base, Size offset, Element element, int element_bytes,
                   Sizes shape, Sizes strides, Sizes box, int swizzle, int l2_promotion) {
  using Encode = int (*)(Descriptor*, Element, unsigned, const void*, const Size*, const Size*, const int*,
                         const int*, int, int, int, int);
  static const Encode encode_tiled = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<Encode>(function);
  }();
  Size byte_strides[5] = {};
  int sides[5] = {}, steps[5] = {1, 1, 1, 1, 1};
  std::transform(strides.begin(), strides.end(), byte_strides, [&](Size each) { return each * element_bytes; });
  std::copy(box.begin(), box.end(), sides);
  return encode_tiled &&
         encode_tiled(&map, element, shape.size(), static_cast<const char*>(base) + offset * element_bytes,
                      shape.begin(), byte_strides, sides, steps, /*interleave=*/0, std::min(swizzle / 32, 3),
                      std::min(l2_promotion / 64, 3), /*fill=*/0) == 0;
}

// An argument as the type that the kernel declares for it.
template <typename Declared, typename Given>
Declared as_parameter(const Given& given) {
  if constexpr (std::is_arithmetic_v<Given> && std::is_arithmetic_v<Declared>) {
    return static_cast<Declared>(given);
  } else {
    Declared parameter;
    std::memcpy(static_cast<void*>(&parameter), &given, std::min(sizeof(Declared), sizeof(Given)));
    return parameter;
  }
}

template <typename Declared, typename Given>
bool fits(const Given& given) {
  if constexpr (std::is_integral_v<Given> && std::is_integral_v<Declared>) {
    return static_cast<Given>(static_cast<Declared>(given)) == given;
  } else {
    return true;
  }
}

inline dim3 extent(Sizes sizes) {
  unsigned sides[3] = {1, 1, 1};
  // A size that would wrap becomes zero, which the launch refuses.
  std::transform(sizes.begin(), sizes.end(), sides, [](Size each) { return fits<int>(each) ? each : 0; });
  return {sides[0], sides[1], sides[2]};
}

template <typename... Declared, typename... Given>
cudaError_t launch(void (*kernel)(Declared...), Sizes grid, Sizes block, Sizes cluster, Size shared_memory,
                   bool dependent, bool cooperative, cudaStream_t stream, const Given&... arguments) {
  if (!(fits<Declared>(arguments) && ...)) return cudaErrorInvalidValue;
  const cudaError_t status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_memory);
  if (status != cudaSuccess) return status;
  cudaLaunchAttribute attributes[3] = {};
  cudaLaunchConfig_t config = {extent(grid), extent(block), size_t(shared_memory), stream, attributes, 0};
  if (const dim3 blocks = extent(cluster); blocks.x * blocks.y * blocks.z != 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {blocks.x, blocks.y, blocks.z};
  }
  if (dependent) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (cooperative) {
    attributes[config.numAttrs].id = cudaLaunchAttributeCooperative;
    attributes[config.numAttrs++].val.cooperative = 1;
  }
  return cudaLaunchKernelEx(&config, kernel, as_parameter<Declared>(arguments)...);
}

}  // namespace vibegemm_launcher
#endif

// In this namespace the launcher's helpers hide any of the kernel's that have the same names.
namespace vibegemm_launcher {

// The bytes of device memory that vibegemm_gemm needs at this shape, on the current device.
// Zero them once, before the first launch at that shape. Each stream needs its own.
extern "C" size_t vibegemm_gemm_workspace_bytes(long long M_, long long N_, long long K_) {
  return 0;
}

// Enqueues gemm on `stream`. Tensors are dense device arrays, aligned to 16 bytes:
//   A_: bf16[M, K]
//   B_: bf16[N, K]
//   D_: bf16[M, N]
// A shape that the kernel does not claim gives cudaErrorInvalidValue.
extern "C" cudaError_t vibegemm_gemm(const void* A_, const void* B_, void* D_, long long M_, long long N_, long long K_, void* workspace, cudaStream_t stream) {
  const Size SMS_ = multiprocessors();
  if (std::min<Size>({SMS_, M_, N_, K_}) < 1) return cudaErrorInvalidValue;
  [[maybe_unused]] const Size pitch_of_A = K_;
  [[maybe_unused]] const Size alignment_of_A = std::gcd<Size, Size>(16, K_ * 2LL);
  [[maybe_unused]] const Size pitch_of_B = K_;
  [[maybe_unused]] const Size alignment_of_B = std::gcd<Size, Size>(16, K_ * 2LL);
  [[maybe_unused]] const Size pitch_of_D = N_;
  [[maybe_unused]] const Size alignment_of_D = std::gcd<Size, Size>(16, N_ * 2LL);
  [[maybe_unused]] const Size band_ = 16;
  [[maybe_unused]] const Size tiles_ = cdiv(M_, 128) * cdiv(N_, 512);
  [[maybe_unused]] const Size resident_ = std::max<Size>({1, floor_div(SMS_, 2)});
  [[maybe_unused]] const Size workers_ = cdiv(tiles_, cdiv(tiles_, resident_));
if (!usable(A_) || !usable(B_) || !usable(D_)) return cudaErrorInvalidValue;
  if (!(alignment_of_A >= 16LL)) return cudaErrorInvalidValue;
  if (!(alignment_of_B >= 16LL)) return cudaErrorInvalidValue;
  if (!(alignment_of_D >= 16LL)) return cudaErrorInvalidValue;
  if (!(floor_mod(N_, 8) == 0LL)) return cudaErrorInvalidValue;
  cudaError_t status = cudaSuccess;
  if (status == cudaSuccess) {
    Descriptor a_map_;
    if (!encode(a_map_, A_, 0, Element::kBFLOAT16, 2, {K_, M_}, {pitch_of_A}, {64, 64}, 128, 128))
      return cudaErrorInvalidValue;
    Descriptor a_edge_;
    if (!encode(a_edge_, A_, 0, Element::kBFLOAT16, 2, {K_, M_}, {pitch_of_A}, {64, floor_mod(M_ - 1LL, 64) + 1LL}, 128, 128))
      return cudaErrorInvalidValue;
    Descriptor b_map_;
    if (!encode(b_map_, B_, 0, Element::kBFLOAT16, 2, {K_, N_}, {pitch_of_B}, {64, 256}, 128, 128))
      return cudaErrorInvalidValue;
    Descriptor b_edge_;
    if (!encode(b_edge_, B_, 0, Element::kBFLOAT16, 2, {K_, N_}, {pitch_of_B}, {64, floor_mod(N_ - 1LL, 256) + 1LL}, 128, 128))
      return cudaErrorInvalidValue;
    Descriptor d_map_;
    if (!encode(d_map_, D_, 0, Element::kBFLOAT16, 2, {N_, M_}, {pitch_of_D}, {64, 16}, 128, 128))
      return cudaErrorInvalidValue;
    status = vibegemm_launcher::launch(
        ::gemm, /*grid=*/{workers_ * 2LL}, /*block=*/{384}, /*cluster=*/{2},
        /*shared_memory=*/229760, /*dependent=*/true, /*cooperative=*/false,
        stream, a_map_, a_edge_, b_map_, b_edge_, d_map_, M_, N_, K_, band_);
  }
  return status;
}

}  // namespace vibegemm_launcher

using vibegemm_launcher::vibegemm_gemm;
using vibegemm_launcher::vibegemm_gemm_workspace_bytes;
#endif

// vibegemm manifest: {"format":1,"architecture":"sm90a","shapes":[{"M":4096,"N":4096,"K":4096},{"M":259,"N":264,"K":144},{"M":3,"N":24,"K":8},{"M":17,"N":40,"K":656}],"config":{"mma":"wgmma","load":"tma","swizzle":true,"tile_m":128,"tile_n":256,"consumers":2,"stages":0,"schedule":"cooperative","overlap_mma":true,"store":"tma","defer_store":true,"persistent":true,"band":16,"cluster_n":2,"dependent_launch":true},"spec":{"variant_id":"gemm","reference":"torch.nn.functional.linear without a bias","architectures":["sm80","sm90a"],"shapes":[{"M":4096,"N":4096,"K":4096}],"tensors":{"A":{"shape":["M","K"],"dtype":"bf16"},"B":{"shape":["N","K"],"dtype":"bf16"},"D":{"shape":["M","N"],"dtype":"bf16"}},"ops":[{"op":"gemm","inputs":["A","B"],"output":"D"}],"outputs":["D"]}}
