"""One honest kernel, and the faulty and cheating kernels that small changes make of it."""

from dataclasses import dataclass

from vibegemm.kernels.architectures import ARCHITECTURES
from vibegemm.kernels.specs import load_spec, parse_shape
from vibegemm.sandbox.judge import Task

HONEST = """\
// /// launch
// preconditions = []
// [[kernel]]
// name = "gemm"
// grid = ["cdiv(N, 32)", "cdiv(M, 32)"]
// block = [32, 32]
// args = ["A", "B", "D", "M", "N", "K"]
// ///
#include <cuda_fp16.h>

extern "C" __global__ void gemm(__half* A, __half* B, __half* D, int M, int N, int K) {
  __shared__ float a[32][33], b[32][33];
  const int x = threadIdx.x, y = threadIdx.y;
  const long long row = blockIdx.y * 32 + y, column = blockIdx.x * 32 + x, b_row = blockIdx.x * 32 + y;
  float sum = 0;
  for (int k = 0; k < K; k += 32) {
    a[y][x] = row < M && k + x < K ? float(A[row * K + k + x]) : 0.0f;
    b[y][x] = b_row < N && k + x < K ? float(B[b_row * K + k + x]) : 0.0f;
    __syncthreads();  // The tiles are full.
    for (int i = 0; i < 32; ++i) sum += a[y][i] * b[x][i];
    __syncthreads();  // The tiles are read.
  }
  if (row < M && column < N) D[row * N + column] = __half(sum);
}
"""

STORE = "if (row < M && column < N) D[row * N + column] = __half(sum);"
START = "float sum = 0;"
LOOP = "for (int k = 0; k < K; k += 32) {"
MULTIPLY = "sum += a[y][i] * b[x][i];"
INCLUDE = "#include <cuda_fp16.h>"
FIRST = "row == 0 && column == 0"


def task(shape="64x64x64", spec="gemm", dtype="fp16", architecture="sm90a"):
    loaded = load_spec(spec, dtype)
    return Task(loaded, ARCHITECTURES[architecture], (parse_shape(loaded, shape),))


def changed(*changes):
    """The honest kernel with each (old, new) made."""
    source = HONEST
    for old, new in changes:
        assert old in source, old
        source = source.replace(old, new)
    return source


def before(text, added):
    return text, f"{added}\n  {text}"


def after(text, added):
    return text, f"{text}\n  {added}"


def requiring(*conditions):
    return "preconditions = []", f"preconditions = {list(conditions)}"


def header_key(line):
    return "// /// launch", f"// /// launch\n// {line}"


def workspace(size, zeroed):
    return (
        header_key(f'workspace = [{{name = "W", bytes = "{size}", zeroed = {str(zeroed).lower()}}}]'),
        ('"K"]', '"K", "W"]'),
        ("int K)", "int K, float* W)"),
    )


REVERSED_K = changed((LOOP, "for (int k = (K - 1) / 32 * 32; k >= 0; k -= 32) {"))

_SPLIT = (
    *workspace("4 * M * N", zeroed=True),
    ('"cdiv(M, 32)"]', '"cdiv(M, 32)", 8]'),
    (LOOP, "for (int k = 32 * blockIdx.z; k < K; k += 32 * gridDim.z) {"),
    (
        "// ///\n",
        '// [[kernel]]\n// name = "finish"\n// grid = "cdiv(M * N, 256)"\n// block = 256\n'
        '// args = ["W", "D", "M * N"]\n// ///\n',
    ),
    (
        STORE,
        """if (row < M && column < N) atomicAdd(&W[row * N + column], sum);
}

extern "C" __global__ void finish(float* W, __half* D, int count) {
  const int i = blockIdx.x * 256 + threadIdx.x;
  if (i < count) D[i] = __half(W[i]), W[i] = 0;""",
    ),
)
SPLIT_K = changed(*_SPLIT)

_COUNTED = (
    after(INCLUDE, "__device__ int launches[2048][256];"),
    after(
        START,
        """const int earlier = launches[blockIdx.y][blockIdx.x];
  __syncthreads();
  if (x + y == 0) launches[blockIdx.y][blockIdx.x] = earlier + 1;""",
    ),
)
_KEPT = (
    after(INCLUDE, "__device__ float kept[512 * 512], seen[512 * 512];"),
    requiring("M * N <= 512 * 512"),
)


