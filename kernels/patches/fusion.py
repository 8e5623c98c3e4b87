"""Which of a spec's operations a GEMM kernel takes on, and which are left to kernels before and after it."""

from dataclasses import dataclass
from functools import cached_property

from vibegemm.kernels.patches import indices
from vibegemm.kernels.patches.indices import COLUMN, Position
from vibegemm.kernels.patches.program import Program
from vibegemm.kernels.specs import Step, graph
from vibegemm.kernels.specs.sizes import Shape, same_shape, squeeze


@dataclass(frozen=True)
class Reach:
    """What a configuration can do beyond work on single elements."""

    rows: bool = False
    """Whether it can reduce a whole row."""
    pair_spans: frozenset[int] = frozenset()
    """The widths within which a thread holds both elements of a RoPE pair: 2 for adjacent ones.

    Any but 2 lies within four lanes, which can therefore reduce it."""
    windows: bool = False
    """Whether the mainloop can read some of a tensor's rows in place."""
    folded: int = 0
    """A span that is wider than the tile, which then takes half its columns from each half of the span."""
    fold_width: int = 0
    """That tile's."""


class Fusion:
    """Follows the product through the graph, while each element stays with the thread that summed it."""

    def __init__(self, program: Program, reach: Reach) -> None:
        self.program, self.reach = program, reach
        self.computed_operands = [
            name
            for name in program.operands
            if name in program.steps and not (reach.windows and program.is_window(name))
        ]
        self.positions: dict[str, Position] = {}
        """The values that the epilogue computes from the sums, and where its element (m, n) lies in each."""
        self.deferred: dict[str, str] = {}
        """The values that follow the product and are left to a later kernel, each with the reason."""
        self.spans: dict[str, int] = {}
        """The values with one element for each span of the product's columns, such as a head's norm."""
        for name, step in program.steps.items():
            if name in program.sums:
                self.positions[name] = indices.reshape(*program.origin, program.shape(name))
            elif earlier := [each for each in step.names if each in self.deferred]:
                self.deferred[name] = self.deferred[earlier[0]]
            elif any(each in self.positions for each in step.names):
                found = self._follow(step)
                if isinstance(found, str):
                    self.deferred[name] = found
                else:
                    self.positions[name] = found
                    if (span := self._span(step)) > 1:
                        self.spans[name] = span

    def _span(self, step: Step) -> int:
        """How many of the product's columns share an element of a step's result. 1 too if all do."""
        if "n" not in indices.reads(self.positions[step.output]):
            return 1
        if step.operation.kind == "reduction":
            return int(self.program.shape(step.names[0])[step.attributes["axis"]])
        held = (name for name in step.names if "n" in indices.reads(self.positions.get(name, ())))
        return min(self.spans.get(name, 1) for name in held)

    def _follow(self, step: Step) -> Position | str:
        """The position in a step's result, or why the epilogue cannot compute it."""
        program, reach, given = self.program, self.reach, step.attributes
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
                if not position[axis].counts("n"):
                    return f"{step.operation.name} does not run along the product's rows"
                if position[axis] != COLUMN:
                    if reach.folded or program.shape(first)[axis] not in reach.pair_spans - {2}:
                        return f"the columns that {step.operation.name} joins are not whole within one warp"
                elif not reach.rows:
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
        whole = indices.reads(position) == indices.reads(self.positions[self.program.sums[0]])
        return (
            whole
            and name not in self.spans
            and position == indices.reshape(*self.program.origin, self.program.shape(name))
        )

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
            name
            for name in self.positions
            if self.program.steps[name].operation.kind == "reduction" and name not in self.spans
        )

    @cached_property
    def kept(self) -> frozenset[str]:
        """For each reduction, the last value before it that is all that later work needs of the sums."""
        steps, found = self.program.steps, set()
        stored = [*self.handed_on, *(name for name in self.program.spec.outputs if name in self.positions)]
        for index, reduction in enumerate(self.row_reductions):
            earlier = self.program.upstream(reduction)
            for name in reversed(self.in_epilogue):
                known = {name, *self.row_reductions[: index + 1]}
                rest = graph.needed(
                    {each: steps[each] for each in self.positions if each not in known}, stored
                )
                is_enough = all(step.output not in self.program.sums for step in rest)
                is_whole = "n" in indices.reads(self.positions[name]) and name not in self.spans
                if name in earlier and is_enough and is_whole:
                    found.add(name)
                    break
        return frozenset(found)

    @cached_property
    def side_steps(self) -> tuple[Step, ...]:
        """What the epilogue needs that does not depend on the product."""
        steps = self.program.steps
        others = {name: step for name, step in steps.items() if name not in self.positions}
        return graph.needed(others, (each for name in self.in_epilogue for each in steps[name].names))


def pair_span(rope: Step, shape: Shape) -> int | str:
    return 2 if rope.attributes["pairs"] == "adjacent" else shape[-1]
