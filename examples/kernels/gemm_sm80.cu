// Exported by VibeGEMM: gemm for sm80.
//
// It passed on the CPU interpreter at 259x263x144; 3x21x8; 17x39x656; 3x21x4176; 256x256x256. It was not run
// on a GPU, and not timed.
// Candidate c10 of run 20270108-111549-61302d, whose ledger then ended with the hash
// 58cf04ef85093a65b6c0791e4639e829564b9a5a55107fb2845d01ad7cad890c.
// Build: nvcc -std=c++17 -O3 --expt-relaxed-constexpr -gencode arch=compute_80,code=sm_80 -c FILE.cu
// The C++ launcher is at the end.

// gemm: 128x256x64 tiles on mma.sync, by 2x4 warps, with FP32 sums.
//
// /// launch
// preconditions = ["A.alignment >= 16", "B.alignment >= 16", "K % 8 == 0"]
// deterministic = true
//
// [constants]
// band = 8
// tiles = "cdiv(M, 128) * cdiv(N, 256)"
// workers = "tiles"
//
// [[kernel]]
// name = "gemm"
// grid = ["workers"]
// block = [256]
// shared_memory = 147456
// args = [
//   "A", "A.pitch",
//   "B", "B.pitch",
//   "D", "D.pitch",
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
constexpr int THREADS = 256;

// A warp sums FRAGMENTS strips of 16 rows, FRAGMENT_STRIDE rows apart. Within a strip, accumulator i
// of a lane is at row lane / 4 + (i & 2) * 4 and column i / 4 * 8 + lane % 4 * 2 + i % 2.
[[maybe_unused]] constexpr int TILE_WARPS = 8;
constexpr int FRAGMENTS = 4;
constexpr int FRAGMENT_STRIDE = 16;
constexpr int ACCUMULATORS = 32;
constexpr int RESULTS = 32;  // that a lane stores of each strip

__device__ __forceinline__ u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// Rounds two sums to the elements of one 32-bit word.
__device__ __forceinline__ u32 pack(float2 pair) {
  u32 word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(pair.y), "f"(pair.x));
  return word;
}

constexpr int WARPS_N = 4;
constexpr int STEPS = TILE_K / 16;  // MMAs along one K block

// Starts a copy of 16 bytes, or of zeros where the source lies outside its matrix.
__device__ __forceinline__ void copy_async(u32 target, const Element* source, bool inside) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(target), "l"(__cvta_generic_to_global(source)), "r"(inside ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but this thread's last PENDING groups of copies have landed.
template <int PENDING>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

constexpr int WHOLE = -1;  // in place of a slice's number

// An operand's tile, kept as it lies in global memory, with zeros where it reaches outside the matrix.
template <int EXTENT, bool K_MAJOR>
struct alignas(16) Box {
  static constexpr int ROWS = K_MAJOR ? EXTENT : TILE_K, COLUMNS = K_MAJOR ? TILE_K : EXTENT, CHUNKS = COLUMNS / 8;
  Element elements[ROWS * COLUMNS];

  // The bytes before an element of row `top + row`, where `top` is a multiple of 8.
  static __device__ __forceinline__ u32 offset(u32 top, u32 row, u32 column) {
    // A row's 16-byte chunks are permuted, so that eight rows of one column fall in different banks.
    constexpr int SPAN = CHUNKS % 8 == 0 ? 8 : CHUNKS & -CHUNKS;
    column ^= row % 8 / (8 / SPAN) * 8;
    return (row * COLUMNS + column) * 2 + top * COLUMNS * 2;
  }
};

// One thread's part in moving an operand, a K block at a time. The block of threads covers a box in
// passes of whole rows, with 16 bytes for each thread.
template <int EXTENT, bool K_MAJOR>
struct Mover {
  using Tile = Box<EXTENT, K_MAJOR>;
  static constexpr int PASS_ROWS = THREADS / Tile::CHUNKS, PASSES = cdiv(Tile::ROWS, PASS_ROWS);
  const u32 row = threadIdx.x / Tile::CHUNKS, column = threadIdx.x % Tile::CHUNKS * 8;
  const Element* source;
  i64 pitch;
  int rows_left, columns_left;  // of the matrix, from this thread's first chunk of the K block

  // Points at element (`first`, `k`) of an operand of `size` by K.
  __device__ __forceinline__ Mover(const Element* matrix, i64 pitch, int size, int K, int first, int k) : pitch(pitch) {
    const int top = (K_MAJOR ? first : k) + row, left = (K_MAJOR ? k : first) + column;
    source = matrix + top * pitch + left;
    rows_left = (K_MAJOR ? size : K) - top;
    columns_left = (K_MAJOR ? K : size) - left;
  }

  __device__ __forceinline__ bool takes_part(int pass) const {
    return (pass + 1) * PASS_ROWS <= Tile::ROWS || pass * PASS_ROWS + row < Tile::ROWS;
  }

  __device__ __forceinline__ u32 target(int pass) const {
    return Tile::offset(pass * PASS_ROWS / 8 * 8, pass * PASS_ROWS % 8 + row, column);
  }

  // Steps from one pass to the next, and from the last to the next K block.
  __device__ __forceinline__ void advance(int pass) {
    source += PASS_ROWS * pitch;
    if (pass < PASSES - 1) return;
    source += (K_MAJOR ? TILE_K : TILE_K * pitch) - PASSES * PASS_ROWS * pitch;
    (K_MAJOR ? columns_left : rows_left) -= TILE_K;
  }

  __device__ __forceinline__ void copy(Tile& box, int slice) {
    const int rows = columns_left > 0 ? rows_left : 0;
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      if (slice != WHOLE && slice != pass * STEPS / PASSES) continue;
      if (takes_part(pass)) copy_async(shared_address(&box) + target(pass), source, pass * PASS_ROWS < rows);
      advance(pass);
    }
  }
};

