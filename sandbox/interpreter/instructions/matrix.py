"""A warp's matrix instructions: `ldmatrix`, `stmatrix`, `movmatrix` and `mma.sync`."""

from collections.abc import Callable

import numpy as np

from vibegemm.sandbox.interpreter.decoding import Instruction, Steps, decodes
from vibegemm.sandbox.interpreter.formats import UNSIGNED, Array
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
from vibegemm.sandbox.interpreter.instructions.warp import WHOLE_WARP
from vibegemm.sandbox.interpreter.shared import CHUNK
from vibegemm.sandbox.interpreter.syntax import Operand
from vibegemm.sandbox.interpreter.threads import WARP, Lanes
from vibegemm.sandbox.interpreter.wave import Wave


def _transposed(registers: Array) -> Array:
    """Each register's 8×8 matrix of 16-bit elements, transposed."""
    elements = np.ascontiguousarray(registers).view(np.uint16).reshape(-1, 8, 8)
    return np.ascontiguousarray(elements.transpose(0, 2, 1)).view(np.uint32).reshape(registers.shape)


def _take_layout(instruction: Instruction) -> Callable[[Array], Array]:
    instruction.ignore("sync", "aligned", "x1", "x2", "x4")
    instruction.require(["m8n8"])
    instruction.require(["b16"])
    return _transposed if instruction.take("trans") else lambda registers: registers


def _rows(
    instruction: Instruction, operand: Operand, count: int
) -> Callable[[Wave, Lanes], tuple[Array, Array]]:
    """The threads that each name a row of the `count` matrices, and the positions of those rows."""
    address = instruction.shared_address(operand, instruction.take_space())

    def locate(wave: Wave, lanes: Lanes) -> tuple[Array, Array]:
        threads, addresses = (
            each.reshape(-1, WARP)[:, : 8 * count].ravel()
            for each in (lanes.threads, lanes.pick(address(wave)))
        )
        wave.clocks.order_lanes(lanes.warps)
        return threads, wave.shared.locate(addresses, threads, CHUNK, CHUNK)

    return locate


@decodes("ldmatrix")
def _load(instruction: Instruction) -> Steps:
    arrange, writers = _take_layout(instruction), instruction.destinations(instruction.operands[0])
    locate = _rows(instruction, instruction.operands[1], len(writers))

    def run(wave: Wave, lanes: Lanes) -> None:
        threads, positions = locate(wave, lanes)
        wave.shared.read(wave.shared.access(positions, threads, CHUNK), poisons=True)
        matrices = wave.shared.peek(positions, UNSIGNED[4], 4).reshape(-1, len(writers), WARP)
        write_registers(wave, lanes, writers, arrange(matrices.transpose(1, 0, 2)))

    return [WHOLE_WARP, run]


@decodes("stmatrix")
def _store(instruction: Instruction) -> Steps:
    arrange, readers = _take_layout(instruction), instruction.sources(instruction.operands[1], "b32")
    locate = _rows(instruction, instruction.operands[0], len(readers))

    def run(wave: Wave, lanes: Lanes) -> None:
        threads, positions = locate(wave, lanes)
        matrices = arrange(read_registers(wave, lanes, readers)).transpose(1, 0, 2)
        wave.shared.store(positions, threads, matrices.reshape(-1, 4))
        wave.clocks.order_lanes(lanes.warps)

    return [WHOLE_WARP, run]


@decodes("movmatrix")
def _transpose(instruction: Instruction) -> Steps:
    arrange, readers = _take_layout(instruction), instruction.sources(instruction.operands[1], "b32")
    writers = instruction.destinations(instruction.operands[0])
    return [
        WHOLE_WARP,
        lambda wave, lanes: write_registers(
            wave, lanes, writers, arrange(read_registers(wave, lanes, readers))
        ),
    ]


def multiply(instruction: Instruction, shape: dict[str, int], kinds: tuple[str, str, str, str]) -> Steps:
    """D = A × B + C, with these types in the order of the operands: D, A, B, C."""
    d_kind, a_kind, b_kind, c_kind = kinds
    saturates, writers = (
        bool(instruction.take("satfinite")),
        instruction.destinations(instruction.operands[0]),
    )
    a, b, c = (instruction.sources(operand, "b32") for operand in instruction.operands[1:4])
    m, n, k = shape.values()

    def run(wave: Wave, lanes: Lanes) -> None:
        left = as_factors(to_matrices(read_registers(wave, lanes, a), a_kind, m)[..., :k], a_kind)
        right = as_factors(to_matrices(read_registers(wave, lanes, b), b_kind, n)[..., :k], b_kind)
        addends = to_matrices(read_registers(wave, lanes, c), c_kind, m)
        result = accumulate(left @ right.transpose(0, 2, 1), addends, d_kind, saturates)
        write_registers(wave, lanes, writers, to_registers(result, d_kind))

    return [WHOLE_WARP, run]


@decodes("mma.sync.aligned")
def _multiply(instruction: Instruction) -> Steps:
    shape = instruction.take_shape()
    instruction.require(["row"])
    instruction.require(["col"])
    kinds = tuple(
        instruction.require(each) for each in (ACCUMULATOR_TYPES, INPUT_TYPES, INPUT_TYPES, ACCUMULATOR_TYPES)
    )
    if shape == {"m": 8, "n": 8, "k": 4}:
        raise instruction.unsupported()
    return multiply(instruction, shape, (kinds[0], kinds[1], kinds[2], kinds[3]))
