"""What follows from a configuration: threads, fragments, shared memory, and whether they are possible."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from fractions import Fraction
from functools import cached_property
from typing import ClassVar

from vibegemm.kernels.architectures import Architecture
from vibegemm.kernels.dtypes import DTYPES, DType
from vibegemm.kernels.expressions import cdiv
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.extension import Extension, InfeasibleError
from vibegemm.kernels.family.product import Matrix
from vibegemm.kernels.specs.model import SIXTEEN_BIT

MAX_SPLITS = 128
WIDE_CLUSTER_SHARE = Fraction(10, 11)
"""Of the SMs, for clusters of more than two: each lies within one GPC, and a few SMs are left over."""
_EIGHT_BIT = ("int8", "e4m3", "e5m2")
_RESERVED_SHARED_BYTES = 1024
"""What the system keeps of an SM's shared memory for each block."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise InfeasibleError(reason)


@dataclass(frozen=True)
class Operand:
    """A or a weight, as the mainloop reads it."""

    name: str
    """Its name in CUDA."""
    source: Matrix
    matrix: Matrix
    """`source`, or its aligned copy."""
    tile: str
    """`a` or `b`: the tile that it fills, or fills a part of."""
    axis: str
    """`m` or `n`."""
    extent: int
    """Of its part of the tile, along `axis`."""
    first: int
    """Where that part starts."""
    sharers: int
    """The blocks of a cluster that read the same tile."""
    streamed: bool

    @property
    def is_copied(self) -> bool:
        return self.matrix is not self.source

    @property
    def k_major(self) -> bool:
        return not self.matrix.transposed

    @property
    def value_bytes(self) -> float:
        return self.matrix.dtype.size / self.matrix.packing

    @property
    def is_packed(self) -> bool:
        return self.matrix.packing > 1


class Layout(ABC):
    """Making one raises `InfeasibleError` unless the configuration renders to a kernel that compiles."""

    template: ClassVar[str]
    uses: ClassVar[frozenset[str]]
    """The fields of a configuration that this backbone can act on."""

    def __init__(self, config: Config, extension: Extension, architecture: Architecture) -> None:
        self.config = config
        self.extension = extension
        self.product = extension.product
        self.architecture = architecture
        for each in fields(config):
            if each.name not in self.uses and getattr(config, each.name) != each.default:
                raise InfeasibleError(f"mma={config.mma} has no use for {each.name}")
        self.check()

    @abstractmethod
    def check(self) -> None: ...

    @cached_property
    def operands(self) -> tuple[Operand, ...]:
        config, weights = self.config, self.product.weights

        def operand(name: str, source: Matrix, extent: int, first: int) -> Operand:
            tile = name[0]
            is_copied = config.repack and config.repacked in ("both", tile)
            matrix = source.aligned_copy(f"{name}_copy") if is_copied else source
            axis, sharers = ("m", config.cluster_n) if tile == "a" else ("n", config.cluster_m)
            streamed = config.cache_policy.startswith(f"stream_{tile}")
            return Operand(name, source, matrix, tile, axis, extent, first, sharers, streamed)

        return operand("a", self.product.a, config.tile_m, 0), *(
            operand(f"b{index or ''}", weight, self.tile_columns, index * self.tile_columns)
            for index, weight in enumerate(weights)
        )

    @property
    def tile_columns(self) -> int:
        """Of the output."""
        return self.config.tile_n // len(self.product.weights)

    @cached_property
    def preconditions(self) -> tuple[str, ...]:
        """What a shape must meet."""
        # A TMA store clips a row only to whole 16 bytes.
        whole = [f"{self.product.output.columns} % 8 == 0"] if self.config.store == "tma" else []
        halves = [f"{self.product.k} > {self.config.tile_k}"] if self.config.cluster_k > 1 else []
        return (*whole, *halves, *self.extension.preconditions)

    @cached_property
    def aligned(self) -> tuple[str, ...]:
        """The tensors whose rows must start on 16 bytes."""
        matrices = [each.matrix for each in self.operands] if self.config.load != "threads" else []
        matrices += [self.product.output] if self.config.store == "tma" else []
        names = (matrix.name for matrix in matrices if not matrix.is_workspace)
        return tuple(dict.fromkeys([*names, *self.extension.aligned]))


class NaiveLayout(Layout):
    template = "family/templates/naive.cu.j2"
    uses = frozenset()

    def check(self) -> None:
        """One thread an element can compute any product."""


