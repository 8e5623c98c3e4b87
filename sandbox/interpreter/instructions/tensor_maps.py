"""Tensor maps, and the boxes that they pick out. A map is plain bytes, which a kernel may copy and change."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from math import prod

import numpy as np

from vibegemm.kernels.candidate.plan import TensorMap
from vibegemm.kernels.dtypes import DTYPES
from vibegemm.kernels.runtime.arguments import TENSOR_MAP_BYTES
from vibegemm.sandbox.interpreter.decoding import SCOPES, Instruction, Run, Steps, decodes
from vibegemm.sandbox.interpreter.errors import ThreadFault
from vibegemm.sandbox.interpreter.formats import TYPES, UNSIGNED, Array, Type
from vibegemm.sandbox.interpreter.instructions.access import gather, note_write
from vibegemm.sandbox.interpreter.instructions.warp import WHOLE_WARP
from vibegemm.sandbox.interpreter.memory import WINDOW_BITS, base_of
from vibegemm.sandbox.interpreter.shared import CHUNK, swizzle
from vibegemm.sandbox.interpreter.syntax import Address, Operand
from vibegemm.sandbox.interpreter.threads import WARP, Lanes
from vibegemm.sandbox.interpreter.wave import Wave

_MARK = b"tensrmap"
_MAP_ALIGNMENT = 64
_BOX_ALIGNMENT = 128
# The fields that `tensormap.replace` can change have its names for them.
_FIELDS = np.dtype(
    [
        ("mark", "S8"),
        ("global_address", "i8", 1),
        ("global_stride", "i8", 4),
        ("global_dim", "u4", 5),
        ("box_dim", "u4", 5),
        ("swizzle", "u4"),
        ("dimensions", "u4"),
        ("dtype", "S32"),
    ]
)


def encode_tensor_map(tensor_map: TensorMap, buffer_address: int) -> bytes:
    strides, shape, box = (
        (*each, *[0] * 5) for each in (tensor_map.strides, tensor_map.shape, tensor_map.box)
    )
    address, rank = [buffer_address + tensor_map.offset], len(tensor_map.box)
    fields = _MARK, address, strides[:4], shape[:5], box[:5], tensor_map.swizzle, rank, tensor_map.dtype.name
    return np.array(fields, _FIELDS).tobytes()


@dataclass(frozen=True)
class _Tensor:
    """A map as NumPy would have it: the outermost dimension first, and the last in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    dtype: Type


@lru_cache(maxsize=1024)
def _decode(data: bytes) -> _Tensor | None:
    fields: Array = np.frombuffer(data, _FIELDS)
    mark, (address,), strides, shape, box, span, rank, name = fields.tolist()[0]
    dtype = DTYPES.get(name.decode(errors="replace"))
    if mark != _MARK or dtype is None:
        return None
    shape, box = (_in_bytes(each[:rank].tolist(), dtype.numpy) for each in (shape, box))
    return _Tensor(int(address), shape, (*strides[: rank - 1].tolist()[::-1], 1), box, span, dtype.numpy)


def _in_bytes(values: list[int], dtype: Type) -> tuple[int, ...]:
    return (*values[:0:-1], values[0] * dtype.itemsize)


@lru_cache(maxsize=1024)
def _chunk_offsets(rows: int, length: int, span: int, start: int) -> Array:
    """A row that is shorter than the swizzle still takes up its whole span."""
    offsets = np.arange(rows)[:, None] * max(length, span) + np.arange(0, length, CHUNK)
    return swizzle(start + offsets.ravel(), span or CHUNK) - start


@dataclass
class Box:
    """The far end of one bulk copy."""

    shape: tuple[int, ...]
    """Outermost first, with the last in bytes."""
    inside: tuple[slice, ...]
    """The part of it that is within bounds."""
    memory: Array
    """The bytes of that part."""
    swizzle: int = 0
    alignment: int = CHUNK
    dtype: Type = UNSIGNED[1]

    def chunks(self, wave: Wave, address: int, thread: Array) -> Array:
        """Where its 16-byte chunks are, when it lies at this address in shared memory."""
        rows, length = prod(self.shape[:-1]), self.shape[-1]
        (start,) = wave.shared.locate(
            np.array([address]), thread, rows * max(length, self.swizzle), self.alignment
        )
        positions: Array = start + _chunk_offsets(rows, length, self.swizzle, address % 1024)
        return positions


type Boxes = Callable[[Wave, Lanes], Iterator[Box]]


