"""How tensor cores spread a matrix over the registers of a warp, and how they multiply.

Every layout is made of tiles of 8 rows. Four lanes share a row of a tile, and each holds some neighbouring
elements of it. Registers go down the tiles of a column, and then on to the next column.
"""

import numpy as np

from vibegemm.sandbox.interpreter.decoding import Reader, Writer
from vibegemm.sandbox.interpreter.formats import POISON, TYPES, UNSIGNED, Array, bits, narrow, widen
from vibegemm.sandbox.interpreter.instructions.conversion import TF32_MASK
from vibegemm.sandbox.interpreter.threads import WARP, Lanes
from vibegemm.sandbox.interpreter.wave import Wave

INPUT_TYPES = ("f16", "bf16", "tf32", "e4m3", "e5m2", "s8", "u8")
ACCUMULATOR_TYPES = ("f32", "f16", "s32")


def read_registers(wave: Wave, lanes: Lanes, readers: list[Reader]) -> Array:
    """Registers of 32 bits, as [register, warp, lane], for threads that make up whole warps."""
    values: Array = np.empty((len(readers), wave.geometry.width), np.uint32)
    for row, read in zip(values, readers, strict=True):
        row[:] = read(wave)
    values = values.reshape(len(readers), -1, WARP)
    return values if len(lanes.warps) == values.shape[1] else values.take(lanes.warps, axis=1)


def write_registers(wave: Wave, lanes: Lanes, writers: list[Writer], values: Array) -> None:
    for write, row in zip(writers, lanes.spread(values.reshape(len(writers), -1)), strict=True):
        write(wave, lanes, row)


def _registers_per_tile(kind: str) -> int:
    """A lane holds two neighbouring accumulators, even when they take a register each."""
    return 2 if kind in ("f32", "s32") else 1


def to_matrices(registers: Array, kind: str, rows: int) -> Array:
    """[register, warp, lane] as [warp, row, column]."""
    warps = registers.shape[1]
    tiles = registers.reshape(-1, rows // 8, _registers_per_tile(kind), warps, 8, 4)
    return np.ascontiguousarray(tiles.transpose(3, 1, 4, 0, 5, 2)).reshape(warps, rows, -1).view(TYPES[kind])


def to_registers(matrices: Array, kind: str) -> Array:
    """The inverse of `to_matrices`."""
    warps, rows, _ = matrices.shape
    words = np.ascontiguousarray(matrices).view(UNSIGNED[4])
    tiles = words.reshape(warps, rows // 8, 8, -1, 4, _registers_per_tile(kind))
    return tiles.transpose(3, 1, 5, 0, 2, 4).reshape(-1, warps, WARP)


def as_factors(elements: Array, kind: str) -> Array:
    """Inputs as f32, in which their products are exact."""
    return (bits(elements) & TF32_MASK).view(np.float32) if kind == "tf32" else widen(elements)


def accumulate(products: Array, addends: Array, kind: str, saturates: bool = False) -> Array:
    """Sums of products in f32, added to accumulators, and given in the accumulators' type."""
    if kind != "s32":
        products += widen(addends)
        return products if kind == "f32" else narrow(products, TYPES[kind])
    total = products.astype(np.int64) + addends
    total = total.clip(-(2**31), 2**31 - 1) if saturates else total
    return np.where(np.isnan(products), POISON, total).astype(np.int32)
