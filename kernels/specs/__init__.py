"""Specs: tensors, dimensions and a graph of operations, from which all else about a kernel derives."""

from vibegemm.kernels.specs.graph import Core, Step
from vibegemm.kernels.specs.loading import backbone_of, builtin_ids, load_spec
from vibegemm.kernels.specs.model import Spec
from vibegemm.kernels.specs.parts import Op, Tensor
from vibegemm.kernels.specs.shapes import format_shape, parse_shape, solve_dimensions

__all__ = [
    "Core",
    "Op",
    "Spec",
    "Step",
    "Tensor",
    "backbone_of",
    "builtin_ids",
    "format_shape",
    "load_spec",
    "parse_shape",
    "solve_dimensions",
]