def _box(wave: Wave, tensor: _Tensor, corner: list[int], thread: int, is_store: bool) -> Box:
    if len(corner) != len(tensor.box):
        raise ThreadFault("trap", thread, f"gives {len(corner)} coordinates for {len(tensor.box)} dimensions")
    starts, window = _in_bytes(corner, tensor.dtype), tensor.address >> WINDOW_BITS
    if starts[-1] % CHUNK:
        deed = f"starts a box at element {corner[0]} of a row, which is not a multiple of {CHUNK} bytes"
        raise ThreadFault("misaligned", thread, deed)
    first, shape, inside = tensor.address - base_of(window), [], []
    if is_store and min(corner) < 0:
        raise ThreadFault("out_of_bounds", thread, "stores a box at a negative coordinate")
    # A store writes the whole of a row's last 16 bytes, even where the row ends within them.
    *outer, length = tensor.shape
    sizes = *outer, length + -length % CHUNK * is_store
    for start, side, size, stride in zip(starts, tensor.box, sizes, tensor.strides, strict=True):
        low = max(start, 0)
        first += low * stride
        shape.append(max(min(start + side, size) - low, 0))
        inside.append(slice(low - start, low - start + shape[-1]))
    try:
        data = wave.device.windows[window].data
        memory: Array = np.ndarray(shape, np.uint8, data, first * all(shape), tensor.strides)
    except (KeyError, ValueError):
        raise ThreadFault("out_of_bounds", thread, "copies a box that reaches outside its buffer") from None
    return Box(tensor.box, tuple(inside), memory, tensor.swizzle, _BOX_ALIGNMENT, tensor.dtype)


def tensor_boxes(instruction: Instruction, operand: Operand, *, is_store: bool) -> Boxes:
    """Each thread's box, for an operand `[map, {coordinates}]`."""
    instruction.ignore("tile", "1d", "2d", "3d", "4d", "5d")
    address = instruction.address(operand)
    coordinates = instruction.sources(operand.coordinates if isinstance(operand, Address) else (), "s32")

    def boxes(wave: Wave, lanes: Lanes) -> Iterator[Box]:
        threads, maps = lanes.threads, np.zeros((len(lanes.threads), TENSOR_MAP_BYTES), np.uint8)
        addresses = lanes.pick(address(wave))
        for chosen, region, positions in wave.resolve(
            "generic", addresses, threads, maps.shape[1], _MAP_ALIGNMENT
        ):
            if region in wave.device.windows.values():
                maps[chosen] = region.data[positions[:, None] + np.arange(TENSOR_MAP_BYTES)]
        corners = gather(wave, lanes, coordinates).view(np.int32).tolist()
        for thread, data, corner in zip(threads.tolist(), maps, corners, strict=True):
            if (tensor := _decode(data.tobytes())) is None:
                deed = (
                    "names no tensor map. It must be a const __grid_constant__ parameter, or in global memory"
                )
                raise ThreadFault("trap", thread, deed)
            yield _box(wave, tensor, corner, thread, is_store)

    return boxes


@decodes("tensormap.replace.tile")
def _replace(instruction: Instruction) -> Run:
    instruction.ignore("b1024")
    name = instruction.require(["global_address", "global_stride", "global_dim", "box_dim"])
    space, dtype = instruction.take_space(), TYPES[instruction.require(["b32", "b64"])]
    target, *axis, given = instruction.operands
    offset = sum(_FIELDS[each].itemsize for each in takewhile(name.__ne__, _FIELDS.names or ()))
    offset += dtype.itemsize * instruction.constant(axis[0] if axis else "0")
    address, value = instruction.address(target), instruction.sources(given, dtype)
    note_write(instruction, space, dtype.itemsize)

    def run(wave: Wave, lanes: Lanes) -> None:
        addresses, values = lanes.pick(address(wave)) + offset, gather(wave, lanes, value)
        for chosen, region, positions in wave.resolve(space, addresses, lanes.threads, dtype.itemsize):
            region.store(positions, lanes.threads[chosen], values[chosen])

    return run


@decodes("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release")
def _publish(instruction: Instruction) -> Steps:
    instruction.ignore("sync", "aligned", *SCOPES)
    target, origin = map(instruction.address, instruction.operands[:2])

    def run(wave: Wave, lanes: Lanes) -> None:
        threads, word = lanes.threads, lanes.threads % WARP * 4
        wave.clocks.order_lanes(lanes.warps)
        positions = wave.shared.locate(lanes.pick(origin(wave)) + word, threads, 4, 4)
        values = wave.shared.load(positions, threads, UNSIGNED[4], 1)
        for chosen, region, positions in wave.resolve("global", lanes.pick(target(wave)) + word, threads, 4):
            region.store(positions, threads[chosen], values[chosen])

    return [WHOLE_WARP, run]
