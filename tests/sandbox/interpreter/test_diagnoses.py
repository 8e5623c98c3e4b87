"""Each fault is found every time, on its line, and the kernel passes once it is mended."""

import re
from contextlib import nullcontext

import numpy as np
import pytest
from support.probes.probe import kernel

from vibegemm.kernels.candidate.plan import LaunchError
from vibegemm.sandbox.interpreter import Fault, OutOfTime, Unsupported

_MAP = 'tensor = "data"\nbox = [8, 32]'
_HELPERS = r"""
__device__ void load(u32* tile, const TensorMap& map, u64& barrier, int column = 0) {
  PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, 0}], [%2];"
      :: "r"(shared(tile)), "l"(&map), "r"(shared(&barrier)), "r"(column));
}
__device__ void store(u32* tile, const TensorMap& map) {
  PTX("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {0, 8}], [%0]; cp.async.bulk.commit_group;"
      :: "r"(shared(tile)), "l"(&map));
}
__device__ void stored() { PTX("cp.async.bulk.wait_group.read 0;" ::); }
__device__ void copy(u32* to, u32* from) {
  PTX("cp.async.ca.shared.global [%0], [%1], 4; cp.async.commit_group;" :: "r"(shared(to)), "l"(from));
}
template <int PENDING> __device__ void copied() { PTX("cp.async.wait_group %0;" :: "n"(PENDING)); }
__device__ void multiply(float (&d)[4], u32* tile) {
  const u64 descriptor = shared(tile) >> 4 | 8 << 16 | 16ull << 32;
  PTX("wgmma.fence.sync.aligned;"
      "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
      "wgmma.commit_group.sync.aligned;" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(descriptor));
}
template <int PENDING> __device__ void multiplied(float (&d)[4]) {
  PTX("wgmma.wait_group.sync.aligned %4;" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "n"(PENDING));
}
"""
_SHARED = "__shared__ alignas(128) u32 tile[512]; __shared__ u64 full; float d[4] = {};\n"
_READY = "if (t == 0) initialise(full, 1); __syncthreads();\n"
_FILLED = "for (int k = t; k < 512; k += 128) tile[k] = 0x3C003C00;"
_FENCED = f"{_FILLED} fence_proxy(); __syncthreads();"


def job(body, **options):
    data = np.arange(512, dtype=np.int32).reshape(16, 32)
    return kernel(_SHARED + body, {"data": data}, maps=[_MAP], before=_HELPERS, **options)


