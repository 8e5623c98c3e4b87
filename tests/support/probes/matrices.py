"""Tensor-core instructions on small whole numbers, whose sums are exact in any order."""

from itertools import product

import numpy as np
from support.probes.probe import Probe, kernel

from vibegemm.sandbox.interpreter.formats import TYPES

_WORDS = 4096
_KINDS = ("f16", "bf16", "tf32", "e4m3", "e5m2", "s8", "u8", "f32", "s32")
_REGISTERS = 16


def _probe(cases, before=""):
    """Each case names the type of the numbers in `tile`, and leaves its results in the registers `d`."""
    body = [f"  __shared__ alignas(1024) u32 tile[{_WORDS}];"]
    for row, (kind, code) in enumerate(cases.values()):
        body.append(f"""  {{ u32 d[{_REGISTERS}] = {{}};
    for (int k = t; k < {_WORDS}; k += 128) tile[k] = source[{_KINDS.index(kind) * _WORDS} + k];
    fence_proxy(); __syncthreads();
    {code}
    for (int k = 0; k < {_REGISTERS}; ++k) out[({row * _REGISTERS} + k) * 128 + t] = d[k];
    __syncthreads(); }}""")
    numbers = np.random.RandomState(0).randint(-4, 5, 4 * _WORDS)
    pools = [(numbers + (numbers >= 0)).astype(TYPES[kind]).view(np.int32)[:_WORDS] for kind in _KINDS]
    tensors = {"source": np.stack(pools), "out": np.zeros((len(cases), _REGISTERS * 128), np.uint32)}
    return Probe(kernel("\n".join(body), tensors, before=before), list(cases))


def _vector(first, count):
    return "{" + ", ".join(f"%{first + index}" for index in range(count)) + "}"


def _bound(constraint, template, count):
    return ", ".join(f'"{constraint}"({template.format(index)})' for index in range(count))


def _accumulators(kind, count):
    return f"for (int k = 0; k < {count}; ++k) d[k] = source[{_KINDS.index(kind) * _WORDS} + 128 * k + t];"


def _moves():
    cases = {}
    for count, transposed in product((1, 2, 4), ("", ".trans")):
        form, row = f"sync.aligned.m8n8.x{count}{transposed}.shared.b16", "shared(tile + 4 * (t * 37 % 128))"
        loaded, stored = _bound("=r", "d[{}]", count), _bound("r", "source[128 * {} + t] + t", count)
        load = f'PTX("ldmatrix.{form} {_vector(0, count)}, [%{count}];" : {loaded} : "r"({row}));'
        store = f'PTX("stmatrix.{form} [%0], {_vector(1, count)};" :: "r"({row}), {stored});'
        cases[f"ldmatrix.{form}"] = "f16", load
        cases[f"stmatrix.{form}"] = (
            "f16",
            store + " __syncthreads(); for (int k = 0; k < 4; ++k) d[k] = tile[128 * k + t];",
        )
    cases["movmatrix"] = (
        "f16",
        'PTX("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(d[0]) : "r"(tile[t]));',
    )
    return cases


def _mma(m, k, result, a, b):
    size = TYPES[a].itemsize
    sums, left, right = m * 8 * TYPES[result].itemsize // 128, m * k * size // 128, 8 * k * size // 128
    opcode = f"mma.sync.aligned.m{m}n8k{k}.row.col.{result}.{a}.{b}.{result}"
    operands = ", ".join(
        [_vector(0, sums), _vector(sums, left), _vector(sums + left, right), _vector(0, sums)]
    )
    inputs = _bound("r", "tile[128 * {} + t]", left + right)
    code = f'PTX("{opcode} {operands};" : {_bound("+r", "d[{}]", sums)} : {inputs});'
    return opcode, (a, _accumulators(result, sums) + code)


