"""What a decoder works with: one statement's modifiers, and closures that read and write its operands."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from vibegemm.sandbox.interpreter.errors import Unsupported
from vibegemm.sandbox.interpreter.formats import FLOATS, TYPES, UNSIGNED, Array, Type, bits
from vibegemm.sandbox.interpreter.memory import SHARED_WINDOW, base_of
from vibegemm.sandbox.interpreter.symbols import Frame, literal
from vibegemm.sandbox.interpreter.syntax import Address, Operand, Register, Statement, Variable
from vibegemm.sandbox.interpreter.threads import SPECIAL_REGISTERS, Lanes
from vibegemm.sandbox.interpreter.wave import Wave

type Reader = Callable[[Wave], Array]
type Writer = Callable[[Wave, Lanes, Array], None]
type Run = Callable[[Wave, Lanes], None]

SCOPES = ("cta", "cluster", "gpu", "sys")
ORDERINGS = ("relaxed", "acquire", "release", "acq_rel")
_SPACES = ("global", "const", "local", "param", "param::entry", "param::func")
_SHARED_SPACES = ("shared", "shared::cta", "shared::cluster")
_TIMERS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")


@dataclass(frozen=True)
class Gate:
    """A place where threads may have to wait."""

    passes: Callable[[Wave, Lanes], Lanes | None]
    explain: Callable[[Wave, Lanes], str]
    """What the first of the threads is waiting for."""


class Instruction:
    """A statement being decoded. A modifier that no decoder takes makes it unsupported."""

    def __init__(self, statement: Statement, frame: Frame, name: str) -> None:
        self.statement = statement
        self.frame = frame
        self.needs = frame.symbols.needs
        self.name = name
        self.modifiers = statement.opcode[len(name) :].split(".")[1:]
        self.operands = statement.operands
        self.reads: list[int] = []
        self.writes: list[int] = []
        self.polls = False
        """Whether a loop around it could be waiting for another thread."""

    def unsupported(self, detail: str = "") -> Unsupported:
        return Unsupported(
            f"{self.statement.opcode} {detail}".strip(), next(iter(self.statement.lines), None)
        )

    def take(self, *options: str) -> str | None:
        """The first modifier that is among the options."""
        found = next((modifier for modifier in self.modifiers if modifier in options), None)
        if found is not None:
            self.modifiers.remove(found)
        return found

    def require(self, options: Iterable[str]) -> str:
        found = self.take(*options)
        if found is None:
            raise self.unsupported()
        return found

    def ignore(self, *options: str) -> None:
        """Drop modifiers that change nothing here, and with them all cache hints."""
        self.modifiers = [
            each for each in self.modifiers if each not in options and each[:4] not in ("L1::", "L2::")
        ]

    def take_space(self) -> str:
        found = self.take(*_SPACES, *_SHARED_SPACES)
        return found.partition(":")[0] if found else "generic"

    def take_shape(self) -> dict[str, int]:
        """A modifier such as `m16n8k16`."""
        shape = self.require(each for each in self.modifiers if re.fullmatch(r"m\d+n\d+(k\d+)?", each))
        return {axis: int(size) for axis, size in re.findall(r"(\D)(\d+)", shape)}

    def constant(self, operand: Operand) -> int:
        return int(self._literal(operand, TYPES["s64"])[0])

    def symbol(self, operand: Operand) -> object:
        return self.statement.scope[operand] if isinstance(operand, str) else None

    def source(self, operand: Operand, kind: str | Type) -> Reader:
        """A register, literal, special register or variable's address, as values of this type."""
        dtype = TYPES[kind] if isinstance(kind, str) else kind
        symbol = self.symbol(operand)
        if isinstance(symbol, Register):
            return self._register(symbol, dtype)
        if isinstance(operand, tuple) and len(operand) == 1:
            return self.source(operand[0], dtype)
        text = str(operand)
        if text.startswith("!"):
            positive = self.source(text[1:], dtype)
            return lambda wave: ~positive(wave)
        if text.partition(".")[0] in SPECIAL_REGISTERS:
            return lambda wave: wave.geometry.special(text).astype(dtype, copy=False)
        if text in _TIMERS:
            return lambda wave: np.array([1000 * wave.clocks.tick()]).astype(dtype)
        name, _, offset = text.partition("+")
        if isinstance(variable := self.symbol(name), Variable):
            place, extra = self.frame.place(variable), self.constant(offset or "0")
            return lambda wave: np.array([place.address + extra]).astype(dtype)
        value = self._literal(operand, dtype)
        return lambda wave: value

    def sources(self, operand: Operand, kind: str | Type) -> list[Reader]:
        return [self.source(each, kind) for each in elements(operand)]

    def destination(self, operand: Operand) -> Writer:
        if operand == "_":
            return lambda wave, lanes, values: None
        register = self.symbol(operand)
        if not isinstance(register, Register):
            raise self.unsupported(f"into {operand}")
        slot, size = self.frame.slot(register), register.type.itemsize
        bit = 1 << slot
        self.writes.append(slot)

        def write(wave: Wave, lanes: Lanes, values: Array) -> None:
            if values.itemsize != size:
                values = (values if values.dtype.kind == "i" else bits(values)).astype(UNSIGNED[size])
            if wave.kept & bit:
                values = np.where(lanes.mask, values, wave.registers[slot].view(values.dtype))
            wave.registers[slot] = values

        return write

    def destinations(self, operand: Operand) -> list[Writer]:
        """Those of `{a, b}` or of `a|b`."""
        return [self.destination(each) for each in elements(operand)]

    def address(self, operand: Operand) -> Reader:
        """The value of `[base+offset]`, as int64."""
        if not isinstance(operand, Address):
            raise self.unsupported(f"with the address {operand}")
        register, offset = self.symbol(operand.base), self.constant(operand.offset)
        if isinstance(register, Register) and register.type.itemsize == 4:
            short, wrapped = self.source(operand.base, "s32"), np.array([offset]).astype(np.int32)
            return lambda wave: (short(wave) + wrapped).astype(np.int64)
        base = self.source(operand.base, "s64")
        return (lambda wave: base(wave) + offset) if offset else base

    def shared_address(self, operand: Operand, space: str) -> Reader:
        """An address that must be in shared memory, though it may be given as a generic one."""
        address = self.address(operand)
        return address if space == "shared" else lambda wave: address(wave) - base_of(SHARED_WINDOW)

    def compute(self, function: Callable[..., Array], *kinds: str | Type) -> Run:
        """The usual form: the first operand becomes a function of the others, which have these types."""
        if len(kinds) != len(self.operands) - 1:
            raise self.unsupported(f"with {len(self.operands)} operands")
        readers = [self.source(operand, kind) for operand, kind in zip(self.operands[1:], kinds, strict=True)]
        write = self.destination(self.operands[0])
        match readers:
            case [first]:
                return lambda wave, lanes: write(wave, lanes, function(first(wave)))
            case [first, second]:
                return lambda wave, lanes: write(wave, lanes, function(first(wave), second(wave)))
        return lambda wave, lanes: write(wave, lanes, function(*[read(wave) for read in readers]))

    def _register(self, register: Register, dtype: Type) -> Reader:
        slot = self.frame.slot(register)
        self.reads.append(slot)
        if register.type.itemsize != dtype.itemsize:
            low = UNSIGNED[dtype.itemsize]
            return lambda wave: bits(wave.registers[slot]).astype(low).view(dtype)
        return lambda wave: values if (values := wave.registers[slot]).dtype is dtype else values.view(dtype)

    def _literal(self, operand: Operand, dtype: Type) -> Array:
        try:
            return literal(str(operand), dtype)
        except ValueError:
            raise self.unsupported(f"with the operand {operand}") from None


