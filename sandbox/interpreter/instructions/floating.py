"""Floating-point arithmetic. It is correctly rounded, and so are the instructions marked `approx`."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from vibegemm.sandbox.interpreter.decoding import Instruction, Run, decodes
from vibegemm.sandbox.interpreter.formats import (
    Array,
    bits,
    element_type,
    elementwise,
    exact_sum,
    flush,
    narrow,
    sum_to_odd,
    widen,
)

ARITHMETIC_TYPES = ("f16", "bf16", "f16x2", "bf16x2", "f32", "f64")
ROUNDINGS = ("rn", "rz", "rm", "rp")
type Function = Callable[..., Array]


def minimum(a: Array, b: Array) -> Array:
    """It passes over a NaN, and puts -0 below +0."""
    return np.where((a < b) | np.isnan(b) | (a == b) & np.signbit(a), a, b)


def maximum(a: Array, b: Array) -> Array:
    return np.where((a > b) | np.isnan(b) | (a == b) & np.signbit(b), a, b)


def saturate(values: Array) -> Array:
    """Into [0, 1], with NaN as 0."""
    return np.where(values > 0, np.minimum(values, 1), 0)


def rectify(values: Array) -> Array:
    return np.where(values <= 0, 0, values)


# Given values in a wider format, each gives a result that rounds as the exact one does.
_EXACT: dict[str, Function] = {
    "add": sum_to_odd,
    "sub": lambda a, b: sum_to_odd(a, -b),
    "mul": np.multiply,
    "fma": lambda a, b, c: sum_to_odd(a * b, c),
    "mad": lambda a, b, c: sum_to_odd(a * b, c),
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "min": minimum,
    "max": maximum,
    "abs": np.abs,
    "neg": np.negative,
    "copysign": lambda sign, size: np.copysign(size, sign),
}
_SUMS = ("add", "sub", "fma", "mad")


def _fused_single(a: Array, b: Array, c: Array) -> Array:
    """`fma.rn.f32`, the naive kernel's inner loop. Rounding twice is wrong only next to a tie."""
    if not (np.bitwise_or.reduce(bits(a)) | np.bitwise_or.reduce(bits(b))) & 0xFFF:
        # Factors that came from 16-bit types have a product that f32 holds, unless it leaves the range.
        with suppress(FloatingPointError), np.errstate(over="raise", under="raise"):
            exact: Array = a * b + c
            return exact
    product = np.multiply(a, b, dtype=np.float64)
    total = product + c
    near_tie = total.view(np.uint64).astype(np.uint32) << 4 == 0
    inexact = (total - product != c) | (total - c != product)
    if (near_tie & inexact).any():
        total = sum_to_odd(product, c.astype(np.float64))
    single: Array = total.astype(np.float32)
    return single


def _fused_double(a: Array, b: Array, c: Array) -> Array:
    """`fma.rn.f64`, from Dekker's exact product and a sum that is rounded to odd."""

    def halves(values: Array) -> tuple[Array, Array]:
        scaled = values * (2**27 + 1)
        high = scaled - (scaled - values)
        return high, values - high

    (a_high, a_low), (b_high, b_low), product = halves(a), halves(b), a * b
    lost = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, error = exact_sum(product, c)
    result = total + sum_to_odd(error, lost)
    is_in_range = np.isfinite(result) & (abs(product) > 2.0**-960)
    return np.where(is_in_range, result, (a.astype(np.longdouble) * b + c).astype(np.float64))


_FUSED: dict[str, Function] = {"f32": _fused_single, "f64": _fused_double}
# In f32 and f64, NumPy itself rounds these to nearest.
_NATIVE: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    **{name: _EXACT[name] for name in ("mul", "div", "rcp", "sqrt", "min", "max", "abs", "neg", "copysign")},
}


@decodes(*_EXACT, floating=True)
def _arithmetic(instruction: Instruction) -> Run:
    name, kind = instruction.name, instruction.require(ARITHMETIC_TYPES)
    rounding, dtype = instruction.take(*ROUNDINGS) or "rn", element_type(kind)
    flushes, keeps_nan = instruction.take("ftz"), instruction.take("NaN")
    limit = {"sat": saturate, "relu": rectify, None: None}[instruction.take("sat", "relu")]
    wide = np.longdouble if kind == "f64" else np.float64
    instruction.ignore("approx", "full")

    def general(*values: Array) -> Array:
        values = tuple(widen(flush(each) if flushes else each).astype(wide) for each in values)
        exact = _EXACT[name](*values)
        if rounding == "rm" and name in _SUMS:
            # Rounding down, a sum that cancels is -0. It is the negated sum of the negated terms.
            exact = -_EXACT[name](-values[0], *values[1:-1], -values[-1])
        if keeps_nan:
            exact = np.where(np.isnan(values[0]) | np.isnan(values[1]), np.nan, exact)
        result = narrow(limit(exact) if limit else exact, dtype, rounding)
        return flush(result) if flushes else result

    function: Function = general
    if rounding == "rn" and not (flushes or keeps_nan or limit) and kind in _FUSED:
        function = _FUSED[kind] if name == "fma" else _NATIVE.get(name, general)
    return instruction.compute(elementwise(function, kind), *[kind] * (len(instruction.operands) - 1))


_CLASSES: dict[str, Function] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: ~np.isnan(a),
    "notanumber": np.isnan,
    "normal": lambda a: np.isfinite(a) & (bits(flush(a)) == bits(a)),
    "subnormal": lambda a: bits(flush(a)) != bits(a),
}


@decodes("testp")
def _classify(instruction: Instruction) -> Run:
    return instruction.compute(_CLASSES[instruction.require(_CLASSES)], instruction.require(["f32", "f64"]))
