"""What the table says about one operation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import ConfigDict

from vibegemm.kernels.specs.parts import Part
from vibegemm.kernels.specs.sizes import Shape, Size

Array = Any
"""A float64 array of NumPy or CuPy, whichever module is passed as `xp`."""

Settings = Mapping[str, Any]
"""An operation's attributes, with the defaults filled in."""

type Emit = Callable[..., Any]
"""`emit(operation, *inputs, **attributes)` applies a simpler operation and returns its result."""


@dataclass(frozen=True)
class Value:
    """The type of a tensor or of a result. Its shape is the logical one, whatever the layout."""

    shape: Shape
    dtype: str = "fp32"


class Attributes(Part):
    """An operation's attributes are the fields of a subclass."""

    model_config = ConfigDict(defer_build=True)


@dataclass(frozen=True)
class Operation:
    name: str
    kind: Literal["product", "elementwise", "reduction", "layout", "rotation", "composite", "special"]
    arity: tuple[int, ...]
    """The numbers of inputs that it takes."""
    infer: Callable[[Sequence[Value], Settings], Value]
    """The shape rule. It sees expressions when a spec is read, and integers for each shape."""
    evaluate: Callable[[Any, Sequence[Array], Settings], Array]
    """The definition, as `evaluate(xp, inputs, attributes)`."""
    attributes: type[Attributes] = Attributes
    sized: tuple[str, ...] = ()
    """The attributes that hold sizes. `evaluate` gets them as integers."""
    cuda: str = ""
    """An expression over floats, with `{0}` for an input and `{name}` for an attribute."""
    helper: str = ""
    """The device function that `cuda` calls."""
    slack: Callable[[Any, Sequence[Array]], Array] | None = None
    """The absolute error of the hardware's fast form, beyond a few FP32 roundings of the result."""
    expand: Callable[[Emit, Sequence[Any], Settings], Any] | None = None
    """A composite's definition by simpler operations."""
    extents: Callable[[Sequence[Value], Settings], tuple[Size, Size, Size, Size]] | None = None
    """Batch, M, N and K, for an operation that a GEMM backbone computes from its first two inputs."""
    flops: Callable[[Sequence[Value], Settings], Size] | None = None
    """The work that counts towards TFLOPS, for an operation without `extents`."""
