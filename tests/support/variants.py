"""Specs written briefly or drawn at random, and a variant's kernel run once against its reference."""

import random
from dataclasses import replace

import numpy as np
from support.executors import Job

from vibegemm.kernels.architectures import ARCHITECTURES
from vibegemm.kernels.dtypes import DTYPES
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.feasibility import obstacle
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.family.render import render
from vibegemm.kernels.specs import Op, Spec, Tensor
from vibegemm.kernels.specs.sizes import same_shape
from vibegemm.sandbox.checks.bounds import expect

HOPPER = Config(mma="wgmma", load="tma", swizzle=True, stages=3, schedule="cooperative", overlap_mma=True)
PERSISTENT = replace(HOPPER, persistent=True, store="tma", dependent_launch=True)
PINGPONG = replace(PERSISTENT, schedule="pingpong", consumers=2, tile_m=128, tile_n=128, cluster_m=2)
AMPERE = Config(mma="mma_sync", load="cp_async", swizzle=True, ldmatrix=True, stages=2, store="staged")
BACKBONES = (
    Config(),
    PERSISTENT,
    replace(PERSISTENT, fuse_rows=True),
    replace(PERSISTENT, tile_n=128, consumers=2, tile_m=128, defer_store=True, stages=6),
    replace(HOPPER, store="staged", repack=True),
    replace(HOPPER, tile_m=16, tile_k=128, splits=2, fuse_rows=True),
    replace(HOPPER, splits=2, reduction="second_kernel"),
    replace(HOPPER, swap=True, tile_m=16),
    replace(HOPPER, tile_m=32, tile_n=16, tile_k=128),
    AMPERE,
    replace(AMPERE, persistent=True, fuse_rows=True),
)
SMS = 16


def written(tensors, ops, outputs=("D",), **more):
    """A spec's JSON. A tensor is a shape or a table; an operation is (output, op, *inputs[, attributes])."""
    declared = {"A": ["M", "K"], "B": ["N", "K"], "D": ["M", "N"], **tensors}
    return {
        "variant_id": "variant",
        "tensors": {
            name: {"dtype": "bf16", **(each if isinstance(each, dict) else {"shape": each})}
            for name, each in declared.items()
            if each is not None
        },
        "ops": [
            {
                "op": op,
                "inputs": [each for each in rest if not isinstance(each, dict)],
                "output": output,
                "attributes": rest[-1] if isinstance(rest[-1], dict) else {},
            }
            for output, op, *rest in ops
        ],
        "outputs": list(outputs),
        **more,
    }


def architecture_of(config):
    return ARCHITECTURES["sm80" if config.mma == "mma_sync" else "sm90a"]


def serves(config, spec, dimensions):
    return not obstacle(config, Problem.of(spec, architecture_of(config), dimensions, SMS))


def run_variant(spec, config, dimensions, inputs=None, *, source=None, on_gpu=False):
    """Run a kernel, assert that every element is within the judge's bound, and return the outputs."""
    generator, architecture = np.random.default_rng(0), architecture_of(config)
    source = source or render(config, spec, architecture)

    def stored(name, array):
        tensor = spec.tensors[name]
        return (array.swapaxes(-1, -2) if tensor.layout == "column" else array).astype(
            DTYPES[tensor.dtype].numpy
        )

    def logical(name, array):
        return (array.swapaxes(-1, -2) if spec.tensors[name].layout == "column" else array).astype(np.float64)

    drawn = {name: generator.normal(0, 0.5, spec.shape_of(name, dimensions)) for name in spec.tensors}
    tensors = {name: stored(name, np.asarray(array)) for name, array in (drawn | (inputs or {})).items()}
    job = Job(source, tensors, dimensions, spec.scalars, "sm90a" if on_gpu else architecture.name, SMS)
    results = {
        name: logical(name, array) for name, array in (job.launch() if on_gpu else job.interpret()).items()
    }
    expected = expect(np, spec, dimensions, {name: logical(name, tensors[name]) for name in spec.inputs})
    for name, bounds in expected.items():
        wrong = np.argwhere(bounds.violations(results[name]))
        assert not len(wrong), (
            f"{name} is wrong at {len(wrong)} places, from {wrong[0]}: {config} {spec.text}"
        )
        assert np.mean(bounds.low <= bounds.high) > 0.9, f"{name} is mostly undefined: {spec.text}"
    return results


_UNARY = ("relu", "tanh", "sigmoid", "silu", "mish", "gelu", "gelu_tanh", "softplus", "neg", "abs", "elu")
_BINARY = ("add", "sub", "mul", "min", "max")
_ACROSS = ("rmsnorm", "layernorm", "softmax", "log_softmax", "sum", "mean", "amax", "amin")


