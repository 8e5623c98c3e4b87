import json
import pickle

import numpy as np
import pytest
from support.variants import written

from vibegemm.kernels.dtypes import DTYPES
from vibegemm.kernels.errors import InputError
from vibegemm.kernels.specs import (
    backbone_of,
    builtin_ids,
    format_shape,
    load_spec,
    parse_shape,
    solve_dimensions,
)
from vibegemm.kernels.specs.operations.elementwise import round_to

GEMM = ("y", "gemm", "A", "B")


def load(*arguments, **more):
    return load_spec(json.dumps(written(*arguments, **more)))


@pytest.mark.parametrize("name", builtin_ids())
def test_a_builtin_spec_survives_its_text_and_a_pickle(name):
    spec = load_spec(name)
    assert spec.variant_id == name and spec.steps
    assert (
        load_spec("\ufeff" + spec.text.replace(",", ",\r\n", 1)) == spec == pickle.loads(pickle.dumps(spec))
    )
    assert all(parse_shape(spec, format_shape(spec, shape)) == shape for shape in spec.shapes)


def test_a_dtype_retypes_the_16_bit_tensors_and_casts_alone():
    tensors = {"A": {"shape": ["M", "K"], "dtype": "float32"}}
    spec = load(tensors, [("a", "cast", "A", {"dtype": "BF16"}), ("D", "gemm", "a", "B")])
    retyped = load_spec(spec.text, "half")
    assert [each.dtype for each in retyped.tensors.values()] == ["fp32", "fp16", "fp16"]
    assert (spec.core.dtype, retyped.core.dtype) == ("bf16", "fp16")


def test_operations_may_be_written_in_any_order():
    spec = load({}, [("D", "relu", "y"), ("unused", "exp", "y"), GEMM])
    assert [step.output for step in spec.steps] == ["y", "D"]


def test_work_and_traffic_count_both_weights_of_a_gate():
    spec, shape = load_spec("swiglu"), {"M": 3, "N": 5, "K": 7}
    assert spec.flops(shape) == 2 * 2 * 3 * 5 * 7
    assert spec.traffic(shape) == 2 * (3 * 7 + 2 * 5 * 7 + 3 * 5)


def test_a_variants_backbone_is_the_plain_gemm_of_its_core():
    spec = load_spec("permute_rope", "fp16")
    plain, shape = backbone_of(spec, {"b": 2, "s": 5, "h": 3, "K": 64})
    assert plain == load_spec("gemm", "fp16") and shape == {"M": 10, "N": 384, "K": 64}


FAULTS = [
    ({}, [GEMM, ("z", "add", "y", "D"), ("D", "relu", "z")], r"ops\[\d\].*cycle.*z"),
    ({}, [GEMM, ("D", "gelu_than", "y")], r"ops\[1\].*Unknown operation 'gelu_than'.*'gelu_tanh'"),
    ({}, [GEMM, ("D", "add", "y", "bias")], r"ops\[1\].*'bias' is undefined"),
    ({"bias": ["M"]}, [GEMM, ("D", "add", "y", "bias")], r"ops\[1\].*\[M, N\] and \[M\] do not broadcast"),
    ({"B": ["K", "N"]}, [("D", "gemm", "A", "B")], r"ops\[0\].*column"),
    ({"D": ["N", "M"]}, [("D", "gemm", "A", "B")], r"tensors.D.*\[N, M\].*\[M, N\]"),
    ({}, [GEMM, ("D", "relu", "y", "y")], r"ops\[1\].*takes 1"),
    (
        {},
        [GEMM, ("D", "rmsnorm", "y", {"epsilon": 1})],
        r"ops\[1\].*attributes: Unknown key 'epsilon'.*'eps'",
    ),
    ({}, [GEMM, ("D", "softmax", "y", {"dim": 1})], r"ops\[1\].*Unknown key 'dim'. Known: axis"),
    ({}, [GEMM, ("D", "reshape", "y", {"shape": [-1, "N"]})], r"ops\[1\].*negative size"),
    ({}, [GEMM, ("D", "concat", "y", "A", {"axis": 0})], r"ops\[1\].*differ only in axis 0"),
    ({"x": {"shape": ["N"], "range": [1, 0]}}, [("D", "gemm", "A", "B")], r"tensors.x.range.*lowest"),
    ({"x": {"shape": ["N"], "range": [0, "Q"]}}, [("D", "gemm", "A", "B")], r"tensors.x.range.*'Q'"),
    ({}, [GEMM, ("D", "softmax", "y", {"axis": 2})], r"ops\[1\].*no axis 2"),
    ({}, [GEMM, ("D", "reshape", "y", {"shape": ["M", "K"]})], r"ops\[1\].*same number"),
    ({}, [GEMM, ("D", "permute", "y", {"order": [0, 0]})], r"ops\[1\].*each axis"),
    ({}, [GEMM, GEMM, ("D", "relu", "y")], r"ops\[1\].*ops\[0\].*already"),
    ({}, [GEMM], r"outputs\[0\].*no operation computes 'D'"),
    ({}, [GEMM, ("D", "mul", "y", 1e39)], r"ops.1.inputs.1.*FP32"),
    ({}, [GEMM, ("D", "mul", "y", True)], r"ops.1.inputs.1"),
    ({"B": {"shape": ["N", "K"], "dtype": "fp16"}}, [("D", "gemm", "A", "B")], r"ops\[0\].*bf16 and fp16"),
    ({"B": {"shape": ["N", "K"], "dtype": "fp12"}}, [("D", "gemm", "A", "B")], r"tensors.B.dtype"),
    ({"N": ["N"]}, [("D", "gemm", "A", "B")], r"'N' names two"),
    ({"x); trap(": ["N"]}, [("D", "gemm", "A", "B")], r"tensors.*is not a name"),
    ({"x\n": ["N"]}, [("D", "gemm", "A", "B")], r"is not a name"),
    ({"x": ["N; trap()"]}, [("D", "gemm", "A", "B")], r"tensors.x.shape.0"),
    ({"x": ["lambda"]}, [("D", "gemm", "A", "B")], r"tensors.x.shape.0"),
    ({}, [GEMM, *((f"z{i}", "relu", "y") for i in range(64))], r"ops: .*at most 64"),
]


