"""The specs of experts, as the kernel family sees them."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from vibegemm.kernels.dtypes import DTYPES
from vibegemm.kernels.experts import cost, space
from vibegemm.kernels.experts.layouts import (
    MOST_TALLIED_EXPERTS,
    AmpereEngine,
    Engine,
    HopperEngine,
    ScalarEngine,
    tallies,
)
from vibegemm.kernels.experts.passes import Argument, Pass, pointer
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.extension import Extension, InfeasibleError
from vibegemm.kernels.family.layout import Layout, require
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.family.product import Matrix, Product, factor
from vibegemm.kernels.family.specialists import Specialist
from vibegemm.kernels.specs import Spec, load_spec
from vibegemm.kernels.specs.experts import activation_of, gate_only, with_activation
from vibegemm.kernels.specs.model import SIXTEEN_BIT

_ENGINES: dict[str, type[Engine]] = {"scalar": ScalarEngine, "mma_sync": AmpereEngine, "wgmma": HopperEngine}


class _Experts(Specialist):
    template: ClassVar[str]
    groups: ClassVar[str]
    """The dimension that counts the groups."""

    def __init__(self, spec: Spec, form: Spec) -> None:
        """`form` is the built-in spec that it must be, but for its activation and some dtypes."""
        super().__init__(spec)
        reason = f"it must have the tensors and operations of {form.variant_id}, with any one activation"
        if (activation := activation_of(spec)) is None:
            raise InfeasibleError(reason)
        self.activation = activation.operation
        form = with_activation(form, self.activation.name)
        require(spec.ops == form.ops and list(spec.tensors) == list(form.tensors), reason)
        result = spec.tensors[spec.outputs[0]].dtype
        require(result in SIXTEEN_BIT, "the result of a grouped product is fp16 or bf16")
        for name, tensor in spec.tensors.items():
            usual = form.tensors[name]
            require((tensor.shape, tensor.layout) == (usual.shape, usual.layout), reason)
            dtypes = {"bf16": [result], "int32": ["int32", "int64"]}.get(usual.dtype, [usual.dtype])
            dtypes += SIXTEEN_BIT if name == "topk_weights" else ()
            require(tensor.dtype in dtypes, f"{name} must be {' or '.join(dtypes)}")

    @abstractmethod
    def passes(self, config: Config) -> Sequence[Pass]: ...

    def backbone(self, config: Config) -> type[Layout]:
        return _ENGINES[config.mma]

    def extend(self, config: Config) -> Extension:
        passes, core = self.passes(config), self.spec.core
        first, output = passes[0], self.matrix(self.spec.outputs[0])
        weights = (first.weights,) * (2 if config.mma == "mma_sync" else 1)
        product = Product(first.a, weights, output, "1", factor(core.m), factor(core.n), factor(core.k))
        context = {"experts": self, "passes": passes, "groups": self.groups, "tallied": False}
        return Extension(product, self.template, context, eight_bit=True)

    def space(self, problem: Problem, usual: Iterable[Config]) -> Iterator[Config]:
        return space.space(problem, problem.values[self.groups])

    def estimate(self, layout: Layout, problem: Problem, usual: float) -> float:
        assert isinstance(layout, Engine)
        return cost.microseconds(layout, problem, problem.values[self.groups])

    def matrix(self, name: str) -> Matrix:
        """A tensor of the spec, or one group's part of it."""
        tensor = self.spec.tensors[name]
        *groups, rows, columns = map(factor, tensor.shape)
        stride = f"{name}.stride0" if groups else None
        return Matrix(name, DTYPES[tensor.dtype], rows, columns, f"{name}.pitch", stride)

    def argument(self, name: str) -> Argument:
        """An input that is read as a dense array."""
        return Argument(f"const {DTYPES[self.spec.tensors[name].dtype].cuda}*", name)


class Grouped(_Experts):
    template = "experts/templates/grouped.cu.j2"
    groups = "E"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec, load_spec("grouped_silu"))

    def passes(self, config: Config) -> Sequence[Pass]:
        require(not config.on_chip, "on_chip needs a second product")
        members = pointer(self.matrix("D"), "d", "Result")
        return [Pass("grouped", self.matrix("A"), self.matrix("B"), "N", members)]

    def routing(self, config: Config) -> tuple[Argument, ...]:
        """The members of `Groups`."""
        return self.argument("offsets"), Argument("int", "groups", "E"), Argument("int", "M")


class Mixture(_Experts):
    template = "experts/templates/mixture.cu.j2"
    groups = "e"

    def __init__(self, spec: Spec) -> None:
        self.is_gated, self.is_int8 = "up" in spec.values, "x_scale" in spec.tensors
        form = load_spec("moe_int8" if self.is_int8 else "moe")
        super().__init__(spec, form if self.is_gated else gate_only(form))
        # The last tile is loaded to a multiple of 16 rows, and TMA is slow to make up those that are missing.
        self.hidden = replace(self.matrix("x"), rows="(t * top + 16)", columns="i").aligned_copy("hidden")
        self.smoothed = replace(self.hidden, name="smoothed", dtype=DTYPES["fp32"])

    def terms(self, config: Config) -> Matrix:
        """What is added up for each token: a row for each slot, or in FP32 for each slice of each slot."""
        rows = replace(self.matrix("y"), rows="t * top")
        if config.on_chip:
            rows = replace(rows, rows="t * top * slices", dtype=DTYPES["fp32"])
        return rows.aligned_copy("terms")

    def passes(self, config: Config) -> Sequence[Pass]:
        x, w13, w2 = map(self.matrix, ("x", "w13", "w2"))
        top, weights, terms = Argument("int", "top"), self.argument("topk_weights"), self.terms(config)
        if config.on_chip:
            require(not self.is_int8, "a row's int8 scale needs the whole row, which no one block has")
            sizes = Argument("int", "slices"), Argument("int", "H", "h")
            members = (*pointer(terms, "terms", "float"), weights, top, *sizes)
            return [Pass("fused", x, w13, "i", members, self.is_gated, gathers=True, then=w2)]
        up: tuple[Argument, ...] = (*pointer(self.hidden, "hidden", "Result"), top)
        down: tuple[Argument, ...] = (*pointer(terms, "terms", "Result"), weights)
        if self.is_int8:
            scales = map(self.argument, ("x_scale", "w13_scale", "smooth_scale"))
            up = (*pointer(self.smoothed, "hidden", "float"), top, *scales)
            down += (Argument("const float*", "hidden_scale"), self.argument("w2_scale"))
        return [
            Pass("up", x, w13, "i", up, self.is_gated, gathers=True),
            Pass("down", self.hidden, w2, "h", down),
        ]

    def routing(self, config: Config) -> tuple[Argument, ...]:
        """The members of `Groups`."""
        sizes = Argument("int", "experts", "e"), Argument("int", "slots", "t * top")
        if tallies(config):
            return self.argument("topk_ids"), *sizes
        return Argument("const int*", "ends"), *sizes, Argument("const int*", "order")

    def extend(self, config: Config) -> Extension:
        extension = super().extend(config)
        limits = [f"e <= {MOST_TALLIED_EXPERTS}"] * tallies(config)
        context = {**extension.context, "tallied": tallies(config)}
        return replace(extension, context=context, preconditions=tuple(limits))
