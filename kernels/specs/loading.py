"""Reading a spec from its id or its JSON."""

import json
from collections.abc import Collection, Mapping
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

from vibegemm.kernels.dtypes import parse_dtype
from vibegemm.kernels.errors import InputError
from vibegemm.kernels.expressions import evaluate
from vibegemm.kernels.specs.model import SIXTEEN_BIT, Spec

MAX_SPEC_LENGTH = 64 * 1024

_BUILTIN = files("vibegemm.kernels.specs") / "builtin"


@cache
def builtin_ids() -> tuple[str, ...]:
    return tuple(sorted(each.name.removesuffix(".json") for each in _BUILTIN.iterdir()))


@lru_cache(maxsize=256)
def load_spec(id_or_json: str, dtype: str | None = None) -> Spec:
    """A built-in spec, or one from JSON text. `dtype` retypes its 16-bit tensors."""
    if dtype:
        return _retyped(load_spec(id_or_json), parse_dtype(dtype).name)
    if len(id_or_json) > MAX_SPEC_LENGTH:
        raise InputError(f"The spec is larger than the limit of {MAX_SPEC_LENGTH // 1024} KiB. Shorten it.")
    text = id_or_json.removeprefix("\ufeff").strip()
    if "{" not in text and not text.startswith("["):
        name = text.lower().replace("-", "_")
        if name not in builtin_ids():
            raise InputError(
                f"Unknown spec {text[:60]!r}. Give a spec's JSON, or one of {', '.join(builtin_ids())}."
            )
        text = (_BUILTIN / f"{name}.json").read_text(encoding="utf-8")
    try:
        written = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The spec is not valid JSON: {error}.") from None
    return Spec.of(written)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key[:60]!r} appears twice in one object")
        table[key] = value
    return table


def _retyped(spec: Spec, dtype: str) -> Spec:
    if dtype not in SIXTEEN_BIT:
        if any(tensor.dtype == dtype for tensor in spec.tensors.values()):
            return spec
        raise InputError(f"dtype must be fp16 or bf16. For {dtype} tensors, write a spec that states them.")
    return with_dtype(spec, dtype, SIXTEEN_BIT)


def with_dtype(spec: Spec, dtype: str, replaced: Collection[str]) -> Spec:
    """With `dtype` in place of the `replaced` ones, in its tensors and its casts."""
    written = spec.model_dump()
    for typed in (*written["tensors"].values(), *(op["attributes"] for op in written["ops"])):
        if "dtype" in typed and parse_dtype(typed["dtype"]).name in replaced:
            typed["dtype"] = dtype
    return Spec.of(written)


def backbone_of(spec: Spec, dimensions: Mapping[str, int]) -> tuple[Spec, dict[str, int]] | None:
    """The plain GEMM that does the work of a variant's core at one shape, if there is one."""
    products = [step for step in spec.steps if step.operation.extents]
    if not products or products[0].operation.name != "gemm" or spec.core.dtype not in SIXTEEN_BIT:
        return None
    core = spec.core
    sizes = {"M": core.m, "N": core.n, "K": core.k} | ({} if core.batch == "1" else {"L": core.batch})
    plain = load_spec("gemm", core.dtype)
    tensors = {name: dict(tensor) for name, tensor in plain.tensors.items()}
    for name, operand in (("A", core.a), ("B", core.b)):
        tensors[name]["layout"] = spec.tensors[operand].layout if operand in spec.inputs else "row"
    if "L" in sizes:
        tensors = {name: {**each, "shape": ("L", *each["shape"])} for name, each in tensors.items()}
    plain = plain.revised(tensors=tensors, shapes=() if "L" in sizes else plain.shapes)
    return plain, {name: evaluate(sizes[name], dimensions) for name in plain.dimensions}
