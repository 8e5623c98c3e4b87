"""The table of operations. A family is a module with a tuple of rows, and is listed here."""

from vibegemm.kernels.specs.operations import (
    convolution,
    elementwise,
    experts,
    layout,
    products,
    quantised,
    reductions,
)
from vibegemm.kernels.specs.operations.row import Operation, Value

_FAMILIES = (products, elementwise, reductions, layout, convolution, quantised, experts)

OPERATIONS: dict[str, Operation] = {row.name: row for family in _FAMILIES for row in family.ROWS}

__all__ = ["OPERATIONS", "Operation", "Value"]
