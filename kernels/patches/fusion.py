"""Which of a spec's operations a GEMM kernel takes on, and which are left to kernels before and after it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from vibegemm.kernels.family.extension import InfeasibleError
from vibegemm.kernels.patches import indices
from vibegemm.kernels.patches.indices import BATCH, COLUMN, ROW, Position
from vibegemm.kernels.specs import Op, Spec, Step, graph
from vibegemm.kernels.specs.operations import Value
from vibegemm.kernels.specs.sizes import Shape, combine, same_shape, squeeze

MAX_PRODUCTS = 4


@dataclass(frozen=True)
class Reach:
    """What an epilogue can see beyond single elements."""

    rows: bool = False
    """Whether it can reduce a whole row."""
    pair_spans: frozenset[int] = frozenset()
    """The widths within which a thread holds both elements of a RoPE pair: 2 for adjacent ones."""


class Program:
    """A spec's simple operations, with the scales of operands moved behind the product."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        steps = {step.output: step for step in spec.primitives}
        for step in spec.primitives:
            if step.operation.kind in ("special", "product") and step.operation.name != "gemm":
                raise InfeasibleError(f"no patch is known for the operation {step.operation.name}")
            if step.operation.name == "gemm":
                _move_scales(spec, steps, step)
        self.steps = {step.output: step for step in graph.needed(steps, spec.outputs)}
        self.values: Mapping[str, Value] = graph.infer(self.steps.values(), spec.values)
        self.products = [step for step in self.steps.values() if step.operation.name == "gemm"]
        self._check_products()

    def _check_products(self) -> None:
        if not self.products:
            raise InfeasibleError("the spec has no gemm operation")
        if len(self.products) > MAX_PRODUCTS:
            raise InfeasibleError(f"one kernel computes at most {MAX_PRODUCTS} products")
        a, b = self.products[0].names
        for step in self.products:
            is_paired = step.names[0] == a and same_shape(self.shape(step.names[1]), self.shape(b))
            if not is_paired or any(self.upstream(name) & self.sums for name in step.names):
                raise InfeasibleError(
                    f"{step.place} is a second GEMM. Products of one kernel share their first operand and "
                    "their shape, so make two specs of this one"
                )

    @cached_property
    def sums(self) -> frozenset[str]:
        return frozenset(step.output for step in self.products)

    @cached_property
    def computed_operands(self) -> tuple[str, ...]:
        operands = dict.fromkeys(name for step in self.products for name in step.names)
        return tuple(name for name in operands if name in self.steps)

    @cached_property
    def origin(self) -> tuple[Position, Shape]:
        """A product as batches of matrices: an element's position, and the shape."""
        core = self.spec.core
        return (BATCH, ROW, COLUMN), tuple(combine(size) for size in (core.batch, core.m, core.n))

    def shape(self, name: str) -> Shape:
        return self.values[name].shape

    def upstream(self, name: str) -> set[str]:
        """The results that a value needs, itself among them."""
        return {step.output for step in graph.needed(self.steps, [name])}


def _move_scales(spec: Spec, steps: dict[str, Step], product: Step) -> None:
    """A factor that is constant along K costs nothing in the epilogue, and is not rounded there."""
    for side, operand in enumerate(product.names):
        scaling = steps.get(operand)
        if scaling is None or scaling.operation.name not in ("mul", "div"):
            continue
        for matrix, scale in (scaling.inputs, scaling.inputs[::-1])[: 1 + (scaling.operation.name == "mul")]:
            shape = spec.values[scale].shape if isinstance(scale, str) else ()
            stored = Value(spec.values[operand].shape, spec.multiplied_as(product))
            if (
                matrix not in spec.inputs
                or spec.values[str(matrix)] != stored
                or shape[-1:] not in ((), (1,))
            ):
                continue
            unscaled = f"_{product.output}_unscaled{side}"
            if side and len(shape) > 1:
                row = f"{unscaled}_factor"
                reshape = Op(
                    op="reshape",
                    inputs=(scale,),
                    output="row",
                    attributes={"shape": [*shape[:-2], *[1] * (len(shape) > 2), shape[-2]]},
                )
                steps[row], scale = replace(graph.make_step(reshape, scaling.place), output=row), row
            steps[product.output] = replace(scaling, inputs=(unscaled, scale), output=product.output)
            inputs = (product.inputs[0], matrix) if side else (matrix, product.inputs[1])
            steps[unscaled] = product = replace(product, inputs=inputs, output=unscaled)
            break


