"""Reductions along an axis, and the norms and softmax that are composed of them."""

from collections.abc import Callable, Sequence
from typing import Any

from pydantic import Field

from vibegemm.kernels.specs.operations import elementwise
from vibegemm.kernels.specs.operations.row import Array, Attributes, Emit, Operation, Settings, Value
from vibegemm.kernels.specs.sizes import axis_of, broadcast


class _Axis(Attributes):
    axis: int = -1


class _Reduced(_Axis):
    keepdim: bool = True


class _Norm(_Axis):
    eps: float = Field(1e-5, ge=0)


def _reduced(inputs: Sequence[Value], given: Settings) -> Value:
    shape = inputs[0].shape
    axis = axis_of(given["axis"], shape)
    return Value((*shape[:axis], *(1,) * given["keepdim"], *shape[axis + 1 :]))


def _reduction(name: str, cuda: str) -> Operation:
    """`name` is NumPy's too, and `cuda` joins two partial results."""

    def evaluate(xp: Any, inputs: Sequence[Array], given: Settings) -> Array:
        return getattr(xp, name)(inputs[0], axis=given["axis"], keepdims=given["keepdim"])

    return Operation(name, "reduction", (1,), _reduced, evaluate, _Reduced, cuda=cuda)


_REDUCTIONS = (
    _reduction("sum", "{0} + {1}"),
    _reduction("mean", "{0} + {1}"),
    _reduction("amax", "fmaxf({0}, {1})"),
    _reduction("amin", "fminf({0}, {1})"),
)
_SIMPLE = {row.name: row for row in (*elementwise.ROWS, *_REDUCTIONS)}


def _composite(
    name: str,
    arity: tuple[int, ...],
    attributes: type[Attributes],
    expand: Callable[[Emit, Sequence[Any], Settings], Any],
) -> Operation:
    def infer(inputs: Sequence[Value], given: Settings) -> Value:
        axis_of(given["axis"], inputs[0].shape)
        return Value(broadcast(*(each.shape for each in inputs)))

    def evaluate(xp: Any, inputs: Sequence[Array], given: Settings) -> Array:
        def emit(operation: str, *operands: Array, **settings: Any) -> Array:
            row = _SIMPLE[operation]
            return row.evaluate(xp, operands, row.attributes(**settings).model_dump())

        return expand(emit, inputs, given)

    return Operation(name, "composite", arity, infer, evaluate, attributes, expand=expand)


def _rmsnorm(emit: Emit, inputs: Sequence[Any], given: Settings) -> Any:
    x, *affine = inputs
    mean_square = emit("mean", emit("square", x), axis=given["axis"])
    result = emit("mul", x, emit("rsqrt", emit("add", mean_square, given["eps"])))
    for operation, operand in zip(("mul", "add"), affine, strict=False):
        result = emit(operation, result, operand)
    return result


def _layernorm(emit: Emit, inputs: Sequence[Any], given: Settings) -> Any:
    x, *affine = inputs
    return _rmsnorm(emit, [emit("sub", x, emit("mean", x, axis=given["axis"])), *affine], given)


def _softmax(emit: Emit, inputs: Sequence[Any], given: Settings) -> Any:
    weight = emit("exp", emit("sub", inputs[0], emit("amax", inputs[0], **given)))
    return emit("mul", weight, emit("div", 1.0, emit("sum", weight, **given)))


def _log_softmax(emit: Emit, inputs: Sequence[Any], given: Settings) -> Any:
    shifted = emit("sub", inputs[0], emit("amax", inputs[0], **given))
    return emit("sub", shifted, emit("log", emit("sum", emit("exp", shifted), **given)))


ROWS = (
    *_REDUCTIONS,
    _composite("rmsnorm", (1, 2), _Norm, _rmsnorm),
    _composite("layernorm", (1, 2, 3), _Norm, _layernorm),
    _composite("softmax", (1,), _Axis, _softmax),
    _composite("log_softmax", (1,), _Axis, _log_softmax),
)
