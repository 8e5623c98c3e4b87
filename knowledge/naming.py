"""Names: of types, architectures and records."""

import re

from vibegemm.kernels.architectures import ARCHITECTURES

_TYPES = {"f16": "fp16", "f32": "fp32", "f64": "fp64"}


def type_name(name: str) -> str:
    """`f16` is `fp16`, `s8` is `int8` and `u4` is `uint4`."""
    return _TYPES.get(name) or re.sub(r"^(?:s|(u))(\d+)$", r"\1int\2", name)


def since(architecture: str) -> tuple[str, ...]:
    """It and all later ones."""
    names = tuple(ARCHITECTURES)
    return names[names.index(architecture) :]


def words(name: str) -> list[str]:
    """The words of a CamelCase name."""
    return re.findall(r"FP8|ReL[Uu]|SiLu|[A-Z]+\d*(?![a-z])|[A-Z]?[a-z]+\d*|\d+[a-zA-Z]?\d*", name)


def slug(*parts: object) -> str:
    return re.sub(r"[^a-z0-9]+", "-", "-".join(map(str, parts)).lower()).strip("-")