def _wgmma(
    kind,
    swizzle,
    *,
    result="f32",
    n=32,
    transposed=(0, 0),
    registers=False,
    start=0,
    phase=0,
    signs="1, 1",
    adds=1,
):
    def descriptor(offset):
        mode = {0: 0, 128: 1, 64: 2, 32: 3}[swizzle]
        fields = (
            mode << 62
            | phase << 49
            | (1024 if swizzle else 256) >> 4 << 32
            | (2048 if swizzle else 128) >> 4 << 16
        )
        return f'"l"({fields}ull + (shared(tile) + {offset + start} >> 4 & 0x3FFF))'

    size, sums = TYPES[kind].itemsize, n * TYPES[result].itemsize // 8
    opcode = f"wgmma.mma_async.sync.aligned.m64n{n}k{32 // size}.{result}.{kind}.{kind}"
    a, b = (_vector(sums, 4), f"%{sums + 4}") if registers else (f"%{sums}", f"%{sums + 1}")
    immediates = [adds, *[signs] * (result != "s32"), *transposed[registers:] * (size == 2)]
    tail = ", ".join(map(str, immediates))
    left = _bound("r", "tile[128 * {} + t]", 4) if registers else descriptor(0)
    code = f"""{_accumulators(result, sums)}
    PTX("wgmma.fence.sync.aligned; {opcode} {_vector(0, sums)}, {a}, {b}, {tail};"
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
        : {_bound("+r", "d[{}]", sums)} : {left}, {descriptor(8192)});"""
    details = f"swizzle {swizzle}, start {start}, phase {phase}, {'registers, ' * registers}{tail}"
    return f"{opcode}, {details}", (kind, code)


def _wmma(shape, kind, element, result, layout):
    other = "col" if layout == "row" else "row"
    code = f"""using namespace nvcuda::wmma;
    fragment<matrix_a, {shape}, {element}, {layout}_major> a;
    fragment<matrix_b, {shape}, {element}, {other}_major> b;
    fragment<accumulator, {shape}, {result}> c; fill_fragment(c, 2);
    using Stored = decltype(a)::storage_element_type;
    load_matrix_sync(a, (Stored*)tile + t / 32 * 32, 64);
    load_matrix_sync(b, (Stored*)(source + {_KINDS.index(kind) * _WORDS + 64}), 32);
    mma_sync(c, a, b, c); __syncthreads();
    store_matrix_sync(({result}*)(tile + t / 32 * 1024), c, 32, mem_{layout}_major); __syncwarp();
    for (int k = 0; k < 16; ++k) d[k] = tile[t / 32 * 1024 + 32 * k + t % 32];"""
    return f"wmma {shape}, {kind} to {result}, {layout}", (kind, code)


_MMA = [
    *[_mma(16, k, "f32", kind, kind) for k, kind in product((8, 16), ("f16", "bf16"))],
    *[_mma(16, k, "f16", "f16", "f16") for k in (8, 16)],
    *[_mma(16, k, "f32", "tf32", "tf32") for k in (4, 8)],
    *[_mma(m, k, "s32", "s8", b) for m, k, b in [(8, 16, "s8"), (16, 16, "u8"), (16, 32, "s8")]],
    *[_mma(16, 32, "f32", kind, kind) for kind in ("e4m3", "e5m2")],
]
_WGMMA = [
    *[
        _wgmma("bf16", swizzle, transposed=major)
        for swizzle in (0, 32, 64, 128)
        for major in [(0, 0), (1, 1)]
    ],
    *[_wgmma(kind, 128) for kind in ("f16", "tf32", "e4m3", "e5m2")],
    *[_wgmma(kind, 64, result="s32") for kind in ("s8", "u8")],
    *[_wgmma(kind, 128, registers=True, transposed=(0, 1)) for kind in ("f16", "tf32", "e4m3")],
    _wgmma("f16", 128, result="f16", n=24),
    _wgmma("f16", 128, n=8, start=96),
    _wgmma("f16", 128, start=384),
    _wgmma("f16", 128, start=384, phase=3),
    _wgmma("f16", 64, start=128, phase=1),
    _wgmma("f16", 32, signs="-1, 1"),
    _wgmma("f16", 32, signs="-1, -1", adds=0),
]
_WMMA = [
    _wmma("16, 16, 16", "f16", "__half", "float", "row"),
    _wmma("16, 16, 16", "f16", "__half", "__half", "col"),
    _wmma("32, 8, 16", "f16", "__half", "float", "col"),
    _wmma("8, 32, 16", "bf16", "__nv_bfloat16", "float", "row"),
    _wmma("16, 16, 8", "tf32", "precision::tf32", "float", "col"),
    _wmma("16, 16, 16", "s8", "signed char", "int", "row"),
]

PROBES = {
    "fragments": _probe(_moves()),
    "mma": _probe(dict(_MMA)),
    "wgmma": _probe(dict(_WGMMA)),
    "wmma": _probe(dict(_WMMA), "#include <cuda_bf16.h>\n#include <mma.h>"),
}