class RandomSpec:
    """A product of [b, s, K] and [h * 32, K], with work before it, after it and beside it."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.dtype = self.random.choice(["fp16", "bf16"])
        self.tensors, self.ops, self.results = {}, [], []
        batch = ["b"] if self.random.random() < 0.15 else []
        a = self.operand(["b", "s", "K"])
        for _ in range(1 + (self.random.random() < 0.25)):
            self.results.append(self.apply("gemm", a, self.operand([*batch, "h * 32", "K"])))
        if len(self.results) > 1:
            self.results.append(self.apply("mul", self.apply("silu", self.results[0]), self.results[1]))
        for _ in range(self.random.randint(2, 6)):
            self.results.append(self.follow(self.random.choice(self.results[-2:])))
        outputs = {self.results[-1], self.random.choice([self.results[-1], *self.results])}
        self.spec = self.build(sorted(outputs))
        sizes = {"b": 2, "s": self.random.choice([16, 19, 48]), "h": self.random.choice([1, 3, 4]), "K": 72}
        self.dimensions = {name: sizes[name] for name in self.spec.dimensions}

    def build(self, outputs):
        shapes = Spec.model_construct(**self.parts()).values
        for name in outputs:
            dtype = self.random.choice([self.dtype] * 4 + ["fp32"])
            layout = "column" if len(shapes[name].shape) > 1 and self.random.random() < 0.1 else "row"
            self.tensors[name] = {"shape": list(shapes[name].shape), "dtype": dtype, "layout": layout}
        return Spec.of(self.json(outputs))

    def json(self, outputs):
        return written(
            {"A": None, "B": None, "D": None, **self.tensors}, self.ops, outputs, scalars={"alpha": 0.75}
        )

    def parts(self):
        """Unchecked, since the outputs' shapes are not known yet."""
        described = self.json([op[0] for op in self.ops])
        tensors = {name: Tensor(**each) for name, each in described["tensors"].items()}
        return {**described, "tensors": tensors, "ops": [Op(**each) for each in described["ops"]]}

    def shape(self, name):
        return list(Spec.model_construct(**self.parts()).values[name].shape)

    def tensor(self, shape, dtype=None):
        self.tensors[name := f"x{len(self.tensors)}"] = {"shape": shape, "dtype": dtype or self.dtype}
        return name

    def apply(self, op, *inputs):
        self.ops.append((name := f"y{len(self.ops)}", op, *inputs))
        return name

    def operand(self, shape):
        match self.random.choice(["plain"] * 8 + ["scaled", "cast", "normed"]):
            case "scaled":
                return self.apply("mul", self.tensor(shape), self.tensor([shape[-2], 1], "fp32"))
            case "cast":
                return self.apply("cast", self.tensor(shape, "fp32"), {"dtype": self.dtype})
            case "normed":
                return self.apply("rmsnorm", self.tensor(shape), self.tensor(shape[-1:]))
        return self.tensor(shape)

    def side(self, shape):
        """Something that broadcasts to the shape."""
        pick = self.random.choice
        alike = [name for name in self.results if same_shape(self.shape(name), shape)]
        kind = pick(["number", "scalar", "result", "tensor", "tensor", "tensor"])
        if kind == "tensor":
            kept = [pick([size, size, 1]) for size in shape][self.random.randint(0, len(shape)) :]
            return self.tensor(kept, pick([self.dtype, self.dtype, "fp32"]))
        return {"number": -1.5, "scalar": "alpha", "result": pick(alike)}[kind]

    def follow(self, x):
        pick, shape = self.random.choice, self.shape(x)
        kind = pick(
            ["unary"] * 3 + ["binary"] * 4 + ["across", "across", "heads", "heads", "rope", "rope", "slice"]
        )
        if kind == "binary":
            return self.apply(pick(_BINARY), *self.random.sample([x, self.side(shape)], 2))
        if kind == "across":
            return self.apply(pick(_ACROSS), x, {"axis": pick([-1, -1, -1, -1, 1])})
        if kind in ("heads", "rope") and shape[-1] == "h * 32":
            x = self.apply("reshape", x, {"shape": [*shape[:-1], "h", 32]})
            x = self.apply(
                "permute", x, {"order": pick([[0, 2, 1, 3], [0, 2, 1, 3], [3, 1, 0, 2], [0, 1, 2, 3]])}
            )
        if kind == "rope" and (shape := self.shape(x))[-1] == 32:
            tables = [self.tensor([shape[-2], 16]) for _ in "cs"]
            return self.apply("rope", x, *tables, {"pairs": pick(["half", "adjacent"])})
        if kind == "slice" and shape[-1] == "h * 32":
            return self.apply("slice", x, {"start": 1, "size": "h * 16", "step": pick([1, 2])})
        return self.apply(pick(_UNARY), x)

    def configurations(self):
        """Those of `BACKBONES` that serve it, as they are or with a direct store."""
        forms = ((each, replace(each, store="direct", defer_store=False)) for each in BACKBONES)
        found = (
            next((each for each in pair if serves(each, self.spec, self.dimensions)), None) for pair in forms
        )
        return [each for each in found if each]
