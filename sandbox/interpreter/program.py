"""A kernel decoded once: calls inlined, basic blocks in the order that reconverges, and liveness."""

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from vibegemm.sandbox.interpreter import instructions
from vibegemm.sandbox.interpreter.decoding import Gate, Instruction, Reader, Run, decode, elements
from vibegemm.sandbox.interpreter.symbols import Frame, Symbols
from vibegemm.sandbox.interpreter.syntax import Function, Label, Module, Statement, Variable, parse

_MOST_STEPS = 500_000
_EFFECT = re.compile(r"(?:ld|st)(?!.*\.(?:param|local|const))|cp\.|atom|red\.|bar|mbarrier|(?:w|wg)?mma")


@dataclass(slots=True)
class Step:
    run: Run
    guard: Reader | None
    instruction: Instruction
    writes: Sequence[int]
    dead: Sequence[tuple[int, int]] = ()
    """The slot and bit of each register that is not needed after it."""


@dataclass(eq=False)
class Block:
    """Steps that threads take together. They leave for `taken` where `condition` holds, else for `next`."""

    gate: Gate | None = None
    steps: list[Step] = field(default_factory=list)
    condition: Reader | None = None
    taken: "Block | None" = None
    next: "Block | None" = None
    first: Instruction | None = None
    outer_reads: list[int] = field(default_factory=list)
    """The registers that its condition reads."""
    position: int = 0
    live: int = 0
    """A bit for each register whose value on entry is needed."""

    @property
    def successors(self) -> list["Block"]:
        return [block for block in (self.taken, self.next) if block is not None]


@dataclass
class Program:
    kernel: Function
    symbols: Symbols
    blocks: list[Block]
    dynamic_shared_memory: int
    """Its address."""

    def effects(self) -> Iterator[tuple[Block, tuple[int, ...]]]:
        """The source lines of each access, barrier and multiplication, with its block.

        Plain arithmetic would say nothing of whether its line ran, since the compiler hoists it.
        """
        for block in self.blocks:
            for step in block.steps:
                statement = step.instruction.statement
                if statement.lines and _EFFECT.match(statement.opcode):
                    yield block, statement.lines


class _Builder:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.current = Block()
        self.blocks = [self.current]
        self._labelled: dict[Hashable, Block] = {}
        self._calling: list[Function] = []
        self._steps = 0

    def inline(self, function: Function, frame: Frame) -> None:
        self._calling.append(function)
        for item in function.body:
            if isinstance(item, Label):
                self.start(self.block_at((frame, item)))
            else:
                self._add(item, frame)
        self.start(self.block_at(frame))
        self._calling.pop()

    def block_at(self, label: Hashable) -> Block:
        """The block at a label of a frame, at a frame's end, or for `None` at the kernel's end."""
        return self._labelled.setdefault(label, Block())

    def start(self, block: Block) -> None:
        self.current.next, self.current = block, block
        self.blocks.append(block)

    def _add(self, statement: Statement, frame: Frame) -> None:
        name = statement.opcode.removesuffix(".uni")
        control = Instruction(statement, frame, name)
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise control.unsupported(f"after {_MOST_STEPS} other instructions")
        if name in ("bra", "ret", "exit"):
            label = (frame, control.symbol(statement.operands[0])) if name == "bra" else frame
            self._jump(control, statement.guard, self.block_at(None if name == "exit" else label))
            return
        callee = next((each for each in statement.operands if isinstance(each, str)), "")
        if name == "call" and callee in self.module.functions:
            after = self._skip_unless_guard(control)
            self._call(control, callee)
            self.start(after)
            return
        instruction, steps = decode(statement, frame)
        if any(isinstance(step, Gate) for step in steps) and statement.guard:
            after = self._skip_unless_guard(control)
            self._append(instruction, steps, None)
            self.start(after)
        else:
            self._append(
                instruction, steps, instruction.source(statement.guard, "pred") if statement.guard else None
            )

    def _append(self, instruction: Instruction, steps: Sequence[Run | Gate], guard: Reader | None) -> None:
        for step in steps:
            if isinstance(step, Gate):
                self.start(Block(gate=step))
            else:
                writes = instruction.writes if step is steps[-1] else ()
                self.current.steps.append(Step(step, guard, instruction, writes))
            self.current.first = self.current.first or instruction

    def _jump(self, control: Instruction, guard: str | None, target: Block) -> None:
        block = self.current
        block.first = block.first or control
        self.start(Block())
        if guard is None:
            block.next = target
        else:
            block.condition, block.taken, block.outer_reads = (
                control.source(guard, "pred"),
                target,
                control.reads,
            )

    def _skip_unless_guard(self, control: Instruction) -> Block:
        after = Block()
        if control.statement.guard:
            self._jump(control, f"!{control.statement.guard}", after)
        return after

    def _call(self, control: Instruction, name: str) -> None:
        function, position = self.module.functions[name], control.operands.index(name)
        if function in self._calling:
            raise control.unsupported("with recursion")
        given = [each for group in control.operands if group != name for each in elements(group)]
        declared = [*(function.results if position else ()), *function.parameters]
        frame = Frame(control.frame.symbols)
        for parameter, argument in zip(declared, map(control.symbol, given), strict=False):
            if not isinstance(argument, Variable) or len(declared) != len(given):
                raise control.unsupported("with arguments in registers")
            frame.places[parameter] = control.frame.place(argument)
        self.inline(function, frame)


