"""A header worked out for one shape: the numbers that an executor, on a GPU or not, launches with."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from vibegemm.kernels.candidate import header as stated
from vibegemm.kernels.dtypes import DTYPES, DType
from vibegemm.kernels.errors import InputError
from vibegemm.kernels.expressions import evaluate

Triple = tuple[int, int, int]


class LaunchError(InputError):
    """A launch that the hardware would refuse. The message gives the limit and the value."""


@dataclass(frozen=True)
class View:
    """How a tensor lies in memory. Dimensions are in the order stored, and the last one is contiguous."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    base_alignment: int = 256

    @classmethod
    def contiguous(cls, dtype: DType, shape: Sequence[int]) -> Self:
        return cls(dtype, tuple(shape), _dense_strides(shape))

    @property
    def pitch(self) -> int:
        """Elements from one row to the next."""
        return self.strides[-2] if len(self.shape) > 1 else math.prod(self.shape)

    @property
    def alignment(self) -> int:
        """The largest power of two, up to 16, of which every row's address is a multiple."""
        return math.gcd(16, self.base_alignment, *(stride * self.dtype.size for stride in self.strides[:-1]))


@dataclass(frozen=True)
class Pointer:
    """The address of a tensor or a workspace."""

    buffer: str


@dataclass(frozen=True)
class Scalar:
    """A number that the caller supplies with each launch, such as alpha."""

    name: str


@dataclass(frozen=True)
class TensorMap:
    """Its tuples run from the contiguous dimension outwards, as TMA coordinates do."""

    buffer: str
    offset: int
    """In bytes."""
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, for every dimension but the first."""
    box: tuple[int, ...]
    swizzle: int
    l2_promotion: int


Argument = Pointer | Scalar | TensorMap | int | float


@dataclass(frozen=True)
class Workspace:
    name: str
    bytes: int
    zeroed: bool


@dataclass(frozen=True)
class Launch:
    name: str
    grid: Triple
    block: Triple
    cluster: Triple
    shared_memory: int
    dependent_launch: bool
    arguments: tuple[Argument, ...]
    cooperative: bool = False


@dataclass(frozen=True)
class Plan:
    workspaces: tuple[Workspace, ...]
    launches: tuple[Launch, ...]


def scope(
    header: stated.Header,
    dimensions: Mapping[str, int],
    views: Mapping[str, View],
    sms: int,
    overrides: Mapping[str, int] | None = None,
) -> dict[str, int]:
    """Every name that the header's expressions may use. `overrides` replace its constants."""
    values = {**dimensions, "SMS": sms}
    for name, view in views.items():
        values[f"{name}.pitch"] = view.pitch
        values[f"{name}.alignment"] = view.alignment
        values.update({f"{name}.stride{axis}": stride for axis, stride in enumerate(view.strides)})
    for name, expression in header.constants.items():
        if name in values or name in views:
            raise InputError(f"The header's constant {name!r} hides a name of the spec. Rename it.")
        values[name] = evaluate((overrides or {}).get(name, expression), values)
    return values


def unmet_precondition(header: stated.Header, values: Mapping[str, int]) -> str | None:
    """The first precondition that does not hold in this scope."""
    return next((str(each) for each in header.preconditions or () if not evaluate(each, values)), None)


def resolve(
    header: stated.Header, values: Mapping[str, int], views: Mapping[str, View], scalars: Sequence[str] = ()
) -> Plan:
    """Work out the launches in a `scope`. Raises `LaunchError` past a limit, `InputError` for a bad name."""
    workspaces = tuple(
        Workspace(each.name, evaluate(each.bytes, values), each.zeroed) for each in header.workspace
    )
    sizes = {name: _span(view.shape, view.strides) * view.dtype.size for name, view in views.items()}
    declared = [*values, *views, *scalars, *(each.name for each in workspaces)]
    declared += [each.name for each in header.tensor_map]
    if len(set(declared)) < len(declared):
        twice = next(name for name in declared if declared.count(name) > 1)
        raise InputError(f"The launch header gives the name {twice!r} a second meaning. Rename it.")
    for workspace in workspaces:
        _require(workspace.bytes >= 0, f"Workspace {workspace.name} has {workspace.bytes} bytes")
        sizes[workspace.name] = workspace.bytes
    maps = {each.name: each for each in header.tensor_map}

    def argument(written: int | str | float) -> Argument:
        if isinstance(written, float):
            return written
        if isinstance(written, str) and written in maps:
            return _tensor_map(maps[written], values, views, sizes)
        if isinstance(written, str) and written in sizes:
            return Pointer(written)
        if isinstance(written, str) and written in scalars:
            return Scalar(written)
        try:
            return evaluate(written, values)
        except InputError as error:
            raise InputError(f"In args, {error} Tensors: {', '.join([*sizes, *maps, *scalars])}.") from None

    launches = tuple(
        Launch(
            name=kernel.name,
            grid=_triple(kernel.grid, values),
            block=_triple(kernel.block, values),
            cluster=_triple(kernel.cluster, values),
            shared_memory=evaluate(kernel.shared_memory, values),
            dependent_launch=kernel.dependent_launch,
            arguments=tuple(map(argument, kernel.args)),
            cooperative=kernel.cooperative,
        )
        for kernel in header.kernel
        if evaluate(kernel.when, values)
    )
    for launch in launches:
        _check_geometry(launch)
    return Plan(workspaces, launches)


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise LaunchError(f"{fault}.")


