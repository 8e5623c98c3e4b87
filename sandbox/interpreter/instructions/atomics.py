"""Atomic operations. Threads that meet at an address take their turns in the order of their numbers."""

from collections.abc import Callable, Iterator

import numpy as np

from vibegemm.sandbox.interpreter.decoding import ORDERINGS, SCOPES, Instruction, Run, decodes
from vibegemm.sandbox.interpreter.formats import TYPES, Array, bits, element_type, flush, narrow, widen
from vibegemm.sandbox.interpreter.instructions.access import (
    VECTORS,
    gather,
    note_poll,
    note_write,
    take_target,
)
from vibegemm.sandbox.interpreter.instructions.comparison import choose
from vibegemm.sandbox.interpreter.instructions.floating import maximum, minimum
from vibegemm.sandbox.interpreter.threads import Lanes
from vibegemm.sandbox.interpreter.wave import Wave

type Update = Callable[..., Array]


def _numeric(on_integers: Update, on_floats: Update) -> Update:
    def update(old: Array, value: Array) -> Array:
        if old.dtype.kind in "iu":
            return on_integers(old, value)
        return narrow(on_floats(widen(old).astype(np.float64), widen(value)), old.dtype)

    return update


def _bitwise(function: Update) -> Update:
    return lambda old, value: function(bits(old), bits(value)).view(old.dtype)


_UPDATES: dict[str, Update] = {
    "add": _numeric(np.add, np.add),
    "min": _numeric(np.minimum, minimum),
    "max": _numeric(np.maximum, maximum),
    "and": _bitwise(np.bitwise_and),
    "or": _bitwise(np.bitwise_or),
    "xor": _bitwise(np.bitwise_xor),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, value: value,
    "cas": lambda old, expected, value: choose(value, old, old == expected),
}


def take_update(instruction: Instruction) -> Update:
    """The operation of an atomic, or of a bulk reduction: from the old value and operands to the new."""
    instruction.ignore("noftz")
    return _UPDATES[instruction.require(_UPDATES)]


def _turns(positions: Array) -> Iterator[Array]:
    """Rounds of accesses, in none of which two have the same position."""
    order = np.argsort(positions, kind="stable")
    ordered = positions[order]
    turn = np.arange(len(order)) - np.searchsorted(ordered, ordered)
    yield from np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1])


@decodes("atom", "red")
def _atomic(instruction: Instruction) -> Run:
    releases = instruction.take("release", "acq_rel")
    instruction.ignore(*ORDERINGS, *SCOPES, *VECTORS)
    kind = instruction.require(TYPES)
    dtype, operands = element_type(kind), list(instruction.operands)
    writers = instruction.destinations(operands.pop(0)) if instruction.name == "atom" else []
    space, address = take_target(instruction, operands[0])
    arity = 2 if "cas" in instruction.modifiers else 1
    arguments = [instruction.sources(operand, kind) for operand in operands[1 : 1 + arity]]
    update, size = take_update(instruction), len(arguments[0]) * TYPES[kind].itemsize
    note_write(instruction, space, size)
    if writers:
        note_poll(instruction, space)

    def run(wave: Wave, lanes: Lanes) -> None:
        addresses, threads = lanes.pick(address(wave)), lanes.threads
        given = [np.ascontiguousarray(gather(wave, lanes, readers)).view(dtype) for readers in arguments]
        found = np.empty_like(given[0])
        if releases:
            wave.order.release(threads)
        for chosen, region, positions in wave.resolve(space, addresses, threads, size):
            if dtype.kind in "iu":
                region.synchronise(positions, threads[chosen], size, reads=True, writes=True)
            else:
                region.accumulate(positions, threads[chosen], size)
            # In global memory, and only there, the GPU flushes subnormal f32 values.
            prepare: Update = flush if kind == "f32" and region is not wave.shared else lambda each: each
            indices = np.arange(len(threads))[chosen]
            for turn in _turns(positions):
                found[indices[turn]] = old = region.peek(positions[turn], dtype, found.shape[1])
                new = prepare(update(prepare(old), *(prepare(each[indices[turn]]) for each in given)))
                region.poke(positions[turn], new)
                wave.device.progress += not np.array_equal(bits(old), bits(new))
        if writers:
            wave.note_poll(id(instruction), threads, addresses, found)
        for write, column in zip(writers, lanes.spread(found.view(TYPES[kind]).T), strict=False):
            write(wave, lanes, column)

    return run
