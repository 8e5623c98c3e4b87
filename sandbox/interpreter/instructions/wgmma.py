"""A warpgroup's asynchronous multiplication.

The result is computed at once. Until it has been waited for, the clocks keep writers from its operands,
and the `AccumulatorWatch` keeps readers from its registers.
"""

from collections.abc import Sequence

import numpy as np

from vibegemm.sandbox.interpreter.clocks import Engine
from vibegemm.sandbox.interpreter.decoding import Instruction, Reader, Run, Steps, decodes
from vibegemm.sandbox.interpreter.errors import ThreadFault
from vibegemm.sandbox.interpreter.formats import TYPES, Array
from vibegemm.sandbox.interpreter.instructions.cp_async import pending_groups
from vibegemm.sandbox.interpreter.instructions.fragments import (
    ACCUMULATOR_TYPES,
    INPUT_TYPES,
    accumulate,
    as_factors,
    read_registers,
    to_matrices,
    to_registers,
    write_registers,
)
from vibegemm.sandbox.interpreter.instructions.warp import whole
from vibegemm.sandbox.interpreter.shared import CHUNK, swizzle
from vibegemm.sandbox.interpreter.threads import WARP, WARPGROUP, Lanes
from vibegemm.sandbox.interpreter.wave import Wave

_MULTIPLY = "wgmma.mma_async.sync.aligned"
_WHOLE_WARPGROUP = whole(WARPGROUP, "warpgroup")
_SPANS = np.array([CHUNK, 128, 64, 32])
"""The width of the swizzle, for each mode of a descriptor."""


