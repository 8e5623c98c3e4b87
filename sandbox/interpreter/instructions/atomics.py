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
from vibegemm.sandbox.interpreter.instructions.floating import maximum, minimum
from vibegemm.sandbox.interpreter.threads import Lanes
from vibegemm.sandbox.interpreter.wave import Wave

Update = Callable[..., Array]


def _in_floats(function: Update) -> Update:
    return lambda old, value: narrow(function(widen(old).astype(np.float64), widen(value)), old.dtype)


_INTEGER_UPDATES: dict[str, Update] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, value: value,
    "cas": lambda old, expected, value: np.where(old == expected, value, old),
}
_FLOAT_UPDATES = {"add": _in_floats(np.add), "min": _in_floats(minimum), "max": _in_floats(maximum)}


def take_update(instruction: Instruction, is_integer: bool) -> Update:
    """The operation of an atomic, or of a bulk reduction: from the old value and operands to the new."""
    instruction.ignore("noftz")
    updates = _INTEGER_UPDATES if is_integer else _FLOAT_UPDATES
    return updates[instruction.require(updates)]


def _turns(positions: Array) -> Iterator[Array]:
    """Rounds of accesses, in none of which two have the same position."""
    order = np.argsort(positions, kind="stable")
    ordered = positions[order]
    turn = np.arange(len(order)) - np.searchsorted(ordered, ordered)
    yield from np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1])


@decodes("atom", "red")
def _atomic(instruction: Instruction) -> Run:
    instruction.ignore(*ORDERINGS, *SCOPES, *VECTORS)
    kind = instruction.require(TYPES)
    dtype, operands = element_type(kind), list(instruction.operands)
    writers = instruction.destinations(operands.pop(0)) if instruction.name == "atom" else []
    space, address = take_target(instruction, operands[0])
    arity = 2 if "cas" in instruction.modifiers else 1
    arguments = [instruction.sources(operand, kind) for operand in operands[1 : 1 + arity]]
    update, size = take_update(instruction, dtype.kind in "iu"), len(arguments[0]) * TYPES[kind].itemsize
    note_write(instruction, space, size)
    if writers:
        note_poll(instruction, space)

    def run(wave: Wave, lanes: Lanes) -> None:
        addresses, threads = lanes.pick(address(wave)), lanes.threads
        given = [np.ascontiguousarray(gather(wave, lanes, readers)).view(dtype) for readers in arguments]
        found = np.empty_like(given[0])
        for chosen, region, positions in wave.resolve(space, addresses, threads, size):
            region.synchronise(positions, threads[chosen], size, reads=True, writes=True)
            # In global memory, and only there, the GPU flushes subnormal f32 values.
            prepare = flush if kind == "f32" and region is not wave.shared else np.asarray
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
