"""A variant as an extension of a backbone: its product, its conditions, and what its template needs."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

from vibegemm.kernels.dtypes import DTYPES
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.extension import Extension
from vibegemm.kernels.family.layout import Layout, TiledLayout, require
from vibegemm.kernels.family.mma_sync import MmaSyncLayout
from vibegemm.kernels.family.product import Matrix, Product, factor
from vibegemm.kernels.family.wgmma import WgmmaLayout
from vibegemm.kernels.patches import indices
from vibegemm.kernels.patches.epilogue import Epilogue, Load
from vibegemm.kernels.patches.fusion import Fusion, Program, Reach, fuse, program_of
from vibegemm.kernels.patches.row_kernels import Surroundings, operand_buffer
from vibegemm.kernels.patches.statements import Function
from vibegemm.kernels.patches.stores import Store
from vibegemm.kernels.specs import Spec

TEMPLATE = "patches/templates/variant.cu.j2"
_WORKING_REGISTERS = 36
"""What an epilogue needs beside the sums and its early loads."""
_ROPE_SPANS = (16, 32, 64, 128, 256)

Method = Literal["matrix", "boxes", "elements"]


@dataclass(frozen=True)
class Fetch:
    """How a thread brings in a `Load`."""

    load: Load
    rows: int
    columns: int
    """How many of its own rows and columns read distinct elements."""
    paired: bool
    step: int
    """The columns that one load serves."""
    early: bool
    """Whether it loads before the K loop, which hides the latency and costs registers."""


@dataclass(frozen=True)
class Write:
    store: Store
    function: Function
    method: Method
    name: str
    """In CUDA."""
    address: str = ""
    coordinates: tuple[str, ...] = ()


class Variant:
    """What is the same for every configuration of the same reach."""

    def __init__(self, fusion: Fusion) -> None:
        self.fusion = fusion
        self.program = fusion.program
        self.around = Surroundings(fusion)
        self.stores = [Store(fusion, name, buffer) for name, buffer in self.around.exports]
        self.loads = list(self._new_epilogue().loads.values())

    def _new_epilogue(self) -> Epilogue:
        epilogue = Epilogue(self.fusion, self.around.readable)
        for store in self.stores:
            epilogue.function_of(store.value)
        return epilogue

    @cached_property
    def product(self) -> Product:
        spec, products = self.program.spec, self.program.products
        core = spec.core
        batch, m, n, k = map(factor, (core.batch, core.m, core.n, core.k))
        a = self._operand(products[0].names[0], m)
        weights = tuple(self._operand(step.names[1], n) for step in products)
        # The backbone sizes its staging for the first value that can pass through it.
        output = max(self.stores, key=self._can_be_staged).matrix
        matrices = [a.name, *(each.name for each in weights)]
        matrices += [store.buffer.name for store in self.stores if store.is_matrix]
        folded = tuple(
            f"{name}.stride{axis} == {factor(size)} * {name}.stride{axis + 1}"
            for name in dict.fromkeys(matrices)
            if name in spec.tensors and batch == "1"
            for axis, size in enumerate(spec.tensors[name].shape[1:-1])
        )
        return Product(a, weights, output, batch, m, n, k, folded)

    def _operand(self, name: str, rows: str) -> Matrix:
        spec = self.program.spec
        if name in spec.inputs:
            tensor = spec.tensors[name]
            folds = len(tensor.shape) > 2 and spec.core.batch == "1"
            require(
                tensor.layout == "row" or not folds, f"{name} has leading axes, so its layout must be row"
            )
            return Matrix.of(spec, name, rows, factor(spec.core.k))
        buffer = operand_buffer(self.program, name)
        batch_stride = None if spec.core.batch == "1" else factor(buffer.strides[0])
        sizes = rows, factor(spec.core.k), factor(buffer.strides[-2])
        return Matrix(buffer.name, buffer.dtype, *sizes, batch_stride, is_workspace=True)

    def _can_be_staged(self, store: Store) -> bool:
        is_narrow = store.buffer.dtype.name == self.program.spec.core.dtype
        return is_narrow and (store.is_matrix or store.row_axis is not None)

    def method(self, store: Store, config: Config) -> Method:
        if config.store == "direct":
            return "matrix" if store.is_matrix and has_fragments(config) else "elements"
        if self._can_be_staged(store) and store.is_matrix:
            return "matrix"
        return "boxes" if self._can_be_staged(store) and config.store == "tma" else "elements"

    def extension(self, config: Config) -> Extension:
        methods = [self.method(store, config) for store in self.stores]
        staged = [store for store, method in zip(self.stores, methods, strict=True) if method != "elements"]
        weights = len(self.program.products)
        require(
            config.store == "direct" or staged, "no output of this variant can pass through shared memory"
        )
        require(not config.defer_store or len(staged) == 1, "a deferred store holds one output")
        require(not config.defer_store or "boxes" not in methods, "a permuted store cannot be deferred")
        require(
            "boxes" not in methods or warp_columns(config, weights) % 32 == 0,
            "a permuted store's tile is a multiple of 32 columns",
        )
        require(
            weights == 1 or config.reduction == "last_block", "paired weights are summed by the last block"
        )
        aligned: list[str] = []
        preconditions = [
            f"{factor(kernel.rows)} < {2**31}"
            for kernel in (*self.around.before, *self.around.after)
            if kernel.rows != self.program.spec.core.m
        ]
        if config.store == "tma":
            paired = [load.buffer.name for load in self.loads if load.can_pair]
            aligned = [*(store.buffer.name for store in staged), *paired]
            preconditions += [f"{self.product.n} % 2 == 0"] * bool(paired)
            preconditions += [
                each for store in staged if not store.is_matrix for each in store.box_preconditions
            ]
        if config.fuse_rows:
            preconditions.append(self._co_residence(config))
        return Extension(
            self.product,
            TEMPLATE,
            {"variant": self},
            registers=8 * len(self.fusion.row_reductions),
            aligned=tuple(aligned),
            preconditions=tuple(dict.fromkeys(preconditions)),
            instructions=self.instructions,
            element_bytes=self.element_bytes,
            passes=tuple(kernel.bytes for kernel in (*self.around.before, *self.around.after)),
        )

    @cached_property
    def instructions(self) -> float:
        """For each output element, roughly. A value that is the same along a row costs next to nothing."""
        fusion = self.fusion
        steps = (self.program.steps[name] for name in fusion.in_epilogue)
        each = (step for step in steps if "n" in indices.reads(fusion.positions[step.output]))
        return sum(8 if step.operation.slack else 1 for step in each) + 2 * len(fusion.row_reductions)

    @cached_property
    def element_bytes(self) -> float:
        moved = [load.buffer for load in self.loads if indices.reads(load.stored) == {"m", "n"}]
        moved += [store.buffer for store in self.stores if not store.is_reduced]
        return max(0, sum(buffer.dtype.size for buffer in moved) - 2)

    def row_group(self, config: Config) -> str:
        """The workers that share the rows of a tile, as a header expression."""
        product = self.product
        tiles = f"cdiv({product.n}, {config.tile_n // len(product.weights)})"
        return tiles if config.splits == 1 else f"{tiles} * {config.splits}"

    def _co_residence(self, config: Config) -> str:
        """The blocks of a row wait for one another, so they must run at the same time."""
        require(self.fusion.row_reductions, "fuse_rows needs a reduction along the product's rows")
        require(
            has_fragments(config) and not config.swap, "fused rows need the usual fragments in the epilogue"
        )
        require(config.band == 1 and not config.stream_k, "fused rows need the tiles of a row in one wave")
        require(config.cluster_n == 1 and config.cluster_m <= 2, "fused rows allow only cluster_m of 1 or 2")
        blocks = f"{self.row_group(config)} * {config.cluster_m}"
        if not config.persistent:
            blocks += f" * {self.product.batch} * cdiv({self.product.m}, {config.tile_m * config.cluster_m})"
        return f"{blocks} <= SMS * {config.blocks_per_sm}"

    def fetches(self, layout: Layout) -> list[Fetch]:
        """Loads are early while registers last, beginning with those that differ by row and so miss L1."""
        config = layout.config
        rows, columns = own_elements(layout)
        interleaved = has_fragments(config) and not config.swap
        room = spare_registers(layout)
        found = {}
        for load in sorted(self.loads, key=lambda load: not load.by_row):
            paired = load.can_pair and config.store == "tma"
            distinct = load.distinct_columns(columns, interleaved=interleaved)
            step = 2 if paired or (interleaved and load.is_shared and distinct > 1) else 1
            own_rows = rows if load.by_row else 1
            registers = own_rows * distinct // step * max(1, load.buffer.dtype.size * (1 + paired) // 4)
            found[load] = Fetch(load, own_rows, distinct, paired, step, early=registers <= room)
            room -= registers * found[load].early
        return [found[load] for load in self.loads]

    def code(self, config: Config) -> tuple[Epilogue, list[Write]]:
        """The epilogue, with a signature that has all that its stores need."""
        epilogue = self._new_epilogue()
        signature, writes = epilogue.signature, []
        for index, store in enumerate(self.stores):
            method, name = self.method(store, config), f"d{index or ''}"
            address = (
                signature.address(store.buffer, store.stored, written=True) if method == "elements" else ""
            )
            coordinates = (signature.index(each.text) for each in store.stored if method == "boxes")
            writes.append(
                Write(store, epilogue.function_of(store.value), method, name, address, tuple(coordinates))
            )
        return epilogue, writes

    @property
    def types(self) -> set[str]:
        """The CUDA types that values are rounded to."""
        names = [
            *(self.program.spec.tensors[name] for name in self.program.spec.outputs),
            *self.program.values.values(),
        ]
        return {DTYPES[each.dtype].cuda for each in names}

    @staticmethod
    def own_elements(layout: Layout) -> tuple[int, int]:
        return own_elements(layout)

    @property
    def helpers(self) -> list[str]:
        return list(
            dict.fromkeys(filter(None, (step.operation.helper for step in self.program.steps.values())))
        )


def has_fragments(config: Config) -> bool:
    """Whether the epilogue sees tensor-core fragments, and not a few sums of one row."""
    return config.mma != "scalar" and config.reduction == "last_block"


def warp_columns(config: Config, weights: int) -> int:
    """Of the output, that one warp finishes."""
    return config.tile_n // weights // (config.warps_n if config.mma == "mma_sync" else 1)


def own_elements(layout: Layout) -> tuple[int, int]:
    """The rows and the columns of the output that one thread finishes."""
    if not isinstance(layout, TiledLayout) or layout.sums_apart:
        return 1, 4 if layout.config.reduction == "second_kernel" else 1
    across, along = 2 * layout.fragments, layout.result_columns // 4
    return (along, across) if layout.config.swap else (across, along)


def spare_registers(layout: Layout) -> int:
    """What a thread has left during the K loop."""
    if isinstance(layout, MmaSyncLayout) and not layout.sums_apart:
        return layout.launch_registers - layout.registers
    if isinstance(layout, WgmmaLayout) and not layout.sums_apart:
        held = layout.held_chunks * layout.chunk_columns // 4
        return (
            layout.register_limit
            - layout.accumulators
            - held
            - layout.extension.registers
            - _WORKING_REGISTERS
        )
    return 0


def _reach(program: Program, config: Config) -> Reach:
    if config.mma == "scalar" or config.swap:
        return Reach()
    width = warp_columns(config, len(program.products)) if has_fragments(config) else 1
    return Reach(config.fuse_rows, frozenset({2, *(span for span in _ROPE_SPANS if width % span == 0)}))


@lru_cache(maxsize=1024)
def _variant(spec: Spec, reach: Reach) -> Variant:
    return Variant(fuse(spec, reach))


def variant_of(spec: Spec, config: Config) -> Variant:
    """Raises `InfeasibleError` for a spec that no backbone can serve."""
    return _variant(spec, _reach(program_of(spec), config))
