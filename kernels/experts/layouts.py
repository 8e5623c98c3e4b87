"""The three engines that run a pass: on wgmma, on mma.sync, and with one thread an element."""

from collections.abc import Sequence
from functools import cached_property

from vibegemm.kernels.experts.passes import Argument, Pass, pointer
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.layout import Layout, NaiveLayout, TiledLayout, require
from vibegemm.kernels.family.mma_sync import MmaSyncLayout

MOST_TALLIED_EXPERTS = 1024
_MOST_TALLIED_ROWS = 32
_MOST_STAGES = 16
_WORKING_REGISTERS = 32


def tallies(config: Config) -> bool:
    """Whether tiles are for so few tokens that each block sorts them itself, which saves a launch."""
    return config.mma == "wgmma" and config.tile_m <= _MOST_TALLIED_ROWS


class Engine(Layout):
    """Its template defines `Operands`, and `multiply(pass, operands, groups)`."""

    @property
    def passes(self) -> Sequence[Pass]:
        passes: Sequence[Pass] = self.extension.context["passes"]
        return passes

    @cached_property
    def aligned(self) -> tuple[str, ...]:
        matrices = [matrix for each in self.passes for matrix in each.matrices if not matrix.is_workspace]
        return () if self.config.load == "threads" else tuple(matrix.name for matrix in matrices)

    def arguments(self, product: Pass) -> tuple[Argument, ...]:
        """The members of `Operands`."""
        return (
            *pointer(product.a, "a", "const Element"),
            *pointer(product.weights, "b", "const Element"),
            Argument("i64", "b_stride", str(product.weights.batch_stride)),
            Argument("int", "N", product.columns),
            Argument("int", "K", product.a.columns),
        )

    def blocks(self, product: Pass) -> str:
        """As many as are resident, or as there can be tiles, as a header expression."""
        config, rows, groups = self.config, self.product.m, self.extension.context["groups"]
        row_tiles = f"min({rows}, {groups} + {rows} / {config.tile_m})"
        tiles = f"{row_tiles} * cdiv({product.columns}, {product.tile_columns(config.tile_n)})"
        blocks = "SMS" if config.blocks_per_sm == 1 else f"SMS * {config.blocks_per_sm}"
        return f"min({blocks}, {tiles})" if config.cluster_m == 1 else f"2 * min(cdiv({blocks}, 2), {tiles})"


class ScalarEngine(Engine, NaiveLayout):
    template = "experts/templates/scalar.cu.j2"
    threads = 256
    shared_bytes = 0

    def blocks(self, product: Pass) -> str:
        return f"{self.product.m} * cdiv({product.columns}, {self.threads})"


class AmpereEngine(Engine, MmaSyncLayout):
    """A tile's weights are two halves: the gate's and the up's, or else twice as many columns."""

    template = "experts/templates/ampere.cu.j2"
    uses = frozenset(
        {"mma", "load", "ldmatrix", "swizzle", "stages", "overlap_mma", "persistent", "dependent_launch"}
        | {"tile_m", "tile_n", "tile_k", "warps_m", "warps_n", "blocks_per_sm"}
    )

    def check(self) -> None:
        super().check()
        require(self.stages >= 2, "the pipeline of a grouped product needs two stages")
        require(self.config.persistent, "only the device knows the tiles, so blocks must be persistent")

    @cached_property
    def preconditions(self) -> tuple[str, ...]:
        whole = (f"{each.a.columns} % {self.vector} == 0" for each in self.passes)
        return tuple(whole) if self.config.load == "cp_async" else ()

    @property
    def spreads_copies(self) -> bool:
        return False


