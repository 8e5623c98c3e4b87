"""Loads and stores."""

import numpy as np

from vibegemm.sandbox.interpreter.decoding import SCOPES, Instruction, Reader, Run, decodes
from vibegemm.sandbox.interpreter.formats import INTEGERS, POISON, TYPES, UNSIGNED, Array, Type, bits
from vibegemm.sandbox.interpreter.syntax import Address, Operand, Variable
from vibegemm.sandbox.interpreter.threads import Lanes
from vibegemm.sandbox.interpreter.wave import Wave

_CACHING = ("weak", "nc", "ca", "cg", "cs", "lu", "wb", "wt")
_STRONG = ("volatile", "relaxed", "acquire", "release", "cv")
VECTORS = ("v2", "v4", "v8")


def take_target(instruction: Instruction, operand: Operand) -> tuple[str, Reader]:
    """An access's state space and address. A variable that is named is in the space where it was put."""
    space = instruction.take_space()
    variable = instruction.symbol(operand.base) if isinstance(operand, Address) else None
    if isinstance(variable, Variable):
        space = instruction.frame.place(variable).space
    return space, instruction.address(operand)


def note_write(instruction: Instruction, space: str, size: int) -> None:
    if space in ("shared", "generic"):
        instruction.needs.granule = min(instruction.needs.granule, size)
    if space in ("global", "generic"):
        instruction.needs.global_granule = min(instruction.needs.global_granule, size)


def note_poll(instruction: Instruction, space: str) -> None:
    instruction.polls = True
    instruction.needs.polls |= space != "shared"


def gather(wave: Wave, lanes: Lanes, readers: list[Reader]) -> Array:
    """A row of bits for each thread, with a column a register."""
    columns = [bits(lanes.pick(read(wave))) for read in readers]
    return columns[0][:, None] if len(columns) == 1 else np.stack(columns, axis=1)


def _take_type(instruction: Instruction) -> Type:
    instruction.ignore(*_CACHING, *SCOPES, *VECTORS)
    return TYPES[instruction.require(TYPES)]


@decodes("ld", "ldu")
def _load(instruction: Instruction) -> Run:
    dtype, is_strong = _take_type(instruction), instruction.take(*_STRONG)
    dtype = dtype if dtype in INTEGERS.values() else UNSIGNED[dtype.itemsize]
    space, address = take_target(instruction, instruction.operands[1])
    writers = instruction.destinations(instruction.operands[0])
    count, size = len(writers), len(writers) * dtype.itemsize
    is_common = space in ("param", "const")
    if is_strong:
        note_poll(instruction, space)

    def run(wave: Wave, lanes: Lanes) -> None:
        addresses = address(wave)
        is_uniform = is_common and addresses.size == 1
        threads = lanes.threads[:1] if is_uniform else lanes.threads
        addresses = addresses if is_uniform else lanes.pick(addresses)
        values = np.empty((count, len(threads)), dtype)
        for chosen, region, positions in wave.resolve(space, addresses, threads, size):
            if is_strong:
                region.synchronise(positions, threads[chosen], size, reads=True, writes=False)
                values[:, chosen] = region.peek(positions, dtype, count).T
            else:
                values[:, chosen] = region.load(positions, threads[chosen], dtype, count).T
        if is_strong:
            wave.note_poll(id(instruction), threads, addresses, values)
        for write, column in zip(writers, values if is_uniform else lanes.spread(values), strict=True):
            write(wave, lanes, column)

    return run


@decodes("st")
def _store(instruction: Instruction) -> Run:
    dtype, is_strong = _take_type(instruction), instruction.take(*_STRONG)
    space, address = take_target(instruction, instruction.operands[0])
    readers = instruction.sources(instruction.operands[1], dtype)
    size = len(readers) * dtype.itemsize
    note_write(instruction, space, size)

    def run(wave: Wave, lanes: Lanes) -> None:
        values, threads = gather(wave, lanes, readers), lanes.threads
        if is_strong == "release":
            wave.order.release(threads)
        for chosen, region, positions in wave.resolve(space, lanes.pick(address(wave)), threads, size):
            if is_strong:
                region.synchronise(positions, threads[chosen], size, reads=False, writes=True)
                region.poke(positions, values[chosen])
            else:
                region.store(positions, threads[chosen], values[chosen])
        wave.device.progress += space != "local"

    return run


@decodes("discard")
def _discard(instruction: Instruction) -> Run:
    """The line's contents become undefined, which here is NaN."""
    instruction.require(["L2"])
    space, address = take_target(instruction, instruction.operands[0])
    size = instruction.constant(instruction.operands[1])

    def run(wave: Wave, lanes: Lanes) -> None:
        for _, region, positions in wave.resolve(space, lanes.pick(address(wave)), lanes.threads, size):
            region.poke(positions, np.full((len(positions), size // 2), POISON >> 16, np.uint16))

    return run
