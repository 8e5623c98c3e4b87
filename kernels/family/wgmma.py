"""The layout of the Hopper backbone."""

from dataclasses import dataclass, fields
from functools import cached_property

from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.layout import Operand, TiledLayout, require

_MAX_STAGES = 24
_BARRIER_BYTES = 16 * _MAX_STAGES
_WORKING_REGISTERS = 24
"""What a consumer needs for addresses, counters and its epilogue."""


@dataclass(frozen=True)
class Boxes:
    """How an operand's tile is cut into panels, and each panel among the blocks that share it."""

    panels: int
    rows: int
    """Of a panel."""
    box_rows: int
    """Of a panel, that this block loads."""


class WgmmaLayout(TiledLayout):
    template = "family/templates/wgmma.cu.j2"
    uses = frozenset(each.name for each in fields(Config)) - {"ldmatrix", "warps_m", "warps_n", "on_chip"}

    most_consumers = 3

    def check(self) -> None:
        require(self.architecture.name == "sm90a", "wgmma needs sm90a")
        super().check()
        self._check_pipeline()
        self._check_tile()
        self._check_store()
        self.check_shared_memory()
        require(
            self.config.cluster_k == 1 or self.partial_bytes <= 2 * self.stages * self.stage_bytes,
            "half a tile's sums must fit where the stages were",
        )
        require(not self.config.overlap_mma or self.stages > 1, "overlapped MMAs need two stages")
        require(
            self.fragment_columns // 2 + _WORKING_REGISTERS + 2 <= self.launch_registers,
            f"one wgmma does not fit the {self.launch_registers} registers that a thread starts with",
        )
        require(
            self.spare_registers >= 0,
            f"{self.live_registers} live values leave too few of a thread's {self.register_limit} registers",
        )

    def _check_pipeline(self) -> None:
        config = self.config
        require(config.load != "cp_async", "the Hopper backbone loads by threads or by TMA")
        require(config.load != "tma" or config.swizzle, "TMA needs swizzle, or its boxes are 16 bytes wide")
        require(config.load == "tma" or config.stages == 1, "a pipeline of several stages needs TMA")
        require(config.load == "tma" or not self.specialised, "a producer warp needs TMA")
        require(config.load == "tma" or config.cache_policy == "default", "cache policies need TMA")
        require(self.specialised or not self.extension.copy_warps, "its copying warps need a producer warp")
        require(config.stages <= _MAX_STAGES, f"stages must be at most {_MAX_STAGES}")
        require(1 <= config.consumers <= self.most_consumers, f"consumers must be 1 to {self.most_consumers}")
        require(
            config.cluster_m in (1, 2, 4) and config.cluster_n in (1, 2, 4), "a cluster's sides are 1, 2 or 4"
        )
        require(config.cluster_k in (1, 2), "cluster_k must be 1 or 2")
        if config.cluster_k == 2:
            require(
                config.splits == 2 and not self.sums_apart, "cluster_k needs two splits and no second kernel"
            )
            require(
                self.specialised and not config.persistent,
                "cluster_k needs a producer warp and one tile a block",
            )
        require(self.launched_cluster <= 4, "a cluster has at most 4 blocks")
        if not self.specialised:
            require(not config.persistent, "a persistent scheduler needs a producer warp")
            require(not config.overlap_mma, "overlapped MMAs need a producer warp")
            require(self.cluster == 1, "multicast needs a producer warp")
        if config.schedule == "pingpong":
            require(config.consumers == 2 and config.persistent, "ping-pong needs two persistent consumers")
        require(
            not config.serpentine or config.persistent, "a serpentine K order needs a persistent scheduler"
        )
        require(0 <= config.prefetch <= 64, "prefetch must be 0 to 64")
        require(
            not config.prefetch or (config.dependent_launch and self.specialised),
            "prefetching needs dependent launch and a producer warp",
        )

    def _check_tile(self) -> None:
        config, weights = self.config, len(self.product.weights)
        depths = (128, 256, 512) if self.is_eight_bit else (64, 128, 256, 512)[: 3 + self.unpacks]
        require(config.tile_k in depths, f"tile_k must be one of {', '.join(map(str, depths))}")
        require(
            self.sum_type == "float" or self.fragment_columns % 16 == 0 or self.fragment_columns <= 24,
            "an integer wgmma's width must be 8, 24 or a multiple of 16",
        )
        require(max(config.tile_m, config.tile_n) <= 256, "a tile's sides must be at most 256")
        require(
            self.fragment_columns % (8 * weights) == 0, f"wgmma's width must be a multiple of {8 * weights}"
        )
        if self.is_short:
            require(
                config.tile_m % 16 == 0 and self.tile_warps == 4,
                "a short tile is 16, 32 or 48 rows of one consumer",
            )
            require(config.load == "tma", "a tile of fewer than 64 rows needs TMA")
            require(
                config.tile_m * 128 + config.tile_n * self.row_bytes(self.operands[1]) >= 64 * 128,
                "wgmma would read past the stage",
            )
            require(self.operands[0].k_major, "a short tile needs an A that is contiguous along K")
        else:
            rows = config.tile_n if config.swap else config.tile_m
            step = 16 * self.tile_warps
            require(
                rows % step == 0, f"{self.tile_warps // 4} consumers of a tile need a multiple of {step} rows"
            )
        require(weights == 1 or not config.swap, "paired weights cannot be swapped")
        require(weights == 1 or config.load == "tma", "paired weights need TMA")
        for operand in self.operands:
            require(
                operand.k_major or operand.extent % 64 == 0, "a transposed operand's tile is a multiple of 64"
            )
            require(
                operand.k_major or operand.extent == self._side(operand),
                "paired weights cannot be transposed",
            )
            require(
                self.boxes(operand).box_rows % 8 == 0 and operand.extent % operand.sharers == 0,
                "each block's share of a multicast tile must be a multiple of 8 rows",
            )

    def _check_store(self) -> None:
        config = self.config
        if config.swap:
            require(config.store != "staged", "a swapped product is stored directly or by TMA")
            require(
                config.store == "direct" or not self.extension.template or self.unpacks,
                "a swapped variant is stored directly",
            )
        require(config.store == "tma" or not self.streams_output, "a policy for the output needs a TMA store")
        if config.defer_store:
            require(
                config.store == "tma" and config.persistent and config.schedule == "cooperative",
                "a deferred store needs TMA stores and persistent cooperative consumers",
            )

    def _side(self, operand: Operand) -> int:
        return self.config.tile_m if operand.tile == "a" else self.config.tile_n

    def boxes(self, operand: Operand) -> Boxes:
        tile_k = self.config.tile_k
        if operand.k_major:
            panels = self.row_bytes(operand) // self.panel_bytes(operand)
            return Boxes(panels, self._side(operand), operand.extent // operand.sharers)
        return Boxes(operand.extent // self.panel, tile_k, tile_k // operand.sharers)

    def panel_bytes(self, operand: Operand) -> int:
        """Of a row of one panel. Only packed weights have K blocks of less than the widest swizzle."""
        return min(128, self.row_bytes(operand)) if self.config.swizzle else 16

    def multicast_mask(self, operand: Operand) -> str:
        """The ranks that share this operand's tile, as a CUDA expression."""
        cluster_m, cluster_n = self.config.cluster_m, self.config.cluster_n
        if operand.tile == "a":
            mask, first = sum(1 << rank * cluster_m for rank in range(cluster_n)), "rank_m"
        else:
            mask, first = (1 << cluster_m) - 1, "rank_n * CLUSTER_M"
        return f"{mask:#b} << {first if self.config.cluster_k == 1 else f'(first_rank + {first})'}"

    @property
    def specialised(self) -> bool:
        return self.config.schedule != "uniform"

    @property
    def unpacks(self) -> bool:
        """Whether wgmma takes the weights from registers, into which the extension unpacks them."""
        return self.operands[1].is_packed

    @property
    def is_short(self) -> bool:
        """Whether the tile has fewer rows than wgmma computes."""
        return self.config.tile_m < 64 and not self.config.swap

    @property
    def clears_sums(self) -> bool:
        """Whether the epilogue needs the accumulators' registers back as it goes."""
        return self.config.persistent and (self.config.store == "staged" or self.sums_in_place)

    @property
    def streams_output(self) -> bool:
        return self.config.cache_policy.endswith("output")

    @property
    def panel(self) -> int:
        return self.vector * (8 if self.config.swizzle else 1)

    @property
    def teams(self) -> int:
        """The sets of `tile_warps` that each sum a share of every K block. An extension adds them up."""
        return 1

    @property
    def tile_warps(self) -> int:
        return 4 if self.config.schedule == "pingpong" else 4 * self.config.consumers // self.teams

    @property
    def fragments(self) -> int:
        rows = self.config.tile_n if self.config.swap else self.config.tile_m
        return max(1, rows // (16 * self.tile_warps))

    @property
    def fragment_stride(self) -> int:
        return 64

    @property
    def fragment_columns(self) -> int:
        return self.config.tile_m if self.config.swap else self.config.tile_n

    @property
    def consumer_registers(self) -> int | None:
        """What setmaxnreg gives a consumer, where an even share would be too few."""
        if not self.specialised or self.config.consumers in (1, 4) or self.config.blocks_per_sm > 1:
            return None
        if self.config.consumers == 3:
            return 160
        if self.extension.copy_warps:
            return 232
        # A variant's early loads take whatever is left.
        return 240 if self.accumulators >= (128 if self.extension.template else 176) else 232

    @property
    def producer_registers(self) -> int:
        consumers = self.config.consumers
        return (consumers + 1) * self.launch_registers - consumers * self.register_limit

    @property
    def threads(self) -> int:
        # setmaxnreg acts on whole warpgroups; without it, one warp is producer enough.
        producer = 128 if self.consumer_registers else 32 * (self.specialised + self.extension.copy_warps)
        return 128 * self.config.consumers + producer

    @property
    def register_limit(self) -> int:
        return self.consumer_registers or self.launch_registers

    @property
    def live_registers(self) -> int:
        return self.accumulators + self.held_chunks * self.chunk_columns // 4 + self.extension.registers

    @property
    def spare_registers(self) -> int:
        return self.register_limit - self.live_registers - _WORKING_REGISTERS

    @property
    def chunk_columns(self) -> int:
        """The width of the pieces in which a warp stages its results."""
        widths = (64, 32) if self.config.store == "tma" and not self.config.swap else ()
        return next((width for width in widths if self.result_columns % width == 0), self.result_columns)

    @property
    def chunk_swizzle(self) -> int:
        if self.config.swap:
            return 32
        return 2 * self.chunk_columns if self.chunk_columns in (32, 64) else 0

    @property
    def storing_warps(self) -> int:
        return (
            self.config.tile_m // 16
            if self.is_short and self.config.consumers == 1
            else 4 * self.config.consumers
        )

    @property
    def chunks(self) -> int:
        """Of one warp's part of a tile."""
        return self.fragments * self.result_columns // self.chunk_columns

    @property
    def held_chunks(self) -> int:
        return self.chunks - self.buffers if self.config.defer_store else 0

    @cached_property
    def _buffer_bytes(self) -> int:
        """Of one buffer for each warp."""
        padding = {"direct": -self.chunk_columns, "staged": 8, "tma": 0}[self.config.store]
        return self.storing_warps * 16 * (self.chunk_columns + padding) * 2

    @cached_property
    def _room(self) -> int:
        return self.shared_limit - self.extension.shared_bytes - _BARRIER_BYTES

    @cached_property
    def stages(self) -> int:
        least_buffers = (
            2 if self.config.store == "tma" and self.chunks > 1 and self.chunk_columns <= 64 else 1
        )
        fitting = (self._room - least_buffers * self._buffer_bytes) // self.stage_bytes
        return self.config.stages or min(fitting, _MAX_STAGES)

    @cached_property
    def buffers(self) -> int:
        """Output chunks that a warp can have on their way. They take the room that the stages leave."""
        if self.config.store != "tma":
            return 1
        return max(1, min(self.chunks, (self._room - self.stages * self.stage_bytes) // self._buffer_bytes))

    @cached_property
    def shared_bytes(self) -> int:
        buffers = self.stages * self.stage_bytes + self.buffers * self._buffer_bytes
        return buffers + self.extension.shared_bytes + _BARRIER_BYTES