class Fusion:
    """Follows the product through the graph for as long as each element stays with the thread that summed it."""

    def __init__(self, program: Program, reach: Reach) -> None:
        self.program = program
        self.positions: dict[str, Position] = {}
        """The values that the epilogue computes from the sums, and where its element (m, n) lies in each."""
        self.deferred: dict[str, str] = {}
        """The values that follow the product and are left to a later kernel, each with the reason."""
        for name, step in program.steps.items():
            if name in program.sums:
                self.positions[name] = indices.reshape(*program.origin, program.shape(name))
            elif earlier := [each for each in step.names if each in self.deferred]:
                self.deferred[name] = self.deferred[earlier[0]]
            elif any(each in self.positions for each in step.names):
                found = self._follow(step, reach)
                if isinstance(found, str):
                    self.deferred[name] = found
                else:
                    self.positions[name] = found

    def _follow(self, step: Step, reach: Reach) -> Position | str:
        """The position in a step's result, or why the epilogue cannot compute it."""
        program, given = self.program, step.attributes
        shape, first = program.shape(step.output), step.names[0]
        match step.operation.kind, step.operation.name:
            case "elementwise", _:
                return self._follow_elementwise(step)
            case _, "reshape" if self.is_in_order(first):
                return indices.reshape(*program.origin, shape)
            case _, "reshape":
                return indices.reshape(self.positions[first], program.shape(first), shape)
            case _, "permute":
                return tuple(self.positions[first][axis] for axis in given["order"])
            case "reduction", _:
                position = self.positions[first]
                axis = given["axis"] % len(position)
                if position[axis] != COLUMN:
                    return f"{step.operation.name} does not run along the product's rows"
                if not reach.rows:
                    return "a row's reduction needs every tile of the row, and fuse_rows is off"
                return (*position[:axis], *[indices.ZERO] * given["keepdim"], *position[axis + 1 :])
            case "rotation", _ if not any(each in self.positions for each in step.inputs[1:]):
                last = self.positions[first][-1]
                if last.counts("n") and pair_span(step, shape) in reach.pair_spans:
                    return self.positions[first]
                return "the two elements of a RoPE pair are summed by different threads"
        return f"{step.operation.name} takes its elements from other threads' sums"

    def _follow_elementwise(self, step: Step) -> Position | str:
        shape = self.program.shape(step.output)
        held = {name: self.program.shape(name) for name in step.names if name in self.positions}
        for name, own in held.items():
            if same_shape(squeeze(own), squeeze(shape)):
                position = indices.reshape(self.positions[name], own, shape)
                if all(indices.broadcast(position, held[each]) == self.positions[each] for each in held):
                    return position
        return f"{step.operation.name} combines sums that different threads hold"

    def is_in_order(self, name: str) -> bool:
        """Whether a value's elements follow each other as the product's do."""
        position = self.positions[name]
        whole = indices.reads(position) == indices.reads(self.positions[self.program.products[0].output])
        return whole and position == indices.reshape(*self.program.origin, self.program.shape(name))

    @cached_property
    def handed_on(self) -> tuple[str, ...]:
        """What the epilogue leaves in FP32 workspaces for the later kernels."""
        wanted = {name for each in self.deferred for name in self.program.steps[each].names}
        kept: list[str] = []
        at_hand: set[str] = set()
        for name in self.positions:
            step = self.program.steps[name]
            inputs = {each for each in step.names if each in self.positions}
            # Computing a value again from one that is stored anyway is cheaper than storing it too.
            if inputs and inputs <= at_hand and step.operation.kind != "reduction":
                at_hand.add(name)
            elif name in wanted:
                at_hand.add(name)
                kept.append(name)
        return tuple(kept)

    @cached_property
    def in_epilogue(self) -> tuple[str, ...]:
        """The results, beside the sums, that the epilogue works out."""
        steps = {name: self.program.steps[name] for name in self.positions if name not in self.program.sums}
        return tuple(
            step.output for step in graph.needed(steps, (*self.program.spec.outputs, *self.handed_on))
        )

    @cached_property
    def row_reductions(self) -> tuple[str, ...]:
        return tuple(
            name for name in self.positions if self.program.steps[name].operation.kind == "reduction"
        )

    @cached_property
    def side_steps(self) -> tuple[Step, ...]:
        """What the epilogue needs that does not depend on the product."""
        steps = self.program.steps
        others = {name: step for name, step in steps.items() if name not in self.positions}
        return graph.needed(others, (each for name in self.in_epilogue for each in steps[name].names))


def pair_span(rope: Step, shape: Shape) -> int | str:
    return 2 if rope.attributes["pairs"] == "adjacent" else shape[-1]


@lru_cache(maxsize=256)
def program_of(spec: Spec) -> Program:
    return Program(spec)


@lru_cache(maxsize=1024)
def fuse(spec: Spec, reach: Reach) -> Fusion:
    return Fusion(program_of(spec), reach)
