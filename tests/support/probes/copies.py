"""Asynchronous copies. A load's result is the whole of shared memory, so its layout is checked too."""

import numpy as np
from support.probes.probe import Probe, kernel, random_words

_WORDS = 2048
_SET_UP = f"""  __shared__ alignas(1024) u32 tile[{_WORDS}];
  __shared__ u64 barrier;
  if (t == 0) initialise(barrier, 1);"""
_FILL = f"for (int k = t; k < {_WORDS}; k += 128) tile[k] = k * 0x10001; fence_proxy(); cluster_sync();"
_COMPLETION = "mbarrier::complete_tx::bytes"

_CHANGE_MAP = """__shared__ alignas(128) u32 draft[32];
    if (t < 32) {
      draft[t] = ((const u32*)&map4)[t]; __syncwarp();
      if (t == 0) PTX("tensormap.replace.tile.global_address.shared::cta.b1024.b64 [%0], %1;"
          "tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [%0], 1, 11;"
          "tensormap.replace.tile.global_stride.shared::cta.b1024.b64 [%0], 0, %2;"
          :: "r"(shared(draft)), "l"(source + 40), "l"(208ull));
      __syncwarp();
      PTX("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
          " [%0], [%1], 128;" :: "l"(copies + 32 * blockIdx.x), "r"(shared(draft)));
    }"""

# The shape, the box, the swizzle, the corner, and the offset in shared memory. All are of 16-bit elements.
_BOXES = [
    ([500], [64], 0, [456], 0),
    ([40, 72], [16, 24], 0, [30, 56], 128),
    ([40, 72], [16, 16], 32, [3, 8], 0),
    ([40, 72], [16, 32], 64, [3, 48], 0),
    ([40, 72], [24, 64], 128, [20, 16], 0),
    ([40, 72], [12, 64], 128, [1, 0], 384),
    ([40, 72], [12, 32], 64, [1, 0], 128),
    ([40, 72], [16, 32], 128, [1, 8], 0),
    ([40, 72], [16, 8], 64, [1, 8], 0),
    ([40, 67], [8, 64], 128, [0, 32], 0),
    ([5, 9, 64], [2, 8, 64], 128, [4, 3, 0], 0),
    ([3, 4, 5, 32], [2, 2, 3, 16], 32, [1, 3, 0, 16], 0),
    ([2, 3, 4, 5, 16], [2, 2, 1, 3, 8], 0, [0, 2, 3, 1, 8], 0),
]
_BEFORE_THE_START = [([40, 72], [8, 64], 128, [-3, -16], 0), ([40, 72], [8, 64], 128, [80, 0], 0)]


def _table(tensor, shape, box, swizzle, offset=0, dtype="fp16"):
    padded = [*shape[:-1], shape[-1] + -shape[-1] % 8]
    strides = [int(np.prod(padded[axis + 1 :])) for axis in range(len(shape) - 1)]
    fields = {"tensor": tensor, "dtype": dtype, "shape": shape, "strides": strides, "box": box}
    return "\n".join(
        f"{key} = {value!r}" for key, value in {**fields, "swizzle": swizzle, "offset": offset}.items()
    )


def _name(verb, shape, box, swizzle, corner, offset):
    return f"{verb} {box} at {corner} of {shape}, swizzle {swizzle}, offset {offset}"


def _corner(corner):
    return "{" + ", ".join(map(str, reversed(corner))) + "}"


