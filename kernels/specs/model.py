"""The spec itself. One that exists has passed every check."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from vibegemm.kernels.architectures import parse_architecture
from vibegemm.kernels.candidate.header import explain
from vibegemm.kernels.candidate.plan import View
from vibegemm.kernels.dtypes import DTYPES, DType
from vibegemm.kernels.errors import InputError
from vibegemm.kernels.expressions import evaluate
from vibegemm.kernels.specs import graph, sizes
from vibegemm.kernels.specs.graph import Core, Step
from vibegemm.kernels.specs.operations import Value
from vibegemm.kernels.specs.operations.row import Array
from vibegemm.kernels.specs.parts import Number, Op, Part, Tensor, suggest
from vibegemm.kernels.specs.sizes import Name

MAX_OPS = 64
MAX_TENSORS = 24
SIXTEEN_BIT = ("fp16", "bf16")

Dimensions = Mapping[str, int]


def _underscored(name: Any) -> Any:
    return name.replace("-", "_") if isinstance(name, str) else name


class Spec(Part):
    format: Literal[1] = 1
    variant_id: Annotated[Name, BeforeValidator(_underscored)]
    reference: str = Field("", max_length=2000)
    """A note on where the definition comes from."""
    architectures: tuple[Annotated[str, AfterValidator(lambda text: parse_architecture(text).name)], ...] = ()
    shapes: tuple[dict[str, int], ...] = Field((), max_length=32)
    """The shapes that a run takes when it is given none."""
    tensors: dict[Name, Tensor] = Field(max_length=MAX_TENSORS)
    scalars: dict[Name, Number] = Field(default_factory=dict, max_length=8)
    """Numbers that are passed by value with each launch, with their defaults."""
    ops: tuple[Op, ...] = Field(min_length=1, max_length=MAX_OPS)
    """As written. `steps` has them in an order that can be run."""
    outputs: tuple[Name, ...] = Field(min_length=1)

    @classmethod
    def of(cls, written: Any) -> Self:
        """From parsed JSON. Raises `InputError`, which names the place of the fault."""
        try:
            return cls.model_validate(written)
        except ValidationError as error:
            raise InputError(f"The spec is wrong. {explain(error).removeprefix(': ')}") from None

    def revised(self, **fields: Any) -> Self:
        """With these fields replaced, and checked again."""
        return self.of({**self.model_dump(), **fields})

    def with_tensors(self, changes: Mapping[str, Mapping[str, Any]]) -> Self:
        """With some tensors' keys replaced, as in `{"B": {"layout": "column"}}`."""
        return self.revised(
            tensors={name: {**dict(each), **changes.get(name, {})} for name, each in self.tensors.items()}
        )

    @cached_property
    def text(self) -> str:
        """The JSON that `load_spec` reads back to an equal spec."""
        return self.model_dump_json(exclude_defaults=True).replace("{", '{"format":1,', 1)

    def __hash__(self) -> int:
        return hash((self.variant_id, self.outputs, len(self.ops)))

    def __reduce__(self) -> tuple[Any, ...]:
        # The cached steps hold functions, which cannot be pickled.
        return type(self).model_validate_json, (self.text,)

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(name for name in self.tensors if name not in self.outputs)

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        return graph.in_order(self.ops, [*self.inputs, *self.scalars], self.outputs)

    @cached_property
    def primitives(self) -> tuple[Step, ...]:
        """`steps` with the norms and softmax taken apart."""
        return graph.expanded(self.steps)

    @cached_property
    def values(self) -> dict[str, Value]:
        """The type of every input, scalar and result. A result's is from before it is stored."""
        given = {name: Value(self.tensors[name].shape, self.tensors[name].dtype) for name in self.inputs}
        return graph.infer(self.primitives, given | dict.fromkeys(self.scalars, Value(())))

    @cached_property
    def dtypes(self) -> frozenset[DType]:
        """All that occur, in tensors or by casts."""
        names = [each.dtype for each in self.tensors.values()] + [each.dtype for each in self.values.values()]
        return frozenset(DTYPES[name] for name in names)

    @cached_property
    def dimensions(self) -> tuple[str, ...]:
        """Those of the core's batch, M, N and K come first, in that order."""
        core = (self.core.batch, self.core.m, self.core.n, self.core.k) if self.has_core else ()
        shapes = [each.shape for each in self.tensors.values()] + [
            each.shape for each in self.values.values()
        ]
        attributes = (step.attributes[key] for step in self.steps for key in step.operation.sized)
        return sizes.dimensions_of([*core, *(size for shape in shapes for size in shape), *attributes])

    @cached_property
    def has_core(self) -> bool:
        return any(step.operation.extents for step in self.steps)

    @cached_property
    def is_plain(self) -> bool:
        """Whether it is one gemm and nothing else."""
        return [step.operation.name for step in self.steps] == ["gemm"]

    @cached_property
    def core(self) -> Core:
        for step in self.steps:
            if step.operation.extents:
                a, b = step.names[:2]
                extents = step.operation.extents(step.operand_types(self.values), step.attributes)
                batch, m, n, k = map(str, extents)
                return Core(a, b, step.output, self.multiplied_as(step), batch, m, n, k, self.is_plain)
        raise InputError(f"The spec {self.variant_id} has no gemm operation.")

    def multiplied_as(self, step: Step) -> str:
        """The dtype in which a product takes its operands. FP32 results are rounded to it first."""
        storage = [each.dtype for each in self.tensors.values() if each.dtype in SIXTEEN_BIT]
        return (*self._operand_dtypes(step), *storage, "fp32")[0]

    def _operand_dtypes(self, step: Step) -> list[str]:
        """Of those operands that are not FP32 results, which can take any."""
        typed = {name: self.values[name].dtype for name in step.names[:2]}
        return [dtype for name, dtype in typed.items() if name in self.inputs or dtype != "fp32"]

    def views(self, dimensions: Dimensions) -> dict[str, View]:
        """Every tensor, contiguous, with its axes in the order stored."""
        return {
            name: View.contiguous(
                DTYPES[each.dtype], [evaluate(size, dimensions) for size in each.stored_shape]
            )
            for name, each in self.tensors.items()
        }

    def shape_of(self, name: str, dimensions: Dimensions) -> tuple[int, ...]:
        """The logical shape of a tensor or a result."""
        shape = (self.tensors.get(name) or self.values[name]).shape
        return tuple(evaluate(size, dimensions) for size in shape)

    def flops(self, dimensions: Dimensions) -> int:
        """Two for each multiply-add of the products. The work around them is not counted."""
        total = 0
        for step in self.steps:
            operation, described = step.operation, (step.operand_types(self.values), step.attributes)
            if operation.flops:
                total += evaluate(operation.flops(*described), dimensions)
            elif operation.extents:
                total += 2 * math.prod(evaluate(size, dimensions) for size in operation.extents(*described))
        return total

    def traffic(self, dimensions: Dimensions) -> int:
        """The bytes of reading each input and writing each output once."""
        return sum(math.prod(view.shape) * view.dtype.size for view in self.views(dimensions).values())

    def evaluate(self, xp: Any, inputs: Mapping[str, Array], dimensions: Dimensions) -> dict[str, Array]:
        """The exact outputs from float64 inputs, all in their logical shapes. `inputs` may set scalars."""
        arrays = {**self.scalars, **inputs}
        for step in self.steps:
            arrays[step.output] = step.evaluate(xp, arrays, dimensions)
        return {name: arrays[name].reshape(self.shape_of(name, dimensions)) for name in self.outputs}

    def check_shape(self, dimensions: Dimensions, smallest: int = 1) -> None:
        """Raise `InputError` unless these sizes make sense of every tensor and operation."""
        if set(dimensions) != set(self.dimensions):
            raise InputError(
                f"{self.variant_id} has the dimensions {', '.join(self.dimensions) or '(none)'}, "
                f"and the shape gives {', '.join(dimensions)[:200] or 'none'}."
            )
        for name, size in dimensions.items():
            if not smallest <= size <= sizes.MAX_SIZE:
                raise InputError(f"{name} is {size}; it must be {smallest} to {sizes.MAX_SIZE}.")
        given = {
            name: Value(self.shape_of(name, dimensions), each.dtype) for name, each in self.tensors.items()
        }
        for name, value in given.items():
            if any(int(size) < smallest for size in value.shape):
                raise InputError(f"tensors.{name} would have the shape {sizes.show(value.shape)}.")
        results = graph.infer(self.steps, given | dict.fromkeys(self.scalars, Value(())), dimensions)
        for name in self.outputs:
            _check_stored(name, given[name].shape, results[name].shape)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for index, name in enumerate(self.outputs):
            if name not in self.tensors:
                raise InputError(f"outputs[{index}]: {name!r} is undefined. Declare it under tensors.")
            if name in self.outputs[:index]:
                raise InputError(f"outputs[{index}]: {name!r} is listed twice.")
        for name, tensor in self.tensors.items():
            if tensor.layout == "column" and len(tensor.shape) < 2:
                raise InputError(f"tensors.{name}: the column layout needs two axes.")
            if any(isinstance(size, int) and size < 1 for size in tensor.shape):
                raise InputError(f"tensors.{name}: the sizes {sizes.show(tensor.shape)} must be 1 or more.")
        for name in self.outputs:
            _check_stored(name, self.tensors[name].shape, self.values[name].shape)
        for name, tensor in self.tensors.items():
            with graph.at(f"tensors.{name}.range"):
                _check_range(tensor, self.dimensions)
        for step in self.steps:
            if step.operation.name == "gemm" and len(set(dtypes := self._operand_dtypes(step))) > 1:
                raise InputError(f"{step.place}: gemm is given {' and '.join(dtypes)}. Cast one of them.")
        if len(self.dimensions) > sizes.MAX_DIMENSIONS:
            raise InputError(
                f"tensors: {len(self.dimensions)} dimensions; the limit is {sizes.MAX_DIMENSIONS}."
            )
        names = [*self.tensors, *self.scalars, *self.dimensions]
        for name in names:
            if names.count(name) > 1:
                raise InputError(f"{name!r} names two of a tensor, a scalar and a dimension. Rename one.")
        for index, shape in enumerate(self.shapes):
            with graph.at(f"shapes[{index}]"):
                self.check_shape(shape)
        return self


def _check_range(tensor: Tensor, dimensions: tuple[str, ...]) -> None:
    low, high = tensor.range or (0, 0)
    for name in sizes.dimensions_of(end for end in (low, high) if isinstance(end, str)):
        if name not in dimensions:
            raise InputError(f"{name!r} is not a dimension. {suggest(name, dimensions)}")
    if not (isinstance(low, str) or isinstance(high, str) or low <= high):
        raise InputError("Give the lowest value first.")


def _check_stored(name: str, declared: sizes.Shape, computed: sizes.Shape) -> None:
    if not sizes.same_shape(sizes.squeeze(declared), sizes.squeeze(computed)):
        raise InputError(
            f"tensors.{name}: it has the shape {sizes.show(declared)}, and the result stored in it has "
            f"{sizes.show(computed)}."
        )
