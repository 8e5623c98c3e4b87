"""What the quantised K loops change in the layout of the Hopper backbone."""

from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.layout import require
from vibegemm.kernels.family.wgmma import WgmmaLayout
from vibegemm.kernels.specs.operations.quantised import BLOCK

SLICE = 64
"""Of K. One ldmatrix reads so much of a strip of 4-bit weights, which unpacks into 16 registers."""


class PromotingLayout(WgmmaLayout):
    """The tensor cores sum 128 of K at a time into a partial strip, which is then added in FP32."""

    uses = WgmmaLayout.uses | {"ldmatrix"}

    def check(self) -> None:
        require(not self.config.overlap_mma, "promoted sums overlap their MMAs by themselves")
        require(
            self.fragment_columns % (8 * self.pieces) == 0, "a strip's halves must be multiples of 8 wide"
        )
        require(
            self.pieces > 1 or not self.config.ldmatrix,
            "A is held in registers only for a strip's two halves",
        )
        super().check()
        require(self.partials > 0, "the registers do not hold a partial strip beside the sums")

    @property
    def pieces(self) -> int:
        """A strip that is too wide to hold twice is multiplied in halves."""
        return 1 if self.fragment_columns <= 192 else 2

    @property
    def strips(self) -> int:
        """That a warp promotes in each K block."""
        return self.pieces * self.fragments * self.config.tile_k // BLOCK

    @property
    def partials(self) -> int:
        """The strips in flight: two where they fit, so that one is added during the other's MMAs."""
        return min(2, self.strips, self.spare_registers // (self.fragment_columns // self.pieces // 2))


def teams_of(config: Config) -> int:
    """Where a tile has fewer strips than there are consumers, teams of them share out each K block."""
    return max(1, 64 * config.consumers // max(config.tile_n, 64)) if config.mma == "wgmma" else 1


class UnpackingLayout(WgmmaLayout):
    most_consumers = 4

    def check(self) -> None:
        config = self.config
        require(config.swap, "wgmma takes only its first operand from registers, so 4-bit weights need swap")
        require(config.tile_n % 64 == 0, "a tile of 4-bit weights has a multiple of 64 rows")
        require(config.schedule == "cooperative", "4-bit weights need cooperative consumers")
        require(config.consumers % self.teams == 0, "the consumers must form teams of one size")
        require(
            config.tile_k % (SLICE * self.teams) == 0, f"each team needs a multiple of {SLICE} of a K block"
        )
        require(self.teams == 1 or config.store == "direct", "teams that share out K store directly")
        super().check()
        require(
            not config.overlap_mma or self.slices % 2 == 0,
            "overlapped MMAs use two sets of registers in turn, so they need an even number of slices",
        )

    @property
    def teams(self) -> int:
        return teams_of(self.config)

    @property
    def slices(self) -> int:
        """That a warp unpacks of each K block."""
        return self.fragments * self.config.tile_k // self.teams // SLICE
