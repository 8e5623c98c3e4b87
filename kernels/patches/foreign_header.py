"""The launch header of a kernel from outside the family, once a variant is patched into it."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from vibegemm.kernels.candidate.header import parse_header
from vibegemm.kernels.family.product import factor
from vibegemm.kernels.patches.variant import Variant
from vibegemm.kernels.specs import Spec

Table = dict[str, Any]


def patched_header(
    source: str,
    kernel: str,
    arguments: Sequence[str],
    plain: Spec,
    variant: Variant,
    naive: str,
    *,
    keeps_store: bool,
) -> str:
    """In the variant's names, with more `arguments` for `kernel`, and with what the `naive` form adds."""
    old, program = plain.core, variant.program
    names = {old.a: program.operands[0], old.b: program.operands[-1], old.output: program.spec.outputs[0]}
    names |= {old.m: factor(program.m), old.n: factor(program.n), old.k: factor(program.k)}
    header, theirs = _tables(source), _tables(naive)
    for table in header.get("tensor_map", ()):
        # A map takes its tensor's shape unless it states one, and the variant's may have more axes.
        if table["tensor"] in plain.tensors and len(program.spec.tensors[names[table["tensor"]]].shape) != 2:
            table.setdefault("shape", list(plain.tensors[table["tensor"]].stored_shape))
    for table in () if keeps_store else header["kernel"]:
        # The output's index now only tells a row and a column. The variant's may have another width.
        table["args"] = [old.n if each == f"{old.output}.pitch" else each for each in table["args"]]
    header = _renamed(header, names)
    for table in header["kernel"]:
        if table["name"] == kernel:
            table["args"] += arguments
    before = len(variant.around.before)
    header["kernel"] = [*theirs["kernel"][:before], *header["kernel"], *theirs["kernel"][before + 1 :]]
    header["workspace"] = [*header.get("workspace", ()), *theirs.get("workspace", ())]
    return _as_comment(header)


def _tables(source: str) -> Table:
    return parse_header(source).model_dump(exclude_defaults=True, mode="json")


def _renamed(item: Any, names: Mapping[str, str]) -> Any:
    if isinstance(item, dict):
        return {key: value if key == "name" else _renamed(value, names) for key, value in item.items()}
    if isinstance(item, list):
        return [_renamed(each, names) for each in item]
    if isinstance(item, str):
        return re.sub(r"(?<![.\w])[A-Za-z]\w*", lambda word: names.get(word[0], word[0]), item)
    return item


def _as_comment(header: Table) -> str:
    tables = [("[constants]", header.pop("constants"))] if "constants" in header else []
    tables += [
        (f"[[{name}]]", each)
        for name in ("workspace", "tensor_map", "kernel")
        for each in header.pop(name, ())
    ]
    lines = []
    for title, table in [("/// launch", header), *tables, ("///", {})]:
        lines += [title, *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
    return "\n".join(f"// {line}" for line in lines)
