"""Bulk copies and TMA.

Shared memory is read or written at once, and the clocks keep every thread from it until the copy has been
waited for. A store reaches global memory only when its group is waited for in full, or the wave ends.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from vibegemm.sandbox.interpreter.clocks import Engine
from vibegemm.sandbox.interpreter.decoding import SCOPES, Instruction, Run, decodes
from vibegemm.sandbox.interpreter.errors import ThreadFault
from vibegemm.sandbox.interpreter.formats import TYPES, UNSIGNED, Array
from vibegemm.sandbox.interpreter.instructions.access import VECTORS, gather, note_write
from vibegemm.sandbox.interpreter.instructions.atomics import Update, take_update
from vibegemm.sandbox.interpreter.instructions.cp_async import pending_groups
from vibegemm.sandbox.interpreter.instructions.mbarrier import Mbarriers, locator
from vibegemm.sandbox.interpreter.instructions.tensor_maps import Box, Boxes, tensor_boxes
from vibegemm.sandbox.interpreter.shared import CHUNK
from vibegemm.sandbox.interpreter.syntax import Operand
from vibegemm.sandbox.interpreter.threads import WARP, Lanes
from vibegemm.sandbox.interpreter.wave import Wave


def _linear_boxes(instruction: Instruction, operand: Operand, space: str) -> Boxes:
    address, amount = instruction.address(operand), instruction.source(instruction.operands[2], "u32")

    def boxes(wave: Wave, lanes: Lanes) -> Iterator[Box]:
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
            yield Box((size,), (slice(None),), region.data[position : position + size])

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


def _load(instruction: Instruction, boxes: Boxes, rest: tuple[Operand, ...]) -> Run:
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


def _store(instruction: Instruction, boxes: Boxes) -> Run:
    instruction.require(["bulk_group"])
    origin, kind = instruction.address(instruction.operands[1]), instruction.take(*TYPES)
    update = take_update(instruction) if "reduce" in instruction.name else None

    def run(wave: Wave, lanes: Lanes) -> None:
        addresses = lanes.pick(origin(wave)).tolist()
        for thread, address, box in zip(lanes.threads[:, None], addresses, boxes(wave, lanes), strict=True):
            positions = box.chunks(wave, address, thread)
            access = wave.shared.access(positions, thread, CHUNK, Engine.BULK_STORE)
            wave.shared.read(access, poisons=True, by_async_proxy=True)
            wave.shared.visit(positions[0], access.agents)
            dtype = TYPES[kind] if kind else box.dtype
            values = wave.shared.peek(positions, UNSIGNED[1], CHUNK).reshape(box.shape)[box.inside]
            store = _Store(thread[0], wave.clocks.now, box.memory.view(dtype), values.view(dtype), update)
            wave.state(_Stores).pending.append(store)

    return run


@decodes("cp.async.bulk", "cp.async.bulk.tensor", "cp.reduce.async.bulk", "cp.reduce.async.bulk.tensor")
def _copy(instruction: Instruction) -> Run:
    instruction.ignore()
    target, origin = instruction.take_space(), instruction.take_space()
    is_tensor, operands = instruction.name.endswith("tensor"), instruction.operands
    far, space = (operands[0], target) if target == "global" else (operands[1], origin)
    boxes = (
        tensor_boxes(instruction, far, is_store=target == "global")
        if is_tensor
        else _linear_boxes(instruction, far, space)
    )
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
        positions = wave.shared.locate(lanes.pick(target(wave)), lanes.threads, size, size)
        values = gather(wave, lanes, readers)
        for threads, (barrier, _) in lanes.runs(locate(wave, lanes), lanes.threads // WARP):
            rows = np.searchsorted(lanes.threads, threads)
            _deliver(wave, threads[:1], positions[rows], values[rows], barrier)

    return run