# `«wrong|right»` marks the mistake, and `// here` the line to be named.
FAULTS = {
    "a load past the end": ("out_of_bounds", "offset 2048 of data", "data[t] = data[t + «385|384»]; // here"),
    "a store before the start": ("out_of_bounds", "offset -4 of data", "data[int(t) - «1|0»] = 1; // here"),
    "a wild pointer": ("out_of_bounds", "in no buffer", "*«(u32*)u64(data[64])|data» = 1; // here"),
    "past shared memory": (
        "out_of_bounds",
        "of shared memory",
        "tile[t * data[«9|1»]] = t; // here\ndata[t + 64] = tile[t * data[1]] + tile[t];",
    ),
    "a misaligned vector": (
        "misaligned",
        "16 bytes",
        "((uint4*)(data + data[«2|4»]))[t % 64 + 2] = {}; // here",
    ),
    "no barrier before a read": (
        "race",
        "warp 3 at line",
        "tile[t] = t; «|__syncthreads();»\ndata[t] = tile[127 - t]; // here",
    ),
    "no barrier before a write": (
        "race",
        "reads, and nothing orders",
        "tile[t] = t; __syncthreads(); data[t] = tile[127 - t]; «|__syncthreads();»\n"
        "tile[t] = 0; // here\n__syncthreads(); data[t] += tile[5];",
    ),
    "no __syncwarp": ("race", "__syncwarp", "tile[t] = t; «|__syncwarp();»\ndata[t] = tile[t ^ 1]; // here"),
    "two writers": (
        "race",
        "different value",
        "tile[t / 2] = «t|t / 2»; // here\n__syncthreads(); data[t] = tile[t / 3];",
    ),
    "no barrier before an atomic": (
        "race",
        "warp 0 at line",
        "if (t == 0) tile[0] = 0; «|__syncthreads();»\nif (t > 31) data[t] = atomicAdd(tile, 1); // here",
    ),
    "a barrier that some skip": (
        "deadlock",
        "only 96 of its 128",
        'if (t < «96|128») PTX("bar.sync 1, 128;" ::); // here\n__syncthreads();',
    ),
    "a shuffle that some skip": (
        "deadlock",
        "lanes 0xffff0000",
        "if (t % 32 < 16) data[t] = __shfl_xor_sync(«~0u|0xFFFF», t, 1); // here\n__syncthreads();",
    ),
    "the wrong phase": (
        "deadlock",
        "phase 1 (parity 1) of the mbarrier in shared memory at byte 0 of full, which lacks 1 of its 1",
        _READY + "if (t == 0) arrive(full); wait(full, 0);\nwait(full, «1|0»); // here",
    ),
    "too many bytes expected": (
        "deadlock",
        "lacks 1024 bytes",
        _READY + "if (t == 0) { expect(full, «2048|1024»); load(tile, map0, full); }\nwait(full, 0); // here",
    ),
    "too few bytes expected": (
        "race",
        "an asynchronous copy at line",
        _READY
        + "if (t == 0) { expect(full, «1024|2048»); load(tile, map0, full); load(tile + 256, map0, full); }\n"
        "wait(full, 0);\ndata[t] = tile[t + 256]; // here",
    ),
    "no wait for a load": (
        "race",
        "an asynchronous copy at line",
        _READY
        + "if (t == 0) { expect(full, 1024); load(tile, map0, full); } wait(full, «1|0»); __syncthreads();\n"
        "data[t] = tile[t]; // here",
    ),
    "an mbarrier never initialised": (
        "uninitialised",
        "mbarrier.init",
        "«|" + _READY + "»if (t == 0) arrive(full); // here",
    ),
    "an mbarrier used too soon": (
        "race",
        "after its initialisation",
        "if (t == 0) initialise(full, 128); «|__syncthreads();»\narrive(full); // here",
    ),
    "no wait for cp.async": (
        "race",
        "cp.async.wait_group",
        "copy(tile + t, data + t); copy(tile + 128 + t, data + t); copied<«2|1»>(); __syncthreads();\n"
        "data[t] = tile[127 - t]; // here",
    ),
    "no proxy fence": (
        "race",
        "fence.proxy.async",
        _FILLED + " «|fence_proxy();» __syncthreads();\nmultiply(d, tile); // here\n"
        "multiplied<0>(d); data[t] = d[0];",
    ),
    "an accumulator read too soon": (
        "race",
        "reads an accumulator",
        _FENCED + " multiply(d, tile); multiplied<«1|0»>(d);\ndata[t] = d[0]; // here",
    ),
    "an operand overwritten too soon": (
        "race",
        "wgmma.wait_group",
        _FENCED + " multiply(d, tile); multiplied<«1|0»>(d); __syncthreads();\n"
        "tile[t] = 0; // here\nmultiplied<0>(d); data[t] = d[0];",
    ),
    "a tile overwritten under its store": (
        "race",
        "cp.async.bulk.wait_group",
        _FENCED + " if (t == 0) { store(tile, map0); «|stored();» } __syncthreads();\n"
        "tile[t] = 0; // here\nif (t == 0) stored();",
    ),
    "an exit under a store": (
        "race",
        "may exit",
        _FENCED + "\nif (t == 0) store(tile, map0); // here\n«|stored();»",
    ),
    "a box off 16 bytes": (
        "misaligned",
        "element 3",
        _READY + "if (t == 0) { expect(full, 1024); load(tile, map0, full, «3|4»); } // here\nwait(full, 0);",
    ),
    "two writers to global memory": ("race", "different value", "data[t / 2] = «t|t / 2»; // here"),
    "a failed assertion": ("trap", "assert(t < 100)", "assert(t < «100|128»); // here"),
}
IN_CLUSTERS = {
    "an exit under a peer": (
        "race",
        "cluster barrier",
        "tile[t] = t; cluster_sync();\n"
        "data[t] = *(u32*)__cluster_map_shared_rank(tile + t, blockIdx.x ^ 1); // here\n«|cluster_sync();»",
    ),
    "a flag that nobody sets": (
        "deadlock",
        "polls memory",
        "if (blockIdx.x == 1) data[0] = «0|1»;\nwhile (*(volatile u32*)data == 0) {} // here",
    ),
}
_HANDED_ON = """if (blockIdx.x == 0 && t == 0) {{ data[64] = 7; {fence} atomicExch(data, 1); }}
    if (blockIdx.x == 1) {{ {wait}\ndata[128 + t] = __ldcg(data + 64); // here\n}}"""
