"""A spec under construction, which learns from each operation which axes must have the same size."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from vibegemm.kernels.expressions import evaluate
from vibegemm.kernels.specs import graph, sizes
from vibegemm.kernels.specs.model import Spec
from vibegemm.kernels.specs.operations import Value
from vibegemm.kernels.specs.parts import Op
from vibegemm.kernels.specs.sizes import Shape, Size

_AXIS = re.compile(r"axis\d+")


class Builder:
    """Every axis of an input starts as a dimension of its own, unless its size in the example is 1."""

    def __init__(self) -> None:
        self.inputs: dict[str, Value] = {}
        self.steps: dict[str, graph.Step] = {}
        self._values: dict[str, Value] = {}
        self._example: dict[str, int] = {}
        self._known: dict[str, Size] = {}

    def add_input(self, hint: str, example: Sequence[int], dtype: str) -> str:
        shape: list[Size] = []
        for size in example:
            axis = f"axis{len(self._example)}"
            self._example[axis] = size
            shape.append(1 if size == 1 else axis)
        name = self._fresh(hint)
        self._values[name] = self.inputs[name] = Value(tuple(shape), dtype)
        return name

    def shape(self, name: str | float) -> Shape:
        return tuple(map(self._resolved, self._values[name].shape)) if isinstance(name, str) else ()

    def example(self, size: Size) -> int:
        return evaluate(size, self._example)

    def fix(self, shape: Iterable[Size]) -> None:
        """Hold these sizes at their values in the example."""
        self._known.update({axis: self._example[axis] for axis in sizes.dimensions_of(shape)})

    def unify(self, left: Size, right: Size) -> None:
        """Record that two sizes are equal at every shape."""
        left, right = self._resolved(left), self._resolved(right)
        if sizes.same(left, right):
            return
        for axis, other in ((right, left), (left, right)):
            if isinstance(axis, str) and axis in self._example and axis not in sizes.dimensions_of([other]):
                self._known[axis] = other
                return
        self.fix((left, right))

    def emit(self, operation: str, *inputs: str | float, **attributes: Any) -> str:
        """Apply an operation, and return the name of its result."""
        name = self._fresh(f"{operation}_result")
        step = graph.make_step(Op(op=operation, inputs=inputs, output=name, attributes=attributes), operation)
        first, *others = map(self.shape, inputs)
        for other in others:
            for left, right in zip(reversed(first), reversed(other), strict=False):
                if step.operation.kind != "product" and 1 not in (self.example(left), self.example(right)):
                    self.unify(left, right)
        given = {each: Value(self.shape(each), self._values[each].dtype) for each in step.names}
        self._values[name] = graph.infer([step], given)[name]
        self.steps[name] = step
        return name

    def finish(self, variant_id: str, outputs: Sequence[tuple[str, str]]) -> Spec:
        """The spec that stores each (result, dtype). Its one shape is that of the example."""
        stored = {}
        for index, (result, dtype) in enumerate(outputs):
            if result in self.inputs or result in stored:
                result = self.emit("identity", result)
            stored[result] = (self._fresh(f"output{index or ''}"), dtype)
        steps = {step.output: step for step in graph.needed(self.steps, stored)}
        transposed = self._absorb_transposes(steps, stored)
        names = {**transposed, **{result: name for result, (name, _) in stored.items()}}
        read = {name for step in steps.values() for name in step.names} | set(transposed.values())
        tensors = {
            name: {"shape": self.shape(name), "dtype": self.inputs[name].dtype} for name in self.inputs
        }
        tensors = {name: tensor for name, tensor in tensors.items() if name in read}
        for result, name in transposed.items():
            tensors[name] |= {"shape": self.shape(result), "layout": "column"}
        tensors |= {
            name: {"shape": self.shape(result), "dtype": dtype} for result, (name, dtype) in stored.items()
        }
        ops = [
            {
                "op": step.operation.name,
                "inputs": [names.get(each, each) if isinstance(each, str) else each for each in step.inputs],
                "output": names.get(step.output, step.output),
                "attributes": dict(step.attributes),
            }
            for step in steps.values()
        ]
        self._name_dimensions(steps.values())
        example = {axis: size for axis, size in self._example.items() if axis not in self._known}
        written = self._resolved({"tensors": tensors, "ops": ops})
        spec = Spec.of(
            {"variant_id": variant_id, **written, "outputs": [name for name, _ in stored.values()]}
        )
        return spec.revised(shapes=[{name: example[name] for name in spec.dimensions}])

    def _absorb_transposes(self, steps: dict[str, graph.Step], stored: Mapping[str, Any]) -> dict[str, str]:
        """Drop each transpose that is an input's only use: that input has the column layout."""
        uses = [name for step in steps.values() for name in step.names]
        found = {
            result: step.names[0]
            for result, step in steps.items()
            if is_transpose(step) and step.names[0] in self.inputs and uses.count(step.names[0]) == 1
            if result not in stored
        }
        for result in found:
            del steps[result]
        return found

    def _name_dimensions(self, steps: Iterable[graph.Step]) -> None:
        wanted: list[tuple[str, Size]] = []
        for step in steps:
            if step.operation.kind == "product":
                a, b = map(self.shape, step.inputs)
                wanted += zip("KNML", (b[-1], b[-2], *a[-2::-1]), strict=False)
        wanted += [("P", size) for name in self.inputs for size in self.shape(name)]
        for letter, size in wanted:
            for axis in _AXIS.findall(str(self._resolved(size))):
                self._known[axis] = name = self._fresh(letter)
                self._example[name] = self._example[axis]

    def _fresh(self, hint: str) -> str:
        taken = {*self._values, *self._example}
        return next(
            name for count in range(1, 999) if (name := f"{hint}{count if count > 1 else ''}") not in taken
        )

    def _resolved(self, item: Any) -> Any:
        """A size, or JSON that holds sizes, with what is known about the axes filled in."""
        if isinstance(item, dict):
            return {key: self._resolved(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return [self._resolved(each) for each in item]
        if isinstance(item, str) and self._known.keys() & _AXIS.findall(item):
            return self._resolved(
                sizes.combine(_AXIS.sub(lambda axis: f"({self._known.get(axis[0], axis[0])})", item))
            )
        return item


def is_transpose(step: graph.Step) -> bool:
    """Whether it exchanges the last two axes and no others."""
    order = step.attributes.get("order", ())
    return len(order) > 1 and order == (*range(len(order) - 2), len(order) - 1, len(order) - 2)
