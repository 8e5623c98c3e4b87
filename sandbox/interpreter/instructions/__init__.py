"""The instructions, a module a family. Importing a module enters its decoders in the table."""

from vibegemm.sandbox.interpreter.instructions import (
    access,
    atomics,
    barriers,
    bulk,
    comparison,
    conversion,
    cp_async,
    floating,
    integer,
    matrix,
    mbarrier,
    movement,
    system,
    warp,
    wgmma,
    wmma,
)

__all__ = [
    "access",
    "atomics",
    "barriers",
    "bulk",
    "comparison",
    "conversion",
    "cp_async",
    "floating",
    "integer",
    "matrix",
    "mbarrier",
    "movement",
    "system",
    "warp",
    "wgmma",
    "wmma",
]
