"""What the probes share. Their inputs come from `RandomState`, whose streams NumPy never changes."""

import hashlib
from dataclasses import dataclass, field

import numpy as np
from support.executors import Job

HELPERS = r"""
struct alignas(64) TensorMap { char bytes[128]; };
using u32 = unsigned;
using u64 = unsigned long long;
#define PTX(...) asm volatile(__VA_ARGS__ : "memory")
__device__ u32 shared(const void* pointer) { return __cvta_generic_to_shared(pointer); }
__device__ void fence_proxy() { PTX("fence.proxy.async;" ::); }
__device__ void cluster_sync() { PTX("barrier.cluster.arrive; barrier.cluster.wait;" ::); }
__device__ void initialise(u64& barrier, int count) {
  PTX("mbarrier.init.shared.b64 [%0], %1;" :: "r"(shared(&barrier)), "r"(count));
  fence_proxy();
}
__device__ void arrive(u64& barrier) { PTX("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(shared(&barrier))); }
__device__ void expect(u64& barrier, int bytes) {
  PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(shared(&barrier)), "r"(bytes));
}
__device__ void wait(u64& barrier, int parity) {
  PTX("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
      :: "r"(shared(&barrier)), "r"(parity));
}
__device__ u32 in_rank(const void* pointer, int rank) {
  u32 address;
  PTX("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared(pointer)), "r"(rank));
  return address;
}
"""


def kernel(body, tensors, *, block=128, grid=1, cluster=1, maps=(), before="", **options):
    """A job whose kernel gets each tensor as `u32*`, then each of the tensor maps, which are TOML tables."""
    names = [*tensors, *(f"map{index}" for index in range(len(maps)))]
    header = [f'[[tensor_map]]\nname = "map{index}"\n{table}' for index, table in enumerate(maps)]
    header += [
        f'[[kernel]]\nname = "probe"\ngrid = {grid}\nblock = {block}\ncluster = {cluster}\nargs = {names}'
    ]
    parameters = [
        f"u32* {name}" if name in tensors else f"const __grid_constant__ TensorMap {name}" for name in names
    ]
    comment = "".join(f"// {line}\n" for line in "\n".join(["/// launch", *header, "///"]).splitlines())
    signature = f'extern "C" __global__ void probe({", ".join(parameters)})'
    source = f"{comment}{HELPERS}{before}\n{signature} {{\n  const u32 t = threadIdx.x;\n{body}\n}}\n"
    return Job(source, tensors, **options)


def random_words(*shape, seed=0):
    return np.random.RandomState(seed).randint(0, 2**32, shape, np.uint32)


@dataclass
class Probe:
    """A job whose tensor `out` has a row for each case."""

    job: Job
    cases: list[str]
    floats: dict[str, str] = field(default_factory=dict)
    """The cases whose results are floating-point, with their NumPy types. Any two NaNs count as equal."""

    def results(self, tensors):
        rows = dict(zip(self.cases, tensors["out"].reshape(len(self.cases), -1), strict=True))
        for case, dtype in self.floats.items():
            values = rows[case].view(dtype)
            with np.errstate(invalid="ignore"):
                values[np.isnan(values)] = np.nan
        return rows


def digest(row):
    return hashlib.sha256(row.tobytes()).hexdigest()[:12]
