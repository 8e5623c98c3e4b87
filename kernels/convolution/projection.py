"""A projection whose epilogue convolves it along the tokens, and carries the state from call to call."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.extension import Extension
from vibegemm.kernels.family.layout import Layout, require
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.family.product import Product, factor
from vibegemm.kernels.family.specialists import Specialist
from vibegemm.kernels.specs import Spec, Step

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
        self.product = Product.of(spec)
        self.tokens = factor(spec.tensors[core.a].shape[1])
        self.width = int(spec.tensors[str(self.taps)].shape[1])

    def extend(self, config: Config) -> Extension:
        require(not config.fuse_rows, "fuse_rows needs a reduction along the product's rows")
        template = "convolution/templates/projection.cu.j2"
        teams = _teams(config)
        if teams is None:
            stored = replace(self.product, output=self.product.output.aligned_copy("projected"))
            return Extension(stored, template, {"convolution": self, "teams": None})
        return Extension(
            self.product,
            template,
            {"convolution": self, "teams": teams},
            shared_bytes=teams.bytes(config) if config.mma == "wgmma" else 0,
        )

    def space(self, problem: Problem, usual: Iterable[Config]) -> Iterator[Config]:
        return (replace(config, store="direct", defer_store=False) for config in usual)

    def estimate(self, layout: Layout, problem: Problem, usual: float) -> float:
        config, elements = layout.config, problem.m * problem.n
        if _teams(config) is None:
            return usual + 2 + 4 * elements / 2.5e6
        seams = problem.m > config.tile_m
        hidden = config.schedule == "pingpong" or config.blocks_per_sm > 1
        return usual + 1.5 * seams + elements / problem.sms / (1e5 if hidden else 1.6e4)


def _is_activation(step: Step, operand: str) -> bool:
    return step.operation.kind == "elementwise" and step.inputs == (operand,) and not step.attributes


def _teams(config: Config) -> Teams | None:
    """None where the product goes to a workspace, and a second kernel convolves it.

    That is so where no block holds a whole tile of sums, and where a configuration asks for its own store.
    """
    if (
        config.mma == "scalar"
        or config.swap
        or config.splits > 1
        or config.stream_k
        or config.store != "direct"
    ):
        return None
    if config.mma == "wgmma":
        count = 2 if config.schedule == "pingpong" else 1
        warps, columns = min(4 * config.consumers // count, config.tile_m // 16), config.tile_n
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