def _dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from the first to just past the last."""
    return all(shape) * (1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)))


def _triple(extent: Sequence[int | str], values: Mapping[str, int]) -> Triple:
    x, y, z, *_ = *(evaluate(size, values) for size in extent), 1, 1
    return x, y, z


def _check_geometry(launch: Launch) -> None:
    limits = {"grid": (2**31 - 1, 65535, 65535), "block": (1024, 1024, 64), "cluster": (8, 8, 8)}
    for field, most in limits.items():
        for axis, size, limit in zip("xyz", getattr(launch, field), most, strict=True):
            _require(1 <= size <= limit, f"{launch.name}: {field}.{axis} is {size}; it must be 1 to {limit}")
    threads, blocks = math.prod(launch.block), math.prod(launch.cluster)
    _require(threads <= 1024, f"{launch.name}: a block has {threads} threads; the limit is 1024")
    _require(blocks <= 8, f"{launch.name}: a cluster has {blocks} blocks; the limit is 8")
    _require(
        not any(size % step for size, step in zip(launch.grid, launch.cluster, strict=True)),
        f"{launch.name}: the grid {launch.grid} must be a multiple of the cluster {launch.cluster}",
    )
    _require(launch.shared_memory >= 0, f"{launch.name}: shared_memory is {launch.shared_memory}")


def _tensor_map(
    written: stated.TensorMap, values: Mapping[str, int], views: Mapping[str, View], sizes: Mapping[str, int]
) -> TensorMap:
    label = f"Tensor map {written.name}"
    if written.tensor not in sizes:
        raise InputError(f"{label} names {written.tensor!r}, which is none of {', '.join(sizes)}.")
    view = views.get(written.tensor)
    if view is None:
        if written.dtype is None or written.shape is None:
            raise InputError(f"{label} is over a workspace, so it needs a dtype and a shape.")
        view = View(DTYPES[written.dtype], (), ())
    dtype = DTYPES[written.dtype] if written.dtype else view.dtype
    shape, strides = view.shape, view.strides
    if written.shape is not None:
        shape = tuple(evaluate(size, values) for size in written.shape)
        strides = _dense_strides(shape)
    if written.strides is not None:
        strides = (*(evaluate(stride, values) for stride in written.strides), 1)
    box = tuple(evaluate(size, values) for size in written.box)
    if not len(shape) == len(strides) == len(box):
        raise InputError(
            f"{label} has {len(shape)} dimensions, so it needs as many box sides, and one stride fewer."
        )
    offset = evaluate(written.offset, values) * dtype.size
    byte_strides = tuple(stride * dtype.size for stride in strides[:-1])
    row = box[-1] * dtype.size
    _require(all(1 <= size <= 2**32 for size in shape), f"{label}: sizes {shape} must be 1 to 2^32")
    _require(all(1 <= side <= 256 for side in box), f"{label}: box sides {box} must be 1 to 256")
    _require(row % 16 == 0, f"{label}: a box row is {row} bytes; it must be a multiple of 16")
    _require(
        row <= (written.swizzle or row),
        f"{label}: a box row is {row} bytes; the swizzle allows {written.swizzle}",
    )
    _require(
        all(stride % 16 == 0 and 0 <= stride < 2**40 for stride in byte_strides),
        f"{label}: strides of {byte_strides} bytes must be multiples of 16 below 2^40",
    )
    _require(
        math.gcd(offset, view.base_alignment) % 16 == 0, f"{label}: its base must be a multiple of 16 bytes"
    )
    end = offset + _span(shape, strides) * dtype.size
    _require(
        offset >= 0 and end <= sizes[written.tensor],
        f"{label} spans bytes {offset} to {end} of {written.tensor}, which has {sizes[written.tensor]}",
    )
    return TensorMap(
        written.tensor,
        offset,
        dtype,
        shape[::-1],
        byte_strides[::-1],
        box[::-1],
        written.swizzle,
        written.l2_promotion,
    )
