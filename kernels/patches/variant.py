"""A variant as an extension of a backbone: its product, its conditions, and what its template needs."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.extension import Extension
from vibegemm.kernels.family.layout import require
from vibegemm.kernels.family.product import Product, factor
from vibegemm.kernels.patches import indices, threads
from vibegemm.kernels.patches.epilogue import Epilogue
from vibegemm.kernels.patches.fusion import Fusion, Reach
from vibegemm.kernels.patches.matrices import product_for
from vibegemm.kernels.patches.program import program_of
from vibegemm.kernels.patches.row_kernels import Surroundings
from vibegemm.kernels.patches.statements import Function
from vibegemm.kernels.patches.stores import Method, Store
from vibegemm.kernels.specs import Spec
from vibegemm.kernels.specs.sizes import MAX_SIZE

_ROPE_SPANS = (16, 32, 64, 128, 256)
_REDUCTION_REGISTERS = 8
_REDUCTION_INSTRUCTIONS = 14
"""Most of which stand for waiting on the other blocks of the row."""
_MAX_EXTRAS, _MAX_ARGUMENTS = 10, 40
"""What a launch header has room for beside a backbone's own."""


@dataclass(frozen=True)
class Write:
    store: Store
    function: Function
    method: Method
    name: str
    """In CUDA."""
    address: str
    coordinates: tuple[str, ...]
    """An element's, for the methods `elements` and `boxes`."""


class Variant:
    """What is the same for every configuration of one reach."""

    def __init__(self, fusion: Fusion) -> None:
        self.fusion, self.program = fusion, fusion.program
        self.around = Surroundings(fusion)
        self.stores = [Store(fusion, name, buffer) for name, buffer in self.around.exports]
        epilogue, _ = self.code(Config())
        self.loads = list(epilogue.loads.values())
        self.product = product_for(fusion, self.stores)
        require(
            len(self.around.kernels) + len(fusion.handed_on) + len(fusion.row_reductions) <= _MAX_EXTRAS,
            f"it needs more than {_MAX_EXTRAS} kernels and workspaces beside the GEMM, so split the spec",
        )
        require(
            all(len(each.signature.arguments) <= _MAX_ARGUMENTS for each in (epilogue, *self.around.kernels)),
            f"one kernel needs more than {_MAX_ARGUMENTS} pointers, strides and sizes, so split the spec",
        )

    def extension(self, config: Config) -> Extension:
        """Raises `InfeasibleError` where the work does not fit this configuration."""
        staged = [store for store in self.stores if store.method(config) != "elements"]
        boxed = [store for store in staged if store.method(config) == "boxes"]
        vectors = [load for load in self.loads if threads.needs_alignment(load, config)]
        weights = len(self.product.weights)
        require(
            staged or config.store == "direct", "no output of this variant can pass through shared memory"
        )
        require(
            not config.defer_store or (len(staged) == 1 and not boxed), "only one plain store can be deferred"
        )
        require(
            not boxed or config.tile_n // weights % 32 == 0, "a permuted store takes 32 columns at a time"
        )
        require(
            weights == 1 or config.reduction == "last_block", "paired weights are summed by the last block"
        )
        conditions = [condition for store in boxed for condition in store.box_conditions]
        conditions += [f"{self.product.n} % 8 == 0"] * bool(vectors)
        conditions += [self._co_residence(config)] if config.fuse_rows else []
        conditions += [
            f"{factor(each.rows)} <= {MAX_SIZE}" for each in self.around.kernels if "*" in str(each.rows)
        ]
        aligned = [store.buffer.name for store in staged if config.store == "tma"]
        aligned += [load.buffer.name for load in vectors]
        return Extension(
            self.product,
            f"patches/templates/{'folded' if self.fusion.reach.folded else 'variant'}.cu.j2",
            {"variant": self, "threads": threads},
            registers=_REDUCTION_REGISTERS * len(self.fusion.row_reductions),
            aligned=tuple(aligned),
            preconditions=tuple(dict.fromkeys(conditions)),
            instructions=self._instructions,
            element_bytes=self._element_bytes(config),
            passes=tuple(kernel.bytes for kernel in self.around.kernels),
        )

    def _co_residence(self, config: Config) -> str:
        """The blocks of a row wait for one another, so they must run at the same time."""
        require(self.fusion.row_reductions, "fuse_rows needs a reduction along the product's rows")
        require(threads.has_fragments(config), "fused rows are summed by the last block")
        require(config.band == 1 and not config.stream_k, "fused rows need the tiles of a row in one wave")
        require(config.cluster_n == 1 and config.cluster_m <= 2, "fused rows allow only cluster_m of 1 or 2")
        product = self.product
        blocks = [
            f"cdiv({product.n}, {config.tile_n // len(product.weights)})",
            config.splits * config.cluster_m,
        ]
        if not config.persistent:
            blocks += [product.batch, f"cdiv({product.m}, {config.tile_m * config.cluster_m})"]
        needed = " * ".join(each for each in map(str, blocks) if each != "1")
        return f"{needed} <= SMS" + f" * {config.blocks_per_sm}" * (config.blocks_per_sm > 1)

    @cached_property
    def _instructions(self) -> float:
        """For each output element, roughly. A value that is the same along a row costs next to nothing."""
        fusion = self.fusion
        names = (name for name in fusion.in_epilogue if "n" in indices.reads(fusion.positions[name]))
        operations = (self.program.steps[name].operation for name in names if name not in fusion.spans)
        arithmetic = sum(8 if each.slack else each.kind != "layout" for each in operations)
        dealing = 4 * sum(load.can_widen for load in self.loads)
        return arithmetic + dealing + _REDUCTION_INSTRUCTIONS * len(fusion.row_reductions)

    def _element_bytes(self, config: Config) -> float:
        """Weighted: a load costs more if it misses L2, and more again if no register can wait for it."""
        columns = config.tile_n // len(self.product.weights)
        tiled = [
            (load, load.share(columns)) for load in self.loads if indices.reads(load.stored) == {"m", "n"}
        ]
        held = sum(load.buffer.dtype.size * share for load, share in tiled)
        loaded = sum(load.buffer.dtype.size * (share if share < 1 else 2) for load, share in tiled)
        whole = [store for store in self.stores if not (store.is_reduced or store.span)]
        written = sum(store.buffer.dtype.size for store in whole)
        scattered = 4 * sum(store.method(config) == "elements" for store in whole)
        return (
            max(0, written - 2) + scattered + loaded * (1 if threads.can_hold(config, held * columns) else 3)
        )

    def code(self, config: Config) -> tuple[Epilogue, list[Write]]:
        """The epilogue, whose signature then has all that its stores need too."""
        epilogue = Epilogue(self.fusion, self.around.readable)
        signature, writes = epilogue.signature, []
        for index, store in enumerate(self.stores):
            function, method = epilogue.function_of(store.value), store.method(config)
            address = (
                signature.address(store.buffer, store.stored, written=True) if method == "elements" else ""
            )
            coordinates = tuple(signature.index(each.text) for each in store.stored if method == "boxes")
            writes.append(Write(store, function, method, f"d{index or ''}", address, coordinates))
        return epilogue, writes


