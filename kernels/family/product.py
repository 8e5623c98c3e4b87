"""The GEMM as a backbone sees it: which matrices it reads and writes, and how they lie in memory."""

from dataclasses import dataclass
from typing import Self

from vibegemm.kernels.dtypes import DTYPES, DType
from vibegemm.kernels.specs import Spec


def factor(size: int | str) -> str:
    """A size as text that is safe to multiply."""
    text = str(size)
    return text if text.isidentifier() or text.isdigit() else f"({text})"


@dataclass(frozen=True)
class Matrix:
    """A tensor or a workspace, in the order stored. Its sizes and strides are header expressions."""

    name: str
    dtype: DType
    rows: str
    columns: str
    pitch: str
    batch_stride: str | None = None
    """None where every batch shares it."""
    transposed: bool = False
    """Whether it is stored as the transpose of its usual form, which is `[M, K]`, `[N, K]` or `[M, N]`."""
    is_workspace: bool = False
    offset: str = ""
    """In elements. Only a tensor map can honour it."""
    packing: int = 1
    """How many values along K share one element. A backbone moves them, and its extension unpacks them."""

    @classmethod
    def of(cls, spec: Spec, name: str, rows: str, columns: str) -> Self:
        """A tensor of the spec whose usual form has these rows and columns."""
        tensor = spec.tensors[name]
        transposed = tensor.layout == "column"
        batched = spec.core.batch != "1" and len(tensor.shape) > 2
        return cls(
            name,
            DTYPES[tensor.dtype],
            columns if transposed else rows,
            rows if transposed else columns,
            f"{name}.pitch",
            f"{name}.stride{len(tensor.shape) - 3}" if batched else None,
            transposed,
        )

    def aligned_copy(self, name: str) -> "Matrix":
        """A workspace for the same values, in which each row starts on a 128-byte line."""
        line = 128 // min(self.dtype.size, 2)
        pitch = f"cdiv({self.columns}, {line}) * {line}"
        batch_stride = self.batch_stride and f"{self.rows} * {pitch}"
        return Matrix(name, self.dtype, self.rows, self.columns, pitch, batch_stride, self.transposed, True)


@dataclass(frozen=True)
class Product:
    a: Matrix
    weights: tuple[Matrix, ...]
    """B. Several, as for gating, lie side by side in a tile, and so in a thread's accumulators."""
    output: Matrix
    batch: str
    m: str
    n: str
    k: str
    preconditions: tuple[str, ...] = ()

    @classmethod
    def of(cls, spec: Spec) -> Self:
        """The core of a spec whose operands are inputs, written to the spec's first output."""
        core = spec.core
        a, b, output = core.a, core.b, spec.outputs[0]
        m, n, k = factor(core.m), factor(core.n), factor(core.k)
        written = Matrix.of(spec, output, m, n)
        if written.transposed and core.is_plain:
            # The transpose of a product is the product of the same operands the other way round.
            a, b, m, n = b, a, n, m
        # Axes that are folded into one, such as batch and sequence, must follow each other in memory.
        folded = tuple(
            f"{name}.stride{axis} == {factor(size)} * {name}.stride{axis + 1}"
            for name in (a, b, output)
            for axis, size in enumerate(spec.tensors[name].stored_shape[1 : -1 - (core.batch != "1")])
        )
        return cls(
            Matrix.of(spec, a, m, k),
            (Matrix.of(spec, b, n, k),),
            written,
            factor(core.batch),
            m,
            n,
            k,
            folded,
        )

    @property
    def batched(self) -> bool:
        return self.batch != "1"
