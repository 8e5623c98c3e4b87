"""Error bounds and inputs for the quantised products."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from vibegemm.kernels.dtypes import DTYPES
from vibegemm.kernels.specs import Step
from vibegemm.kernels.specs.operations import OPERATIONS
from vibegemm.kernels.specs.operations.elementwise import round_to
from vibegemm.kernels.specs.operations.quantised import BLOCK, dequantised
from vibegemm.kernels.specs.operations.row import Array
from vibegemm.sandbox.checks.bounds import FP32_ROUNDOFF, Bounded, Rule, Site, summation_error
from vibegemm.sandbox.checks.families.dense import bound_product
from vibegemm.sandbox.checks.inputs import Draw, HostArray, Maker, Palette

_SCALING = 4 * FP32_ROUNDOFF
"""Of converting a sum, and of multiplying it by two scales in either order."""
_FP8_DRIFT = 2.0**-15
"""What FP8 tensor cores cut off each product on average, as a share of the sum that it joins."""


def _product(site: Site, a: Bounded, b: Bounded) -> Bounded:
    plain = replace(site, step=replace(site.step, operation=OPERATIONS["gemm"]))
    return bound_product(plain, a, b, DTYPES[site.spec.multiplied_as(site.step)], a.value.shape[-1])


def _scaled(site: Site, product: Bounded, scale: Array) -> Bounded:
    value = product.value * scale
    return Bounded(value, product.error_or_zero() * site.xp.abs(scale) + site.xp.abs(value) * _SCALING)


def _row_scaled(site: Site, operands: Sequence[Bounded]) -> Bounded:
    a, b, a_scale, b_scale = operands
    product = _product(site, a, b)
    if site.step.attributes["fast_accum"] and product.error is not None:
        drift = site.xp.abs(product.value) * (product.terms * _FP8_DRIFT) * (product.error > 0)
        product = replace(product, error=product.error + drift)
    return _scaled(site, product, a_scale.value[:, None] * b_scale.value)


def _block_scaled(site: Site, operands: Sequence[Bounded]) -> Bounded:
    """Each block of K is a product of its own, and so is exact on exact inputs however long K is."""
    xp, (a, b, a_scale, b_scale) = site.xp, operands
    blocks, of_row = a_scale.value.shape[1], xp.arange(len(b.value)) // BLOCK
    value = error = magnitude = 0.0
    for block in range(blocks):
        parts = (replace(each, value=each.value[:, block * BLOCK :][:, :BLOCK]) for each in (a, b))
        scale = a_scale.value[:, block, None] * b_scale.value[of_row, block]
        term = _scaled(site, _product(site, *parts), scale)
        value, error = value + term.value, error + term.error_or_zero()
        magnitude = magnitude + xp.abs(term.value)
    return Bounded(value, error + summation_error(xp, value, magnitude, blocks))


def _int4(site: Site, operands: Sequence[Bounded]) -> Bounded:
    """A kernel may round each weight to A's dtype, or scale sums of the codes and so round none."""
    xp, (a, packed, groups) = site.xp, operands
    weights = dequantised(xp, packed.value, groups.value, a.value.shape[1], site.step.attributes["group"])
    rounded = round_to(xp, weights, DTYPES[site.spec.multiplied_as(site.step)])
    exact = _product(site, a, Bounded(weights, grain=groups.grain))
    return replace(exact, error=exact.error_or_zero() + xp.abs(a.value @ (rounded - weights).T))


def _groups(draw: Draw, step: Step) -> Mapping[str, Palette | HostArray]:
    """Zero points are whole, and scales shrink with K so that products stay near 1."""
    a, _, name = step.names
    shape = draw.spec.shape_of(name, draw.dimensions)[:2]
    typical = 2.0 ** -round(math.log2(64 * draw.spec.shape_of(a, draw.dimensions)[1]) / 2)
    exponents = draw.rng.uniform(-1.5, 1.5, shape)
    scales = typical * 2 ** (exponents.round() if draw.distribution == "exact" else exponents)
    zeros = draw.rng.integers(0, 1 if draw.distribution == "positive" else 16, shape)
    return {name: np.stack([scales, zeros], axis=-1).astype(DTYPES[draw.spec.tensors[name].dtype].numpy)}


RULES: dict[str, Rule] = {
    "row_scaled_gemm": _row_scaled,
    "block_scaled_gemm": _block_scaled,
    "int4_gemm": _int4,
}
INPUTS: dict[str, Maker] = {"int4_gemm": _groups}
