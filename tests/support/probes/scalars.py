"""Instructions of one thread, each on every pair of edge values and on as many random ones."""

from itertools import product

import ml_dtypes
import numpy as np
from support.probes.probe import Probe, kernel, random_words

_EDGES = 32
_THREADS = 2 * _EDGES**2
_FLOATS = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}
_ROUNDINGS = ("rn", "rz", "rm", "rp")
_POOLS = ("b16", "b32", "b64", *_FLOATS, "f16x2", "bf16x2", "count")


def _pool(name):
    """Three operands for each thread, as 64-bit words."""
    if name.endswith("x2"):
        halves = _pool(name[:-2])
        return halves | halves[:, ::-1] << 16
    noise = random_words(3, 2 * _THREADS, seed=len(name)).view(np.uint64)
    if name in _FLOATS:
        dtype, limits = np.dtype(_FLOATS[name]), ml_dtypes.finfo(_FLOATS[name])
        sizes = [
            0,
            0.5,
            1,
            1.5,
            2.5,
            1 + float(limits.eps),
            448,
            465,
            65504,
            2**31,
            2**63,
            np.inf,
            np.nan,
        ]
        sizes += [float(each) for each in (limits.max, limits.smallest_normal, limits.smallest_subnormal)]
        word = f"u{dtype.itemsize}"
        with np.errstate(over="ignore"):
            edges = np.array([*sizes, *(-size for size in sizes)]).astype(dtype).view(word)
        ordinary = (noise.view(np.int64) / 2**60).astype(dtype).view(word)
        values = np.where(np.arange(_THREADS) % 4, ordinary, noise.astype(word)).astype(np.uint64)
    elif name == "count":
        edges, values = np.array([*range(0, 72, 4), *range(1, 34, 3), 255, 256, 2**32 - 1]), noise % 40
    else:
        width = int(name[1:])
        sizes = [
            0,
            1,
            2,
            3,
            7,
            127,
            128,
            255,
            256,
            2**15,
            2**24 + 1,
            2**31 - 1,
            2**31,
            2**53 + 1,
            2**63 - 1,
            2**63,
        ]
        edges = np.array([each % 2**width for size in sizes for each in (size, ~size)], np.uint64)
        values = noise >> 64 - width
    values[0, : _EDGES**2], values[1, : _EDGES**2] = edges.repeat(_EDGES), np.tile(edges, _EDGES)
    values[2, : _EDGES**2] = edges[noise[2, : _EDGES**2] % _EDGES]
    return values


def _width(kind):
    return {"count": 32, "pred": 32, "tf32": 32, "e4m3x2": 16, "e5m2x2": 16}.get(kind) or (
        32 if kind.endswith("x2") else max(16, int(kind.lstrip("bfsu")))
    )


def _statement(row, text, result, sources):
    """`text` is an opcode, or whole statements over the registers d, a, b, c and the predicate p."""
    lines = [f".reg .b{_width(result)} d; .reg .pred p;"]
    for position, (name, kind) in enumerate(zip("abc", sources, strict=False)):
        pool = _POOLS.index(kind if kind in _POOLS else f"b{_width(kind)}")
        offset = 8 * _THREADS * (3 * pool + position)
        lines.append(f".reg .b{_width(kind)} {name}; ld.global.b{_width(kind)} {name}, [%1+{offset}];")
    operands = ", ".join(["p" if result == "pred" else "d", *"abc"[: len(sources)]])
    lines.append(text if ";" in text else f"{text} {operands};")
    lines += ["selp.b32 d, 1, 0, p;"] * (result == "pred")
    lines.append(f"st.global.b{_width(result)} [%0+{8 * _THREADS * row}], d;")
    return f'  PTX("{{ {" ".join(lines)} }}" :: "l"(out + 2 * i), "l"(source + 2 * i));'