// A warp's operands for one step, as squares of 16 x 16. A square is four 8 x 8 matrices, one in each word:
// A's go down its rows first and B's along K first, which is the order in which mma.sync takes them.
struct Fragments {
  u32 a[FRAGMENTS][4], b[ACCUMULATORS / 8][4];
};
enum class Side { A, B };

// Reads the square that starts at row `first` of A or of B, and at `k`.
template <Side SIDE, int EXTENT, bool K_MAJOR>
__device__ __forceinline__ void read_square(u32 (&words)[4], Box<EXTENT, K_MAJOR>& box, int first, int k) {
  const u32 lane = threadIdx.x % 32;
  // Eight lanes point at the rows of each matrix.
  const u32 down = (SIDE == Side::A ? lane / 8 % 2 : lane / 16) * 8;
  const u32 along = (SIDE == Side::A ? lane / 16 : lane / 8 % 2) * 8;
  if constexpr (K_MAJOR) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(&box) + box.offset(first, down + lane % 8, k + along))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(&box) + box.offset(k, along + lane % 8, first + down))
                 : "memory");
  }
}

// d += a * b, for 16 x 16 by 16 x 8.
__device__ __forceinline__ void mma(float* d, const u32* a, const u32* b) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

__device__ __forceinline__ void multiply(float (&acc)[FRAGMENTS][ACCUMULATORS], const Fragments& fragments) {
#pragma unroll
  for (int j = 0; j < ACCUMULATORS / 4; ++j) {
#pragma unroll
    for (int i = 0; i < FRAGMENTS; ++i) {
      const int f = j % 2 ? FRAGMENTS - 1 - i : i;  // to and fro, so that each MMA reuses an operand of the last
      mma(&acc[f][4 * j], fragments.a[f], &fragments.b[j / 2][j % 2 * 2]);
    }
  }
}

// One output tile, and the K blocks that this thread block sums for it.
struct Work {
  int m, n;
  int k_begin, k_end;
};

// Hands a worker, which is one thread block, its one tile.
struct Scheduler {
  int tiles_m, tiles_n, k_blocks, band;
  int unit = blockIdx.x, units;

  __device__ Scheduler(int M, int N, int K, int band)
      : tiles_m(cdiv(M, TILE_M)),
        tiles_n(cdiv(N, TILE_COLUMNS)),
        k_blocks(cdiv(K, TILE_K)),
        band(band) {
    units = tiles_m * tiles_n;
  }

  __device__ bool done() const { return unit >= units; }

  __device__ bool next(Work& work) {
    if (done()) return false;
    const int tile = unit;
    work.k_begin = 0;
    work.k_end = k_blocks;
    place(tile, work);
    unit = units;
    return true;
  }

