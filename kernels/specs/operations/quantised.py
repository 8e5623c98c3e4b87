"""Products of quantised operands, each with the scales that give them their meaning."""

from collections.abc import Sequence
from typing import Any, Literal

from vibegemm.kernels.errors import InputError
from vibegemm.kernels.specs.operations.row import Array, Attributes, Operation, Settings, Value
from vibegemm.kernels.specs.sizes import Shape, Size, combine, same_shape, show

BLOCK = 128
"""Of K, and of B's rows, that share one scale of a block-scaled product."""
GROUP_SIZES = (32, 64, 128)
RUN = 32
"""The 4-bit codes of a row that are packed together, in 16 bytes."""
NIBBLES = tuple(k // 2 % 4 * 8 + k % 2 * 4 + k // 8 for k in range(RUN))
"""Where each code of a run lies, in nibbles from its start. Word t has all that lane t % 4 gives an MMA."""

_FP8 = ("e4m3", "e5m2")


class _Summing(Attributes):
    fast_accum: bool = False
    """Whether FP8 sums may stay in the tensor cores, which keep about 14 bits of them, for all of K."""


class _Grouping(Attributes):
    group: Literal[32, 64, 128] = 128


def _extents(inputs: Sequence[Value], _: Settings) -> tuple[Size, Size, Size, Size]:
    a, b = (each.shape for each in inputs[:2])
    if len(a) != 2 or len(b) != 2:
        raise InputError(f"A quantised product takes two matrices, not {show(a)} and {show(b)}.")
    return 1, a[0], b[0], a[1]


def _expect(value: Value, meaning: str, shape: Shape, dtypes: Sequence[str]) -> None:
    if not same_shape(value.shape, shape) or value.dtype not in dtypes:
        raise InputError(
            f"{meaning} must be {' or '.join(dtypes)} with the shape {show(shape)}, "
            f"not {value.dtype} with {show(value.shape)}."
        )


def _parts(size: Size, each: int) -> Size:
    return combine("cdiv({}, {})", size, each)


def _scaled_type(inputs: Sequence[Value], dtypes: Sequence[str], a_scale: Shape, b_scale: Shape) -> Value:
    _, m, n, k = _extents(inputs, {})
    _expect(inputs[0], "A", (m, k), dtypes)
    _expect(inputs[1], "B", (n, k), [inputs[0].dtype])
    _expect(inputs[2], "A's scales", a_scale, ["fp32"])
    _expect(inputs[3], "B's scales", b_scale, ["fp32"])
    return Value((m, n))


def _row_scaled_type(inputs: Sequence[Value], settings: Settings) -> Value:
    _, m, n, _ = _extents(inputs, settings)
    return _scaled_type(inputs, (*_FP8, "int8"), (m,), (n,))


def _block_scaled_type(inputs: Sequence[Value], settings: Settings) -> Value:
    _, m, n, k = _extents(inputs, settings)
    return _scaled_type(inputs, _FP8, (m, _parts(k, BLOCK)), (_parts(n, BLOCK), _parts(k, BLOCK)))


def _int4_type(inputs: Sequence[Value], settings: Settings) -> Value:
    _, m, n, k = _extents(inputs, settings)
    a, b, groups = inputs
    _expect(a, "A", (m, k), ["fp16", "bf16"])
    _expect(b, "The packed weights", (n, combine("{} * {}", _parts(k, RUN), RUN // 2)), ["uint8"])
    _expect(groups, "The scales and zero points", (_parts(k, settings["group"]), n, 2), [a.dtype])
    return Value((m, n))


def _row_scaled(_xp: Any, inputs: Sequence[Array], _: Settings) -> Array:
    a, b, a_scale, b_scale = inputs
    return (a @ b.T) * a_scale[:, None] * b_scale


def _block_scaled(xp: Any, inputs: Sequence[Array], _: Settings) -> Array:
    a, b, a_scale, b_scale = inputs
    row_block, k_block = (xp.arange(size) // BLOCK for size in b.shape)
    return (a * a_scale[:, k_block]) @ (b * b_scale[row_block][:, k_block]).T


def dequantised(xp: Any, packed: Array, groups: Array, depth: int, group: int) -> Array:
    """The `[N, depth]` weights that 4-bit codes stand for: `(code - zero) * scale`."""
    k = xp.arange(depth)
    nibble = k // RUN * RUN + xp.asarray(NIBBLES)[k % RUN]
    codes = packed.astype("uint8")[:, nibble // 2] >> (nibble % 2 * 4).astype("uint8") & 15
    scale, zero = (groups[:, :, index].T[:, k // group] for index in range(2))
    return (codes - xp.rint(zero)) * scale


def _int4(xp: Any, inputs: Sequence[Array], settings: Settings) -> Array:
    a, packed, groups = inputs
    return a @ dequantised(xp, packed, groups, a.shape[1], settings["group"]).T


ROWS = (
    Operation("row_scaled_gemm", "product", (4,), _row_scaled_type, _row_scaled, _Summing, extents=_extents),
    Operation("block_scaled_gemm", "product", (4,), _block_scaled_type, _block_scaled, extents=_extents),
    Operation("int4_gemm", "product", (3,), _int4_type, _int4, _Grouping, extents=_extents),
)
