"""Bulk copies and TMA.

Shared memory is read or written at once, and the clocks keep every thread from it until the copy has been
waited for. A store reaches global memory only when its group is waited for in full, or the wave ends.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from vibegemm.kernels.candidate.plan import TensorMap
from vibegemm.kernels.runtime.arguments import TENSOR_MAP_BYTES
from vibegemm.sandbox.interpreter.clocks import Engine
from vibegemm.sandbox.interpreter.decoding import SCOPES, Instruction, Run, decodes
from vibegemm.sandbox.interpreter.errors import ThreadFault, Unsupported
from vibegemm.sandbox.interpreter.formats import TYPES, UNSIGNED, Array, Type
from vibegemm.sandbox.interpreter.instructions.access import VECTORS, gather, note_write
from vibegemm.sandbox.interpreter.instructions.atomics import Update, take_update
from vibegemm.sandbox.interpreter.instructions.cp_async import pending_groups
from vibegemm.sandbox.interpreter.instructions.mbarrier import Mbarriers, locator
from vibegemm.sandbox.interpreter.memory import Region
from vibegemm.sandbox.interpreter.shared import CHUNK, swizzle
from vibegemm.sandbox.interpreter.syntax import Address, Operand
from vibegemm.sandbox.interpreter.threads import WARP, Lanes
from vibegemm.sandbox.interpreter.wave import Device, Wave

_MAP_MARK = 0x50414D524F534E54
_MAP_ALIGNMENT = 64
_BOX_ALIGNMENT = 128
_RANKS = ("1d", "2d", "3d", "4d", "5d")


def encode_tensor_map(device: Device, tensor_map: TensorMap, region: Region) -> bytes:
    """Bytes that stand for a tensor map, wherever a kernel copies them."""
    device.tensor_maps.append((tensor_map, region))
    return (
        np.array([_MAP_MARK, len(device.tensor_maps) - 1], np.uint64).tobytes().ljust(TENSOR_MAP_BYTES, b"\0")
    )


@dataclass
class _Box:
    """The far end of one copy."""

    shape: tuple[int, ...]
    """Outermost first, with the last in bytes."""
    inside: tuple[slice, ...]
    """The part of it that is within bounds."""
    memory: Array
    """The bytes of that part."""
    swizzle: int = 0
    alignment: int = CHUNK
    dtype: Type | None = None
    is_before_start: bool = False

    def chunks(self, wave: Wave, address: int, thread: Array) -> Array:
        """Where its 16-byte chunks are in shared memory."""
        # A row that is shorter than the swizzle still takes up the whole span.
        row, pitch = self.shape[-1], max(self.shape[-1], self.swizzle)
        offsets = (np.arange(prod(self.shape[:-1]))[:, None] * pitch + np.arange(0, row, CHUNK)).ravel()
        start = wave.shared.locate(np.array([address]), thread, prod(self.shape[:-1]) * pitch, self.alignment)
        return swizzle(start + offsets, self.swizzle or CHUNK)


_Boxes = Callable[[Wave, Lanes], Iterator[_Box]]


def _tensor_box(tensor_map: TensorMap, region: Region, corner: list[int], thread: int) -> _Box:
    size = tensor_map.dtype.size
    if len(corner) != len(tensor_map.box):
        raise ThreadFault(
            "trap", thread, f"gives {len(corner)} coordinates for a map of {len(tensor_map.box)} dimensions"
        )
    if corner[0] * size % CHUNK:
        deed = f"starts a box at element {corner[0]} of a row, which is not a multiple of {CHUNK} bytes"
        raise ThreadFault("misaligned", thread, deed)
    starts, sides, extents = (
        (*values[:0:-1], values[0] * size) for values in (corner, tensor_map.box, tensor_map.shape)
    )
    tensor: Array = np.ndarray(
        extents, np.uint8, region.data, tensor_map.offset, (*tensor_map.strides[::-1], 1)
    )
    memory = tensor[
        tuple(slice(max(start, 0), max(start + side, 0)) for start, side in zip(starts, sides, strict=True))
    ]
    inside = tuple(
        slice(max(-start, 0), max(-start, 0) + side) for start, side in zip(starts, memory.shape, strict=True)
    )
    return _Box(
        sides, inside, memory, tensor_map.swizzle, _BOX_ALIGNMENT, tensor_map.dtype.numpy, min(corner) < 0
    )


def _tensor_boxes(instruction: Instruction, operand: Operand) -> _Boxes:
    instruction.ignore("tile", *_RANKS)
    address = instruction.address(operand)
    coordinates = instruction.sources(operand.coordinates if isinstance(operand, Address) else (), "s32")

    def boxes(wave: Wave, lanes: Lanes) -> Iterator[_Box]:
        threads, words = lanes.threads, np.empty((len(lanes.threads), 2), np.uint64)
        addresses = lanes.pick(address(wave))
        for chosen, region, positions in wave.resolve(
            "generic", addresses, threads, TENSOR_MAP_BYTES, _MAP_ALIGNMENT
        ):
            is_global = region in wave.device.windows.values()
            words[chosen] = region.peek(positions, UNSIGNED[8], 2) if is_global else 0
        corners = gather(wave, lanes, coordinates).view(np.int32).tolist()
        for thread, (mark, index), corner in zip(threads.tolist(), words.tolist(), corners, strict=True):
            if mark != _MAP_MARK or index >= len(wave.device.tensor_maps):
                deed = (
                    "names no tensor map. Pass it as a const __grid_constant__ parameter, and never by value"
                )
                raise ThreadFault("trap", thread, deed)
            yield _tensor_box(*wave.device.tensor_maps[index], corner, thread)

    return boxes


def _linear_boxes(instruction: Instruction, operand: Operand, space: str) -> _Boxes:
    address, amount = instruction.address(operand), instruction.source(instruction.operands[2], "u32")

    def boxes(wave: Wave, lanes: Lanes) -> Iterator[_Box]:
        starts, sizes = lanes.pick(address(wave))[:, None], lanes.pick(amount(wave)).tolist()
        for thread, start, size in zip(lanes.threads[:, None], starts, sizes, strict=True):
            if size % CHUNK or not size:
                raise ThreadFault(
                    "misaligned", thread[0], f"copies {size} bytes, which is no positive multiple of {CHUNK}"
                )
            ((_, region, (position,)),) = wave.resolve(space, start, thread, size, CHUNK)
            if space == "shared":
                access = wave.shared.access(position + np.arange(0, size, CHUNK), thread, CHUNK)
                wave.shared.read(access, by_async_proxy=True)
            yield _Box((size,), (slice(None),), region.data[position : position + size])

    return boxes


def _deliver(wave: Wave, thread: Array, positions: Array, values: Array, barrier_position: int) -> None:
    """Write rows of values to shared memory, as a copy that completes on an mbarrier."""
    barrier = wave.state(Mbarriers).find(barrier_position, thread, thread // WARP)
    if barrier.block != positions[0] // wave.shared.stride:
        raise ThreadFault("trap", thread[0], "copies to one block, and names an mbarrier in another")
    access = wave.shared.access(positions, thread, values[0].nbytes)
    access.agents = np.array([barrier.agent])
    wave.shared.write(access)
    wave.shared.poke(positions, values)
    wave.shared.visit(barrier.position, barrier.agent)
    barrier.in_flight.append((values.nbytes, wave.clocks.now))
    wave.device.progress += 1


def _load(instruction: Instruction, boxes: _Boxes, rest: tuple[Operand, ...]) -> Run:
    instruction.require(["mbarrier::complete_tx::bytes"])
    target, locate = instruction.address(instruction.operands[0]), locator(instruction, rest[0], "shared")
    receivers = instruction.source(rest[1], "u16") if instruction.take("multicast::cluster") else None

    def run(wave: Wave, lanes: Lanes) -> None:
        size, stride = wave.geometry.cluster_size, wave.shared.stride
        addresses, barriers = lanes.pick(target(wave)).tolist(), locate(wave, lanes).tolist()
        masks = lanes.pick(receivers(wave)).tolist() if receivers else None
        for index, box in enumerate(boxes(wave, lanes)):
            thread = lanes.threads[index : index + 1]
            values = np.zeros(box.shape, np.uint8)
            values[box.inside] = box.memory
            positions, shifts = box.chunks(wave, addresses[index], thread), [0]
            if masks:
                if not 0 < masks[index] < 1 << size:
                    raise ThreadFault(
                        "trap", thread[0], f"multicasts to {masks[index]:#b} in a cluster of {size}"
                    )
                own = int(positions[0]) // stride % size
                shifts = [(rank - own) * stride for rank in range(size) if masks[index] >> rank & 1]
            for shift in shifts:
                _deliver(wave, thread, positions + shift, values.reshape(-1, CHUNK), barriers[index] + shift)

    return run


@dataclass
class _Store:
    thread: int
    time: int
    memory: Array
    values: Array
    update: Update | None

    def complete(self) -> None:
        self.memory[...] = self.update(self.memory, self.values) if self.update else self.values


class _Stores:
    """Those that have not yet reached global memory."""

    def __init__(self, wave: Wave) -> None:
        self.pending: list[_Store] = []
        wave.at_end.append(lambda: self.complete(np.full(wave.geometry.width, wave.clocks.now)))

    def complete(self, done: Array) -> None:
        for store in self.pending:
            if store.time <= done[store.thread]:
                store.complete()
        self.pending = [store for store in self.pending if store.time > done[store.thread]]


def _store(instruction: Instruction, boxes: _Boxes) -> Run:
    instruction.require(["bulk_group"])
    origin, kind = instruction.address(instruction.operands[1]), instruction.take(*TYPES)
    updates: dict[bool, Update] = {}
    if "reduce" in instruction.name:
        # A tensor map's type is known only when the copy runs.
        modifiers = list(instruction.modifiers)
        if {"add", "min", "max"} & set(modifiers):
            updates[False], instruction.modifiers = take_update(instruction, is_integer=False), modifiers
        updates[True] = take_update(instruction, is_integer=True)

    def run(wave: Wave, lanes: Lanes) -> None:
        addresses = lanes.pick(origin(wave)).tolist()
        for thread, address, box in zip(lanes.threads[:, None], addresses, boxes(wave, lanes), strict=True):
            if box.is_before_start:
                raise ThreadFault("out_of_bounds", thread[0], "stores a box at a negative coordinate")
            positions = box.chunks(wave, address, thread)
            access = wave.shared.access(positions, thread, CHUNK, Engine.BULK_STORE)
            wave.shared.read(access, poisons=True, by_async_proxy=True)
            wave.shared.visit(positions[0], access.agents)
            dtype = (TYPES[kind] if kind else box.dtype) or UNSIGNED[1]
            values = wave.shared.peek(positions, UNSIGNED[1], CHUNK).reshape(box.shape)[box.inside]
            update = updates.get(dtype.kind in "iu")
            if updates and not update:
                raise Unsupported(f"{instruction.statement.opcode} on {dtype}")
            store = _Store(thread[0], wave.clocks.now, box.memory.view(dtype), values.view(dtype), update)
            wave.state(_Stores).pending.append(store)

    return run


@decodes("cp.async.bulk", "cp.async.bulk.tensor", "cp.reduce.async.bulk", "cp.reduce.async.bulk.tensor")
def _copy(instruction: Instruction) -> Run:
    instruction.ignore()
    target, origin = instruction.take_space(), instruction.take_space()
    is_tensor, operands = instruction.name.endswith("tensor"), instruction.operands
    far, space = (operands[0], target) if target == "global" else (operands[1], origin)
    boxes = _tensor_boxes(instruction, far) if is_tensor else _linear_boxes(instruction, far, space)
    if target == "global":
        return _store(instruction, boxes)
    return _load(instruction, boxes, operands[2 if is_tensor else 3 :])


@decodes("cp.async.bulk.commit_group")
def _commit(instruction: Instruction) -> Run:
    return lambda wave, lanes: wave.clocks.commit(Engine.BULK_STORE, lanes)


@decodes("cp.async.bulk.wait_group")
def _wait(instruction: Instruction) -> Run:
    pending, only_reads = pending_groups(instruction), instruction.take("read")

    def run(wave: Wave, lanes: Lanes) -> None:
        done = wave.clocks.wait(Engine.BULK_STORE, lanes, pending)
        if not only_reads:
            wave.state(_Stores).complete(done)

    return run


@decodes("st.async")
def _store_to_peer(instruction: Instruction) -> Run:
    instruction.ignore("weak", *SCOPES, *VECTORS)
    instruction.require(["mbarrier::complete_tx::bytes"])
    space, dtype, operands = instruction.take_space(), TYPES[instruction.require(TYPES)], instruction.operands
    target, locate = instruction.shared_address(operands[0], space), locator(instruction, operands[2], space)
    readers = instruction.sources(operands[1], dtype)
    size = len(readers) * dtype.itemsize
    note_write(instruction, "shared", size)

    def run(wave: Wave, lanes: Lanes) -> None:
        positions, values = (
            wave.shared.locate(lanes.pick(target(wave)), lanes.threads, size, size),
            gather(wave, lanes, readers),
        )
        for threads, (barrier, _) in lanes.runs(locate(wave, lanes), lanes.threads // WARP):
            rows = np.searchsorted(lanes.threads, threads)
            _deliver(wave, threads[:1], positions[rows], values[rows], barrier)

    return run
