from dataclasses import replace

import pytest
from support.variants import AMPERE, HOPPER, PERSISTENT, PINGPONG, RandomSpec, run_variant, serves, written

from vibegemm.kernels.architectures import ARCHITECTURES
from vibegemm.kernels.candidate.header import parse_header
from vibegemm.kernels.cost.search import shortlist
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.feasibility import obstacle
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.family.render import render
from vibegemm.kernels.specs import Spec, load_spec, parse_shape
from vibegemm.sandbox.judge import Task, judge

SM90A = ARCHITECTURES["sm90a"]
GEMM = ("y", "gemm", "A", "B")
WHOLE_HEADS = replace(AMPERE, tile_n=128, warps_m=4, warps_n=1, store="direct")
RAGGED, HEADS = "150x328x72", "b=2,s=80,h=3,K=72"


def kernels(spec, config):
    return [kernel.name for kernel in parse_header(render(config, spec, SM90A)).kernel]


@pytest.mark.parametrize(
    ("name", "config", "shape"),
    [
        ("bias_gelu", PINGPONG, RAGGED),
        ("bias_gelu_erf", AMPERE, "70x131x72"),
        ("gemm_addend", replace(PINGPONG, tile_n=192), RAGGED),
        ("rmsnorm", replace(PINGPONG, fuse_rows=True), "600x328x72"),
        ("rmsnorm", replace(AMPERE, persistent=True, fuse_rows=True), "70x131x72"),
        ("swiglu", PINGPONG, RAGGED),
        ("swiglu", AMPERE, "70x131x72"),
        ("permute_rope", PINGPONG, HEADS),
        ("permute_rope", replace(HOPPER, tile_m=16, tile_n=32, tile_k=128), "b=3,s=5,h=2,K=200"),
        ("gemm_addend", PINGPONG, RAGGED),
        ("permute_rope", WHOLE_HEADS, "b=3,s=5,h=2,K=72"),
        ("permute_rope_adjacent", PINGPONG, HEADS),
    ],
)
def test_a_builtin_variant_is_one_kernel_and_right(name, config, shape):
    spec = load_spec(name)
    dimensions = parse_shape(spec, shape)
    assert serves(config, spec, dimensions)
    assert kernels(spec, config) == ["gemm"]
    run_variant(spec, config, dimensions)


def _check_random(seed, **how):
    drawn = RandomSpec(seed)
    configs = drawn.configurations()
    run_variant(
        drawn.spec,
        drawn.random.choice([each for each in configs if each.fuse_rows] or configs),
        drawn.dimensions,
        **how,
    )


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph_matches_its_reference(seed):
    _check_random(seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100, 148))
def test_a_random_graph_matches_its_reference_on_the_gpu(seed):
    _check_random(seed, on_gpu=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        (name, shape)
        for name in ("bias_gelu", "rmsnorm", "swiglu", "permute_rope", "permute_rope_adjacent")
        for shape in ("2064x2304x520", "9x4096x2048")
    ],
)
def test_the_judge_passes_the_chosen_kernel_on_the_gpu(name, shape):
    _check_chosen(load_spec(name), shape)


def _check_chosen(spec, shape):
    dimensions = parse_shape(spec, shape)
    (config,) = shortlist(Problem.of(spec, SM90A, dimensions), 1)
    report = judge().check(Task(spec, SM90A, (dimensions,)), render(config, spec, SM90A))
    assert (report.verdict, report.checked_on) == ("passed", "gpu"), report.diagnostics


def test_scales_of_operands_move_behind_the_product():
    scales = {name: {"shape": [size, 1], "dtype": "fp32"} for name, size in (("p", "M"), ("q", "N"))}
    spec = Spec.of(written(scales, [("a", "mul", "p", "A"), ("b", "div", "B", "q"), ("D", "gemm", "a", "b")]))
    assert kernels(spec, PERSISTENT) == ["gemm"]
    run_variant(spec, PERSISTENT, {"M": 70, "N": 72, "K": 72})


