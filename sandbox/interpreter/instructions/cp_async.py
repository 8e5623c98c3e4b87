"""`cp.async`, and the groups in which it and the other asynchronous instructions are waited for."""

import numpy as np

from vibegemm.sandbox.interpreter.clocks import GROUP_HISTORY, Engine
from vibegemm.sandbox.interpreter.decoding import Instruction, Run, decodes
from vibegemm.sandbox.interpreter.errors import ThreadFault
from vibegemm.sandbox.interpreter.formats import TYPES, UNSIGNED
from vibegemm.sandbox.interpreter.instructions.access import note_write
from vibegemm.sandbox.interpreter.syntax import Register
from vibegemm.sandbox.interpreter.threads import Lanes
from vibegemm.sandbox.interpreter.wave import Wave


def pending_groups(instruction: Instruction) -> int:
    """How many groups a `wait_group` leaves in flight."""
    pending = instruction.constant(instruction.operands[0])
    if pending >= GROUP_HISTORY:
        raise instruction.unsupported(str(pending))
    return pending


@decodes("cp.async.ca", "cp.async.cg")
def _copy(instruction: Instruction) -> Run:
    operands = instruction.operands[: -1 if "L2::cache_hint" in instruction.modifiers else None]
    instruction.ignore("shared", "shared::cta", "global")
    target, origin, size = (
        instruction.address(operands[0]),
        instruction.address(operands[1]),
        instruction.constant(operands[2]),
    )
    # The last operand is how many bytes to read, or a predicate that says to read none. The rest are zeros.
    register = instruction.symbol(operands[-1])
    is_predicate = isinstance(register, Register) and register.type == TYPES["pred"]
    amount = instruction.source(operands[-1], "pred" if is_predicate else "u32")
    note_write(instruction, "shared", size)

    def run(wave: Wave, lanes: Lanes) -> None:
        threads, addresses = lanes.threads, lanes.pick(origin(wave))
        amounts = lanes.pick(~amount(wave) * size if is_predicate else amount(wave))
        if amounts.max() > size:
            raise ThreadFault(
                "trap", threads[amounts.argmax()], f"reads {amounts.max()} bytes for a copy of {size}"
            )
        values = np.zeros((len(threads), size), np.uint8)
        for count in (np.flatnonzero(np.bincount(amounts)[1:]) + 1).tolist():
            rows = np.flatnonzero(amounts == count)
            for chosen, region, positions in wave.resolve(
                "global", addresses[rows], threads[rows], count, size
            ):
                if count == size:
                    values[rows[chosen]] = region.peek(positions, UNSIGNED[1], size)
                else:
                    values[rows[chosen], :count] = region.data[positions[:, None] + np.arange(count)]
        positions = wave.shared.locate(lanes.pick(target(wave)), threads, size, size)
        wave.shared.store(positions, threads, values.view(np.uint32), Engine.CP_ASYNC)

    return run


@decodes("cp.async.commit_group")
def _commit(instruction: Instruction) -> Run:
    return lambda wave, lanes: wave.clocks.commit(Engine.CP_ASYNC, lanes)


@decodes("cp.async.wait_group", "cp.async.wait_all")
def _wait(instruction: Instruction) -> Run:
    waits_for_all = instruction.name.endswith("all")
    pending = 0 if waits_for_all else pending_groups(instruction)

    def run(wave: Wave, lanes: Lanes) -> None:
        if waits_for_all:
            wave.clocks.commit(Engine.CP_ASYNC, lanes)
        wave.clocks.wait(Engine.CP_ASYNC, lanes, pending)

    return run
