"""Instructions, read from the PTX inside CuTe's MMA and copy atoms."""

import re
from collections import defaultdict
from collections.abc import Iterator

from vibegemm.knowledge.extraction.cutlass import Cutlass, Declaration
from vibegemm.knowledge.naming import since, slug, type_name
from vibegemm.knowledge.record import Constraints, Facets, Part, Record, Value

_MMA = re.compile(r'"((wg)?mma[\w.]*?\.m(\d+)n(\d+)k(\d+)(?:\.row\.col)?\.(\w+)\.(\w+)\.(\w+)[\w.]*)')
_COPY = re.compile(r'"((?:ldmatrix|stmatrix|movmatrix|cp\.async|cp\.reduce)\.[\w.:]+)')

_COPIES: dict[str, tuple[str, Part, Facets, Facets]] = {
    # The start of the instruction: what it does, the part it serves, what it provides and requires.
    "ldmatrix": (
        "Loads fragments from shared memory",
        "multiply",
        {"ldmatrix": (True,)},
        {"mma": ("mma_sync",)},
    ),
    "movmatrix": ("Transposes a fragment among a warp's registers", "multiply", {}, {"mma": ("mma_sync",)}),
    "stmatrix": ("Stores fragments to shared memory", "epilogue", {"stage_results": ("stmatrix",)}, {}),
    "cp.reduce": ("Adds a shared box into global memory", "epilogue", {"store_instruction": ("reduce",)}, {}),
    r"cp.async.bulk(.tensor.\dd)?.global": (
        "Stores shared memory to global memory by TMA",
        "epilogue",
        {"store_instruction": ("bulk",)},
        {"store": ("tma",)},
    ),
    "cp.async.bulk": ("Loads shared memory by TMA, signalling an mbarrier", "load", {"load": ("tma",)}, {}),
    "cp.async": ("Loads up to 16 bytes a thread into shared memory", "load", {"load": ("cp_async",)}, {}),
}
_QUALIFIERS = {
    r"\.x(\d)": "{} 8x8 matrices",
    r"\.trans": "transposed",
    r"\.(\d)d\.": "a box of a {}D tensor",
    r"im2col": "unfolded for convolution",
    r"multicast": "multicast to a cluster",
    r"async\.ca": "cached in L1",
    r"async\.cg": "bypassing L1",
    r"ZFILL": "with zeros past the edge",
}


def atom_records(cutlass: Cutlass) -> Iterator[Record]:
    # Atoms that differ only in where A comes from, or in saturation, are one instruction with parameters.
    instructions: dict[str, list[tuple[Declaration, re.Match[str]]]] = defaultdict(list)
    for file in cutlass.files("include/cute/arch/mma_sm[789][059]*.hpp"):
        for atom in cutlass.declarations(file) if "sm70" not in file else ():
            if found := _MMA.search(atom.body):
                instructions[found[1].removesuffix(".satfinite")].append((atom, found))
    yield from map(_mma, instructions.values())
    for file in cutlass.files("include/cute/arch/copy_sm[789][05]*.hpp"):
        for atom in cutlass.declarations(file):
            # An atom may have a form for later GPUs ahead of Hopper's, and a prefetch after it.
            if forms := [form for form in _COPY.findall(atom.body) if "prefetch" not in form]:
                yield _copy(atom, forms[-1])


def _oldest(atom: Declaration) -> str:
    return str(re.findall(r"_(sm\d+)", atom.evidence.file)[0])


def _mma(forms: list[tuple[Declaration, re.Match[str]]]) -> Record:
    atom, found = forms[0]
    opcode = found[1].removesuffix(".satfinite")
    is_wgmma, is_sparse = bool(found[2]), ".sp." in opcode
    m, n, k = map(int, found.group(3, 4, 5))
    accumulator, a, b = map(type_name, found.group(6, 7, 8))
    name = ("sparse " if is_sparse else "") + ("wgmma" if is_wgmma else "mma.sync")
    bitwise = re.findall(r"\.(and|xor)\.popc", opcode)
    bits = int(re.findall(r"\d+", accumulator)[0])
    registers = max(1, m * n * bits // 32 // (128 if is_wgmma else 32))
    parameters: Facets = {}
    requires: Facets = {"a_type": (a,), "b_type": (b,)} | ({"workload": ("sparse",)} if is_sparse else {})
    if is_wgmma:
        sources = {"registers" if "_RS" in each.name else "shared" for each, _ in forms}
        parameters["a_source"] = requires["a_source"] = tuple[Value, ...](sorted(sources))
    if any("satfinite" in each[1] for _, each in forms):
        parameters["saturate"] = (False, True)
    return Record(
        id=slug(name, f"m{m}n{n}k{k}", a, b, accumulator, *bitwise),
        level="atom",
        kind="concrete",
        title=" ".join([f"{name} m{m}n{n}k{k}, {a} × {b} into {accumulator}", *bitwise]),
        strategy=f"A {'warpgroup' if is_wgmma else 'warp'} multiplies {m}x{k} by {k}x{n}"
        f"{', where half of A is zero by pattern' if is_sparse else ''}. "
        f"The sums take {registers} of each thread's registers.",
        primitives=(opcode, *(each.name for each, _ in forms)),
        parameters=parameters,
        constraints=Constraints(
            provides={"mma": ("wgmma" if is_wgmma else "mma_sync",), "accumulator": (accumulator,)},
            requires=requires,
            parts=("multiply",),
            registers=registers,
        ),
        architectures=since("sm90a" if is_wgmma else _oldest(atom)),
        source=tuple(each.evidence for each, _ in forms),
        tags=tuple(dict.fromkeys(("mma", "instruction", *name.split(), a, b))),
    )


def _copy(atom: Declaration, opcode: str) -> Record:
    does, part, provides, requires = next(row for start, row in _COPIES.items() if re.match(start, opcode))
    qualifiers = [
        phrase.format(*found.groups())
        for pattern, phrase in _QUALIFIERS.items()
        if (found := re.search(pattern, f"{opcode} {atom.name}"))
    ]
    stem = re.findall(r"^\w+matrix|^cp(?:\.reduce)?\.async(?:\.bulk)?", opcode)[0]
    return Record(
        id=slug("copy", atom.name),
        level="atom",
        kind="concrete",
        title=", ".join([f"{stem} in the {part}", *qualifiers]),
        strategy=f"{does}.",
        primitives=(opcode, atom.name),
        constraints=Constraints(
            provides=provides,
            requires=requires | ({"workload": ("convolution",)} if "im2col" in opcode else {}),
            parts=(part,),
        ),
        architectures=since(_oldest(atom)),
        source=(atom.evidence,),
        tags=("copy", "instruction", "tma" if "bulk" in stem else stem),
    )
