"""Operations on single elements, whose inputs broadcast as in NumPy."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from vibegemm.kernels.candidate.header import DTypeName
from vibegemm.kernels.dtypes import DTYPES, DType
from vibegemm.kernels.specs.operations.row import Array, Attributes, Operation, Settings, Value
from vibegemm.kernels.specs.sizes import broadcast

TANH_ERROR = 2.0**-11
"""The relative error that the PTX manual allows `tanh.approx.f32`."""
_FEW_ULPS = 2.0**-21
_SMALLEST_NORMAL = 2.0**-126


class _Slope(Attributes):
    negative_slope: float = 0.01


class _Alpha(Attributes):
    alpha: float = 1.0


class _Cast(Attributes):
    dtype: DTypeName


def round_to(xp: Any, x: Array, dtype: DType) -> Array:
    """The nearest values of a dtype, still as float64. Integers and 8-bit floats saturate."""
    if dtype.is_integer:
        return xp.clip(xp.rint(x), np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)
    limits = ml_dtypes.finfo(dtype.numpy)
    x = xp.clip(x, -1e300, 1e300)
    # A GPU's exp2 is not exact, and division is. fmax drops the NaN of 0 / 0.
    with np.errstate(invalid="ignore"):
        spacing = xp.fmax(x / xp.frexp(x)[0] * 2.0 ** -(limits.nmant + 1), float(limits.smallest_subnormal))
    rounded, largest = xp.rint(x / spacing) * spacing, float(limits.max)
    beyond = largest if dtype.size == 1 else math.inf
    return xp.where(xp.abs(rounded) > largest, xp.copysign(beyond, x), rounded)


def _erfc(xp: Any, x: Array) -> Array:
    if xp is np:
        return np.vectorize(math.erfc, otypes=[np.float64])(x)
    from cupyx.scipy.special import erfc  # type: ignore[import-untyped]

    return erfc(x)


def _softplus(xp: Any, x: Array) -> Array:
    return xp.logaddexp(x, 0.0)


def _sigmoid(xp: Any, x: Array) -> Array:
    return xp.exp(-_softplus(xp, -x))


def _gelu_tanh(xp: Any, x: Array) -> Array:
    return x * _sigmoid(xp, math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


def _row(
    name: str,
    definition: Callable[..., Array],
    cuda: str = "",
    *,
    body: str = "",
    attributes: type[Attributes] = Attributes,
    slack: Callable[[Any, Array], Array] | None = None,
) -> Operation:
    """`definition` takes `xp`, the inputs and the attributes. A `body` over `x` becomes a device function."""
    settings = list(attributes.model_fields)
    helper = ""
    if body:
        cuda = f"apply_{name}({', '.join(['{0}', *(f'{{{each}}}' for each in settings)])})"
        parameters = ", ".join(f"float {each}" for each in ("x", *settings))
        lines = "".join(f"  {line}\n" for line in inspect.cleandoc(body).splitlines())
        helper = f"__device__ __forceinline__ float apply_{name}({parameters}) {{\n{lines}}}"
    return Operation(
        name,
        "elementwise",
        arity=(len(inspect.signature(definition).parameters) - 1 - len(settings),),
        infer=lambda inputs, _: Value(broadcast(*(each.shape for each in inputs))),
        evaluate=lambda xp, inputs, given: definition(xp, *inputs, **given),
        attributes=attributes,
        cuda=cuda,
        helper=helper,
        slack=None if slack is None else lambda xp, inputs: slack(xp, inputs[0]),
    )


def _cast(xp: Any, inputs: Sequence[Array], given: Settings) -> Array:
    return round_to(xp, inputs[0], DTYPES[given["dtype"]])


def _half_tanh_error(xp: Any, x: Array) -> Array:
    return 0.5 * TANH_ERROR * xp.abs(x)


ROWS = (
    _row("add", lambda xp, x, y: x + y, "{0} + {1}"),
    _row("sub", lambda xp, x, y: x - y, "{0} - {1}"),
    _row("mul", lambda xp, x, y: x * y, "{0} * {1}"),
    _row("div", lambda xp, x, y: x / y, "__fdividef({0}, {1})"),
    _row("min", lambda xp, x, y: xp.minimum(x, y), "{0} < {1} || isnan({0}) ? {0} : {1}"),
    _row("max", lambda xp, x, y: xp.maximum(x, y), "{0} > {1} || isnan({0}) ? {0} : {1}"),
    _row("pow", lambda xp, x, y: xp.power(x, y), "powf({0}, {1})"),
    _row(
        "clamp",
        lambda xp, x, low, high: xp.minimum(xp.maximum(x, low), high),
        "isnan({0}) ? {0} : fminf(fmaxf({0}, {1}), {2})",
    ),
    _row("gt", lambda xp, x, y: xp.where(x > y, 1.0, 0.0), "{0} > {1} ? 1.0f : 0.0f"),
    _row("ge", lambda xp, x, y: xp.where(x >= y, 1.0, 0.0), "{0} >= {1} ? 1.0f : 0.0f"),
    _row("where", lambda xp, truth, x, y: xp.where(truth > 0.5, x, y), "{0} > 0.5f ? {1} : {2}"),
    _row("round", lambda xp, x: xp.rint(x), "rintf({0})"),
    _row("identity", lambda xp, x: x, "{0}"),
    _row("neg", lambda xp, x: -x, "-({0})"),
    _row("abs", lambda xp, x: xp.abs(x), "fabsf({0})"),
    _row("square", lambda xp, x: x * x, "{0} * {0}"),
    _row("sqrt", lambda xp, x: xp.sqrt(x), "sqrtf({0})"),
    _row("rsqrt", lambda xp, x: 1 / xp.sqrt(x), "rsqrtf({0})"),
    _row(
        "exp",
        lambda xp, x: xp.exp(x),
        body="""float power;
                asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(1.44269504f * x));
                return power;""",
        slack=lambda xp, x: _FEW_ULPS * xp.abs(x) * xp.exp(x) + _SMALLEST_NORMAL,
    ),
    _row("log", lambda xp, x: xp.log(x), "__logf({0})", slack=lambda xp, x: _FEW_ULPS),
    _row("erf", lambda xp, x: 1 - _erfc(xp, x), "erff({0})"),
    _row("relu", lambda xp, x: xp.maximum(x, 0.0), "{0} < 0.0f ? 0.0f : {0}"),
    _row(
        "leaky_relu",
        lambda xp, x, negative_slope: xp.where(x < 0, negative_slope * x, x),
        "{0} < 0.0f ? {negative_slope} * {0} : {0}",
        attributes=_Slope,
    ),
    _row(
        "elu",
        lambda xp, x, alpha: xp.where(x < 0, alpha * xp.expm1(xp.minimum(x, 0.0)), x),
        "{0} < 0.0f ? {alpha} * expm1f({0}) : {0}",
        attributes=_Alpha,
    ),
    _row(
        "tanh",
        lambda xp, x: xp.tanh(x),
        "__tanhf({0})",
        slack=lambda xp, x: TANH_ERROR * xp.abs(xp.tanh(x)),
    ),
    _row(
        "sigmoid",
        _sigmoid,
        body="return __fdividef(1.0f, 1.0f + __expf(-x));",
        slack=lambda xp, x: 0.5 * TANH_ERROR,
    ),
    _row(
        "silu",
        lambda xp, x: x * _sigmoid(xp, x),
        body="""const float half = 0.5f * x;
                return fmaf(half, __tanhf(half), half);""",
        slack=_half_tanh_error,
    ),
    _row(
        "gelu",
        lambda xp, x: 0.5 * x * _erfc(xp, -x / math.sqrt(2)),
        body="""const float half = 0.5f * x;
                return fmaf(half, erff(0.70710678f * x), half);""",
        slack=lambda xp, x: _FEW_ULPS * xp.abs(x),
    ),
    _row(
        "gelu_tanh",
        _gelu_tanh,
        body="""const float half = 0.5f * x;
                return fmaf(half, __tanhf(x * fmaf(0.035677408f, x * x, 0.79788456f)), half);""",
        slack=_half_tanh_error,
    ),
    _row(
        "mish",
        lambda xp, x: x * xp.tanh(_softplus(xp, x)),
        body="""// tanh(log(1 + e)) = n / (n + 2) for n = e (e + 2), which is 1 in FP32 from x = 20.
                const float e = __expf(fminf(x, 20.0f)), n = e * (e + 2.0f);
                return x * __fdividef(n, n + 2.0f);""",
        slack=lambda xp, x: _FEW_ULPS * xp.abs(x),
    ),
    _row(
        "softplus",
        _softplus,
        body="return fmaxf(x, 0.0f) + log1pf(__expf(-fabsf(x)));",
        slack=lambda xp, x: _FEW_ULPS,
    ),
    _row(
        "hardsigmoid",
        lambda xp, x: xp.clip(x / 6 + 0.5, 0.0, 1.0),
        "__saturatef(fmaf({0}, 1.0f / 6.0f, 0.5f))",
        slack=lambda xp, x: _FEW_ULPS,
    ),
    _row(
        "hardswish",
        lambda xp, x: x * xp.clip(x / 6 + 0.5, 0.0, 1.0),
        "{0} * __saturatef(fmaf({0}, 1.0f / 6.0f, 0.5f))",
        slack=lambda xp, x: _FEW_ULPS * xp.abs(x),
    ),
    Operation(
        "cast",
        "elementwise",
        arity=(1,),
        infer=lambda inputs, given: Value(inputs[0].shape, given["dtype"]),
        evaluate=_cast,
        attributes=_Cast,
        cuda="float(narrow<{dtype}>({0}))",
    ),
)