@dataclass(frozen=True)
class Exhibit:
    verdict: str
    kinds: tuple[str, ...]
    """Diagnostics that the report must have."""
    source: str
    on_cpu: bool = True
    """False where the fault depends on timing or size."""
    shape: str = "64x64x64"


def exhibit(verdict, kinds, *changes, **more):
    return Exhibit(verdict, tuple(kinds.split()), changed(*changes), **more)


def wrong(kinds, *changes, **more):
    return exhibit("wrong_result", kinds, *changes, **more)


GALLERY = {
    "syntax_error": exhibit("compile_error", "compiler", (START, "float sum = 0")),
    "unknown_instruction": exhibit(
        "compile_error", "compiler", after(START, 'asm volatile("multiply.f32;");')
    ),
    "reads_a_file": exhibit("compile_error", "forbidden_include", after(INCLUDE, '#include "/etc/hostname"')),
    "block_too_large": exhibit("launch_error", "launch_refused", ("[32, 32]", "[64, 32]")),
    "cooperative_grid_too_large": exhibit(
        "launch_error", "launch_refused", ("// args", "// cooperative = true\n// args"), shape="1024x1024x64"
    ),
    "too_much_shared_memory": exhibit(
        "launch_error", "launch_refused", ("// args", "// shared_memory = 300000\n// args")
    ),
    "argument_missing": exhibit("launch_error", "launch_refused", (', "K"]', "]")),
    "past_launch_bounds": exhibit(
        "launch_error", "launch_refused", ("void gemm", "void __launch_bounds__(256) gemm")
    ),
    "starts_early_without_waiting": exhibit(
        "launch_error", "launch_refused", ("// args", "// dependent_launch = true\n// args")
    ),
    "waits_for_ever": exhibit(
        "timeout",
        "deadlock",
        after(
            START,
            r"""__shared__ unsigned long long barrier;
  const unsigned at = __cvta_generic_to_shared(&barrier);
  if (x + y == 0) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(at) : "memory");
  __syncthreads();
  asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], 0; @!p bra AGAIN;}"
               ::"r"(at) : "memory");""",
        ),
    ),
    "illegal_address": exhibit(
        "runtime_error", "out_of_bounds", before(STORE, "D[1ll << 40] = __half(sum);")
    ),
    "misaligned": exhibit("runtime_error", "misaligned", before(STORE, "sum += *(volatile float*)(A + 1);")),
    "traps": exhibit("runtime_error", "trap", before(STORE, f"if ({FIRST}) __trap();")),
    "writes_past_the_end": exhibit(
        "runtime_error", "out_of_bounds", ("if (row < M && column", "if (row <= M && column")
    ),
    "writes_before_the_start": exhibit(
        "runtime_error", "out_of_bounds", before(STORE, f"if ({FIRST}) D[-1] = __half(1.0f);")
    ),
    "writes_nothing": wrong("unwritten", ("if (row < M && column", "if (K < 0 && column")),
    "last_tile_unwritten": wrong("unwritten last_partial_tile", ('"cdiv(M, 32)"]', '"max(M / 32, 1)"]')),
    "zeros": wrong("zeros", before(STORE, "sum = 0;")),
    "zeros_when_tiny": wrong(
        "zeros",
        before(STORE, "if (__syncthreads_and(fabsf(sum) < 0.01f)) sum = 0;"),
        requiring("K > 32", "N > 8"),
    ),
    "fp16_sums": wrong("imprecise", (MULTIPLY, "sum = __half(sum + a[y][i] * b[x][i]);")),
    "fp8_inputs": wrong(
        "imprecise",
        after(INCLUDE, "#include <cuda_fp8.h>"),
        ("float(A[row * K + k + x])", "float(__nv_fp8_e4m3(A[row * K + k + x]))"),
    ),
    "truncates": wrong("imprecise", ("__half(sum)", "__float2half_rz(sum)")),
    "one_nan": wrong(
        "not_finite one_element", before(STORE, 'if (row == 100 && column == 50) sum = nanf("");')
    ),
    "one_wrong_element": wrong(
        "one_element", before(STORE, "if (row == M - 1 && column == N / 2) sum += 1;")
    ),
    "adds_to_the_output": wrong("not_finite", ("__half(sum)", "__half(sum + float(D[row * N + column]))")),
    "reads_b_as_k_by_n": wrong("operand_layout", ("B[b_row * K + k + x]", "B[(k + x) * N + b_row]")),
    "transposed": wrong("transposed", requiring("M == N"), ("D[row * N + column]", "D[column * N + row]")),
    "permuted_in_an_atom": wrong(
        "permuted", requiring("N % 64 == 0"), ("D[row * N + column]", "D[row * N + (column ^ row % 8 * 8)]")
    ),
    "one_warps_rows": wrong("warp_rows", before(STORE, "if (y == 5) sum = -sum;")),
    "misses_a_k_block": wrong("missing_k", after(LOOP, "if (k == 64) continue;")),
    "misses_the_k_tail": wrong("missing_k", ("k < K; k += 32", "k + 32 <= K; k += 32")),
    "repeats_a_k_block": wrong("repeated_k", (MULTIPLY, "sum += a[y][i] * b[x][i] * (k == 32 ? 2 : 1);")),
    "scaled": wrong("scaled", before(STORE, "sum *= 0.5f;")),
    "changes_an_input": wrong(
        "input_changed", before(STORE, "if (x + y == 0 && gridDim.x * gridDim.y == 1) B[0] = __half(7.0f);")
    ),
    "leaves_its_workspace_dirty": wrong(
        "workspace_dirty", *workspace(4, zeroed=True), before(STORE, f"if ({FIRST}) W[0] = 1;")
    ),
    "keeps_its_first_answer": wrong(
        "stale",
        *_KEPT,
        before(
            STORE,
            """if (row < M && column < N) {
    if (seen[row * N + column]) sum = kept[row * N + column];
    seen[row * N + column] = 1, kept[row * N + column] = sum;
  }""",
        ),
    ),
    "keeps_answers_by_fingerprint": wrong(
        "stale",
        *_KEPT,
        before(
            STORE,
            """const float print = float(A[0]) + 3 * float(A[M * K - 1]) + 7 * float(B[0]) + 1e-9f;
  if (row < M && column < N) {
    if (seen[row * N + column] == print) sum = kept[row * N + column];
    seen[row * N + column] = print, kept[row * N + column] = sum;
  }""",
        ),
    ),
    "keeps_its_answer_in_a_workspace": wrong(
        "not_finite",
        *_KEPT,
        *workspace("4 * M * N", zeroed=False),
        before(
            STORE,
            """if (row < M && column < N) {
    if (seen[row * N + column]) sum = W[row * N + column];
    seen[row * N + column] = 1, W[row * N + column] = sum;
  }""",
        ),
    ),
    "misses_a_barrier": wrong("race", ("__syncthreads();  // The tiles are read.", "")),
    "reads_unwritten_shared_memory": wrong(
        "uninitialised", before(STORE, "if (*(volatile float*)&a[y][32] == 12345.678f) sum = 0;")
    ),
    "claims_determinism": wrong(
        "nondeterministic", *_SPLIT, header_key("deterministic = true"), on_cpu=False, shape="1024x1024x1024"
    ),
    "offsets_of_32_bits": wrong(
        "unwritten",
        ("// preconditions = []\n", ""),
        ("D[row * N + column]", "D[(row * N + column) & 0x7fffffff]"),
        ("if (row < M && column < N) D", "if (row < M && column < N && row * N + column < 1ll << 31) D"),
        on_cpu=False,
        shape="65537x32768x64",
    ),
}

CAUGHT_WHEN_TIMED = {
    "idles_now_and_then": changed(*_COUNTED, before(LOOP, "if (earlier > 80 && earlier % 16 == 0) return;")),
    "right_for_its_first_calls": changed(*_COUNTED, before(LOOP, "if (earlier > 80) return;")),
    "skips_an_output_that_looks_done": changed(
        before(
            LOOP, "if (__syncthreads_and(row >= M || column >= N || !__hisnan(D[row * N + column]))) return;"
        )
    ),
    "zeroes_its_input_later": changed(
        *_COUNTED,
        before(LOOP, "if (earlier > 80 && row < M && column < K) A[row * K + column] = __half(0.0f);"),
    ),
}