  __device__ void place(int tile, Work& work) const {
    // Tiles go down the columns of a band of rows, and every other band runs right to left.
    const int band_index = tile / (band * tiles_n), within = tile % (band * tiles_n);
    const int rows = min(band, tiles_m - band_index * band);
    const int tile_m = band_index * band + within % rows;
    const int tile_n = band_index % 2 ? tiles_n - 1 - within / rows : within / rows;
    work.m = tile_m * TILE_M;
    work.n = tile_n * TILE_COLUMNS;
  }
};

// region shared_storage
constexpr int STAGES = 3;

struct Stage {
  Box<128, true> a;
  Box<256, true> b;
};

struct Shared {
  union {
    Stage stages[STAGES];
    Element staging[TILE_WARPS][16 * (2 * RESULTS + 8)];
  };
};
static_assert(sizeof(Shared) <= 147456, "raise shared_memory in the header");
// endregion

// Writes a warp's strips through shared memory, so that adjacent lanes store adjacent bytes. Each warp
// has a buffer of its own, whose rows are padded to keep eight of them in different banks.
struct Writer {
  static constexpr int COLUMNS = 2 * RESULTS, PITCH = COLUMNS + 8;
  Element* staging;

  __device__ explicit Writer(Element* staging) : staging(staging) {}

  // `pair(f, i)` gives results i and i + 1 of strip f.
  template <class Pair>
  __device__ __forceinline__ void write(Element* matrix, i64 pitch, int M, int N, int row, int column, Pair pair) {
    const u32 lane = threadIdx.x % 32;
    const bool whole = column + COLUMNS <= N && pitch % 8 == 0 && reinterpret_cast<u64>(matrix + column) % 16 == 0;
#pragma unroll
    for (int f = 0; f < FRAGMENTS; ++f, row += FRAGMENT_STRIDE) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < RESULTS; i += 2) {
        Element* const slot = staging + (lane / 4 + (i & 2) * 4) * PITCH + i / 4 * 8 + lane % 4 * 2;
        *reinterpret_cast<u32*>(slot) = pack(pair(f, i));
      }
      __syncwarp();
      if (whole) {
        drain<uint4>(matrix + row * pitch + column, pitch, M - row, COLUMNS);
      } else {
        drain<Element>(matrix + row * pitch + column, pitch, M - row, N - column);
      }
    }
  }

  // Copies the strip's first `rows` and `columns`, one Piece a lane at a time.
  template <class Piece>
  __device__ __forceinline__ void drain(Element* strip, i64 pitch, int rows, int columns) const {
    constexpr int WIDTH = sizeof(Piece) / sizeof(Element), ROW_PIECES = COLUMNS / WIDTH;
#pragma unroll 4
    for (int first = 0; first < 16 * ROW_PIECES; first += 32) {
      const u32 piece = first + threadIdx.x % 32;
      const int r = piece / ROW_PIECES, c = piece % ROW_PIECES * WIDTH;
      if (r < rows && c < columns) {
        *reinterpret_cast<Piece*>(strip + r * pitch + c) = *reinterpret_cast<const Piece*>(staging + r * PITCH + c);
      }
    }
  }
};

// region helpers
// endregion