_WAIT = "while (*(volatile u32*)data == 0) {}"
BETWEEN_BLOCKS = {
    "no wait for a flag": (
        "race",
        "reads byte 256 of data, which block (0, 0, 0) writes at line",
        _HANDED_ON.format(fence="__threadfence();", wait=f"«|{_WAIT}»"),
    ),
    "no fence before a flag": (
        "race",
        "needs __threadfence()",
        _HANDED_ON.format(fence="«|__threadfence();»", wait=_WAIT),
    ),
    "sums into what another block clears": (
        "race",
        "adds to byte 0 of data",
        "«if (blockIdx.x == 0) data[t] = 0;|»\natomicAdd((float*)data + t, 1.0f); // here",
    ),
}

UNWRITTEN = {
    "a load": "tile[t] = t; __syncthreads();\nconst u32 v = tile[2 * t]; // here\n"
    "data[t] = t < «128|64» ? v : 0;",
    "wgmma": "tile[t] = 0x3C003C00; fence_proxy(); __syncthreads();\nmultiply(d, tile); // here\n"
    "multiplied<0>(d); if (t < «64|32») data[t] = __float_as_uint(d[0]);",
    "a TMA store": "tile[t] = t; «|tile[t + 128] = t;» fence_proxy(); __syncthreads();\n"
    "if (t == 0) { store(tile, map0); stored(); } // here",
}


def _version(text, mended):
    parts = text.replace("«", "»").split("»")
    return "".join(part.split("|")[mended] if index % 2 else part for index, part in enumerate(parts))


@pytest.mark.parametrize("name", [*FAULTS, *IN_CLUSTERS, *BETWEEN_BLOCKS])
def test_a_fault_is_named_with_its_line_and_goes_when_mended(name):
    kind, words, text = (FAULTS | IN_CLUSTERS | BETWEEN_BLOCKS)[name]
    options = {"grid": 1 if name in FAULTS else 2, "cluster": 2 if name in IN_CLUSTERS else 1}
    wrong = job(_version(text, mended=False), **options)
    with pytest.raises(Fault) as raised:
        wrong.interpret()
    fault = raised.value
    assert (fault.kind, words in fault.message) == (kind, True), fault.message
    assert wrong.source.splitlines()[fault.line - 1].endswith("// here"), fault.message
    job(_version(text, mended=True), **options).interpret()


@pytest.mark.parametrize("name", UNWRITTEN)
def test_unwritten_shared_memory_reads_as_nan_and_does_no_harm_if_dropped(name):
    wrong, mended = (job(_version(UNWRITTEN[name], mended)) for mended in (False, True))
    assert np.isnan(wrong.interpret()["data"].view(np.float32)).any()
    assert wrong.source.splitlines()[wrong.trace.unwritten_read.line - 1].endswith("// here")
    assert not np.isnan(mended.interpret()["data"].view(np.float32)).any()


def test_a_store_reaches_global_memory_only_when_it_is_waited_for():
    body = f"""{_FENCED}
        if (t == 0) {{
          store(tile, map0); stored(); data[0] = __ldcg(data + 256);
          PTX("cp.async.bulk.wait_group 0;" ::); data[1] = __ldcg(data + 256);
        }}"""
    assert job(body).interpret()["data"][0, :2].tolist() == [256, 0x3C003C00]


_GRID_BARRIER = """if (t == 0) { atomicAdd(data, 1); while (*(volatile u32*)data < gridDim.x) {} }
    __syncthreads(); atomicAdd(data + 1, 1);"""


def test_blocks_of_different_waves_wait_on_one_another():
    assert job(_GRID_BARRIER, block=1024, grid=40, sms=20).interpret()["data"][0, :2].tolist() == [40, 40961]


