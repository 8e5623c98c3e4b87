"""From PyTorch's shapes and strides to a spec's dimensions and views. Nothing here needs a GPU."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch

from vibegemm.kernels.candidate.plan import View
from vibegemm.kernels.dtypes import DTYPES
from vibegemm.kernels.errors import InputError
from vibegemm.kernels.expressions import symbolic
from vibegemm.kernels.specs import Spec, solve_dimensions

Sizes = tuple[int, ...]
Layout = tuple[Sizes, Sizes, torch.dtype]
"""A shape, its strides and a dtype, which is all that allocating a tensor takes."""


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, DTYPES[name].numpy.name)
    return dtype


@dataclass(frozen=True)
class Binding:
    """A spec bound to the sizes of one call, which are symbolic while `torch.compile` traces it.

    As in `torch.nn.Linear`, the first dimension of the first input may come as any number of axes. Every
    tensor that starts with that dimension then starts with those axes.
    """

    spec: Spec
    dimensions: dict[str, int]
    leading: Sizes

    @classmethod
    def of(cls, spec: Spec, inputs: Sequence[torch.Tensor]) -> Self:
        leading = tuple(inputs[0].shape[: max(0, inputs[0].dim() + 1 - _rank(spec, spec.inputs[0]))])
        shapes = {}
        for name, tensor in zip(spec.inputs, inputs, strict=True):
            _check_kind(spec, name, tensor, inputs[0].device)
            shapes[name] = shape = tuple(tensor.shape)
            if _is_folded(spec, name) and shape[: len(leading)] == leading:
                shapes[name] = (math.prod(leading), *shape[len(leading) :])
            elif _is_folded(spec, name):
                raise InputError(
                    f"{name} has the shape {list(shape)}; it must start with {list(leading)}, "
                    f"as {spec.inputs[0]} does."
                )
        concrete = all(isinstance(size, int) for shape in shapes.values() for size in shape)
        return cls(spec, solve_dimensions(spec, shapes, check=concrete), leading)

    def layout(self, name: str, dimensions: Mapping[str, int] | None = None) -> Layout:
        """Of a dense tensor for this name, as the caller sees it. `dimensions` replace the call's."""
        declared = self.spec.tensors[name]
        shape = [symbolic(size, dimensions or self.dimensions) for size in declared.shape]
        stored = _as_stored(shape, declared.layout)
        strides = _as_stored(View.contiguous(DTYPES[declared.dtype], stored).strides, declared.layout)
        if _is_folded(self.spec, name):
            outer = [strides[0] * math.prod(self.leading[axis + 1 :]) for axis in range(len(self.leading))]
            return (*self.leading, *shape[1:]), (*outer, *strides[1:]), torch_dtype(declared.dtype)
        return tuple(shape), strides, torch_dtype(declared.dtype)

    def check_output(self, name: str, tensor: torch.Tensor, device: torch.device) -> None:
        _check_kind(self.spec, name, tensor, device)
        shape, _, _ = self.layout(name)
        if tensor.shape != shape:
            raise InputError(f"out has the shape {list(tensor.shape)}, and the result has {list(shape)}.")

    def view(self, name: str, tensor: torch.Tensor, layout: str | None = None) -> View | None:
        """How a tensor lies in the spec's layout, or in another. None if it must be copied to lie so."""
        declared = self.spec.tensors[name]
        axes = list(zip(tensor.shape, tensor.stride(), strict=True))
        if _is_folded(self.spec, name):
            merged = _merged(axes[: len(self.leading)])
            if merged is None:
                return None
            axes = [merged, *axes[len(self.leading) :]]
        shape: Sizes = ()
        strides: Sizes = ()
        extent = 1
        for size, given in reversed(_as_stored(axes, layout or declared.layout)):
            # The stride of an axis of one element is arbitrary, and must not count as misalignment.
            stride = extent if size == 1 else given
            if stride < extent or (not shape and stride > 1):
                return None
            shape, strides, extent = (size, *shape), (stride, *strides), size * stride
        return View(DTYPES[declared.dtype], shape, strides, math.gcd(16, tensor.data_ptr()))


def span(tensor: torch.Tensor) -> int:
    """Bytes from its first element to just past its last."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in axes)) * tensor.element_size()


def _rank(spec: Spec, name: str) -> int:
    return len(spec.tensors[name].shape)


def _is_folded(spec: Spec, name: str) -> bool:
    first = spec.tensors[spec.inputs[0]].shape
    return len(first) > 1 and first[0] in spec.dimensions and spec.tensors[name].shape[:1] == first[:1]


def _as_stored[Axis](axes: Sequence[Axis], layout: str) -> tuple[Axis, ...]:
    return tuple(axes) if layout == "row" else (*axes[:-2], axes[-1], axes[-2])


def _merged(axes: Sequence[tuple[int, int]]) -> tuple[int, int] | None:
    """Several axes, each a size and a stride, as one. None if no single stride walks them."""
    total, step = 1, 0
    for size, stride in reversed([axis for axis in axes if axis[0] != 1]):
        if total > 1 and stride != total * step:
            return None
        total, step = total * size, step if total > 1 else stride
    return total, step


def _check_kind(spec: Spec, name: str, tensor: torch.Tensor, device: torch.device) -> None:
    if tensor.dtype != (needed := torch_dtype(spec.tensors[name].dtype)):
        raise InputError(
            f"{spec.variant_id} needs {name} in {needed}, not {tensor.dtype}. Convert it with .to()."
        )
    if tensor.device != device:
        raise InputError(
            f"{name} is on {tensor.device}, and {spec.inputs[0]} is on {device}. Put them on one device."
        )
