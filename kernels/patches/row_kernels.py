"""The kernels before and after the GEMM. Each writes one value a row at a time, reducing rows as it needs."""

from dataclasses import dataclass

from vibegemm.kernels.family.product import factor
from vibegemm.kernels.patches import indices
from vibegemm.kernels.patches.fusion import Fusion
from vibegemm.kernels.patches.indices import COLUMN, ROW, Position
from vibegemm.kernels.patches.memory import Buffer
from vibegemm.kernels.patches.program import Program
from vibegemm.kernels.patches.statements import Emitter, Reduction
from vibegemm.kernels.specs import sizes


@dataclass
class Pipeline:
    """What is in global memory so far, and the kernels that put it there, in order."""

    program: Program
    stored: dict[str, Buffer]
    kernels: list["RowKernel"]

    def write(self, name: str, target: Buffer) -> None:
        # Making the kernel may add those that it depends on.
        kernel = RowKernel(self, name, target)
        self.kernels.append(kernel)

    def keep(self, name: str) -> None:
        """Have a value computed into a workspace, from which later kernels read it."""
        if name not in self.stored:
            target = Buffer.workspace(name, self.program.shape(name))
            self.write(name, target)
            self.stored[name] = target


class RowKernel(Emitter):
    def __init__(self, pipeline: Pipeline, name: str, target: Buffer) -> None:
        super().__init__(pipeline.program)
        self._pipeline = pipeline
        self.value, self.target = name, target
        self.name = f"write_{target.name}"
        self.reductions: dict[tuple[str, Position], Reduction] = {}
        shape = self.program.shape(name)
        # The threads of a row share one reduction, so each element of a reduced value is a row.
        is_reduced = not shape or self.program.steps[name].operation.kind == "reduction"
        self.rows, self.width = (
            (sizes.product(shape), 1) if is_reduced else (sizes.product(shape[:-1]), shape[-1])
        )
        self.lengths = [self.width]
        position = indices.reshape((ROW, COLUMN), (self.rows, self.width), shape)
        self.result = self.function(name, position)
        self.address = self.signature.address(target, target.locate(position, shape), written=True)
        self.row_count, self.length = self.signature.size(self.rows), self.signature.size(self.width)

    @property
    def lanes(self) -> str:
        """The threads of a row, as a header expression: about eight elements each."""
        lengths = ", ".join(dict.fromkeys(map(str, self.lengths)))
        return f"min(1024, cdiv(max(1, {lengths}), 256) * 32)"

    @property
    def grid(self) -> str:
        return f"cdiv({factor(self.rows)}, cdiv(256, {self.lanes}))"

    @property
    def bytes(self) -> str:
        """What it moves, roughly, as a header expression."""
        return f"{factor(self.rows)} * ({' + '.join(map(factor, self.lengths))}) * 6"

    def given(self, name: str, position: Position) -> str | None:
        step = self.program.steps.get(name)
        is_reduction = step is not None and step.operation.kind == "reduction"
        if is_reduction and "n" in indices.reads(position):
            self._pipeline.keep(name)
        if buffer := self._pipeline.stored.get(name):
            stored = buffer.locate(position, self.program.shape(name))
            return f"float(*({self.signature.address(buffer, stored)}))"
        if step is None or not is_reduction:
            return None
        if (name, position) not in self.reductions:
            shape = self.program.shape(step.names[0])
            axis = step.attributes["axis"] % len(shape)
            along = (*position[:axis], COLUMN, *position[axis + step.attributes["keepdim"] :])
            term, length = self.function(step.names[0], along), self.signature.size(shape[axis])
            self.reductions[name, position] = Reduction(self.signature.fresh("row", name), term, step, length)
            self.lengths.append(shape[axis])
        return self.reductions[name, position].name


class Surroundings:
    """The kernels and workspaces that a fusion leaves around the GEMM."""

    def __init__(self, fusion: Fusion) -> None:
        program, spec = fusion.program, fusion.program.spec
        inputs = {name: Buffer.of_tensor(spec, name) for name in spec.inputs}
        before = Pipeline(program, inputs, [])
        for name in fusion.computed_operands:
            before.write(name, operand_buffer(program, name))
        for step in fusion.side_steps:
            if step.operation.kind == "reduction":
                before.keep(step.output)
        self.before, self.readable = before.kernels, before.stored
        """`readable` is what the epilogue can load."""
        handed_on = {name: Buffer.workspace(name, program.shape(name)) for name in fusion.handed_on}
        after = Pipeline(program, before.stored | handed_on, [])
        self.exports: list[tuple[str, Buffer]] = []
        """What the epilogue stores, and where."""
        for name in spec.outputs:
            if name in fusion.positions:
                self.exports.append((name, Buffer.of_tensor(spec, name)))
            else:
                after.write(name, Buffer.of_tensor(spec, name))
        self.exports += handed_on.items()
        self.after = after.kernels
        self.kernels = [*self.before, *self.after]
        written = [*(kernel.target for kernel in self.kernels), *handed_on.values()]
        self.workspaces = [buffer for buffer in written if buffer.is_workspace]


def operand_buffer(program: Program, name: str) -> Buffer:
    """Where a computed operand waits for the GEMM, with rows that suit every way of loading them."""
    return Buffer.workspace(f"{name}_operand", program.shape(name), program.dtype, row_multiple=64)