class HopperEngine(Engine, TiledLayout):
    """The transposed product: `tile_n` rows of weights lie along wgmma's fixed side, and up to `tile_m` rows
    of a group along its width, which each tile chooses for itself."""

    template = "experts/templates/hopper.cu.j2"
    uses = frozenset(
        {"mma", "load", "swizzle", "swap", "schedule", "persistent", "stages", "overlap_mma", "on_chip"}
        | {"tile_m", "tile_n", "tile_k", "consumers", "blocks_per_sm", "cluster_m"}
        | {"dependent_launch", "prefetch", "cache_policy", "l2_promotion"}
    )
    specialised = False
    unpacks = False

    def check(self) -> None:
        config = self.config
        require(self.architecture.name == "sm90a", "wgmma needs sm90a")
        super().check()
        require(
            (config.load, config.schedule) == ("tma", "cooperative")
            and config.swizzle
            and config.swap
            and config.persistent,
            "on wgmma, a grouped product is swapped, swizzled, cooperative and persistent, and loads by TMA",
        )
        require(config.cache_policy in ("default", "stream_b"), "only the weights can be streamed")
        require(0 <= config.prefetch <= 64, "prefetch must be 0 to 64")
        require(config.consumers in (1, 2), "consumers must be 1 or 2")
        require(config.cluster_m in (1, 2), "cluster_m must be 1 or 2")
        require(config.cluster_m == 1 or not tallies(config), "tiles of so few rows are not shared out")
        require(config.blocks_per_sm * config.consumers <= 2, "an SM has registers for two consumers")
        require(
            config.tile_m % 16 == 0 and config.tile_m <= 256, "tile_m must be a multiple of 16, up to 256"
        )
        require(config.tile_n / config.consumers in (64, 128), "a consumer takes 64 or 128 rows of weights")
        require(config.tile_k / self.panel in (1, 2, 4), f"tile_k must be 1, 2 or 4 times {self.panel}")
        require(
            self.fragments == 2 or not any(each.gated for each in self.passes),
            "a gated consumer takes 128 rows of weights: 64 of the gate's, and 64 of the up's",
        )
        if config.on_chip:
            require(config.tile_n == 128 and config.consumers == 1, "on_chip needs one consumer of 128 rows")
            require(tallies(config), f"on_chip is for tiles of up to {_MOST_TALLIED_ROWS} rows")
        limit = 232 if config.consumers == 2 else self.launch_registers
        require(
            self.accumulators + _WORKING_REGISTERS <= limit,
            f"{self.accumulators} sums leave too few of a thread's {limit} registers",
        )
        self.check_shared_memory()
        require(2 <= self.stages <= _MOST_STAGES, f"stages must be 2 to {_MOST_STAGES}")

    def arguments(self, product: Pass) -> tuple[Argument, ...]:
        def mapped(name: str) -> Argument:
            return Argument("TensorMap", f"{name}_map", f"{product.name}_{name}")

        rows = (
            pointer(product.a, "a", "const Element") if product.gathers else (mapped("a"), mapped("a_step"))
        )
        return (
            *rows,
            mapped("b"),
            *([mapped("then")] if product.then else []),
            Argument("int*", "tickets", f"{product.name}_tickets"),
            Argument("int", "N", product.columns),
            Argument("int", "K", product.a.columns),
        )

    @property
    def panel(self) -> int:
        """The elements in a swizzled row."""
        return 8 * self.vector

    @property
    def tile_warps(self) -> int:
        return 4 * self.config.consumers

    @property
    def threads(self) -> int:
        return 128 * (self.config.consumers + 1)

    @property
    def fragments(self) -> int:
        return self.config.tile_n // self.config.consumers // 64

    @property
    def fragment_stride(self) -> int:
        return 64

    @property
    def fragment_columns(self) -> int:
        return self.config.tile_m

    @property
    def widths(self) -> range:
        """Of wgmma, among which a tile chooses."""
        return range(16, self.config.tile_m + 1, 16)

    @property
    def box_rows(self) -> int:
        """Of the larger of the two boxes in which TMA loads a group's rows."""
        return min(64, self.config.tile_m)

    @property
    def letters(self) -> int:
        """The tiles that may be posted at once. Small ones are short, and the loaders run several ahead."""
        return 2 if self.config.tile_m > 64 else 4

    @cached_property
    def _fixed_bytes(self) -> int:
        config = self.config
        staging = config.consumers * 2 * self.fragments * 16 * 128
        is_routed = any(each.gathers for each in self.passes)
        letters = self.letters * (16 + config.tile_m * (8 if is_routed else 1))
        tally = 4 * MOST_TALLIED_EXPERTS * (is_routed and tallies(config))
        return staging + letters + tally + 16 * (_MOST_STAGES + 3 * self.letters + 1)

    @cached_property
    def stages(self) -> int:
        fitting = (self.shared_limit - self._fixed_bytes) // self.stage_bytes
        return self.config.stages or min(fitting, _MOST_STAGES)

    @cached_property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes + self._fixed_bytes
