"""`wmma`. PTX leaves the layout of its fragments open, so they have that of `mma.sync`."""

from collections.abc import Callable

import numpy as np

from vibegemm.sandbox.interpreter.decoding import Instruction, Steps, decodes
from vibegemm.sandbox.interpreter.errors import ThreadFault
from vibegemm.sandbox.interpreter.formats import TYPES, UNSIGNED, Array
from vibegemm.sandbox.interpreter.instructions.access import note_write
from vibegemm.sandbox.interpreter.instructions.fragments import (
    ACCUMULATOR_TYPES,
    INPUT_TYPES,
    read_registers,
    to_matrices,
    to_registers,
    write_registers,
)
from vibegemm.sandbox.interpreter.instructions.matrix import multiply
from vibegemm.sandbox.interpreter.instructions.warp import WHOLE_WARP
from vibegemm.sandbox.interpreter.memory import Part
from vibegemm.sandbox.interpreter.shared import CHUNK
from vibegemm.sandbox.interpreter.syntax import Operand
from vibegemm.sandbox.interpreter.threads import WARP, Lanes
from vibegemm.sandbox.interpreter.wave import Wave

_AXES = {"a": "mk", "b": "nk", "c": "mn", "d": "mn"}
_PIECE = 8
"""Bytes moved at a time. No row of a fragment is shorter."""


class _Tile:
    """A fragment's matrix in memory, as lines that are a stride apart."""

    def __init__(self, instruction: Instruction, address: Operand) -> None:
        instruction.ignore("sync", "aligned")
        role, shape = instruction.require(_AXES), instruction.take_shape()
        self.kind, self.space = instruction.require(INPUT_TYPES + ACCUMULATOR_TYPES), instruction.take_space()
        self.dtype = TYPES[self.kind]
        self.rows, columns = (shape[axis] for axis in _AXES[role])
        # B is held as N rows of K elements, which in memory is its column-major form.
        is_transposed = (instruction.require(["row", "col"]) == "col") != (role == "b")
        self.lines, length = (columns, self.rows) if is_transposed else (self.rows, columns)
        self.arrange: Callable[[Array], Array] = (
            (lambda each: each.transpose(0, 2, 1)) if is_transposed else (lambda each: each)
        )
        self._pieces = np.arange(0, length * self.dtype.itemsize, _PIECE)
        self._address = instruction.address(address)
        self._stride = instruction.source((*instruction.operands, str(length))[2], "s32")

    def locate(self, wave: Wave, lanes: Lanes) -> tuple[Array, list[Part]]:
        starts = lanes.pick(self._address(wave))[::WARP]
        strides = lanes.pick(self._stride(wave))[::WARP].astype(np.int64) * self.dtype.itemsize
        leaders = lanes.threads[::WARP]
        for thread in leaders[(starts | strides) % min(CHUNK, _PIECE * len(self._pieces)) != 0][:1]:
            raise ThreadFault(
                "misaligned", thread, f"gives an address or a stride that is no multiple of {CHUNK} bytes"
            )
        addresses = (starts[:, None] + strides[:, None] * np.arange(self.lines))[..., None] + self._pieces
        threads = leaders.repeat(addresses[0].size)
        wave.clocks.order_lanes(lanes.warps)
        return threads, wave.resolve(self.space, addresses.ravel(), threads, _PIECE)


@decodes("wmma.load")
def _load(instruction: Instruction) -> Steps:
    tile, writers = (
        _Tile(instruction, instruction.operands[1]),
        instruction.destinations(instruction.operands[0]),
    )

    def run(wave: Wave, lanes: Lanes) -> None:
        threads, parts = tile.locate(wave, lanes)
        pieces = np.empty((len(threads), 1), np.uint64)
        for chosen, region, positions in parts:
            pieces[chosen] = region.load(positions, threads[chosen], UNSIGNED[_PIECE], 1)
        matrices = tile.arrange(pieces.view(tile.dtype).reshape(len(lanes.warps), tile.lines, -1))
        registers = to_registers(matrices, tile.kind)
        # An f16 fragment has more registers than it needs, and the others hold copies.
        write_registers(wave, lanes, writers, np.tile(registers, (len(writers) // len(registers), 1, 1)))

    return [WHOLE_WARP, run]


@decodes("wmma.store")
def _store(instruction: Instruction) -> Steps:
    tile, readers = (
        _Tile(instruction, instruction.operands[0]),
        instruction.sources(instruction.operands[1], "b32"),
    )
    note_write(instruction, tile.space, _PIECE)

    def run(wave: Wave, lanes: Lanes) -> None:
        threads, parts = tile.locate(wave, lanes)
        matrices = tile.arrange(to_matrices(read_registers(wave, lanes, readers), tile.kind, tile.rows))
        pieces = np.ascontiguousarray(matrices).view(np.uint64).reshape(-1, 1)
        for chosen, region, positions in parts:
            region.store(positions, threads[chosen], pieces[chosen])
        wave.clocks.order_lanes(lanes.warps)

    return [WHOLE_WARP, run]


@decodes("wmma.mma")
def _multiply(instruction: Instruction) -> Steps:
    instruction.ignore("sync", "aligned", "row", "col")
    shape, result = instruction.take_shape(), instruction.require(ACCUMULATOR_TYPES)
    # With f16 inputs, only the types of D and C are written.
    is_half = len([each for each in instruction.modifiers if each in TYPES]) == 1
    a, b = ("f16", "f16") if is_half else (instruction.require(INPUT_TYPES), instruction.require(INPUT_TYPES))
    return multiply(instruction, shape, (result, a, b, instruction.require(ACCUMULATOR_TYPES)))
