"""A scalar patch for a kernel from outside the family: the naive kernel's epilogue, as a function to call."""

import json
import re
import textwrap
from dataclasses import dataclass
from typing import Any

from vibegemm.kernels.architectures import Architecture
from vibegemm.kernels.candidate.header import header_span, parse_header
from vibegemm.kernels.candidate.regions import find_regions
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.product import factor
from vibegemm.kernels.family.render import render
from vibegemm.kernels.patches.confinement import KERNEL
from vibegemm.kernels.patches.variant import variant_of
from vibegemm.kernels.specs import Spec

_CONVERSION = re.compile(
    r"(?:__float2(?:half|bfloat16)(?:_rn)?|static_cast<\w+>|__half|half|__nv_bfloat16|\(\w+\))\s*(?=\(.*\)$)|\(\w*(?:half|bfloat16)\)"
)


@dataclass(frozen=True)
class ScalarPatch:
    source: str
    call: str | None
    """What is left for the agent to do, if the kernel's stores could not be found."""


def scalar_patch(source: str, plain: Spec, spec: Spec, architecture: Architecture) -> ScalarPatch | None:
    """None where the variant needs more than one sum at a time, or the epilogue is not in a kernel's body."""
    variant = variant_of(spec, Config())
    epilogue = next((each for each in reversed(find_regions(source)) if each.name == "epilogue"), None)
    if epilogue is None or not plain.is_plain or not _same_product(plain, spec):
        return None
    start = sum(len(line) + 1 for line in source.split("\n")[: epilogue.first_line - 1])
    kernel = next((each for each in reversed(list(KERNEL.finditer(source, 0, start)))), None)
    header = parse_header(source).model_dump(exclude_defaults=True, mode="json")
    table = next((each for each in header["kernel"] if kernel and each["name"] == kernel["name"]), None)
    if kernel is None or table is None or re.search(r"^}", source[kernel.end() : start], re.MULTILINE):
        return None

    naive = render(Config(), spec, architecture)
    parts = {region.name: region.text for region in find_regions(naive)}
    names = [re.findall(r"\w+", each)[-1] for each in kernel["parameters"].split(",")]
    pointer = dict(zip(table["args"], names, strict=False)).get(plain.outputs[0], "?")
    signature = variant.code(Config())[0].signature
    extra = {"int fused_M": plain.core.m, "int fused_N": plain.core.n}
    declared = [*extra, *signature.parameters]
    passed = ", ".join(each.split()[-1] for each in declared)
    body, count = _with_calls(epilogue.text, pointer, passed)
    inner = ", ".join(["float sum", "int row", "int column", "int M", "int N", *signature.parameters])
    function = f"__device__ __forceinline__ void store({inner}) {{\n{parts['epilogue']}\n}}"
    call = None
    if not count:
        call = f"Replace the stores of the epilogue by fused::store(sum, row, column, {passed}) for each FP32 sum."
        if len(variant.stores) == 1 and variant.stores[0].is_matrix and not variant.around.after:
            computing, _, storing = parts["epilogue"].rpartition("\n")
            function = f"__device__ __forceinline__ float value({inner}) {{\n{computing}\n  return {re.findall(r'get_[A-Za-z0-9_]+', storing)[0]}(0, 0);\n}}"
            call = f"In the epilogue, put each FP32 sum through fused::value(sum, row, column, {passed})."

    table["args"] += extra.values()
    renamed = _renamed(header, plain, spec)
    patched = _with_variant(renamed, table["name"], signature.arguments, naive)
    prelude = naive[header_span(naive)[1] : naive.index("// region helpers")].strip()
    includes, _, aliases = prelude.partition("\n\n")
    helpers = f"{includes}\nnamespace fused {{\n{aliases}\n\n{parts['helpers']}\n\n{function}\n}}  // namespace fused"
    parameters = ",\n    ".join(
        ["", *(each.replace("i64", "long long").replace("u32", "unsigned") for each in declared)]
    )
    appended = (
        f"\nnamespace fused {{\n{parts['appended_kernels']}\n}}  // namespace fused\n"
        if parts["appended_kernels"].strip()
        else ""
    )
    first, last = header_span(source)
    opening = source.rfind("\n", 0, kernel.start()) + 1
    edits = [
        (first, last, _as_comment(patched)),
        (opening, opening, f"{helpers}\n\n"),
        (kernel.end("parameters"), kernel.end("parameters"), parameters),
        (start, start + len(epilogue.text), body),
        (len(source), len(source), appended),
    ]
    for begin, end, text in sorted(edits, reverse=True):
        source = source[:begin] + text + source[end:]
    return ScalarPatch(source, call)