def _ordered(blocks: list[Block]) -> list[Block]:
    """Reverse postorder, close to the text's. Running the earliest block first then rejoins threads early."""
    for position, block in enumerate(blocks):
        block.position = position
    finished: list[Block] = []
    seen, stack = {blocks[0]}, [blocks[0]]
    while stack:
        unseen = [block for block in stack[-1].successors if block not in seen]
        if unseen:
            stack.append(max(unseen, key=lambda block: block.position))
            seen.add(stack[-1])
        else:
            finished.append(stack.pop())
    finished.reverse()
    for position, block in enumerate(finished):
        block.position = position
    return finished


def _mask(slots: Iterable[int]) -> int:
    return sum(1 << slot for slot in set(slots))


def _find_liveness(blocks: list[Block]) -> None:
    def live_after(block: Block) -> int:
        live = _mask(block.outer_reads)
        for successor in block.successors:
            live |= successor.live
        return live

    effects = {
        block: [
            (0 if step.guard else _mask(step.writes), _mask(step.instruction.reads)) for step in block.steps
        ]
        for block in blocks
    }
    changed = True
    while changed:
        changed = False
        for block in reversed(blocks):
            live = live_after(block)
            for killed, read in reversed(effects[block]):
                live = live & ~killed | read
            if block.gate and block.first:
                live |= _mask(block.first.reads)
            changed |= live != block.live
            block.live = live
    for block in blocks:
        live = live_after(block)
        for step, (killed, read) in zip(reversed(block.steps), reversed(effects[block]), strict=True):
            step.dead = [(slot, 1 << slot) for slot in step.instruction.reads if not live >> slot & 1]
            live = live & ~killed | read


@lru_cache(maxsize=16)
def load_program(ptx: str, name: str) -> Program:
    """Decode a kernel. Raises `Unsupported` for any instruction in it that is lacking, reached or not."""
    module = parse(ptx)
    kernel = module.functions[name]
    symbols, builder = Symbols(module, kernel), _Builder(module)
    builder.inline(kernel, Frame(symbols))
    builder.start(builder.block_at(None))
    blocks = _ordered(builder.blocks)
    steps = [step for block in blocks for step in block.steps]
    watch = instructions.wgmma.AccumulatorWatch([step.instruction for step in steps])
    for step in steps:
        step.run = watch.wrap(step.instruction, step.run)
    _find_liveness(blocks)
    return Program(kernel, symbols, blocks, symbols.place_dynamic_shared_memory())