@pytest.mark.parametrize(("start", "step", "config"), [("N", 1, PERSISTENT), (1, 2, AMPERE)])
def test_packed_gates_are_read_in_place(start, step, config):
    cuts = [
        (name, "slice", "z", {"start": at, "size": "N", "step": step})
        for name, at in (("gate", 0), ("up", start))
    ]
    ops = [GEMM, ("z", "add", "y", "bias"), *cuts, ("g", "silu", "gate"), ("D", "mul", "g", "up")]
    spec = Spec.of(written({"B": ["2 * N", "K"], "bias": ["2 * N"]}, ops))
    assert kernels(spec, config) == ["gemm"]
    run_variant(spec, config, {"M": 70, "N": 72, "K": 72})


def test_a_reshaped_operand_is_read_in_place():
    ops = [("x", "reshape", "A", {"shape": ["b * M", "K"]}), ("D", "gemm", "x", "B")]
    spec = Spec.of(written({"A": ["b", "M", "K"], "D": ["b * M", "N"]}, ops))
    assert kernels(spec, PERSISTENT) == ["gemm"]
    run_variant(spec, PERSISTENT, {"b": 2, "M": 35, "N": 72, "K": 72})


def _in_heads(name, width):
    return ("heads", "reshape", name, {"shape": ["M", f"N / {width}", width]})


def _operands(dtype, *names):
    return {name: {"shape": ["M" if name == "A" else "N", "K"], "dtype": dtype} for name in names}


MODEL_CODE = {
    "joins_and_choices": written(
        {"E": ["M", 8], "B": ["N", "K + 8"], "limit": ["N"], "first": [1, "N"], "D": ["M + 1", "N"]},
        [
            ("x", "concat", "A", "E"),
            ("y", "gemm", "x", "B"),
            ("above", "gt", "y", "limit"),
            ("whole", "round", "y"),
            ("held", "clamp", "y", -0.5, "limit"),
            ("z", "where", "above", "whole", "held"),
            ("D", "concat", "first", "z", {"axis": 0}),
        ],
    ),
    "head_norm_and_rope": written(
        {"gamma": [64], "cos": ["M", 1, 32], "sin": ["M", 1, 32], "D": ["M", "N / 64", 64]},
        [GEMM, _in_heads("y", 64), ("q", "rmsnorm", "heads", "gamma"), ("D", "rope", "q", "cos", "sin")],
    ),
    "gate_in_scaled_groups": written(
        {
            "U": ["N", "K"],
            "D": {"shape": ["M", "N"], "dtype": "e4m3"},
            "scales": {"shape": ["M", "N / 32"], "dtype": "fp32", "layout": "column"},
        },
        [
            GEMM,
            ("up", "gemm", "A", "U"),
            ("gated", "mul", "y", "up"),
            _in_heads("gated", 32),
            ("sizes", "abs", "heads"),
            ("largest", "amax", "sizes"),
            ("scales", "mul", "largest", 1 / 448),
            ("codes", "div", "heads", "scales"),
            ("D", "reshape", "codes", {"shape": ["M", "N"]}),
        ],
        ("D", "scales"),
    ),
    "fp8_gate": written(
        {**_operands("e4m3", "A", "B", "U"), "p": {"shape": ["M", 1], "dtype": "fp32"}, "bias": ["N"]},
        [
            GEMM,
            ("up", "gemm", "A", "U"),
            ("scaled", "mul", "y", "p"),
            ("biased", "add", "scaled", "bias"),
            ("gate", "silu", "biased"),
            ("D", "mul", "gate", "up"),
        ],
    ),
    "int8_sums": written(
        {**_operands("int8", "A", "B"), "D": {"shape": ["M", "N"], "dtype": "int32"}},
        [("D", "gemm", "A", "B")],
    ),
    "int8_norm": written(
        {**_operands("int8", "B"), "residual": ["M", "N"]},
        [
            ("steps", "mul", "A", 32),
            ("codes", "cast", "steps", {"dtype": "int8"}),
            ("y", "gemm", "codes", "B"),
            ("scaled", "mul", "y", 1 / 32),
            ("total", "add", "scaled", "residual"),
            ("D", "rmsnorm", "total"),
        ],
    ),
}