@lru_cache(maxsize=1024)
def _variant(spec: Spec, reach: Reach) -> Variant:
    return Variant(Fusion(program_of(spec), reach))


def variant_of(spec: Spec, config: Config) -> Variant:
    """Raises `InfeasibleError` for a spec that no backbone can serve."""
    windows = (config.load == "tma" or config.mma == "mma_sync") and not config.repack
    if config.mma == "scalar" or config.swap:
        return _variant(spec, Reach(windows=windows))
    weights = len(program_of(spec).products)
    width = threads.warp_columns(config, weights) if threads.has_fragments(config) else 1
    spans = frozenset({2, *(span for span in _ROPE_SPANS if width % span == 0)})
    usual = _variant(spec, Reach(config.fuse_rows, spans, windows))
    if usual.fusion.deferred and _can_fold(config, usual.product):
        for span in (each for each in _ROPE_SPANS if each > width):
            folded = _variant(spec, Reach(False, frozenset({2, span}), windows, span, width))
            if folded.fusion.deferred.keys() < usual.fusion.deferred.keys():
                return folded
    return usual


def _can_fold(config: Config, product: Product) -> bool:
    """Narrow tiles are for decoding, which needs none of what folding would have to work with."""
    is_simple = (config.load, config.store, config.cache_policy) == ("tma", "direct", "default")
    is_alone = config.cluster_m == config.cluster_n == len(product.weights) == 1 and not config.fuse_rows
    is_usual = not (product.batched or product.a.transposed or product.weights[0].transposed)
    is_usual &= product.a.dtype.size == 2
    return (
        is_simple and is_alone and is_usual and threads.has_fragments(config) and config.tile_n in _ROPE_SPANS
    )
