"""Fences, hints, traps, and the functions that the driver provides: `printf` and `assert`."""

import re
from collections.abc import Iterator

import numpy as np

from vibegemm.sandbox.interpreter.decoding import Instruction, Run, Steps, decodes, elements
from vibegemm.sandbox.interpreter.errors import ThreadFault
from vibegemm.sandbox.interpreter.formats import TYPES, Array
from vibegemm.sandbox.interpreter.syntax import Variable
from vibegemm.sandbox.interpreter.threads import Lanes
from vibegemm.sandbox.interpreter.wave import PRINT_LIMIT, Wave

_CONVERSION = re.compile(r"%([-+ #0]*\d{0,3}(?:\.\d{0,3})?)(hh?|ll?|z)?([diuxXocspeEfFgG%])")
_LONGEST_TEXT = 4096


@decodes(
    "prefetch",
    "prefetchu",
    "cp.async.bulk.prefetch",
    "applypriority",
    "griddepcontrol",
    "nanosleep",
    "pmevent",
)
def _no_effect(instruction: Instruction) -> Steps:
    """There are no caches here, and launches never overlap."""
    instruction.modifiers.clear()
    return []


@decodes("fence", "membar")
def _fence(instruction: Instruction) -> Steps:
    """Memory is sequentially consistent here, so a fence matters only to the search for races."""
    reaches_other_blocks = instruction.take("gl", "gpu", "sys")
    instruction.modifiers.clear()
    return (lambda wave, lanes: wave.order.release(lanes.threads)) if reaches_other_blocks else []


@decodes("fence.proxy.async")
def _fence_proxy(instruction: Instruction) -> Steps:
    if instruction.take_space() == "global":
        return []
    return lambda wave, lanes: wave.clocks.fence_proxy(lanes.warps)


@decodes("createpolicy")
def _create_policy(instruction: Instruction) -> Run:
    instruction.modifiers.clear()
    write, policy = instruction.destination(instruction.operands[0]), np.zeros(1, np.uint64)
    return lambda wave, lanes: write(wave, lanes, policy)


@decodes("trap", "brkpt")
def _trap(instruction: Instruction) -> Run:
    def run(wave: Wave, lanes: Lanes) -> None:
        raise ThreadFault("trap", lanes.threads[0], "traps")

    return run


def _read(wave: Wave, space: str, address: int, thread: Array, kind: str) -> int | float:
    ((_, region, positions),) = wave.resolve(space, np.array([address]), thread, TYPES[kind].itemsize)
    value: int | float = region.peek(positions, TYPES[kind], 1).item()
    return value


def _text(wave: Wave, address: int, thread: Array) -> str:
    ((_, region, (position,)),) = wave.resolve("generic", np.array([address]), thread, 1)
    return (
        region.data[position : position + _LONGEST_TEXT]
        .tobytes()
        .partition(b"\0")[0]
        .decode(errors="replace")
    )


def _format(wave: Wave, thread: Array, template: int, arguments: int) -> str:
    def convert(found: re.Match[str]) -> str:
        nonlocal arguments
        flags, length, letter = found.groups()
        if letter == "%":
            return "%"
        width = 64 if letter in "speEfFgG" or length in ("l", "ll", "z") else 32
        kind = f"{'f' if letter in 'eEfFgG' else 's' if letter in 'di' else 'u'}{width}"
        arguments += -arguments % (width // 8)
        value = _read(wave, "generic", arguments, thread, kind)
        arguments += width // 8
        if letter in "sc":
            return f"%{flags}s" % (
                _text(wave, int(value), thread) if letter == "s" else chr(int(value) % 256)
            )
        return (f"%#{flags}x" if letter == "p" else f"%{flags}{letter}") % value

    return _CONVERSION.sub(convert, _text(wave, template, thread))


@decodes("call")
def _call_driver(instruction: Instruction) -> Run:
    instruction.ignore("uni")
    *_, name, given = instruction.operands
    if name not in ("vprintf", "__assertfail"):
        raise instruction.unsupported(
            f"of {next(each for each in instruction.operands if isinstance(each, str))}"
        )
    variables = (instruction.symbol(each) for each in elements(given))
    places = [instruction.frame.place(each) for each in variables if isinstance(each, Variable)]

    def arguments(wave: Wave, thread: Array) -> Iterator[int]:
        return (int(_read(wave, "local", place.address, thread, "s64")) for place in places[:2])

    def run(wave: Wave, lanes: Lanes) -> None:
        for thread in lanes.threads[:, None]:
            if name == "__assertfail":
                raise ThreadFault(
                    "trap", thread[0], f"fails `assert({_text(wave, next(arguments(wave, thread)), thread)})`"
                )
            if len(wave.device.printed) >= PRINT_LIMIT:
                return
            wave.device.printed += _format(wave, thread, *arguments(wave, thread))

    return run