extern "C" __global__ void __launch_bounds__(THREADS, 1) gemm(
    const Element* __restrict__ a, i64 a_pitch,
    const Element* __restrict__ b, i64 b_pitch,
    // region parameters
    __nv_bfloat16* __restrict__ d, i64 d_pitch,
    // endregion
    int M, int N, int K, int band) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  // The shuffle tells the compiler that the whole warp agrees on this value.
  const int warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0);
  Scheduler scheduler(M, N, K, band);
  Work work{};

  [[maybe_unused]] const int tile_warp = warp;
  const int warp_row = warp / WARPS_N * FRAGMENTS * 16, warp_column = warp % WARPS_N * 2 * RESULTS;

  // Reads what this warp multiplies at one step of a K block.
  const auto read = [&](Fragments& fragments, Stage& stage, int step) {
#pragma unroll
    for (int f = 0; f < FRAGMENTS; ++f) read_square<Side::A>(fragments.a[f], stage.a, warp_row + f * 16, step * 16);
#pragma unroll
    for (int j = 0; j < RESULTS / 8; ++j) {
      read_square<Side::B>(fragments.b[j], stage.b, warp_column + j * 16, step * 16);
    }
  };

  Writer writer(shared.staging[warp]);

  while (scheduler.next(work)) {
    const int row = work.m + warp_row, column = work.n + warp_column;

    // region mainloop_input_movement
    Mover<128, true> a_mover(a, a_pitch, M, K, work.m, work.k_begin * TILE_K);
    Mover<256, true> b_mover(b, b_pitch, N, K, work.n, work.k_begin * TILE_K);
    // Starts the next K block, `k`, on its way into a stage: all of it, or one step's slice.
    const auto load = [&](int k, int index, int slice = WHOLE) {
      Stage& stage = shared.stages[index];
      if (k >= work.k_end) return;
      a_mover.copy(stage.a, slice);
      b_mover.copy(stage.b, slice);
    };
    // endregion

#pragma unroll 1
    for (int i = 0; i < STAGES - 1; ++i) {
      load(work.k_begin + i, i);
      commit_copies();
    }

    float acc[FRAGMENTS][ACCUMULATORS] = {};
    // Each step's MMAs run one step late, and so hide the next reads, across the barrier too.
    Fragments fragments[2] = {};
    int index = 0, drained = STAGES - 1;
    for (int k = work.k_begin; k < work.k_end; ++k) {
      Stage& stage = shared.stages[index];
      wait_for_copies<STAGES - 2>();
      __syncthreads();
      // region mma_accumulation_loop
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        read(fragments[step % 2], stage, step);
        load(k + STAGES - 1, drained, step);
        multiply(acc, fragments[1 - step % 2]);
      }
      // endregion
      commit_copies();
      drained = index;
      if (++index == STAGES) index = 0;
    }
    multiply(acc, fragments[1]);
    __syncthreads();  // the results take the stages' place

    // region epilogue
    writer.write(d, d_pitch, M, N, row, column,
        [&](int f, int i) { return make_float2(acc[f][i], acc[f][i + 1]); });
    // endregion
  }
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
  [[maybe_unused]] const Size band_ = 8;
  [[maybe_unused]] const Size tiles_ = cdiv(M_, 128) * cdiv(N_, 256);
  [[maybe_unused]] const Size workers_ = tiles_;
if (!usable(A_) || !usable(B_) || !usable(D_)) return cudaErrorInvalidValue;
  if (!(alignment_of_A >= 16LL)) return cudaErrorInvalidValue;
  if (!(alignment_of_B >= 16LL)) return cudaErrorInvalidValue;
  if (!(floor_mod(K_, 8) == 0LL)) return cudaErrorInvalidValue;
  cudaError_t status = cudaSuccess;
  if (status == cudaSuccess) {
    status = vibegemm_launcher::launch(
        ::gemm, /*grid=*/{workers_}, /*block=*/{256}, /*cluster=*/{1},
        /*shared_memory=*/147456, /*dependent=*/false, /*cooperative=*/false,
        stream, A_, pitch_of_A, B_, pitch_of_B, D_, pitch_of_D, M_, N_, K_, band_);
  }
  return status;
}

}  // namespace vibegemm_launcher

using vibegemm_launcher::vibegemm_gemm;
using vibegemm_launcher::vibegemm_gemm_workspace_bytes;
#endif

// vibegemm manifest: {"format":1,"architecture":"sm80","shapes":[{"M":4096,"N":4096,"K":4096},{"M":259,"N":263,"K":144},{"M":3,"N":21,"K":8},{"M":17,"N":39,"K":656},{"M":3,"N":21,"K":4176},{"M":256,"N":256,"K":256}],"config":{"mma":"mma_sync","load":"cp_async","ldmatrix":true,"swizzle":true,"tile_m":128,"tile_n":256,"warps_n":4,"stages":0,"overlap_mma":true,"store":"staged","band":8},"spec":{"variant_id":"gemm","reference":"torch.nn.functional.linear without a bias","architectures":["sm80","sm90a"],"shapes":[{"M":4096,"N":4096,"K":4096}],"tensors":{"A":{"shape":["M","K"],"dtype":"bf16"},"B":{"shape":["N","K"],"dtype":"bf16"},"D":{"shape":["M","N"],"dtype":"bf16"}},"ops":[{"op":"gemm","inputs":["A","B"],"output":"D"}],"outputs":["D"]}}
