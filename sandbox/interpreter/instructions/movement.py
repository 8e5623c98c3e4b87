"""Moves between registers, and addresses between state spaces."""

import numpy as np

from vibegemm.sandbox.interpreter.decoding import Instruction, Run, decodes, elements
from vibegemm.sandbox.interpreter.formats import TYPES, UNSIGNED, Array, pack, split
from vibegemm.sandbox.interpreter.memory import LOCAL_WINDOW, SHARED_WINDOW, WINDOW_BITS, base_of
from vibegemm.sandbox.interpreter.shared import RANK_SHIFT
from vibegemm.sandbox.interpreter.threads import Lanes
from vibegemm.sandbox.interpreter.wave import Wave

_BASES = {"shared": base_of(SHARED_WINDOW), "local": base_of(LOCAL_WINDOW)}
_RANK_FIELD = 0xFF << RANK_SHIFT


@decodes("mov")
def _move(instruction: Instruction) -> Run:
    dtype = TYPES[instruction.require(TYPES)]
    targets, origins = map(elements, instruction.operands)
    if len(origins) > 1:
        parts = instruction.sources(instruction.operands[1], UNSIGNED[dtype.itemsize // len(origins)])
        write = instruction.destination(targets[0])
        return lambda wave, lanes: write(wave, lanes, pack(*(read(wave) for read in parts)))
    whole, writers = instruction.source(origins[0], dtype), instruction.destinations(instruction.operands[0])
    if len(targets) == 1:
        return lambda wave, lanes: writers[0](wave, lanes, whole(wave))

    def unpack(wave: Wave, lanes: Lanes) -> None:
        parts = split(whole(wave), UNSIGNED[dtype.itemsize // len(targets)])
        for write, part in zip(writers, parts.T, strict=True):
            write(wave, lanes, part)

    return unpack


@decodes("cvta", "cvta.to")
def _convert_address(instruction: Instruction) -> Run:
    base = _BASES.get(instruction.take_space(), 0) * (-1 if instruction.name == "cvta.to" else 1)
    instruction.require(["u64"])
    return instruction.compute(lambda address: address + base if base else address, "s64")


@decodes("isspacep")
def _is_in_space(instruction: Instruction) -> Run:
    space = instruction.require(["global", "local", "shared", "shared::cluster"]).partition(":")[0]

    def test(address: Array) -> Array:
        window = address >> WINDOW_BITS
        inside: Array = window > LOCAL_WINDOW if space == "global" else window == _BASES[space] >> WINDOW_BITS
        return inside

    return instruction.compute(test, "u64")


@decodes("mapa")
def _map_address(instruction: Instruction) -> Run:
    def in_rank(address: Array, rank: Array) -> Array:
        mapped: Array = address ^ address & _RANK_FIELD | (rank + 1 << RANK_SHIFT).astype(address.dtype)
        return mapped

    instruction.take_space()
    return instruction.compute(in_rank, instruction.require(["u32", "u64"]), "u32")


@decodes("getctarank")
def _rank_of_address(instruction: Instruction) -> Run:
    instruction.take_space()
    address = instruction.source(instruction.operands[1], instruction.require(["u32", "u64"]))
    write = instruction.destination(instruction.operands[0])

    def run(wave: Wave, lanes: Lanes) -> None:
        field = address(wave).astype(np.uint32) >> RANK_SHIFT
        write(wave, lanes, np.where(field, field - 1, wave.geometry.special("%cluster_ctarank")))

    return run
