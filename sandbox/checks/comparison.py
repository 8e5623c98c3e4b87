"""Comparing every element of a launch's outputs with what its inputs call for."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from vibegemm.kernels.specs import Spec
from vibegemm.kernels.specs.operations.row import Array
from vibegemm.sandbox.checks import patterns
from vibegemm.sandbox.checks.bounds import Bounded, expect
from vibegemm.sandbox.checks.tensors import anywhere, decode, logical
from vibegemm.sandbox.reports import Diagnostic

BAND_ELEMENTS = 2**26


def compare(
    xp: Any,
    spec: Spec,
    dimensions: Mapping[str, int],
    buffers: Mapping[str, Array],
    scalars: Mapping[str, float],
    grains: Mapping[str, float] | None = None,
) -> tuple[Diagnostic, ...]:
    """What is wrong with the outputs, if anything. `buffers` has every tensor's bytes, as uint8."""
    views = spec.views(dimensions)
    whole = {name: logical(buffers[name], spec.tensors[name], view) for name, view in views.items()}
    for first_row, sizes, bits in _bands(spec, dimensions, whole):
        values = {name: decode(xp, bits[name], view.dtype) for name, view in views.items()}
        inputs = {name: Bounded(values[name], grain=(grains or {}).get(name, 0)) for name in spec.inputs}
        for name, expected in expect(xp, spec, sizes, {**inputs, **scalars}).items():
            wrong = expected.violations(values[name])
            if anywhere(wrong):
                is_matrix_product = spec.has_core and spec.core.is_plain and wrong.ndim == 2
                operands = (values[spec.core.a], values[spec.core.b]) if is_matrix_product else None
                evidence = patterns.Evidence(name, wrong, bits[name], values[name], expected, operands)
                return patterns.diagnose(evidence, first_row)
    return ()


def _bands(
    spec: Spec, dimensions: Mapping[str, int], tensors: Mapping[str, Array]
) -> Iterator[tuple[int, Mapping[str, int], Mapping[str, Array]]]:
    """The problem in bands of rows where they are independent, since float64 copies of it may not fit."""
    rows = _independent_dimension(spec)
    if rows is None:
        yield 0, dimensions, tensors
        return
    banded = [name for name, value in spec.values.items() if rows in value.shape]
    widest = max(math.prod(spec.shape_of(name, {**dimensions, rows: 1})) for name in banded)
    height = max(BAND_ELEMENTS // widest, 1)
    for first in range(0, dimensions[rows], height):
        band = {
            name: each[first : first + height] if name in banded else each for name, each in tensors.items()
        }
        yield first, {**dimensions, rows: min(height, dimensions[rows] - first)}, band


def _independent_dimension(spec: Spec) -> str | None:
    """M, if it is only ever a first axis, and no step mixes its rows."""
    if not spec.has_core or (rows := spec.core.m) not in spec.dimensions:
        return None
    shapes = [each.shape for each in spec.tensors.values()] + [each.shape for each in spec.values.values()]
    for shape in shapes:
        if any(rows in str(size) for size in (shape[1:] if shape[:1] == (rows,) else shape)):
            return None
    for step in spec.primitives:
        kept = rows in spec.values[step.output].shape
        if step.operation.name != "gemm" and step.operation.kind not in ("elementwise", "reduction"):
            return None
        if not kept and any(rows in spec.values[name].shape for name in step.names):
            return None
    return rows
