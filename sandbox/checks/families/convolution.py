"""Error bounds for the causal convolutions."""

import math
from collections.abc import Sequence

from vibegemm.kernels.dtypes import DTYPES
from vibegemm.sandbox.checks.bounds import Bounded, Rule, Site, summation_error
from vibegemm.sandbox.checks.families.dense import bound_product

_FP32 = DTYPES["fp32"]


def _forward(site: Site, operands: Sequence[Bounded]) -> Bounded:
    """Its definition states every rounding, so one answer alone is right."""
    return Bounded(site.evaluate(*(each.value for each in operands)))


def _x_gradient(site: Site, operands: Sequence[Bounded]) -> Bounded:
    gradient, w = operands
    return bound_product(site, gradient, w, _FP32, w.value.shape[-1])


def _w_gradient(site: Site, operands: Sequence[Bounded]) -> Bounded:
    gradient, x = operands
    return bound_product(site, gradient, x, _FP32, math.prod(gradient.value.shape[:2]))


def _causal(site: Site, operands: Sequence[Bounded]) -> Bounded:
    value = site.evaluate(*(each.value for each in operands))
    sizes = [site.xp.abs(each.value) for each in operands]
    magnitude = site.evaluate(*sizes)
    widest = site.evaluate(*(size + each.error_or_zero() for size, each in zip(sizes, operands, strict=True)))
    rounding = summation_error(site.xp, value, widest, operands[1].value.shape[-1])
    return Bounded(value, widest - magnitude + rounding)


def _state(site: Site, operands: Sequence[Bounded]) -> Bounded:
    errors = (site.xp.zeros_like(each.value) + each.error_or_zero() for each in operands)
    return Bounded(site.evaluate(*(each.value for each in operands)), site.evaluate(*errors))


RULES: dict[str, Rule] = {
    "ssm_conv": _forward,
    "ssm_conv_x_gradient": _x_gradient,
    "ssm_conv_w_gradient": _w_gradient,
    "causal_conv": _causal,
    "conv_state": _state,
}
