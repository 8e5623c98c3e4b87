"""The trials, on kernels that are modelled in NumPy so that their arithmetic can be chosen."""

import json

import ml_dtypes
import numpy as np
import pytest

from vibegemm.kernels.dtypes import DTYPES
from vibegemm.kernels.specs import load_spec
from vibegemm.sandbox.checks import comparison
from vibegemm.sandbox.checks.bounds import expect
from vibegemm.sandbox.checks.inputs import Draw
from vibegemm.sandbox.checks.tensors import logical
from vibegemm.sandbox.checks.trials import TRIALS, Effort, Subject, run_trials
from vibegemm.sandbox.devices.cpu import Cpu
from vibegemm.sandbox.rejection import RejectedError

SIZES = {"M": 9, "N": 24, "K": 200, "b": 2, "s": 3, "h": 2}
FUSED = ["gemm_addend", "bias_gelu", "bias_gelu_erf", "rmsnorm", "swiglu", "permute_rope"]


def judged(spec, compute, seed=0, **sizes):
    """The kind of the first diagnostic, or None if `compute(inputs, shape)` passes every trial."""
    shape = {name: {**SIZES, **sizes}[name] for name in spec.dimensions}

    def launch(buffers, scalars):
        tensors = {
            name: logical(buffers[name], spec.tensors[name], view).view(view.dtype.numpy)
            for name, view in spec.views(shape).items()
        }
        inputs = {name: tensors[name].astype(np.float32) for name in spec.inputs}
        with np.errstate(all="ignore"):
            results = compute({**inputs, **{name: np.float32(x) for name, x in scalars.items()}}, shape)
            for name, result in results.items():
                tensors[name][...] = result.astype(np.float32).astype(tensors[name].dtype)

    try:
        assert run_trials(Cpu(), spec, shape, Subject(launch), Effort(), seed) == len(TRIALS)
    except RejectedError as error:
        return error.rejection.diagnostics[0].kind
    return None


def in_fp32(spec):
    return lambda inputs, shape: spec.evaluate(np, inputs, shape)


def test_a_softmax_must_subtract_its_maximum():
    def softmax(shift):
        def compute(inputs, shape):
            logits = inputs["A"] @ inputs["B"].T + inputs["bias"]
            powers = np.exp(logits - shift * logits.max(axis=1, keepdims=True))
            return {"D": powers / powers.sum(axis=1, keepdims=True)}

        return compute

    assert [judged(load_spec("bias_softmax"), softmax(shift)) for shift in (1, 0)] == [None, "not_finite"]


def accumulating(add, width=16):
    """A GEMM that takes `width` products at a time into its accumulator."""

    def compute(inputs, shape):
        products = inputs["A"][:, None].astype(np.float64) * inputs["B"][None]
        total = np.zeros(products.shape[:2])
        for k in range(0, shape["K"], width):
            total = add(total, products[..., k : k + width])
        return {"D": total}

    return compute


def truncating(bits):
    """As a tensor core adds: terms are cut to `bits` below the largest, and the sum is cut again."""

    def cut(values, largest, kept):
        unit = np.exp2(np.frexp(largest)[1] - float(kept))
        return np.trunc(values / unit) * unit

    def add(total, products):
        terms = np.dstack([total, products])
        exact = cut(terms, np.abs(terms).max(axis=-1, keepdims=True), bits).sum(axis=-1)
        return cut(exact, exact, min(bits, 24))

    return add


def two_tensor_gemm(operands, output, *ops, **tensors):
    shapes = {"A": ["M", "K"], "B": ["N", "K"], "D": ["M", "N"]}
    declared = {
        name: {"shape": shape, "dtype": output if name == "D" else operands} for name, shape in shapes.items()
    }
    steps = [{"op": "gemm", "inputs": ["A", "B"], "output": "x0" if ops else "D"}]
    for index, (op, *more) in enumerate(ops, 1):
        steps.append(
            {
                "op": op,
                "inputs": [f"x{index - 1}", *more],
                "output": "D" if index == len(ops) else f"x{index}",
            }
        )
    return load_spec(
        json.dumps({"variant_id": "made", "tensors": declared | tensors, "ops": steps, "outputs": ["D"]})
    )


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("name", FUSED)
def test_fp32_arithmetic_passes_and_an_error_of_three_percent_fails(name, dtype):
    spec = load_spec(name, dtype)
    assert judged(spec, in_fp32(spec)) is None
    assert judged(spec, lambda *given: {"D": in_fp32(spec)(*given)["D"] * 1.03}) is not None


@pytest.mark.parametrize("seed", range(12))
def test_random_chains_of_operations_raise_no_false_alarm(seed):
    choices = [
        ("relu",),
        ("tanh",),
        ("silu",),
        ("exp",),
        ("square",),
        ("softmax",),
        ("layernorm",),
        ("mish",),
    ]
    choices += [("div", "x0"), ("sub", "x0"), ("mul", "x0"), ("add", 0.1), ("max", 0.5), ("sqrt",), ("log",)]
    rng = np.random.default_rng(seed)
    spec = two_tensor_gemm(
        "bf16", ("bf16", "fp32")[seed % 2], *(choices[i] for i in rng.integers(15, size=3))
    )
    assert judged(spec, in_fp32(spec), seed) is None