def _loads():
    boxes, cases = _BOXES + _BEFORE_THE_START, {}

    def completing(copy, size, issuer="t == 0"):
        phase = len(cases) % 2
        return f"if (t == 0) expect(barrier, {size}); if ({issuer}) {copy} wait(barrier, {phase});"

    for index, (shape, box, swizzle, corner, offset) in enumerate(boxes):
        copy = f"""PTX("cp.async.bulk.tensor.{len(box)}d.shared::cluster.global.{_COMPLETION}"
            " [%0], [%1, {_corner(corner)}], [%2];"
            :: "r"(shared(tile) + {offset}), "l"(&map{index}), "r"(shared(&barrier)));"""
        cases[_name("load", shape, box, swizzle, corner, offset)] = completing(copy, 2 * np.prod(box))
    copy = f"""PTX("cp.async.bulk.tensor.2d.shared::cluster.global.{_COMPLETION}.multicast::cluster"
        " [%0], [%1, {{8, 2}}], [%2], 3;"
        :: "r"(shared(tile)), "l"(&map4), "r"(shared(&barrier)));"""
    cases["multicast"] = completing(copy, 2 * 24 * 64, "t == 0 && blockIdx.x == 1")
    copy = f"""PTX("{{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
        "cp.async.bulk.shared::cluster.global.{_COMPLETION}.L2::cache_hint [%0], [%1], 400, [%2], policy; }}"
        :: "r"(shared(tile + 4)), "l"(source + 12), "r"(shared(&barrier)));"""
    cases["bulk load"] = completing(copy, 400)
    copy = f"""PTX("fence.proxy.tensormap::generic.acquire.gpu [%1], 128;"
        "cp.async.bulk.tensor.2d.shared::cluster.global.{_COMPLETION} [%0], [%1, {{8, 2}}], [%2];"
        :: "r"(shared(tile)), "l"(copies + 32 * blockIdx.x), "r"(shared(&barrier)));"""
    cases["a changed map"] = _CHANGE_MAP + completing(copy, 2 * 24 * 64)
    for level, size, amount in [("cg", 16, "t % 17"), ("ca", 8, "t % 2 * 8"), ("ca", 4, "4")]:
        cases[
            f"cp.async {size}"
        ] = f"""PTX("cp.async.{level}.shared.global [%0], [%1], {size}, %2; cp.async.wait_all;"
            :: "r"(shared(tile + 4 * t)), "l"(source + 8 * t), "r"({amount})); __syncthreads();"""
    cases[
        "cp.async on an mbarrier"
    ] = """__shared__ u64 landed; if (t == 0) initialise(landed, 128); __syncthreads();
        PTX("cp.async.cg.shared.global [%0], [%1], 16; cp.async.mbarrier.arrive.noinc.shared.b64 [%2];"
            :: "r"(shared(tile + 4 * t)), "l"(source + 4 * t), "r"(shared(&landed))); wait(landed, 0);"""
    body = [
        f"""  {{ {_FILL} {code}
        for (int k = t; k < {_WORDS}; k += 128) out[({2 * row} + blockIdx.x) * {_WORDS} + k] = tile[k];
        cluster_sync(); }}"""
        for row, code in enumerate(cases.values())
    ]
    tensors = {
        "source": random_words(_WORDS).view(np.float16),
        "copies": np.zeros(64, np.uint32),
        "out": np.zeros((len(cases), 2 * _WORDS), np.uint32),
    }
    maps = [_table("source", shape, box, swizzle) for shape, box, swizzle, *_ in boxes]
    return Probe(kernel("\n".join([_SET_UP, *body]), tensors, grid=2, cluster=2, maps=maps), list(cases))


def _stores():
    cases, maps = {}, []
    for shape, box, swizzle, corner, offset in _BOXES:
        cases[_name("store", shape, box, swizzle, corner, offset)] = (
            f'"cp.async.bulk.tensor.{len(box)}d.global.shared::cta.bulk_group [%0, {_corner(corner)}], [%1];"'
            f':: "l"(&map{len(maps)}), "r"(shared(tile) + {offset})'
        )
        maps.append(_table("out", shape, box, swizzle, 2 * _WORDS * len(maps)))
    for operation, dtype, per_word in [("add", "fp16", 2), ("add", "fp32", 1), ("max", "int32", 1)]:
        cases[f"reduce {operation} {dtype}"] = (
            f'"cp.reduce.async.bulk.tensor.2d.global.shared::cta.{operation}.bulk_group"'
            '" [%0, {8, 3}], [%1];"'
            f':: "l"(&map{len(maps)}), "r"(shared(tile))'
        )
        maps.append(_table("out", [16, 40], [8, 16], 0, per_word * _WORDS * len(maps), dtype))
    for name, opcode in [
        ("bulk store", "cp.async.bulk.global.shared::cta.bulk_group"),
        ("bulk reduce", "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32"),
    ]:
        cases[name] = (
            f'"{opcode} [%0], [%1], 800;" :: "l"(out + {_WORDS * len(cases) + 4}), "r"(shared(tile + 8))'
        )
    issue = [f"    PTX({code});" for code in cases.values()]
    finish = '    PTX("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::);\n  }'
    tensors = {"out": random_words(len(cases), _WORDS) & 0x0FFF0FFF}
    body = "\n".join([_SET_UP, _FILL, "  if (t == 0) {", *issue, finish])
    return Probe(kernel(body, {"out": tensors["out"].view(np.int32)}, maps=maps), list(cases))


PROBES = {"loads": _loads(), "stores": _stores()}