class TiledLayout(Layout):
    """What the tensor-core backbones have in common."""

    least_share = 4
    """The fewest K blocks that stream-K gives a worker."""

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def tile_warps(self) -> int:
        """The warps that sum one tile."""

    @property
    @abstractmethod
    def fragments(self) -> int:
        """The strips of 16 rows that a warp sums."""

    @property
    @abstractmethod
    def fragment_stride(self) -> int: ...

    @property
    @abstractmethod
    def fragment_columns(self) -> int: ...

    @property
    @abstractmethod
    def stages(self) -> int: ...

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    def check(self) -> None:
        config = self.config
        self._check_dtypes()
        require(min(config.tile_m, config.tile_n, config.tile_k) >= 8, "a tile's sides must be at least 8")
        require(config.repack or config.repacked == "both", "choosing what is repacked needs repack")
        require(config.stages >= 0, "stages must not be negative")
        require(1 <= config.blocks_per_sm <= 8, "blocks_per_sm must be 1 to 8")
        require(1 <= config.band <= 64, "band must be 1 to 64")
        require(1 <= config.splits <= MAX_SPLITS, f"splits must be 1 to {MAX_SPLITS}")
        require(config.splits > 1 or config.reduction == "last_block", "a second kernel needs splits to add")
        require(not config.stream_k or config.persistent, "stream-K needs a persistent scheduler")
        require(not config.stream_k or config.splits == 1, "stream-K and split-K both divide K; choose one")
        require(not self.sums_apart or config.store == "direct", "the second kernel stores directly")
        require(
            not config.dependent_launch or self.architecture.capability >= (9, 0),
            "dependent launch needs SM90",
        )

    def _check_dtypes(self) -> None:
        dtype, *others = {each.matrix.dtype.name for each in self.operands if not each.is_packed}
        require(
            not others and (dtype in SIXTEEN_BIT or (dtype in _EIGHT_BIT and self.extension.eight_bit)),
            "the tensor-core backbones take fp16 or bf16 operands",
        )
        require(
            self.config.store == "direct" or self.product.output.dtype == self.staged_dtype,
            "an output of another dtype than the operands' is stored directly",
        )
        if self.is_eight_bit:
            require(all(each.k_major for each in self.operands), "8-bit operands must be contiguous along K")
            require(not self.sums_apart, "the last block adds up the parts of an 8-bit product")

    @property
    def is_eight_bit(self) -> bool:
        return self.product.a.dtype.size == 1

    @property
    def vector(self) -> int:
        """The elements in 16 bytes of an operand. One MMA sums twice as many."""
        return 16 // self.product.a.dtype.size

    @property
    def steps(self) -> int:
        """The MMAs along one K block."""
        return self.config.tile_k // (2 * self.vector)

    @property
    def sum_type(self) -> str:
        """Of the accumulators, in CUDA."""
        return "int" if self.product.a.dtype.is_integer else "float"

    @property
    def staged_dtype(self) -> DType:
        """What results are rounded to on their way through shared memory."""
        output = self.product.output.dtype
        if self.is_eight_bit:
            return output if output.name in SIXTEEN_BIT else DTYPES["fp16"]
        return self.product.a.dtype

    @property
    def staged_type(self) -> str:
        """Its name in CUDA."""
        return "Result" if self.is_eight_bit else "Element"

    def row_bytes(self, operand: Operand) -> int:
        """Of one K block."""
        return int(self.config.tile_k * operand.value_bytes)

    def check_shared_memory(self) -> None:
        require(
            self.stages >= 1 and self.shared_bytes <= self.shared_limit,
            f"{max(self.stages, 1)} stages of {self.stage_bytes} bytes, with the epilogue's buffers, "
            f"exceed {self.shared_limit} bytes of shared memory",
        )

    @property
    def shared_limit(self) -> int:
        per_sm = self.architecture.shared_memory + _RESERVED_SHARED_BYTES
        return per_sm // self.config.blocks_per_sm - _RESERVED_SHARED_BYTES

    @property
    def launch_registers(self) -> int:
        """The most that a thread can start with. Each of an SM's four schedulers has 512 for a lane."""
        warps_per_scheduler = cdiv(self.threads // 32 * self.config.blocks_per_sm, 4)
        return min(255, 512 // warps_per_scheduler // 8 * 8)

    @property
    def stage_bytes(self) -> int:
        return sum(each.extent * self.row_bytes(each) for each in self.operands) + self.extension.stage_bytes

    @property
    def accumulators(self) -> int:
        """Of one thread."""
        return self.fragments * self.fragment_columns // 2

    @property
    def result_columns(self) -> int:
        """Of a strip, once it is ready to store."""
        return self.fragment_columns // len(self.product.weights)

    @property
    def has_column_pairs(self) -> bool:
        """Whether a strip is whole groups of 16 columns of the output."""
        return self.fragment_columns % 16 == 0 and not self.config.swap

    @property
    def partial_bytes(self) -> int:
        """Of one block's accumulators."""
        return self.tile_warps * 32 * self.accumulators * 4

    @property
    def cluster(self) -> int:
        """The blocks of a worker, which share operands."""
        return self.config.cluster_m * self.config.cluster_n

    @property
    def launched_cluster(self) -> int:
        return self.cluster * self.config.cluster_k

    @property
    def sums_apart(self) -> bool:
        """Whether a second kernel adds up partial sums."""
        return self.config.reduction == "second_kernel"

    @property
    def sums_in_place(self) -> bool:
        """Whether the last block to finish its part of a tile adds up the partial sums."""
        is_split = self.config.splits > 1 or self.config.stream_k
        return is_split and not self.sums_apart and self.config.cluster_k == 1

    @property
    def discards(self) -> bool:
        """Whether partial sums are dropped from L2 once they are added."""
        return (self.sums_apart or self.sums_in_place) and self.architecture.capability >= (8, 0)

    @property
    def resident(self) -> str:
        """How many workers run at once, as a header expression."""
        blocks = "SMS" if self.config.blocks_per_sm == 1 else f"SMS * {self.config.blocks_per_sm}"
        if self.launched_cluster > 2:
            usable, out_of = WIDE_CLUSTER_SHARE.as_integer_ratio()
            return f"{blocks} * {usable} / {out_of * self.cluster}"
        return blocks if self.cluster == 1 else f"{blocks} / {self.cluster}"
