"""Where a kernel's registers and variables are, and the values of literals."""

import re
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from vibegemm.sandbox.interpreter.formats import UNSIGNED, Array, Type
from vibegemm.sandbox.interpreter.memory import FIRST_VARIABLE_WINDOW, PARAMETER_WINDOW, base_of
from vibegemm.sandbox.interpreter.shared import CHUNK
from vibegemm.sandbox.interpreter.syntax import Function, Module, Register, Variable, integer
from vibegemm.sandbox.occupancy import RESERVED_SHARED_BYTES


@lru_cache(maxsize=4096)
def literal(text: str, dtype: Type) -> Array:
    """One value. Raises `ValueError` for text that is not a number."""
    if re.fullmatch(r"0[fFdD][0-9a-fA-F]+", text):
        size = (len(text) - 2) // 2
        value: Array = np.array([int(text[2:], 16)], UNSIGNED[size])
        return value.view(dtype) if size == dtype.itemsize else value.view(f"f{size}").astype(dtype)
    if dtype.kind == "f" or "." in text:
        return np.array([float(text)], f"f{dtype.itemsize}").view(dtype)
    value = np.array([integer(text) % 2**64], np.uint64)
    return value != 0 if dtype.kind == "b" else value.astype(UNSIGNED[dtype.itemsize]).view(dtype)


@dataclass
class Needs:
    """What the decoders have found that a kernel needs of its waves."""

    granule: int = CHUNK
    """The size of its smallest write to shared memory."""
    global_granule: int = CHUNK
    """Likewise, to global memory."""
    mbarriers: bool = False
    warpgroups: bool = False
    polls: bool = False
    """Whether its blocks could wait on one another through global memory."""


@dataclass
class Place:
    space: str
    address: int


def device_variables(module: Module) -> dict[int, Variable]:
    """The `__device__` and `__constant__` variables, by window."""
    found = (variable for variable in module.variables if variable.space in ("global", "const"))
    return dict(enumerate(found, FIRST_VARIABLE_WINDOW))


class Symbols:
    """Gives out registers and memory, as the statements of one kernel first name them."""

    def __init__(self, module: Module, kernel: Function) -> None:
        self.needs = Needs()
        self.registers: list[Type] = []
        self.sizes = {"param": 0, "local": 0, "shared": RESERVED_SHARED_BYTES}
        self.places = {
            each: Place("global", base_of(window)) for window, each in device_variables(module).items()
        }
        self.parameter_offsets = [
            self.allocate("param", parameter).address for parameter in kernel.parameters
        ]
        for parameter, offset in zip(kernel.parameters, self.parameter_offsets, strict=True):
            self.places[parameter] = Place("param", base_of(PARAMETER_WINDOW) + offset)
        self._dynamic = Place("shared", 0)
        self._dynamic_alignment = CHUNK

    def allocate(self, space: str, variable: Variable) -> Place:
        if space == "shared" and not variable.size:
            self._dynamic_alignment = max(self._dynamic_alignment, variable.alignment)
            return self._dynamic
        address = self.sizes[space] + -self.sizes[space] % variable.alignment
        self.sizes[space] = address + variable.size
        return Place(space, address)

    def place_dynamic_shared_memory(self) -> int:
        """It follows the static variables, so its address is known only when all are."""
        self._dynamic.address = self.sizes["shared"] + -self.sizes["shared"] % self._dynamic_alignment
        return self._dynamic.address

    def shared_names(self) -> dict[int, str]:
        """The shared variables by address, as the source names them."""
        return {
            place.address: _demangled(variable.name)
            for variable, place in self.places.items()
            if place.space == "shared"
        }


def _demangled(name: str) -> str:
    """A function's own variable ends its mangled name: `_ZZ4gemmE4full`, or `_ZZ4gemmE4full_0`."""
    for found in re.finditer(r"E(\d+)(?=(\w+))", name):
        length, rest = int(found[1]), found[2]
        if re.fullmatch(rf"\w{{{min(length, 999)}}}(_+\d+_?)?", rest):
            return rest[:length]
    return name


@dataclass(eq=False)
class Frame:
    """One call of a function. Calls are inlined, so each has registers and local memory of its own."""

    symbols: Symbols
    places: dict[Variable, Place] = field(default_factory=dict)
    slots: dict[Register, int] = field(default_factory=dict)

    def slot(self, register: Register) -> int:
        if register not in self.slots:
            self.slots[register] = len(self.symbols.registers)
            self.symbols.registers.append(register.type)
        return self.slots[register]

    def place(self, variable: Variable) -> Place:
        """The arguments and results of calls live in local memory."""
        is_common = variable.space == "shared" or variable in self.symbols.places
        places = self.symbols.places if is_common else self.places
        if variable not in places:
            places[variable] = self.symbols.allocate("shared" if is_common else "local", variable)
        return places[variable]
