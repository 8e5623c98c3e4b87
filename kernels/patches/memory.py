"""Values in global memory, and the parameters through which a kernel reaches them."""

import itertools
import re
from dataclasses import dataclass
from typing import Any, Self

from vibegemm.kernels.dtypes import DTYPES, DType
from vibegemm.kernels.family.product import Matrix, factor
from vibegemm.kernels.patches import indices
from vibegemm.kernels.patches.indices import ZERO, Position
from vibegemm.kernels.specs import Spec
from vibegemm.kernels.specs.sizes import Shape, Size, combine, product


@dataclass(frozen=True)
class Buffer:
    """A tensor or a workspace. Its shape and strides are in the order stored."""

    name: str
    dtype: DType
    shape: Shape
    strides: Shape
    transposed: bool = False
    is_workspace: bool = False

    @classmethod
    def of_tensor(cls, spec: Spec, name: str) -> Self:
        tensor = spec.tensors[name]
        rank = len(tensor.shape)
        strides = (1 if axis == rank - 1 else f"{name}.stride{axis}" for axis in range(rank))
        return cls(name, DTYPES[tensor.dtype], tensor.stored_shape, tuple(strides), tensor.layout == "column")

    @classmethod
    def workspace(cls, name: str, shape: Shape, dtype: str = "fp32", row_multiple: int = 1) -> Self:
        """No name in a spec starts with an underscore."""
        padded = shape
        if row_multiple > 1:
            padded = (*shape[:-1], combine("cdiv({0}, {1}) * {1}", shape[-1], row_multiple))
        strides = tuple(product(padded[axis + 1 :]) for axis in range(len(shape)))
        return cls(f"_{name}_{dtype}", DTYPES[dtype], shape, strides, is_workspace=True)

    @property
    def bytes(self) -> Size:
        return product((*self.shape[:1], *self.strides[:1], self.dtype.size))

    def matrix(self, rows: Size, columns: Size, *, batched: bool) -> Matrix:
        """Its strides mean something only if its last axis has these columns, and its others these rows."""
        batch_stride, pitch = (
            str(size) if "." in str(size) else factor(size) for size in (1, 1, 1, *self.strides)[-3:-1]
        )
        stride = batch_stride if batched else None
        return Matrix(
            self.name,
            self.dtype,
            factor(rows),
            factor(columns),
            pitch,
            stride,
            is_workspace=self.is_workspace,
        )

    def locate(self, position: Position, shape: Shape) -> Position:
        """From a position in a value of this shape to one along the stored axes."""
        logical = _exchanged(self.shape) if self.transposed else self.shape
        found = indices.reshape(position, shape, logical)
        return _exchanged(found) if self.transposed else found


def _exchanged(axes: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*axes[:-2], axes[-1], axes[-2])


class Signature:
    """One kernel's parameters, arguments and identifiers, gathered as its code is written.

    Each name from a spec gets a prefix, so that it cannot clash with a word of CUDA or of the backbone.
    """

    def __init__(self) -> None:
        self._parameters: dict[tuple[str, str], str] = {}
        self._taken: set[str] = set()

    @property
    def parameters(self) -> list[str]:
        return [f"{declared} {name}" for (declared, _), name in self._parameters.items()]

    @property
    def arguments(self) -> list[str]:
        return [argument for _, argument in self._parameters]

    def fresh(self, prefix: str, hint: str) -> str:
        name = stem = "_".join([prefix, *re.findall("[A-Za-z0-9]+", hint)])
        numbers = itertools.count(2)
        while name in self._taken:
            name = f"{stem}_{next(numbers)}"
        self._taken.add(name)
        return name

    def parameter(self, declared: str, prefix: str, argument: str) -> str:
        """The name of the parameter that receives this argument of the header."""
        if (declared, argument) not in self._parameters:
            self._parameters[declared, argument] = self.fresh(prefix, argument)
        return self._parameters[declared, argument]

    def size(self, size: Size) -> str:
        return str(size) if isinstance(size, int) else self.parameter("u32", "size", size)

    def index(self, text: str) -> str:
        return re.sub(r"\{(.*?)\}", lambda size: self.size(size[1]), text)

    def address(self, buffer: Buffer, stored: Position, *, written: bool = False) -> str:
        """A pointer to the element at a position along the stored axes."""
        cuda = buffer.dtype.cuda
        declared, prefix = (f"{cuda}* __restrict__", "out") if written else (f"const {cuda}*", "in")
        terms = [self.parameter(declared, prefix, buffer.name)]
        for index, stride in zip(stored, buffer.strides, strict=True):
            if index != ZERO and stride == 1:
                terms.append(self.index(index.text))
            elif index != ZERO:
                step = f"{stride}ll" if isinstance(stride, int) else self.parameter("i64", "step", stride)
                terms.append(f"{self.index(index.text)} * {step}")
        return " + ".join(terms)
