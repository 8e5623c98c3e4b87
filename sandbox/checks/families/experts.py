"""Error bounds for grouped and routed products, and the offsets and routings that they are tried on."""

from collections.abc import Sequence

import numpy as np

from vibegemm.kernels.dtypes import DTYPES
from vibegemm.kernels.specs import Step
from vibegemm.kernels.specs.model import SIXTEEN_BIT
from vibegemm.kernels.specs.operations.experts import INT8_LIMIT
from vibegemm.sandbox.checks.bounds import (
    FP32_ROUNDOFF,
    Bounded,
    Rule,
    Site,
    maybe_rounded,
    summation_error,
)
from vibegemm.sandbox.checks.families.dense import bound_product
from vibegemm.sandbox.checks.inputs import Draw, HostArray, Maker

_FEW_ULPS = 8 * FP32_ROUNDOFF


def _product(site: Site, operands: Sequence[Bounded]) -> Bounded:
    dtype = DTYPES[site.spec.multiplied_as(site.step)]
    a, b, indices = operands
    if site.spec.values[site.step.names[0]].dtype != dtype.name and not dtype.is_integer:
        a = maybe_rounded(site.xp, a, dtype)
    return bound_product(site, a, b, dtype, a.value.shape[-1], indices.value)


def _rows(site: Site, operands: Sequence[Bounded]) -> Bounded:
    table, ids = operands
    error = None if table.error is None else site.evaluate(table.error, ids.value)
    return Bounded(site.evaluate(table.value, ids.value), error)


def _sum(site: Site, operands: Sequence[Bounded]) -> Bounded:
    """An expert's result may wait for the others in 16 bits, before or after it meets its weight."""
    xp, (results, weights, ids) = site.xp, operands
    weight = weights.value[..., None]
    values = results.value * weight
    errors = results.error_or_zero() * xp.abs(weight) + xp.abs(values) * _FEW_ULPS
    if storage := [each.dtype for each in site.spec.tensors.values() if each.dtype in SIXTEEN_BIT]:
        before = maybe_rounded(xp, results, DTYPES[storage[0]]).error * xp.abs(weight)
        errors = xp.maximum(before, maybe_rounded(xp, Bounded(values, errors), DTYPES[storage[0]]).error)
    ones = xp.ones_like(weights.value)
    total, magnitude, error = (
        site.evaluate(each, ones, ids.value) for each in (values, xp.abs(values), errors)
    )
    return Bounded(total, error + summation_error(xp, total, magnitude, ids.value.shape[-1]))


def _rounded_rows(site: Site, operands: Sequence[Bounded]) -> Bounded:
    """An element may take the next integer only where its error, or the scale's, reaches a tie."""
    xp, (held,) = site.xp, operands
    value, size, error = site.evaluate(held.value), xp.abs(held.value), held.error_or_zero()
    least, most = xp.maximum(size - error, 0.0) * (1 - _FEW_ULPS), (size + error) * (1 + _FEW_ULPS)
    fine, coarse = (
        xp.maximum(each.max(axis=-1, keepdims=True), 1e-300) / INT8_LIMIT for each in (least, most)
    )
    low = xp.rint((size - error) * (1 - _FEW_ULPS) / xp.where(size > error, coarse, fine))
    low *= xp.where(low > 0, fine, coarse)
    high = xp.minimum(xp.rint(most / fine), INT8_LIMIT) * coarse
    return Bounded(value, xp.maximum(high - xp.abs(value), xp.abs(value) - low))


def _offsets(draw: Draw, step: Step) -> dict[str, HostArray]:
    """Beside normal inputs, which are also timed, uneven groups of all the rows. Otherwise awkward ones."""
    a, _, name = step.names
    (rows, _), (groups,) = (draw.spec.shape_of(each, draw.dimensions) for each in (a, name))
    if draw.distribution == "normal":
        sizes = draw.rng.multinomial(rows, draw.rng.dirichlet(np.full(groups, 4.0)))
    else:
        # A third of the groups are empty, and the last share is the rows past the last offset.
        shares = draw.rng.exponential(size=groups + 1) ** 2
        shares[draw.rng.permutation(groups)[: groups // 3]] = 0
        sizes = draw.rng.multinomial(rows, shares / shares.sum())[:groups]
    return {name: np.cumsum(sizes)}


def _ids(draw: Draw, step: Step) -> dict[str, HostArray]:
    """Beside normal inputs, a router's. Otherwise some experts are crowded, and some slots have none."""
    _, weights, name = step.names
    (experts, *_), (tokens, top) = (draw.spec.shape_of(each, draw.dimensions) for each in (weights, name))
    if draw.distribution == "normal":
        return {name: draw.rng.random((tokens, experts)).argsort()[:, np.arange(top) % experts]}
    shares = draw.rng.exponential(size=experts) ** 3
    ids = draw.rng.choice(experts, (tokens, top), p=shares / shares.sum())
    unrouted = {"exact": 0.25, "tiny": 0.5}.get(draw.distribution, 0)
    return {name: np.where(draw.rng.random(ids.shape) < unrouted, -1, ids)}


RULES: dict[str, Rule] = {
    "grouped_gemm": _product,
    "routed_gemm": _product,
    "routed_rows": _rows,
    "routed_sum": _sum,
    "round_rows_to_int8": _rounded_rows,
}
INPUTS: dict[str, Maker] = {"grouped_gemm": _offsets, "routed_gemm": _ids}