@pytest.mark.parametrize(
    ("name", "config", "count"),
    [
        ("joins_and_choices", HOPPER, 3),
        ("head_norm_and_rope", PINGPONG, 1),
        ("head_norm_and_rope", WHOLE_HEADS, 1),
        ("gate_in_scaled_groups", replace(PINGPONG, store="direct"), 1),
        ("fp8_gate", replace(PERSISTENT, tile_k=128, tile_n=128, overlap_mma=False), 1),
        ("int8_norm", replace(PINGPONG, tile_k=128, fuse_rows=True), 2),
        ("int8_norm", replace(AMPERE, store="direct"), 3),
        ("int8_sums", replace(HOPPER, tile_k=128), 1),
    ],
)
def test_model_code_is_right_in_so_many_kernels(name, config, count):
    spec = Spec.of(MODEL_CODE[name])
    assert len(kernels(spec, config)) == count
    run_variant(spec, config, {"M": 150, "N": 192, "K": 144})


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODEL_CODE)
@pytest.mark.parametrize("shape", ["2064x2304x520", "9x4096x2048"])
def test_the_judge_passes_model_code_on_the_gpu(name, shape):
    _check_chosen(Spec.of(MODEL_CODE[name]), shape)


def test_what_is_not_fused_is_one_more_kernel_that_reads_one_workspace():
    spec = load_spec("rmsnorm")
    assert kernels(spec, HOPPER) == ["gemm", "write_D"]
    assert len(parse_header(render(HOPPER, spec, SM90A)).workspace) == 1
    run_variant(spec, HOPPER, {"M": 5, "N": 2300, "K": 16})


def test_names_of_cuda_and_of_the_backbone_are_just_names():
    ops = [
        GEMM,
        ("acc", "add", "y", "float"),
        ("threadIdx", "mul", "acc", "work"),
        ("D", "sub", "threadIdx", "row"),
    ]
    spec = Spec.of(written({"float": ["N"], "work": ["M", 1], "row": []}, ops))
    run_variant(spec, PERSISTENT, {"M": 70, "N": 72, "K": 72})


@pytest.mark.parametrize(
    ("name", "config", "shape", "reason"),
    [
        ("rmsnorm", replace(PERSISTENT, fuse_rows=True), "64x16384x64", "<= SMS"),
        ("rmsnorm", replace(PERSISTENT, fuse_rows=True, band=8), RAGGED, "one wave"),
        ("bias_gelu", replace(PERSISTENT, fuse_rows=True), RAGGED, "needs a reduction"),
        ("permute_rope", PINGPONG, "b=2,s=20,h=1,K=64", "s % 16 == 0"),
    ],
)
def test_a_configuration_that_could_hang_or_misplace_rows_is_refused(name, config, shape, reason):
    spec = load_spec(name)
    assert reason in obstacle(config, Problem.of(spec, SM90A, parse_shape(spec, shape)))


def test_a_second_gemm_is_refused_at_its_place():
    spec = Spec.of(written({"W": ["N", "N"]}, [GEMM, ("D", "gemm", "y", "W")]))
    reason = obstacle(Config(), Problem.of(spec, SM90A, {"M": 8, "N": 8, "K": 8}))
    assert "ops[1]" in reason and "two specs" in reason


@pytest.mark.gpu
def test_blocks_that_wait_for_their_row_finish_on_many_streams_at_once():
    torch = pytest.importorskip("torch")
    from vibegemm.kernels import ops

    torch.manual_seed(0)
    a, b, gamma = (torch.randn(shape, device="cuda").bfloat16() for shape in ((2048, 512), (8192, 512), 8192))
    alone = ops.rmsnorm(a, b, gamma)
    torch.cuda.synchronize()
    results = []
    for stream in [torch.cuda.Stream() for _ in range(8)] * 4:
        with torch.cuda.stream(stream):
            results.append(ops.rmsnorm(a, b, gamma))
    torch.cuda.synchronize()
    assert all(torch.equal(each, alone) for each in results)