@pytest.mark.parametrize(("tensors", "ops", "message"), FAULTS)
def test_a_fault_is_located(tensors, ops, message):
    with pytest.raises(InputError, match=message):
        load(tensors, ops)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gem", "Unknown spec 'gem'.*gemm"),
        ("../model", "Unknown spec"),
        ('{"a": 1,\n}', "trailing comma.*line 1 column 8"),
        ("// A remark.\n{}", "not valid JSON.*line 1"),
        ('{"ops": 1, "ops": 2}', "'ops' appears twice"),
        ("[" * 20000, "not valid JSON"),
        ("{" + " " * 70000, "limit of 64 KiB"),
    ],
)
def test_a_text_that_is_no_spec_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        load_spec(text)


def test_a_size_keeps_nothing_but_its_arithmetic():
    spec = load({"x": ["(N # */ trap();\n + 0)"]}, [GEMM, ("D", "add", "y", "x")])
    assert spec.tensors["x"].shape == ("N + 0",)


@pytest.mark.parametrize(
    "text", ["16x256x64", " 16 X 256 × 64 ", "(16, 256, 64)", "k=64, m=16, n=256", "M16 N256 K64"]
)
def test_a_shape_is_read_as_people_write_it(text):
    assert parse_shape(load_spec("gemm"), text) == {"M": 16, "N": 256, "K": 64}


def test_three_sizes_are_those_of_the_gemm_whatever_the_dimensions():
    assert parse_shape(load_spec("permute_rope"), "16x256x64") == {"b": 1, "s": 16, "h": 2, "K": 64}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("gemm", "16x16", "has 2 sizes"),
        ("gemm", "0x16x16", "1 or more"),
        ("gemm", "M=1,N=1,K=-1", "K is -1"),
        ("gemm", "M=1,N=1,Q=1", "dimensions M, N, K"),
        ("gemm", "M=1,M=1,K=1", "twice"),
        ("gemm", "1.5x2x3", "neither"),
        ("gemm", "1x1x" + "9" * 30, "it must be 1 to"),
        ("permute_rope", "16x200x64", r"N is 200, and it must be h \* 128"),
    ],
)
def test_a_bad_shape_says_why(name, text, message):
    with pytest.raises(InputError, match=message):
        parse_shape(load_spec(name), text)


@pytest.mark.parametrize("heads", [["N / 96", 96], ["h", "N / h"], [3, "N / 3 / 80", 80]])
def test_an_axis_may_be_split_by_any_size(heads):
    spec = load({"D": ["M", *heads]}, [GEMM, ("D", "reshape", "y", {"shape": ["M", *heads]})])
    shape = {name: {"N": 480, "h": 5}.get(name, 1) for name in spec.dimensions}
    spec.check_shape(shape)
    assert np.prod(spec.shape_of("D", shape)) == 480


def test_a_shape_that_does_not_divide_is_refused_at_its_operation():
    spec = load({"D": ["M", "N // 8", 8]}, [GEMM, ("D", "reshape", "y", {"shape": ["M", "N // 8", 8]})])
    with pytest.raises(InputError, match=r"ops\[1\].*\[4, 12\] and \[4, 1, 8\]"):
        parse_shape(spec, "4x12x4")


def test_dimensions_follow_from_the_tensors_shapes():
    spec = load_spec("permute_rope")
    assert solve_dimensions(spec, {"A": (2, 0, 32), "B": (384, 32)}) == {"b": 2, "s": 0, "h": 3, "K": 32}
    with pytest.raises(InputError, match="Axis 1 of B is 31, and it must be K = 32"):
        solve_dimensions(spec, {"A": (2, 5, 32), "B": (384, 31)})


@pytest.mark.parametrize("name", ["fp16", "bf16", "e4m3", "e5m2"])
def test_rounding_agrees_with_the_dtypes_own(name):
    generator = np.random.default_rng(0)
    values = (generator.uniform(-1, 1, 20000) * 2.0 ** generator.integers(-30, 9, 20000)).astype(np.float32)
    rounded = round_to(np, values.astype(np.float64), DTYPES[name])
    np.testing.assert_array_equal(rounded, values.astype(DTYPES[name].numpy).astype(np.float64))


@pytest.mark.parametrize(
    ("name", "first", "second"), [("permute_rope", 3, 67), ("permute_rope_adjacent", 6, 7)]
)
def test_rope_turns_each_pair_by_the_angle_of_its_position(name, first, second):
    shape, generator = {"b": 2, "s": 3, "h": 2, "K": 4}, np.random.default_rng(0)
    a, b, angles = (
        generator.normal(size=(2, 3, 4)),
        generator.normal(size=(256, 4)),
        generator.normal(size=(3, 64)),
    )
    d = load_spec(name).evaluate(np, {"A": a, "B": b, "cos": np.cos(angles), "sin": np.sin(angles)}, shape)[
        "D"
    ]
    turned = complex(a[1, 2] @ b[128 + first], a[1, 2] @ b[128 + second]) * np.exp(1j * angles[2, 3])
    assert complex(d[1, 1, 2, first], d[1, 1, 2, second]) == pytest.approx(turned)
