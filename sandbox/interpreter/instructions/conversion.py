"""`cvt`, between any two of the integer and floating-point types."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from vibegemm.sandbox.interpreter.decoding import Instruction, Run, decodes
from vibegemm.sandbox.interpreter.formats import (
    INTEGERS,
    PAIRS,
    TYPES,
    Array,
    Type,
    bits,
    element_type,
    elementwise,
    flush,
    narrow,
    pack,
    widen,
)
from vibegemm.sandbox.interpreter.instructions.floating import ROUNDINGS, rectify, saturate

type _Conversion = Callable[[Array], Array]
_TO_WHOLE: dict[str, _Conversion] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
TF32_MASK = 0xFFFFE000


def _clamped(values: Array, dtype: Type) -> Array:
    """Integers, or whole floating-point values, in the range of an integer type."""
    limits = np.iinfo(dtype)
    lowest, highest = dtype.type(limits.min), dtype.type(limits.max)
    return np.where(
        values >= limits.max, highest, np.where(values <= limits.min, lowest, values.astype(dtype))
    )


def _to_integer(instruction: Instruction, source: str, dtype: Type) -> _Conversion:
    saturates = instruction.take("sat")
    if source in INTEGERS:
        return lambda values: _clamped(values, dtype) if saturates else values.astype(dtype)
    whole, flushes = _TO_WHOLE[instruction.require(_TO_WHOLE)], instruction.take("ftz")
    # NaN gives zero, except from f64 or to 64 bits, where it gives the top bit alone.
    for_nan = np.array(
        [(source == "f64" or dtype.itemsize == 8) << 8 * dtype.itemsize - 1], np.uint64
    ).astype(dtype)

    def convert(values: Array) -> Array:
        values = widen(flush(values) if flushes else values)
        return np.where(np.isnan(values), for_nan, _clamped(whole(values), dtype))

    return convert


def _to_float(instruction: Instruction, source: str, target: str) -> _Conversion:
    dtype, rounding = element_type(target), instruction.take(*ROUNDINGS, "rna") or "rn"
    flushes = instruction.take("ftz")
    stages: list[_Conversion] = [flush] if flushes and source == "f32" else []
    if source in INTEGERS:
        stages.append(lambda values: values.astype(np.longdouble if values.itemsize == 8 else np.float64))
    else:
        stages.append(widen)
    optional = {**_TO_WHOLE, "sat": saturate, "relu": rectify}
    stages += [stage for modifier, stage in optional.items() if instruction.take(modifier)]
    if instruction.take("satfinite"):
        largest = (2 - 2**-10) * 2.0**127 if target == "tf32" else float(ml_dtypes.finfo(dtype).max)
        stages.append(lambda values: values.clip(-largest, largest))
    if target == "tf32":
        stages.append(lambda values: _to_tf32(values, rounding))
    else:
        stages.append(lambda values: values if values.dtype == dtype else narrow(values, dtype, rounding))
    if flushes and target == "f32":
        stages.append(flush)

    def convert(values: Array) -> Array:
        for stage in stages:
            values = stage(values)
        return values

    return convert


def _to_tf32(values: Array, rounding: str) -> Array:
    word = bits(values)
    half = 0xFFF + (word >> 13 & 1) if rounding == "rn" else 0x1000 if rounding == "rna" else 0
    rounded: Array = np.where(np.isnan(values), 0x7FFFFFFF, word + half) & TF32_MASK
    return rounded


@decodes("cvt")
def _convert(instruction: Instruction) -> Run:
    target, source = instruction.require(TYPES), instruction.require(TYPES)
    if target in INTEGERS:
        return instruction.compute(_to_integer(instruction, source, TYPES[target]), source)
    convert = _to_float(instruction, source, target)
    if target in PAIRS and source not in PAIRS:
        return instruction.compute(lambda high, low: pack(convert(low), convert(high)), source, source)
    return instruction.compute(elementwise(convert, source), source)


@decodes("cvt.pack.sat")
def _pack_integers(instruction: Instruction) -> Run:
    dtype, source = TYPES[instruction.require(["u8", "s8", "u16", "s16"])], instruction.require(["s32"])

    def convert(high: Array, low: Array, *rest: Array) -> Array:
        pair = pack(_clamped(low, dtype), _clamped(high, dtype))
        return pack(pair, rest[0].astype(np.uint16)) if rest else pair

    return instruction.compute(convert, source, source, *filter(None, [instruction.take("b32")]))
