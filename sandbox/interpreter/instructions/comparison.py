"""Comparisons, and the choices made from them."""

from collections.abc import Callable

import numpy as np

from vibegemm.sandbox.interpreter.decoding import Instruction, Run, decodes
from vibegemm.sandbox.interpreter.formats import (
    INTEGERS,
    PAIRS,
    TYPES,
    UNSIGNED,
    Array,
    element_type,
    flush,
    pack,
    split,
    widen,
)
from vibegemm.sandbox.interpreter.threads import Lanes
from vibegemm.sandbox.interpreter.wave import Wave

type _Relation = Callable[[Array, Array], Array]
_ORDERED: dict[str, _Relation] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b) if a.dtype.kind == "f" else a != b,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_RELATIONS: dict[str, _Relation] = {
    **_ORDERED,
    **{alias: _ORDERED[name] for alias, name in {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.items()},
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_COMBINATIONS: dict[str, _Relation] = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


def _comparison(instruction: Instruction, kind: str, count: int) -> Callable[[Wave], list[Array]]:
    """`count` outcomes: of the halves of a pair, or else of the comparison and of its opposite."""
    relation, flushes = _RELATIONS[instruction.require(_RELATIONS)], instruction.take("ftz")
    combination = instruction.take(*_COMBINATIONS)
    first, second = instruction.sources(instruction.operands[1:3], kind)
    other = instruction.source(instruction.operands[3], "pred") if combination else None

    def prepared(values: Array) -> Array:
        values = split(values, element_type(kind)) if kind in PAIRS else values
        return values if kind in INTEGERS else widen(flush(values) if flushes else values)

    def compare(wave: Wave) -> list[Array]:
        holds = relation(prepared(first(wave)), prepared(second(wave)))
        outcomes = list(holds.T) if kind in PAIRS else [holds, ~holds] if count == 2 else [holds]
        return (
            [_COMBINATIONS[combination](each, other(wave)) for each in outcomes]
            if combination and other
            else outcomes
        )

    return compare


@decodes("setp")
def _set_predicate(instruction: Instruction) -> Run:
    writers = instruction.destinations(instruction.operands[0])
    compare = _comparison(instruction, instruction.require(TYPES), len(writers))

    def run(wave: Wave, lanes: Lanes) -> None:
        for write, outcome in zip(writers, compare(wave), strict=False):
            write(wave, lanes, outcome)

    return run


@decodes("set")
def _set(instruction: Instruction) -> Run:
    result, kind = instruction.require(TYPES), instruction.require(TYPES)
    compare, write = _comparison(instruction, kind, 1), instruction.destination(instruction.operands[0])
    mask_type = UNSIGNED[2 if kind in PAIRS else TYPES[result].itemsize]
    true = ~np.zeros(1, mask_type) if result in INTEGERS else np.ones(1, element_type(result)).view(mask_type)
    return lambda wave, lanes: write(wave, lanes, pack(*(true * outcome for outcome in compare(wave))))


def choose(a: Array, b: Array, condition: Array) -> Array:
    return (a if condition[0] else b) if condition.size == 1 else np.where(condition, a, b)


@decodes("selp")
def _select(instruction: Instruction) -> Run:
    kind = instruction.require(TYPES)
    return instruction.compute(choose, kind, kind, "pred")


@decodes("slct")
def _select_by_sign(instruction: Instruction) -> Run:
    kind, sign = instruction.require(TYPES), instruction.require(["s32", "f32"])
    return instruction.compute(lambda a, b, c: choose(a, b, c >= 0), kind, kind, sign)
