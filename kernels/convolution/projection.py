"""A projection whose epilogue convolves it along the tokens, and carries the state from call to call."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from vibegemm.kernels.expressions import cdiv, evaluate
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.extension import Extension
from vibegemm.kernels.family.layout import Layout, require
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.family.product import Product, factor
from vibegemm.kernels.family.specialists import Specialist
from vibegemm.kernels.specs import Spec, Step

_TEMPLATE = "convolution/templates/projection.cu.j2"
_KERNEL_MICROSECONDS = 1.5
"""The latency of a small kernel that follows the product."""
_RESTART_MICROSECONDS = 0.6
_LONG_SEQUENCE = 64
_FORM = (
    "a convolution is fused in the form gemm, cast to its operands' dtype, causal_conv, an optional "
    "activation without attributes, and conv_state of the same values where there is a state"
)


@dataclass(frozen=True)
class Teams:
    """Warps that hold the same columns of a tile. Each team passes them through shared memory in chunks."""

    count: int
    warps: int
    chunk_columns: int

    def bytes(self, config: Config) -> int:
        return self.count * config.tile_m * (self.chunk_columns + 8) * 2


class Projection(Specialist):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        steps = {step.operation.name: step for step in spec.steps}
        require(len(steps) == len(spec.steps) and {"gemm", "cast"} <= steps.keys(), _FORM)
        gemm, cast, convolution = (steps.pop(name) for name in ("gemm", "cast", "causal_conv"))
        carry = steps.pop("conv_state", None)
        self.activation: Step | None = steps.popitem()[1] if steps else None
        projected, self.taps, *state = convolution.inputs
        self.state, self.new_state = (state[0] if state else None), (carry.output if carry else None)
        output = (self.activation or convolution).output
        require(
            not steps
            and (cast.inputs, cast.output) == ((gemm.output,), projected)
            and (not carry or carry.inputs == (projected, self.state))
            and spec.outputs == (output, *filter(None, [self.new_state]))
            and {*gemm.inputs, self.taps, *state} <= set(spec.inputs)
            and (not self.activation or _is_activation(self.activation, convolution.output)),
            _FORM,
        )
        core = spec.core
        dtypes = {cast.attributes["dtype"], *(each.dtype for each in spec.tensors.values())}
        require(dtypes in ({"fp16"}, {"bf16"}), "a fused convolution's tensors must all be fp16, or all bf16")
        require(core.batch == "1", "a fused convolution's sequences share one weight")
        require(
            all(each.layout == "row" for name, each in spec.tensors.items() if name != core.b),
            "of a fused convolution's tensors, only the weight may have the column layout",
        )
        product = Product.of(spec)
        # A header that named the output's strides would claim to follow them.
        folded = tuple(each for each in product.preconditions if not each.startswith(f"{output}."))
        self.product = replace(product, preconditions=folded)
        self.tokens = factor(spec.tensors[core.a].shape[1])
        self.width = int(spec.tensors[str(self.taps)].shape[1])

    def extend(self, config: Config) -> Extension:
        require(not config.fuse_rows, "fuse_rows needs a reduction along the product's rows")
        product, teams = self.product, _teams(config)
        context = {"convolution": self, "teams": teams}
        if teams is None:
            stored = replace(product, output=product.output.aligned_copy("projected"))
            return Extension(stored, _TEMPLATE, context, passes=(f"4 * {product.m} * {product.n}",))
        is_hopper = config.mma == "wgmma"
        return Extension(
            product,
            _TEMPLATE,
            context,
            shared_bytes=teams.bytes(config) * is_hopper,
            # On mma.sync the window takes the place of the operands' fragments.
            registers=(24 + 8 * self.width) * is_hopper,
            instructions=self.width + 8,
        )

    def space(self, problem: Problem, usual: Iterable[Config]) -> Iterator[Config]:
        for config in usual:
            yield replace(config, store="direct", defer_store=False)
            if evaluate(self.tokens, problem.values) < _LONG_SEQUENCE:
                yield replace(config, store="tma" if config.mma == "wgmma" else "staged")

    def estimate(self, layout: Layout, problem: Problem, usual: float) -> float:
        config, teams = layout.config, _teams(layout.config)
        if teams is None:
            return usual + _KERNEL_MICROSECONDS
        tokens = max(1, evaluate(self.tokens, problem.values))
        # A thread waits for the state of each sequence that starts in its rows, one after another.
        own_rows = config.tile_m * config.tile_n / (4 * 32 * teams.count * teams.warps)
        waves = cdiv(cdiv(problem.m, config.tile_m) * cdiv(problem.n, config.tile_n), problem.sms)
        has_seams = problem.m > config.tile_m and config.tile_m % tokens != 0
        return usual + _RESTART_MICROSECONDS * waves * own_rows / tokens + _KERNEL_MICROSECONDS * has_seams


def _is_activation(step: Step, operand: str) -> bool:
    return step.operation.kind == "elementwise" and step.inputs == (operand,) and not step.attributes


def _teams(config: Config) -> Teams | None:
    """None where the product is stored, and a second kernel convolves it.

    That is so where no block holds a whole tile of sums, and where the configuration has a store of its own.
    """
    shares_tiles = config.splits > 1 or config.stream_k
    if config.mma == "scalar" or config.swap or shares_tiles or config.store != "direct":
        return None
    if config.mma == "wgmma":
        count = 2 if config.schedule == "pingpong" else 1
        warps, columns = 4 * config.consumers // count, config.tile_n
        room = 40 * 1024
    else:
        # The chunks take the place of the stages, of which there may be only one.
        count, warps, columns = config.warps_n, config.warps_m, config.tile_n // max(config.warps_n, 1)
        room = (config.tile_m + config.tile_n) * config.tile_k * 2 * max(config.stages, 1)
    for chunk_columns in (64, 32, 16):
        teams = Teams(count, warps, chunk_columns)
        if columns % chunk_columns == 0 and teams.bytes(config) <= room and count <= 8:
            return teams
    return None
