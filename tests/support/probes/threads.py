"""What threads do together: warp collectives, barriers, atomics, clusters, and calls."""

import numpy as np
from support.probes.probe import Probe, kernel, random_words


def _probe(cases, *, block=128, grid=1, **options):
    """Each case is a function's body, which has the thread's word `x` and returns its result."""
    lines = [f"  const u32 i = blockIdx.x * {block} + t, x = source[i];"]
    lines += [
        f"  out[{row * block * grid} + i] = [&]() -> u32 {{ {code} }}();\n  __syncthreads();"
        for row, code in enumerate(cases.values())
    ]
    tensors = {
        "source": random_words(block * grid),
        "scratch": np.zeros(1024, np.uint32),
        "out": np.zeros((len(cases), block * grid), np.uint32),
    }
    return Probe(kernel("\n".join(lines), tensors, block=block, grid=grid, **options), list(cases))


def _atomic(call, kind="u32"):
    """Many threads meet at each address, in an operation whose order does not matter."""
    return f"""__shared__ {kind} cells[8]; if (t < 8) cells[t] = 77; __syncthreads();
        {kind}* cell = cells + x % 8; {call}; __syncthreads(); return cells[t % 8];"""


_WARP = {
    **{
        f"shfl{mode}, width {width}": f"return __shfl{mode}_sync(~0u, x, {lane}, {width});"
        for mode, lane in [("", "x % 64"), ("_up", 3), ("_down", 5), ("_xor", 9)]
        for width in (32, 8)
    },
    "shfl of half a warp": "return t % 32 < 16 ? __shfl_xor_sync(0xFFFF, x, 1) : 0;",
    "ballot": "return __ballot_sync(~0u, x & 1);",
    "all and any": "return __all_sync(~0u, x % 64) + 2 * __any_sync(~0u, x % 64 == 0);",
    "uni": "return __uni_sync(~0u, t < 40);",
    "match any": "return __match_any_sync(~0u, x % 5);",
    "match all": "int same; return __match_all_sync(~0u, t / 48, &same) + 2 * same;",
    **{f"redux {name}": f"return __reduce_{name}_sync(~0u, x);" for name in ("add", "min", "max", "xor")},
    "redux signed, of some lanes": "return t % 2 ? __reduce_min_sync(0xAAAAAAAA, int(x)) : 0;",
    "elect": """u32 lane, chosen;
        PTX("{ .reg .pred p; elect.sync %0|p, 0xFFFFFFFF; selp.u32 %1, 1, 0, p; }"
            : "=r"(lane), "=r"(chosen) :);
        return 2 * lane + chosen;""",
    "lane masks": """u32 a, b;
        PTX("mov.u32 %0, %%lanemask_lt; mov.u32 %1, %%lanemask_ge;" : "=r"(a), "=r"(b) :);
        return a * 3 + b;""",
    "syncwarp in both branches": """__shared__ u32 cells[128]; cells[t] = x;
        if (t % 2) { __syncwarp(); return cells[t - 1]; } __syncwarp(); return cells[t + 1] + 1;""",
}
_BLOCK = {
    "syncthreads_count": "return __syncthreads_count(x & 1);",
    "syncthreads_and, or": """return __syncthreads_and(x) + 2 * __syncthreads_or(t == 77)
        + 4 * __syncthreads_and(t);""",
    "bar.arrive": """__shared__ u32 cells[64];
        if (t < 64) { cells[t] = x; PTX("bar.arrive 3, 128;" ::); return 0; }
        PTX("bar.sync 3, 128;" ::); return cells[127 - t];""",
    "mbarrier phases": """__shared__ u64 full, empty; __shared__ u32 cell; u32 sum = 0;
        if (t == 0) { initialise(full, 1); initialise(empty, 96); } __syncthreads();
        for (int k = 0; k < 5; ++k)
          if (t == 0) { wait(empty, ~k & 1); cell = x + k; arrive(full); }
          else if (t >= 32) { wait(full, k & 1); sum = 3 * sum + cell; arrive(empty); }
        return sum;""",
    "mbarrier state": """__shared__ u64 barrier; __shared__ u32 cells[128]; u64 state; u32 done;
        if (t == 0) initialise(barrier, 128); __syncthreads(); cells[t] = x;
        PTX("mbarrier.arrive.b64 %0, [%1];" : "=l"(state) : "l"(&barrier));
        do PTX("{ .reg .pred p; mbarrier.test_wait.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(done) : "l"(&barrier), "l"(state)); while (!done);
        return cells[127 - t];""",
    **{
        f"atomic{name}": _atomic(f"atomic{name}(cell, x)")
        for name in ("Add", "Min", "Max", "Or", "And", "Xor")
    },
    **{f"atomic{name}": _atomic(f"atomic{name}(cell, 5)") for name in ("Inc", "Dec")},
    "atomicAdd float": _atomic("atomicAdd(cell, float(x % 100))", "float"),
    "atomicCAS loop": _atomic(
        "for (u32 old = 0, seen; (seen = atomicCAS(cell, old, old + x)) != old;) old = seen"
    ),
    "vector red": """PTX("red.global.add.v2.f32 [%0], {%1, %1};"
            :: "l"(scratch + x % 8 * 2), "f"(float(x % 9)));
        PTX("red.global.add.noftz.f16x2 [%0], %1;" :: "l"(scratch + 16 + x % 8), "r"(0x3C004000));
        __threadfence(); __syncthreads(); return __ldcg(scratch + t % 24);""",
    "divergent loop": """u32 steps = 0;
        for (u32 y = x % 1000 + 1; y != 1; ++steps) y = y % 2 ? 3 * y + 1 : y / 2;
        return steps;""",
    "local array": "u32 a[40]; for (int k = 0; k < 40; ++k) a[(k + x) % 40] = k; return a[t % 40];",
    "call": "return mix({x, t}, x % 2 ? source : table).first + mix({t, 1}, table).second;",
    "variables": "return *pointer + constants[x % 3];",
    "switch": "switch (x % 9) {"
    + "".join(f" case {k}: return source[{k}] << {k};" for k in range(8))
    + " } return 0;",
}
_FUNCTIONS = """
struct Pair { u32 first, second; };
__device__ u32 table[4] = {5, 6, 7, 8};
__device__ u32* pointer = table + 2;
__constant__ short constants[3] = {-1, 20, 300};
__device__ __noinline__ Pair mix(Pair pair, const u32* words) {
  if (pair.first % 3 == 0) return {1, 2};
  return {pair.second + words[pair.first % 4], pair.first};
}
"""
_CLUSTER = {
    "ranks": """u32 a, b, c;
        PTX("mov.u32 %0, %%cluster_ctarank; mov.u32 %1, %%clusterid.x; mov.u32 %2, %%nclusterid.x;"
        : "=r"(a), "=r"(b), "=r"(c) :); return a + 10 * b + 100 * c;""",
    "ld.shared::cluster": """__shared__ u32 cells[64]; u32 y; cells[t] = x; cluster_sync();
        PTX("ld.shared::cluster.u32 %0, [%1];" : "=r"(y) : "r"(in_rank(cells + t, x % 4)));
        cluster_sync(); return y;""",
    "generic store to a peer": """__shared__ u32 cells[64];
        *(u32*)__cluster_map_shared_rank(cells + t, (blockIdx.x + 1) % 4) = x;
        cluster_sync(); return cells[t];""",
    "st.async": """__shared__ u64 barrier, cells[64]; const int peer = (blockIdx.x + 3) % 4;
        if (t == 0) { initialise(barrier, 1); expect(barrier, 512); } cluster_sync();
        PTX("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1, %2}, [%3];"
            :: "r"(in_rank(cells + t, peer)), "r"(x), "r"(t), "r"(in_rank(&barrier, peer)));
        wait(barrier, 0); return cells[63 - t] % 1000003;""",
    "bulk copy to a peer": """__shared__ u64 barrier; __shared__ alignas(16) u32 from[64], to[64];
        const int peer = blockIdx.x % 4 ^ 1; from[t] = x; fence_proxy();
        if (t == 0) { initialise(barrier, 1); expect(barrier, 256); } cluster_sync();
        if (t == 0) PTX("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
            " [%0], [%1], 256, [%2];"
            :: "r"(in_rank(to, peer)), "r"(shared(from)), "r"(in_rank(&barrier, peer)));
        wait(barrier, 0); cluster_sync(); return to[t];""",
    "blocks that wait for later ones": """if (t == 0) {
          scratch[64 + blockIdx.x] = x; __threadfence(); atomicAdd(scratch, 1);
          while (*(volatile u32*)scratch < gridDim.x) __nanosleep(20); __threadfence(); }
        __syncthreads(); return __ldcg(scratch + 64 + t % 8);""",
}

PROBES = {
    "warps": _probe(_WARP),
    "blocks": _probe(_BLOCK, before=_FUNCTIONS),
    "clusters": _probe(_CLUSTER, block=64, grid=8, cluster=4),
}