def _chunk_addresses(descriptors: Array, rows: int, is_mn_major: bool) -> Array:
    """An operand's 16-byte chunks: as [warpgroup, row, half of K], or MN-major as [warpgroup, k, row / 8]."""
    fields = descriptors[:, None, None]
    start, leading, stride = ((fields >> shift & 0x3FFF) * CHUNK for shift in (0, 16, 32))
    span = _SPANS[fields >> 62 & 3]
    is_plain = span == CHUNK
    if is_mn_major:
        k, chunk = np.arange(16)[:, None], np.arange(rows // 8) * CHUNK
        along, down = np.where(is_plain, stride, leading), np.where(is_plain, leading, stride)
        offsets = chunk % span + chunk // span * along + k % 8 * span + k // 8 * down
    else:
        row, half = np.arange(rows)[:, None], np.arange(2)
        offsets = row % 8 * span + row // 8 * stride + half * np.where(is_plain, leading, CHUNK)
    return swizzle(start + offsets, span, fields >> 49 & 7)


def _shared_operand(
    wave: Wave, lanes: Lanes, descriptor: Reader, kind: str, rows: int, is_mn_major: bool
) -> Array:
    """As [warpgroup, row, k], in f32. What nothing wrote is NaN."""
    descriptors, leaders = lanes.pick(descriptor(wave)).reshape(-1, WARPGROUP), lanes.threads[::WARPGROUP]
    for thread in lanes.threads[(descriptors != descriptors[:, :1]).ravel()][:1]:
        raise ThreadFault("trap", thread, "gives a matrix descriptor that differs from its warpgroup's")
    addresses = _chunk_addresses(descriptors[:, 0], rows, is_mn_major)
    positions = wave.shared.locate(addresses.ravel(), leaders.repeat(addresses[0].size), CHUNK, CHUNK)
    access = wave.shared.access(positions, leaders, CHUNK, Engine.WGMMA)
    # Each warp issues its part alone, so the operand must be ready for all four.
    access.known = wave.clocks.known[lanes.warps].reshape(len(leaders), WARPGROUP // WARP, -1).min(axis=1)
    access.rows = np.arange(len(leaders))
    unwritten = wave.shared.read(access, poisons=True, by_async_proxy=True)
    values = as_factors(wave.shared.peek(positions, TYPES[kind], CHUNK // TYPES[kind].itemsize), kind)
    if unwritten is not None and kind in ("s8", "u8"):
        values[unwritten.reshape(len(values), -1).any(axis=1)] = np.nan
    values = values.reshape(*addresses.shape[:2], -1)
    return values.transpose(0, 2, 1) if is_mn_major else values


@decodes(_MULTIPLY)
def _multiply(instruction: Instruction) -> Steps:
    instruction.needs.warpgroups = True
    m, n, _ = instruction.take_shape().values()
    kind, a_kind, b_kind = (
        instruction.require(each) for each in (ACCUMULATOR_TYPES, INPUT_TYPES, INPUT_TYPES)
    )
    saturates = bool(instruction.take("satfinite"))
    d, a, b, scale_d, *immediates = instruction.operands
    a_registers = instruction.sources(a, "b32") if isinstance(a, tuple) else None
    a_descriptor, b_descriptor = (
        instruction.source("0" if a_registers else a, "s64"),
        instruction.source(b, "s64"),
    )
    a_sign, b_sign, *transposes = [instruction.constant(each) for each in immediates] or (1, 1)
    a_is_mn_major, b_is_mn_major = map(bool, [0, 0, *transposes][-2:])
    adds, accumulators, writers = (
        instruction.source(scale_d, "pred"),
        instruction.sources(d, "b32"),
        instruction.destinations(d),
    )

    def run(wave: Wave, lanes: Lanes) -> None:
        if a_registers:
            fragments = to_matrices(read_registers(wave, lanes, a_registers), a_kind, 16)
            left = as_factors(fragments, a_kind).reshape(-1, m, fragments.shape[-1])
        else:
            left = _shared_operand(wave, lanes, a_descriptor, a_kind, m, a_is_mn_major)
        right = _shared_operand(wave, lanes, b_descriptor, b_kind, n, b_is_mn_major)
        products = ((left if a_sign == b_sign else -left) @ right.transpose(0, 2, 1)).reshape(-1, 16, n)
        addends = to_matrices(read_registers(wave, lanes, accumulators), kind, 16)
        addends[~lanes.pick(adds(wave))[::WARP]] = 0
        write_registers(
            wave, lanes, writers, to_registers(accumulate(products, addends, kind, saturates), kind)
        )

    return [_WHOLE_WARPGROUP, run]


@decodes("wgmma.fence.sync.aligned")
def _fence(instruction: Instruction) -> Steps:
    return []


@decodes("wgmma.commit_group.sync.aligned")
def _commit(instruction: Instruction) -> Run:
    return lambda wave, lanes: wave.clocks.commit(Engine.WGMMA, lanes)


@decodes("wgmma.wait_group.sync.aligned")
def _wait(instruction: Instruction) -> Run:
    pending = pending_groups(instruction)

    def run(wave: Wave, lanes: Lanes) -> None:
        wave.clocks.wait(Engine.WGMMA, lanes, pending)

    return run


class AccumulatorWatch:
    """Finds reads of an accumulator whose wgmma has not been waited for.

    The compiler moves accumulators between PTX registers that ptxas will merge, so a move reads nothing:
    it hands on the time of the wgmma that last wrote the value.
    """

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        watched = {slot for each in instructions if each.name == _MULTIPLY for slot in each.writes}
        moves = [each for each in instructions if self._is_move(each)]
        while found := {each.writes[0] for each in moves if each.reads[0] in watched} - watched:
            watched |= found
        self._rows = {slot: row for row, slot in enumerate(watched)}

    @staticmethod
    def _is_move(instruction: Instruction) -> bool:
        return instruction.name == "mov" and len(instruction.reads) == len(instruction.writes) == 1

    def _times(self, wave: Wave) -> Array:
        return np.zeros((len(self._rows), wave.geometry.width // WARP), np.int32)

    def wrap(self, instruction: Instruction, run: Run) -> Run:
        reads, writes = (
            np.array([self._rows[slot] for slot in slots if slot in self._rows], np.intp)[:, None]
            for slots in (instruction.reads, instruction.writes)
        )
        if not reads.size and not writes.size:
            return run
        is_multiply, is_move = instruction.name == _MULTIPLY, self._is_move(instruction) and reads.size

        def watched(wave: Wave, lanes: Lanes) -> None:
            times, warps, clocks = wave.state(self._times), lanes.warps, wave.clocks
            if reads.size and not (is_multiply or is_move):
                early = times[reads, warps] > clocks.known[warps, clocks.agent(Engine.WGMMA, warps)]
                if early.any():
                    deed = (
                        "reads an accumulator before a wgmma.wait_group has covered the wgmma that writes it"
                    )
                    raise ThreadFault("race", warps[early.any(axis=0)][0] * WARP, deed)
            run(wave, lanes)
            if writes.size:
                times[writes, warps] = clocks.now if is_multiply else times[reads, warps] if is_move else 0

        return watched