def _same_product(plain: Spec, spec: Spec) -> bool:
    program = variant_of(spec, Config()).program
    if len(program.products) > 1 or program.computed_operands or {plain.core.batch, spec.core.batch} != {"1"}:
        return False
    pairs = zip((plain.core.a, plain.core.b), program.products[0].names, strict=True)
    tensors = [(plain.tensors[old], spec.tensors[new]) for old, new in pairs]
    return all((old.dtype, old.layout) == (new.dtype, new.layout) for old, new in tensors)


def _with_calls(text: str, pointer: str, passed: str) -> tuple[str, int]:
    """Turn each `pointer[index] = conversion(sum);` into a call, for a kernel that stores dense rows."""

    def call(store: re.Match[str]) -> str:
        total = (
            _CONVERSION.sub("", store["value"].strip(), count=1)
            if _CONVERSION.match(store["value"].strip())
            else store["value"]
        )
        index = store["index"]
        split = re.fullmatch(r"([^+?]+?|\([^?]+\)) \* \w+ \+ ([^*?]+)", index)
        row, column = split.groups() if split else (f"({index}) / fused_N", f"({index}) % fused_N")
        return f"fused::store({total}, {row}, {column}, {passed});"

    return re.subn(rf"\b{re.escape(pointer)}\[(?P<index>[^;=]+)\]\s*=(?!=)\s*(?P<value>[^;]+);", call, text)


def _renamed(header: dict[str, Any], plain: Spec, spec: Spec) -> dict[str, Any]:
    """The plain GEMM's header in the variant's names."""
    old, new = plain.core, spec.core
    operands = variant_of(spec, Config()).program.products[0].names
    names = dict(zip((old.a, old.b, old.output), (*operands, spec.outputs[0]), strict=True))
    names |= {before: factor(after) for before, after in ((old.m, new.m), (old.n, new.n), (old.k, new.k))}

    def rename(item: Any, key: str = "") -> Any:
        if isinstance(item, dict):
            return {each: rename(value, each) for each, value in item.items()}
        if isinstance(item, list):
            return [rename(each) for each in item]
        if isinstance(item, str) and key != "name":
            return re.sub(r"(?<![.\w])[A-Za-z]\w*", lambda word: names.get(word[0], word[0]), item)
        return item

    return dict(rename(header))


def _with_variant(header: dict[str, Any], kernel: str, arguments: list[str], naive: str) -> dict[str, Any]:
    """With the arguments, workspaces and kernels that the naive form of the variant has."""
    theirs = parse_header(naive).model_dump(exclude_defaults=True, mode="json")
    for table in header["kernel"]:
        table["args"] += arguments if table["name"] == kernel else []
    at = [table["name"] for table in theirs["kernel"]].index("gemm")
    kernels = [*theirs["kernel"][:at], *header["kernel"], *theirs["kernel"][at + 1 :]]
    return {
        **header,
        "workspace": [*header.get("workspace", ()), *theirs.get("workspace", ())],
        "kernel": kernels,
    }


def _as_comment(header: dict[str, Any]) -> str:
    def keys(table: dict[str, Any]) -> list[str]:
        return [f"{key} = {json.dumps(value)}" for key, value in table.items()]

    arrays = {name: header.pop(name, ()) for name in ("workspace", "tensor_map", "kernel")}
    constants = header.pop("constants", {})
    lines = [*keys(header), *(["[constants]", *keys(constants)] if constants else [])]
    lines += [
        line for name, tables in arrays.items() for table in tables for line in (f"[[{name}]]", *keys(table))
    ]
    return textwrap.indent("\n".join(["/// launch", *lines, "///"]), "// ")