def test_grid_sync_needs_a_cooperative_launch():
    body = """data[blockIdx.x] = 100 + blockIdx.x; cooperative_groups::this_grid().sync();
        data[32 + blockIdx.x] = data[19 - blockIdx.x];"""
    grid = job(body, block=1024, grid=20)
    grid.source = grid.source.replace("struct", "#include <cooperative_groups.h>\nstruct", 1)
    with pytest.raises(Fault, match="cooperative = true"):
        grid.interpret()
    grid.source = grid.source.replace("// args", "// cooperative = true\n// args")
    assert grid.interpret()["data"][1, :20].tolist() == list(range(119, 99, -1))


def test_blocks_that_cannot_all_be_resident_deadlock_as_on_the_gpu():
    with pytest.raises(Fault, match="Only 8 blocks fit on 4 SMs"):
        job(_GRID_BARRIER, block=1024, grid=9, sms=4).interpret()


@pytest.mark.parametrize("wanted", [232, 240])
def test_setmaxnreg_waits_for_registers_that_are_never_given_up(wanted):
    body = f"""if (t < 128) PTX("setmaxnreg.dec.sync.aligned.u32 40;" ::);
        else PTX("setmaxnreg.inc.sync.aligned.u32 {wanted};" ::);
        __syncthreads(); data[t] = 1;"""
    greedy = job(body, block=384)
    greedy.source = greedy.source.replace("void probe", "void __launch_bounds__(384, 1) probe")
    with pytest.raises(Fault, match="started with 168") if wanted == 240 else nullcontext():
        assert greedy.interpret()["data"].ravel()[383] == 1


def test_variables_keep_their_values_from_one_kernel_to_the_next():
    twice = kernel(
        "data[t] = calls; __syncthreads(); if (t == 0) ++calls;",
        {"data": np.zeros(128, np.int32)},
        before="__device__ int calls = 5;",
    )
    table = re.search(r"// \[\[kernel.*?(?=// ///)", twice.source, re.DOTALL)[0]
    twice.source = twice.source.replace(table, 2 * table)
    assert (twice.interpret()["data"] == 6).all()


def test_a_discarded_line_is_lost():
    discard = 'if (t == 0) PTX("discard.global.L2 [%0], 128;" :: "l"(data + data[{}]));'
    lost = np.isnan(job(discard.format(32)).interpret()["data"].view(np.float32))
    assert np.flatnonzero(lost).tolist() == list(range(32, 64))
    with pytest.raises(Fault, match="not aligned to 128"):
        job(discard.format(16)).interpret()


def test_a_try_wait_may_fail_and_the_kernel_go_on():
    body = """u32 done; PTX("{ .reg .pred p; mbarrier.try_wait.parity.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
        : "=r"(done) : "l"(&full)); data[t] = 7 + done;"""
    assert (job(_READY + body).interpret()["data"][:4] == 7).all()


@pytest.mark.parametrize(
    ("statement", "named"),
    [
        ('PTX("vabsdiff.u32.u32.u32 %0, %0, %0;" : "+r"(data[t]) :);', "vabsdiff.u32.u32.u32"),
        ('PTX("prmt.b32.f4e %0, %0, %0, 1;" : "+r"(data[t]) :);', "prmt.b32.f4e"),
        ('PTX("mov.u32 %0, %%pm0;" : "=r"(data[t]) :);', "%pm0"),
        ("data[t] = u64(malloc(8));", "malloc"),
    ],
)
def test_what_is_lacking_is_named_even_if_it_is_never_reached(statement, named):
    with pytest.raises(Unsupported, match=named):
        job(f"if (data[1] == 99) {statement}").interpret()


def test_an_endless_loop_runs_out_of_time():
    with pytest.raises(OutOfTime):
        job("for (u32 k = 0; data[1]; ++k) data[2 + k % 8] = k;").interpret(seconds=0.05)


def test_printed_text_is_returned_and_survives_a_fault():
    printing = r'if (t < 2) printf("%d %5.2f %s %llx %c%%\n", -int(t), t / 4.0, "text", 1ull << 40, 65);'
    expected = "0  0.00 text 10000000000 A%\n-1  0.25 text 10000000000 A%\n"
    sound = job(printing)
    sound.interpret()
    with pytest.raises(Fault) as raised:
        job(printing + "__syncthreads(); __trap();").interpret()
    assert sound.printed == raised.value.printed == expected


def test_launch_bounds_are_enforced():
    bounded = job("data[t] = 0;")
    bounded.source = bounded.source.replace("void probe", "void __launch_bounds__(64) probe")
    with pytest.raises(LaunchError, match="allow 64"):
        bounded.interpret()