def _probe(cases):
    body = [_statement(row, text, result, sources) for row, (text, result, *sources) in enumerate(cases)]
    tensors = {
        "source": np.stack([_pool(name) for name in _POOLS]),
        "out": np.zeros((len(cases), _THREADS), np.uint64),
    }
    job = kernel("\n".join(["  const u32 i = blockIdx.x * 128 + t;", *body]), tensors, grid=_THREADS // 128)
    kinds = {text: "f32" if result == "tf32" else result.removesuffix("x2") for text, result, *_ in cases}
    return Probe(
        job,
        [text for text, *_ in cases],
        {text: _FLOATS[kind] for text, kind in kinds.items() if kind in _FLOATS},
    )


def _same(opcodes, kinds, count):
    """Each opcode in each type, with `count` sources of that type."""
    return [
        (f"{opcode}.{kind}", *[kind] * (count + 1))
        for opcode, kind in product(opcodes.split(), kinds.split())
    ]


def _rounded(names):
    return " ".join(f"{name}.{rounding}" for name, rounding in product(names.split(), _ROUNDINGS))


_INTEGER = [
    *_same("add sub mul.lo mul.hi div rem min max", "s16 u16 s32 u32 s64 u64", 2),
    *_same("mad.lo mad.hi sad", "s32 u32 s64", 3),
    *_same("abs neg", "s16 s32 s64", 1),
    *[(f"{name}.{kind}", *["b32"] * 3) for name in ("add", "min", "max") for kind in ("s16x2", "u16x2")],
    *_same("add.sat sub.sat mul24.lo", "s32", 2),
    *_same("mul24.lo", "u32", 2),
    *[(f"mul.wide.{sign}{bits}", f"b{2 * bits}", *[f"b{bits}"] * 2) for sign in "su" for bits in (16, 32)],
    ("mad.wide.s32", "s64", "s32", "s32", "s64"),
    *_same("dp4a.s32 dp4a.u32 dp2a.lo.s32 dp2a.hi.u32", "s32 u32", 3),
    ("add.cc.u32 d, a, b; addc.cc.u32 d, d, c; addc.u32 d, d, 0;", *["u32"] * 4),
    ("sub.cc.u64 d, a, b; subc.cc.u64 d, d, c; subc.u64 d, d, 0;", *["u64"] * 4),
    ("mad.lo.cc.u32 d, a, b, c; madc.hi.u32 d, a, b, d;", *["u32"] * 4),
]
_BITS = [
    *_same("and or xor", "b16 b32 b64", 2),
    *_same("not cnot brev", "b32 b64", 1),
    *[
        (f"{name}{bits}", f"b{bits}", f"b{bits}", "count")
        for name in ("shl.b", "shr.u", "shr.s")
        for bits in (16, 32, 64)
    ],
    *[
        (f"{name}{bits}", "u32", f"b{bits}")
        for name in ("popc.b", "clz.b", "bfind.u", "bfind.s", "bfind.shiftamt.u")
        for bits in (32, 64)
    ],
    *[(f"bfe.{kind}", kind, kind, "count", "count") for kind in ("u32", "s32")],
    *[(f"bfe.{kind} d, a, 28, 9;", kind, kind) for kind in ("u64", "s64")],
    ("bfi.b32 d, a, b, c, 9;", "b32", "b32", "b32", "count"),
    *[(f"shf.{way}.{mode}.b32", "b32", "b32", "b32", "count") for way in "lr" for mode in ("clamp", "wrap")],
    ("bmsk.clamp.b32", "b32", "count", "count"),
    ("and.b32 b, b, 31; rem.s32 c, c, 9; fns.b32 d, a, b, c;", *["b32"] * 4),
    *_same("prmt", "b32", 3),
    *[(f"lop3.b32 d, a, b, c, {table};", *["b32"] * 4) for table in ("0xEA", "0x96", "(0xF0 & 0xCC) | 0xAA")],
]
_FLOATING = [
    *_same(
        _rounded("add sub mul div") + " add.ftz mul.ftz add.sat min max min.NaN max.ftz copysign", "f32", 2
    ),
    *_same(_rounded("fma") + " fma.rn.ftz fma.rn.sat", "f32", 3),
    *_same(_rounded("sqrt rcp") + " abs neg neg.ftz", "f32", 1),
    *_same("add sub mul div.rn min max", "f64", 2),
    *_same("fma.rn", "f64", 3),
    *_same("sqrt.rn rcp.rn abs neg", "f64", 1),
    *_same("add sub mul min max max.NaN", "f16 f16x2 bf16 bf16x2", 2),
    *_same("add.sat mul.ftz", "f16 f16x2", 2),
    *_same("fma.rn fma.rn.relu", "f16 f16x2 bf16 bf16x2", 3),
    *_same("abs neg", "f16 f16x2 bf16 bf16x2", 1),
]
_COMPARISONS = [
    *[
        (f"setp.{name}.{kind}", "pred", kind, kind)
        for name in ("eq", "lt", "ge")
        for kind in ("s16", "u32", "s64", "f16", "bf16")
    ],
    *[
        (f"setp.{name}.f32", "pred", "f32", "f32")
        for name in [
            "eq",
            "ne",
            "lt",
            "le",
            "gt",
            "ge",
            "equ",
            "neu",
            "ltu",
            "leu",
            "gtu",
            "geu",
            "num",
            "nan",
            "lt.ftz",
        ]
    ],
    *[
        (f"testp.{name}.f32", "pred", "f32")
        for name in ["finite", "infinite", "number", "notanumber", "normal", "subnormal"]
    ],
    ("setp.lt.s32 p, a, 0; setp.hi.xor.u32 p, a, b, !p;", "pred", "u32", "u32"),
    (".reg .pred q; setp.lt.f16x2 q|p, a, b; and.pred p, p, q;", "pred", "f16x2", "f16x2"),
    *[
        (f"set.le.{result}.{kind}", result, kind, kind)
        for result in ("u32", "f32")
        for kind in ("s32", "f32")
    ],
    *[(f"set.gtu.{result}.f16x2", result, "f16x2", "f16x2") for result in ("u32", "f16x2")],
    ("set.eq.bf16.f32", "bf16", "f32", "f32"),
    ("slct.b32.f32", "b32", "b32", "b32", "f32"),
]
_WHOLE = ("s8", "u8", "s16", "u16", "s32", "u32", "s64", "u64")
_CONVERSIONS = [
    *[
        (f"cvt.{to}.{of}", to, of)
        for to, of in product(("s8", "u16", "s32", "u64"), ("s8", "u8", "s32", "u64"))
    ],
    *[(f"cvt.sat.{to}.{of}", to, of) for to, of in product(("s8", "u16", "u32"), ("s32", "s64"))],
    *[(f"cvt.rzi.{to}.{of}", to, of) for to, of in product(_WHOLE, ("f32", "f16"))],
    *[
        (f"cvt.{mode}i.{to}.{of}", to, of)
        for mode in _ROUNDINGS
        for to, of in [("s32", "f64"), ("f32", "f32"), ("s32", "bf16")]
    ],
    *[
        (f"cvt.{mode}.{to}.{of}", to, of)
        for mode in _ROUNDINGS
        for to, of in [
            ("f16", "f32"),
            ("bf16", "f32"),
            ("f32", "f64"),
            ("f32", "s32"),
            ("f32", "u64"),
            ("f16", "s32"),
        ]
    ],
    *[
        (f"cvt.rn.{to}.{of}", to, of)
        for to, of in [("f16", "f64"), ("bf16", "f64"), ("bf16", "s32"), ("f64", "s64"), ("bf16", "f16")]
    ],
    *[
        (f"cvt.{to}.{of}", to, of)
        for to, of in [("f32", "f16"), ("f32", "bf16"), ("f64", "f32"), ("f64", "f16")]
    ],
    *[(f"cvt.{mode}.f32.f32", "f32", "f32") for mode in ("sat", "ftz")],
    *[(f"cvt.{mode}.tf32.f32", "tf32", "f32") for mode in ("rna", "rn", "rz")],
    *[
        (f"cvt.{mode}.{to}.f32", to, "f32", "f32")
        for mode, to in product(("rn", "rz", "rn.relu", "rn.satfinite"), ("f16x2", "bf16x2"))
    ],
    *[(f"cvt.rn.satfinite.{to}.f32", to, "f32", "f32") for to in ("e4m3x2", "e5m2x2")],
    *[(f"cvt.rn.satfinite.{to}.f16x2", to, "f16x2") for to in ("e4m3x2", "e5m2x2")],
    *[(f"cvt.rn.f16x2.{of}", "f16x2", of) for of in ("e4m3x2", "e5m2x2")],
    ("cvt.pack.sat.s16.s32", "b32", "s32", "s32"),
    ("cvt.pack.sat.u8.s32.b32", "b32", "s32", "s32", "b32"),
]

PROBES = {
    "integer": _probe(_INTEGER),
    "bits": _probe(_BITS),
    "floating": _probe(_FLOATING),
    "comparisons": _probe(_COMPARISONS),
    "conversions": _probe(_CONVERSIONS),
}
APPROXIMATIONS = _probe(
    [
        *_same(
            "ex2.approx lg2.approx rcp.approx sqrt.approx rsqrt.approx tanh.approx sin.approx cos.approx",
            "f32",
            1,
        ),
        *_same("div.approx div.full", "f32", 2),
        *_same("tanh.approx", "f16 bf16x2", 1),
    ]
)
