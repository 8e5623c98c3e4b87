"""Products in which each row meets the weights of its own group, or of the experts that it is routed to."""

from collections.abc import Sequence
from typing import Any

from vibegemm.kernels.dtypes import DTYPES
from vibegemm.kernels.errors import InputError
from vibegemm.kernels.specs.operations.row import Array, Operation, Settings, Value
from vibegemm.kernels.specs.sizes import Shape, Size, product, same, same_shape, show

INT8_LIMIT = 127


def _axes(value: Value, *meanings: str) -> Shape:
    if len(value.shape) != len(meanings):
        raise InputError(f"It needs the shape [{', '.join(meanings)}], not {show(value.shape)}.")
    return value.shape


def _indices(value: Value, *meanings: str) -> Shape:
    if value.dtype not in ("int32", "int64"):
        raise InputError(f"Offsets and expert ids must be int32 or int64, not {value.dtype}.")
    return _axes(value, *meanings)


def _sum_type(a: Value, b: Value) -> str:
    return "int32" if all(DTYPES[each.dtype].is_integer for each in (a, b)) else "fp32"


def _grouped_type(inputs: Sequence[Value], _: Settings) -> Value:
    a, b, offsets = inputs
    (m, k), (groups, n, depth) = _axes(a, "M", "K"), _axes(b, "groups", "N", "K")
    if not same(k, depth) or not same_shape(_indices(offsets, "groups"), (groups,)):
        raise InputError(
            "grouped_gemm takes [M, K], [groups, N, K] and [groups], "
            f"not {show(a.shape)}, {show(b.shape)} and {show(offsets.shape)}."
        )
    return Value((m, n), _sum_type(a, b))


def _routed_type(inputs: Sequence[Value], _: Settings) -> Value:
    a, b, ids = inputs
    (tokens, top), (_experts, n, k) = _indices(ids, "tokens", "top"), _axes(b, "experts", "N", "K")
    if not any(same_shape(a.shape, each) for each in ((tokens, k), (tokens, top, k))):
        raise InputError(
            f"routed_gemm takes {show((tokens, k))} or {show((tokens, top, k))} here, not {show(a.shape)}."
        )
    return Value((tokens, top, n), _sum_type(a, b))


def _rows_type(inputs: Sequence[Value], _: Settings) -> Value:
    table, ids = inputs
    return Value((*_indices(ids, "tokens", "top"), _axes(table, "experts", "N")[1]))


def _sum_of_slots_type(inputs: Sequence[Value], _: Settings) -> Value:
    values, weights, ids = inputs
    tokens, top, n = _axes(values, "tokens", "top", "N")
    if not all(same_shape(each, (tokens, top)) for each in (weights.shape, _indices(ids, "tokens", "top"))):
        raise InputError(f"routed_sum needs weights and ids of the shape {show((tokens, top))}.")
    return Value((tokens, n))


def _grouped_extents(inputs: Sequence[Value], _: Settings) -> tuple[Size, Size, Size, Size]:
    _groups, n, k = inputs[1].shape
    return 1, inputs[0].shape[0], n, k


def _routed_extents(inputs: Sequence[Value], _: Settings) -> tuple[Size, Size, Size, Size]:
    _experts, n, k = inputs[1].shape
    return 1, product(inputs[2].shape), n, k


def _grouped(xp: Any, inputs: Sequence[Array], _: Settings) -> Array:
    a, b, offsets = inputs
    result = xp.zeros((len(a), b.shape[1]))
    ends = [min(max(int(end), 0), len(a)) for end in offsets.tolist()]
    for group, (begin, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if begin < end:
            result[begin:end] = a[begin:end] @ b[group].T
    return result


def _routed(xp: Any, inputs: Sequence[Array], _: Settings) -> Array:
    a, b, ids = inputs
    slots, rows = ids.reshape(-1), a.reshape(-1, a.shape[-1])
    sharers = ids.shape[1] if a.ndim == 2 else 1
    members: dict[int, list[int]] = {}
    for slot, expert in enumerate(slots.tolist()):
        if 0 <= expert < len(b):
            members.setdefault(int(expert), []).append(slot)
    result = xp.zeros((len(slots), b.shape[1]))
    for expert, listed in members.items():
        chosen = xp.asarray(listed)
        result[chosen] = rows[chosen // sharers] @ b[expert].T
    return result.reshape(*ids.shape, b.shape[1])


def _rows(xp: Any, inputs: Sequence[Array], _: Settings) -> Array:
    table, ids = inputs
    is_routed = (ids >= 0) & (ids < len(table))
    return xp.where(is_routed[..., None], table[xp.where(is_routed, ids, 0).astype(xp.int64)], 0.0)


def _sum_of_slots(xp: Any, inputs: Sequence[Array], _: Settings) -> Array:
    values, weights, ids = inputs
    return xp.where(ids[..., None] >= 0, values * weights[..., None], 0.0).sum(axis=1)


def _round_rows(xp: Any, inputs: Sequence[Array], _: Settings) -> Array:
    (x,) = inputs
    step = xp.abs(x).max(axis=-1, keepdims=True) / INT8_LIMIT
    return xp.rint(x / xp.where(step > 0, step, 1.0)) * step


ROWS = (
    Operation("grouped_gemm", "product", (3,), _grouped_type, _grouped, extents=_grouped_extents),
    Operation("routed_gemm", "product", (3,), _routed_type, _routed, extents=_routed_extents),
    Operation("routed_rows", "special", (2,), _rows_type, _rows),
    Operation("routed_sum", "special", (3,), _sum_of_slots_type, _sum_of_slots),
    Operation("round_rows_to_int8", "special", (1,), lambda inputs, _: Value(inputs[0].shape), _round_rows),
)
