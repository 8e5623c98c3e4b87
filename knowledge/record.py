"""A record: `<primitives, strategy, parameters, constraints, architecture, source>`."""

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Literal, get_args

from pydantic import BaseModel

from vibegemm.kernels.errors import InputError

Level = Literal["atom", "tile", "collective", "kernel", "device"]
LEVELS: tuple[Level, ...] = get_args(Level)
Kind = Literal["concrete", "parameterised", "curated"]
KINDS: tuple[Kind, ...] = get_args(Kind)
Part = Literal["load", "multiply", "epilogue", "tiling", "launch"]
Value = bool | int | str
Facets = dict[str, tuple[Value, ...]]
"""Some values for each of some facets. A facet is one decision about a kernel, or one fact of a problem."""


def digest(content: object) -> str:
    """The hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


class Constraints(BaseModel, frozen=True, extra="forbid"):
    """What decides whether two records can be in one kernel."""

    provides: Facets = {}
    """The decisions that it makes, with the values that each may take."""
    requires: Facets = {}
    excludes: Facets = {}
    parts: tuple[Part, ...] = ()
    """The parts of a kernel that it rewrites."""
    shared_memory: int = 0
    """Bytes a block, at the least."""
    registers: int = 0
    """Registers a thread, at the least."""


class Evidence(BaseModel, frozen=True, extra="forbid"):
    """A place in CUTLASS. Its text is never stored."""

    file: str
    lines: tuple[int, int]
    sha256: str


class Record(BaseModel, frozen=True, extra="forbid"):
    id: str
    level: Level
    kind: Kind
    title: str
    strategy: str
    """What it is, and how to apply it."""
    pays: str = ""
    pitfalls: str = ""
    primitives: tuple[str, ...] = ()
    """The instructions and CUTLASS names that it rests on."""
    parameters: Facets = {}
    constraints: Constraints = Constraints()
    architectures: tuple[str, ...]
    source: tuple[Evidence, ...] = ()
    credit: str = ""
    """Who else teaches it, or the run that showed it."""
    tags: tuple[str, ...] = ()
    recipe: dict[str, Value] = {}
    """A change to the kernel family's configuration. `parameters` has the other values that it may take."""
    model_labelled: bool = False
    """Whether it is a model's judgement, and not read out of CUTLASS by a program."""

    @cached_property
    def content_hash(self) -> str:
        return digest(self.model_dump(exclude_defaults=True))


def parse_choice[Choice: str](what: str, text: str, choices: Sequence[Choice]) -> Choice:
    """Read `Atom`, ` TILE` and the like as one of the choices."""
    word = text.strip().lower().replace("ized", "ised")
    for choice in choices:
        if choice == word:
            return choice
    raise InputError(f"Unknown {what} {text[:40]!r}. Use one of {', '.join(choices)}.")
