"""What the quantised products share."""

from dataclasses import replace

from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.layout import require
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.family.product import Product
from vibegemm.kernels.family.specialists import Specialist
from vibegemm.kernels.specs import Spec, load_spec


class Quantised(Specialist):
    """A spec of one operation, whose first two inputs are the backbone's operands."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.step = step = spec.steps[-1]
        require(
            len(spec.steps) == 1
            and len({*step.names, step.output}) == len(spec.tensors) == len(step.inputs) + 1,
            "a quantised product is computed alone, on a spec's own tensors",
        )
        require(
            all(spec.tensors[name].layout == "row" for name in (*step.names[:2], step.output)),
            "a quantised product's operands and output must have the row layout",
        )
        require(
            spec.tensors[step.output].dtype in ("fp16", "bf16", "fp32"),
            "its output must be fp16, bf16 or fp32",
        )
        self.product = Product.of(spec)

    def check(self, config: Config) -> None:
        require(not config.fuse_rows, "fuse_rows needs a reduction along the product's rows")
        require(config.reduction == "last_block", "the last block adds up the parts of a quantised product")

    def dense_twin(self, problem: Problem) -> Problem:
        """The 16-bit GEMM whose A has the same bytes, and whose MMAs take the same time."""
        names = dict(zip((*self.step.names[:2], self.step.output), "ABD", strict=True))
        depth = problem.k * self.product.a.dtype.size // 2
        sizes = {"M": problem.m, "N": problem.n, "K": max(depth, 1)}
        misaligned = frozenset(names[name] for name in problem.misaligned & names.keys())
        twin = Problem.of(load_spec("gemm", "fp16"), problem.architecture, sizes, problem.sms, ())
        return replace(twin, misaligned=misaligned)
