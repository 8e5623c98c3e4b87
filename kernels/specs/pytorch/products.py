"""The ATen operators that multiply matrices."""

import re
import string
from collections.abc import Sequence
from typing import Any

from vibegemm.kernels.specs import sizes
from vibegemm.kernels.specs.pytorch.builder import Builder, Operand, require
from vibegemm.kernels.specs.pytorch.views import permute, regroup, transpose


def linear(build: Builder, x: str, weight: str, bias: str | None = None) -> str:
    """A vector counts as one row, and the batch axes of a weight as one axis."""
    batch = build.shape(weight)[:-2]
    require(
        not batch or build.size(x)[:-2] == build.size(weight)[:-2],
        "with one weight, or with one for each matrix of a batch",
    )
    for axis in (-1, *range(len(batch))):
        build.unify(build.shape(x)[axis], build.shape(weight)[axis])
    a, b = (_as_matrices(build, each, merged=len(batch) > 1) for each in (x, weight))
    # Equal weights beside each other, as in gating, stay equal: one kernel sums their products together.
    for other in [
        step.names[1] for step in build.steps.values() if step.operation.name == "gemm" and step.names[0] == a
    ]:
        if build.size(other) == build.size(b):
            build.unify(build.shape(other)[-2], build.shape(b)[-2])
    product = regroup(build, build.emit("gemm", a, b), (*build.shape(x)[:-1], *build.shape(weight)[-2:-1]))
    return product if bias is None else build.emit("add", product, bias)


def _as_matrices(build: Builder, x: str, *, merged: bool) -> str:
    shape = build.shape(x)
    if len(shape) == 1:
        return regroup(build, x, (1, *shape))
    return regroup(build, x, (sizes.product(shape[:-2]), *shape[-2:])) if merged else x


def matmul(build: Builder, x: str, y: str) -> str:
    return linear(build, x, transpose(build, y))


def addmm(build: Builder, addend: str, x: str, y: str, beta: float, alpha: float) -> Operand:
    product = build.scaled(matmul(build, x, y), alpha)
    return build.emit("add", product, build.scaled(addend, beta)) if beta else product


def einsum(build: Builder, equation: str, operands: Sequence[str], *_: Any) -> str:
    """The letters are those of the batch, of one operand alone, or summed."""
    terms = re.split(",|->", equation.replace(" ", ""))
    require(len(operands) == 2 and len(terms) == 3, "for two operands and a stated result")
    spare = (
        max(
            len(build.shape(x)) - len(term) + 3
            for x, term in zip(operands, terms, strict=False)
            if "." in term
        )
        if "." in terms[2]
        else 0
    )
    left, right, result = (term.replace("...", string.digits[:spare]) for term in terms)
    batch = [each for each in result if each in left and each in right]
    rows, columns = ([each for each in result if each not in other] for other in (right, left))
    summed = [each for each in left if each not in result]
    orders = [*batch, *rows, *summed], [*batch, *columns, *summed]
    for x, term, order in zip(operands, (left, right), orders, strict=True):
        require(
            sorted(term) == sorted(set(order)) and len(term) == len(build.shape(x)), "as a matrix product"
        )
    size_of = dict(zip(left, build.shape(operands[0]), strict=True))
    for letter, size in zip(right, build.shape(operands[1]), strict=True):
        require(
            build.example(size_of.setdefault(letter, size)) == build.example(size), "without broadcasting"
        )
        build.unify(size_of[letter], size)

    def arranged(x: str, term: str, groups: Sequence[Sequence[str]]) -> str:
        ordered = permute(build, x, [term.index(letter) for group in groups for letter in group])
        return regroup(
            build, ordered, [sizes.product(size_of[letter] for letter in group) for group in groups]
        )

    leading = [batch] if batch else []
    a = arranged(operands[0], left, [*leading, *([rows] if batch or not rows else rows), summed])
    b = arranged(operands[1], right, [*leading, columns, summed])
    letters = [*batch, *rows, *columns]
    product = regroup(build, linear(build, a, b), [size_of[letter] for letter in letters])
    return permute(build, product, [letters.index(letter) for letter in result])
