"""The FP32 convolution and its gradients. Both transpose through shared memory, and are bound by memory."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import ClassVar

from vibegemm.kernels.dtypes import DTYPES
from vibegemm.kernels.expressions import cdiv, evaluate
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.extension import Extension
from vibegemm.kernels.family.layout import Layout, require
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.family.product import Matrix, Product, factor
from vibegemm.kernels.family.specialists import Specialist
from vibegemm.kernels.specs import Spec

_STATIC_SHARED_BYTES = 48 * 1024
_MOST_LOADS = 40
"""That a thread has in flight."""

# Tokens, channels, threads for each channel, and how x is loaded where the card has the choice.
_SHORT_TILES = ((1, 128, 1, "threads"), (4, 128, 1, "cp_async"), (16, 64, 2, "cp_async"))
_LONG_TILES = ((64, 32, 4, "cp_async"), (128, 32, 8, "cp_async"))


class ConvolutionLayout(Layout):
    """A block takes `tile_m` tokens of `tile_n` channels, with `warps_m` threads for each channel."""

    template = "convolution/templates/standalone.cu.j2"
    uses = frozenset({"tile_m", "tile_n", "warps_m", "load", "dependent_launch"})

    def check(self) -> None:
        config, width = self.config, int(self.product.k)
        require(min(config.tile_m, config.tile_n, config.warps_m) >= 1, "a tile's sides must be at least 1")
        require(config.tile_n % 32 == 0, "a tile's channels must be a multiple of 32")
        require(config.tile_m % config.warps_m == 0, "warps_m must divide a tile's tokens")
        require(self.threads <= 1024, "tile_n * warps_m threads exceed a block's 1024")
        floats = max(config.tile_m + width, config.warps_m * width) * config.tile_n
        require(4 * floats <= _STATIC_SHARED_BYTES, "the tile exceeds 48 KiB of shared memory")
        require(floats <= _MOST_LOADS * self.threads, f"a thread would load more than {_MOST_LOADS} values")
        require(config.load != "tma", "the rows of x are seldom aligned enough for TMA")
        require(config.load == "threads" or self.architecture.capability >= (8, 0), "cp.async needs SM80")
        require(
            not config.dependent_launch or self.architecture.capability >= (9, 0),
            "dependent launch needs SM90",
        )

    @cached_property
    def aligned(self) -> tuple[str, ...]:
        """None: even its asynchronous copies take one element each."""
        return ()

    @property
    def threads(self) -> int:
        return self.config.tile_n * self.config.warps_m


class _Standalone(Specialist):
    """To the family it is a product of tokens by channels by taps, with a batch for each sequence."""

    template: ClassVar[str]
    operations: ClassVar[tuple[str, ...]]
    tiles: ClassVar[tuple[tuple[int, int, int, str], ...]]
    covers_halo: ClassVar[bool]
    """Whether the tiles span all of x, and not just its tokens."""

    def __init__(self, spec: Spec, **names: str) -> None:
        """`names` gives the spec's tensor for each of the kernel's."""
        super().__init__(spec)
        self.names = names
        require(
            len(spec.steps) == len(self.operations) and sorted(names.values()) == sorted(spec.tensors),
            f"{' with '.join(self.operations)} is computed alone, on a spec's own tensors",
        )
        require(
            all((each.dtype, each.layout) == ("fp32", "row") for each in spec.tensors.values()),
            f"{self.operations[0]} takes fp32 tensors in the row layout",
        )
        sequences, channels, length = map(factor, spec.tensors[names["x"]].shape)
        width = str(spec.tensors[names["w"]].shape[1])
        tokens = factor(spec.tensors[names["y"]].shape[1])
        x, w, y = (
            Matrix(names[name], DTYPES["fp32"], rows, columns, f"{names[name]}.pitch")
            for name, rows, columns in (
                ("x", channels, length),
                ("w", channels, width),
                ("y", tokens, channels),
            )
        )
        self.product = Product(x, (w,), y, sequences, tokens, channels, width)

    def backbone(self, config: Config) -> type[Layout]:
        return ConvolutionLayout

    def extend(self, config: Config) -> Extension:
        context = {"names": self.names, **self.spec.steps[0].attributes}
        return Extension(self.product, self.template, context)

    def space(self, problem: Problem, usual: Iterable[Config]) -> Iterator[Config]:
        capability = problem.architecture.capability
        for tokens, channels, runs, load in self.tiles:
            tile = Config(tile_m=tokens, tile_n=channels, warps_m=runs, dependent_launch=capability >= (9, 0))
            yield tile.apply({"load": load}) if capability >= (8, 0) else tile

    def estimate(self, layout: Layout, problem: Problem, usual: float) -> float:
        config, halo = layout.config, problem.k - 1
        # Not the problem's M, which the dispatcher rounds up: one token is quite unlike eight.
        length = evaluate(self.product.m, problem.values) + halo * self.covers_halo
        blocks = problem.batch * cdiv(problem.n, config.tile_n) * cdiv(length, config.tile_m)
        # Memory serves long rows of x best, and each run of tokens handles its halo again.
        memory = self.spec.traffic(problem.values) / 2.9e6 * (1 + min(config.tile_n / config.tile_m, 1) / 20)
        issue = blocks * config.tile_n * (config.tile_m + halo * config.warps_m) / problem.sms / 4500
        run = config.tile_m / config.warps_m / 30
        return (1 if config.dependent_launch else 2) + run + max(memory, issue) + 0.1 * issue


class Forward(_Standalone):
    template = "convolution/templates/forward.cu.j2"
    operations = ("ssm_conv",)
    tiles = (*_SHORT_TILES, *_LONG_TILES, (256, 32, 8, "threads"))
    covers_halo = False

    def __init__(self, spec: Spec) -> None:
        step = spec.steps[-1]
        super().__init__(spec, **dict(zip("xwy", (*step.names, step.output), strict=False)))


class Backward(_Standalone):
    template = "convolution/templates/backward.cu.j2"
    operations = ("ssm_conv_x_gradient", "ssm_conv_w_gradient")
    tiles = (*_SHORT_TILES, *_LONG_TILES)
    covers_halo = True

    def __init__(self, spec: Spec) -> None:
        steps = {step.operation.name: step for step in spec.steps}
        require(steps.keys() == set(self.operations), "the gradients of x and w are computed together, alone")
        of_x, of_w = (steps[name] for name in self.operations)
        require(of_x.inputs[0] == of_w.inputs[0], "both gradients must come from that of one output")
        (y, w), (_, x) = of_x.names, of_w.names
        super().__init__(spec, x=x, w=w, y=y, d_x=of_x.output, d_w=of_w.output)
