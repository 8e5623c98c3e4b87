"""Integer arithmetic, logic and bit fields."""

from collections.abc import Callable

import numpy as np

from vibegemm.sandbox.interpreter.decoding import Instruction, Run, Steps, decodes
from vibegemm.sandbox.interpreter.formats import (
    INTEGERS,
    TYPES,
    UNSIGNED,
    Array,
    bits,
    elementwise,
    join,
    split,
)
from vibegemm.sandbox.interpreter.threads import Lanes
from vibegemm.sandbox.interpreter.wave import Wave


def _wide(values: Array) -> Array:
    return values.astype(f"{values.dtype.kind}{2 * values.itemsize}")


def _high_product(a: Array, b: Array) -> Array:
    # Only Python's integers hold a product of 128 bits.
    product = a.astype(object) * b.astype(object) if a.itemsize == 8 else _wide(a) * _wide(b)
    high: Array = (product >> 8 * a.itemsize).astype(a.dtype)
    return high


def _divide(a: Array, b: Array) -> Array:
    """Towards zero. The GPU gives all ones for a division by zero."""
    return np.where(b == 0, ~b, (a - np.fmod(a, b)) // b)


def _bit_length(values: Array) -> Array:
    smeared = bits(values)
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> shift
    length: Array = np.bitwise_count(smeared).astype(np.uint32)
    return length


def _reverse_bits(values: Array) -> Array:
    return join(np.packbits(np.unpackbits(split(values, UNSIGNED[1]), axis=-1)[:, ::-1], axis=-1))


def _low_bits(count: Array, like: Array) -> Array:
    mask: Array = ~(~np.zeros(1, bits(like).dtype) << count.astype(bits(like).dtype))
    return mask


def _extract(a: Array, start: Array, length: Array) -> Array:
    start, length = (start & 0xFF).astype(bits(a).dtype), length & 0xFF
    mask = _low_bits(length, a)
    field: Array = bits(a >> start.astype(a.dtype)) & mask
    return field if a.dtype.kind == "u" else np.where(field & ~(mask >> 1) != 0, field | ~mask, field)


def _insert(field: Array, base: Array, start: Array, length: Array) -> Array:
    start = (start & 0xFF).astype(base.dtype)
    mask = _low_bits(length & 0xFF, base) << start
    inserted: Array = base & ~mask | field << start & mask
    return inserted


def _find_set_bit(mask: Array, base: Array, offset: Array) -> Array:
    """The nth set bit from `base`, upwards or for a negative n downwards. For zero, only `base` itself."""
    places, nth = np.arange(32, dtype=np.uint32), offset.view(np.int32)[:, None]
    is_ahead = (places == base[:, None]) | np.where(places > base[:, None], nth > 0, nth < 0)
    chosen = (mask[:, None] >> places & 1 != 0) & is_ahead
    counts = np.cumsum(chosen, axis=1)
    found = chosen & (counts == np.where(nth < 0, counts[:, -1:] + nth + 1, np.maximum(nth, 1)))
    place: Array = np.where(found.any(axis=1), found.argmax(axis=1), -1)
    return place.astype(np.uint32)


def _shift_count(count: Array, like: Array) -> Array:
    """NumPy, like PTX, shifts everything out when the count is past the width."""
    return count if like.dtype == count.dtype else np.minimum(count, 64).astype(like.dtype)


# Each source has the instruction's type (t), or is a u32 (u).
_OPERATIONS: dict[str, tuple[str, Callable[..., Array]]] = {
    "add": ("tt", np.add),
    "sub": ("tt", np.subtract),
    "mul.lo": ("tt", np.multiply),
    "mul.hi": ("tt", _high_product),
    "mul.wide": ("tt", lambda a, b: _wide(a) * _wide(b)),
    "mul24.lo": ("tt", lambda a, b: (a << 8 >> 8) * (b << 8 >> 8)),
    "mad.lo": ("ttt", lambda a, b, c: a * b + c),
    "mad.hi": ("ttt", lambda a, b, c: _high_product(a, b) + c),
    "mad.wide": ("ttw", lambda a, b, c: _wide(a) * _wide(b) + c),
    "sad": ("ttt", lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c),
    "div": ("tt", _divide),
    "rem": ("tt", lambda a, b: np.where(b == 0, ~b, np.fmod(a, b))),
    "abs": ("t", np.abs),
    "neg": ("t", np.negative),
    "min": ("tt", np.minimum),
    "max": ("tt", np.maximum),
    "and": ("tt", np.bitwise_and),
    "or": ("tt", np.bitwise_or),
    "xor": ("tt", np.bitwise_xor),
    "not": ("t", np.invert),
    "cnot": ("t", lambda a: (a == 0).astype(a.dtype)),
    "shl": ("tu", lambda a, count: a << _shift_count(count, a)),
    "shr": ("tu", lambda a, count: a >> _shift_count(count, a)),
    "popc": ("t", lambda a: np.bitwise_count(a).astype(np.uint32)),
    "clz": ("t", lambda a: 8 * a.itemsize - _bit_length(a)),
    "bfind": ("t", lambda a: _bit_length(np.where(a < 0, ~a, a)) - 1),
    "bfind.shiftamt": (
        "t",
        lambda a: np.where(n := _bit_length(np.where(a < 0, ~a, a)), 8 * a.itemsize - n, ~n),
    ),
    "brev": ("t", _reverse_bits),
    "bmsk.clamp": ("tt", lambda start, length: _low_bits(length, length) << start),
    "fns": ("tuu", _find_set_bit),
    "bfe": ("tuu", _extract),
    "bfi": ("ttuu", _insert),
    "add.sat": ("tt", lambda a, b: (_wide(a) + b).clip(-(2**31), 2**31 - 1).astype(a.dtype)),
    "sub.sat": ("tt", lambda a, b: (_wide(a) - b).clip(-(2**31), 2**31 - 1).astype(a.dtype)),
}


@decodes(*_OPERATIONS, floating=False)
def _operation(instruction: Instruction) -> Run:
    signature, function = _OPERATIONS[instruction.name]
    if kind := instruction.take("s16x2", "u16x2"):
        return instruction.compute(elementwise(function, kind), "b32", "b32")
    kind = instruction.require([*INTEGERS, "pred"])
    kinds = {"t": kind, "u": "u32", "w": f"{kind[0]}{16 * TYPES[kind].itemsize}"}
    return instruction.compute(function, *(kinds[letter] for letter in signature))


class _Carry:
    def __init__(self, wave: Wave) -> None:
        self.flags: Array = np.zeros(1, np.bool_)


@decodes("add.cc", "addc", "sub.cc", "subc", "mad.lo.cc", "mad.hi.cc", "madc.lo", "madc.hi")
def _with_carry(instruction: Instruction) -> Run:
    name, kind = instruction.name, instruction.require(INTEGERS)
    carries_in, carries_out = name[3] == "c", name.endswith(".cc") or instruction.take("cc")
    *factors, last = instruction.sources(instruction.operands[1:], kind)
    product = _OPERATIONS["mul.hi" if ".hi" in name else "mul.lo"][1]
    write = instruction.destination(instruction.operands[0])

    def run(wave: Wave, lanes: Lanes) -> None:
        state = wave.state(_Carry)
        values = [read(wave) for read in factors]
        a, b = bits(product(*values) if name.startswith("mad") else values[0]), bits(last(wave))
        carry = state.flags & carries_in
        if name.startswith("sub"):
            result, out = a - b - carry, (a < b) | (a == b) & carry
        else:
            result = a + b + carry
            out = (result < a) | (result == a) & carry
        if carries_out:
            state.flags = np.where(lanes.mask, out, state.flags)
        write(wave, lanes, result)

    return run


@decodes("lop3")
def _logic_table(instruction: Instruction) -> Run:
    def look_up(a: Array, b: Array, c: Array, table: Array) -> Array:
        result = np.zeros(1, np.uint32)
        for row in range(8):
            if int(table[0]) >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return instruction.compute(look_up, *[instruction.require(["b32"])] * 4)


@decodes("shf.l", "shf.r")
def _funnel_shift(instruction: Instruction) -> Run:
    clamps, left = instruction.require(["clamp", "wrap"]) == "clamp", instruction.name == "shf.l"

    def shift(low: Array, high: Array, count: Array) -> Array:
        count, both = np.minimum(count, 32) if clamps else count & 31, _wide(high) << 32 | low
        shifted: Array = (both << count >> 32 if left else both >> count).astype(np.uint32)
        return shifted

    return instruction.compute(shift, *[instruction.require(["b32"])] * 3)


@decodes("prmt")
def _permute(instruction: Instruction) -> Run:
    def permute(low: Array, high: Array, selectors: Array) -> Array:
        nibbles = selectors[:, None] >> np.arange(0, 16, 4, dtype=np.uint32)
        chosen = ((_wide(high) << 32 | low)[:, None] >> 8 * (nibbles & 7)).astype(np.int8)
        return join(np.where(nibbles & 8, chosen >> 7, chosen))

    return instruction.compute(permute, *[instruction.require(["b32"])] * 3)


@decodes("dp4a", "dp2a.lo", "dp2a.hi")
def _dot_product(instruction: Instruction) -> Steps:
    first, second = (instruction.require(["u32", "s32"])[0] for _ in range(2))
    part = {"dp4a": slice(4), "dp2a.lo": slice(2), "dp2a.hi": slice(2, 4)}[instruction.name]
    a_type, b_type = TYPES[first + ("8" if instruction.name == "dp4a" else "16")], TYPES[f"{second}8"]

    def dot(a: Array, b: Array, c: Array) -> Array:
        products = split(a, a_type).astype(np.int32) * split(b, b_type)[:, part]
        total: Array = products.sum(axis=1, dtype=np.int32) + c
        return total

    return instruction.compute(dot, "b32", "b32", "s32")