def elements(operand: Operand) -> Sequence[Operand]:
    return (
        operand
        if isinstance(operand, tuple)
        else operand.split("|")
        if isinstance(operand, str)
        else [operand]
    )


Steps = Run | Sequence[Run | Gate]
type Decoder = Callable[[Instruction], Steps]
_DECODERS: dict[tuple[str, bool | None], Decoder] = {}


def decodes(*names: str, floating: bool | None = None) -> Callable[[Decoder], Decoder]:
    """Enter a decoder in the table: for all types, or only for those that are floating-point or not."""

    def enter(decoder: Decoder) -> Decoder:
        for name in names:
            _DECODERS[name, floating] = decoder
        return decoder

    return enter


def decode(statement: Statement, frame: Frame) -> tuple[Instruction, Sequence[Run | Gate]]:
    """Use the decoder whose name is the longest start of the opcode."""
    words = statement.opcode.split(".")
    floating = any(word.removesuffix("x2") in FLOATS for word in words)
    names = (".".join(words[:count]) for count in range(len(words), 0, -1))
    key = next((key for name in names for key in ((name, floating), (name, None)) if key in _DECODERS), None)
    instruction = Instruction(statement, frame, key[0] if key else "")
    if key is None:
        raise instruction.unsupported()
    steps = _DECODERS[key](instruction)
    if instruction.modifiers:
        raise instruction.unsupported()
    return instruction, [steps] if callable(steps) else steps