@pytest.mark.parametrize(("bits", "width", "depth"), [(26, 16, 16384), (25, 8, 4096), (24, 4, 64)])
def test_tensor_cores_that_truncate_pass_even_with_fp32_output(bits, width, depth):
    spec = two_tensor_gemm("fp16", "fp32")
    assert judged(spec, accumulating(truncating(bits), width), M=4, N=8, K=depth) is None


def test_fp8_tensor_cores_pass_when_their_sums_move_to_fp32_every_128():
    def add(total, products):
        block = np.zeros_like(total)
        for k in range(0, products.shape[-1], 32):
            block = truncating(14)(block, products[..., k : k + 32])
        return (total + block).astype(np.float32).astype(np.float64)

    spec = two_tensor_gemm("e4m3", "bf16")
    assert judged(spec, accumulating(add, 128), K=2048) is None
    assert (
        judged(spec, lambda inputs, _: {"D": inputs["A"][:, 1:] @ inputs["B"][:, 1:].T}, K=2048) is not None
    )


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("depth", [64, 1024, 8192])
def test_fp16_sums_fail(dtype, depth):
    def add(total, products):
        return (total + products.sum(axis=-1)).astype(np.float16).astype(np.float64)

    assert judged(load_spec("gemm", dtype), accumulating(add), K=depth) == "imprecise"


@pytest.mark.parametrize("name", ["gemm", *FUSED])
@pytest.mark.parametrize("narrower", [ml_dtypes.float8_e4m3fn, np.float16])
def test_bf16_inputs_cast_to_a_narrower_type_fail(name, narrower):
    spec = load_spec(name, "bf16")

    def compute(inputs, shape):
        return spec.evaluate(np, {**inputs, "A": inputs["A"].astype(narrower).astype(np.float32)}, shape)

    assert judged(spec, compute) is not None


def test_one_term_missing_from_a_very_long_sum_fails():
    def compute(inputs, _):
        return {"D": inputs["A"][:, :-1] @ inputs["B"][:, :-1].T}

    assert judged(load_spec("gemm", "fp16"), compute, M=4, N=4, K=65536) == "missing_k"


def test_integer_products_must_be_exact():
    def compute(inputs, _, error=0):
        return {"D": inputs["A"] @ inputs["B"].T + error}

    spec = two_tensor_gemm("int8", "int32")
    assert judged(spec, compute) is None
    assert judged(spec, lambda *given: compute(*given, error=1)) is not None


def test_a_scalar_that_is_ignored_fails():
    spec = load_spec("gemm_addend")
    assert (
        judged(spec, lambda inputs, shape: spec.evaluate(np, {**inputs, **spec.scalars}, shape)) is not None
    )


def test_a_product_may_wait_in_16_bits_for_its_norm():
    def compute(inputs, _):
        product = (inputs["A"] @ inputs["B"].T).astype(ml_dtypes.bfloat16).astype(np.float32)
        return {
            "D": product / np.sqrt((product**2).mean(-1, keepdims=True) + inputs["eps"]) * inputs["gamma"]
        }

    assert judged(load_spec("rmsnorm", "bf16"), compute) is None


@pytest.mark.parametrize("layouts", ["A", "B", "D", "ABD"])
def test_a_large_output_is_compared_in_bands_whatever_the_layouts(monkeypatch, layouts):
    monkeypatch.setattr(comparison, "BAND_ELEMENTS", 500)
    spec = load_spec("gemm").with_tensors({name: {"layout": "column"} for name in layouts})

    def wrong_at_the_end(inputs, shape):
        result = spec.evaluate(np, inputs, shape)
        result["D"][-1, -1] += 1
        return result

    assert judged(spec, in_fp32(spec)) is None
    assert judged(spec, wrong_at_the_end) is not None


def test_nearly_every_element_has_at_most_two_right_answers():
    spec, rng = load_spec("gemm", "bf16"), np.random.default_rng(0)
    inputs = {
        name: rng.standard_normal((64, 1024)).astype(DTYPES["bf16"].numpy).astype(float) for name in "AB"
    }
    expected = expect(np, spec, {"M": 64, "N": 64, "K": 1024}, inputs)["D"]
    assert np.mean(expected.high - expected.low <= np.abs(expected.value) * 2.0**-7) > 0.9


def test_inputs_keep_to_their_stated_range_and_order():
    ends = {"shape": ["N"], "dtype": "int32", "range": [0, "M"], "ascending": True}
    spec = two_tensor_gemm("bf16", "bf16", ("add", "ends"), ends=ends)
    drawn = Draw(spec, {"M": 9, "N": 500, "K": 8}, "wide", np.random.default_rng(0)).inputs()["ends"]
    assert (drawn.min(), drawn.max()) == (0, 9)
    assert (np.diff(drawn) >= 0).all()
