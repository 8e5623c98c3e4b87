"""What an agent wrote in a launch header, once a variant is patched into its kernel."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from vibegemm.kernels.candidate.header import parse_header
from vibegemm.kernels.candidate.regions import merge
from vibegemm.kernels.family.extension import product_of
from vibegemm.kernels.patches.variant import Variant
from vibegemm.kernels.specs import Spec

Table = dict[str, Any]

_PRECONDITIONS = re.compile(r"^// preconditions = \[.*\]$", re.MULTILINE)


def merged(plain: str, patched: str, head: str, old: Spec, new: Spec) -> str | None:
    """A three-way merge that also keeps the preconditions which the head adds, on a line that both change."""
    usual = _PRECONDITIONS.search(plain)
    own = [each for each in _preconditions(head) if each not in _preconditions(plain)]
    if not (own and usual):
        return merge(plain, patched, head)
    result = merge(plain, patched, _PRECONDITIONS.sub(lambda _: usual[0], head, 1))
    conditions = json.dumps([*_preconditions(patched), *_renamed(own, _names(old, new))])
    return result and _PRECONDITIONS.sub(lambda _: f"// preconditions = {conditions}", result, 1)


def _preconditions(source: str) -> list[int | str]:
    return list(parse_header(source).preconditions or ())


def _names(old: Spec, new: Spec) -> dict[str, str]:
    """What the one spec's product calls its tensors and sizes, for those of the other."""
    before, after = (
        (each.a.name, each.weights[0].name, spec.outputs[0], each.m, each.n, each.k)
        for spec in (old, new)
        for each in [product_of(spec)]
    )
    return dict(zip(before, after, strict=True))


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
    old, program, names = plain.core, variant.program, _names(plain, variant.program.spec)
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
