import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from vibegemm.kernels.errors import InputError
from vibegemm.kernels.specs import load_spec, parse_shape
from vibegemm.sandbox.bench.cases import select
from vibegemm.sandbox.bench.measuring import disagreement
from vibegemm.sandbox.bench.models import llm_shapes
from vibegemm.sandbox.bench.results import Case, Result, Results
from vibegemm.sandbox.bench.workloads import workloads
from vibegemm.sandbox.reports import ShapeTiming
from vibegemm.server.cli import main


def result(shape, **times):
    timing = ShapeTiming(shape={}, flops=10**9, rounds={label: (time,) * 14 for label, time in times.items()})
    return Result(case=Case(spec="gemm", shape=shape, dtype="bf16", target=1.1), timing=timing)


def saved(path, *results, gpu="H100"):
    path.write_text(Results(gpu=gpu, software="test", results=results).model_dump_json())
    return ["--show", str(path)]


def test_selects_rows_and_users_shapes():
    assert len(select(["gemm"], [], None, [])) == 14
    assert {case.spec for case in select([], [], None, [])} == set(workloads())
    assert [str(case) for case in select([], [], None, ["fp16 8192"])] == ["gemm fp16 8192x8192x8192"]
    assert [str(case) for case in select([], ["8 x 16 x 32", "M=8,N=16,K=32"], "Half", [])] == [
        "gemm fp16 8x16x32"
    ]
    with pytest.raises(InputError, match="No row"):
        select([], [], None, ["nothing"])


def test_llm_shapes_are_seeded_and_span_decode_to_prefill():
    shapes = llm_shapes(0)
    assert shapes == llm_shapes(0) != llm_shapes(1) and len(set(shapes)) == 40
    rows = [int(shape.split("x")[0]) for shape in shapes]
    assert 1 <= min(rows) <= 4 and 4096 < max(rows) <= 16384


@pytest.mark.parametrize("name", ["gemm", "bias_gelu", "rmsnorm", "swiglu", "permute_rope"])
def test_baselines_compute_their_spec(name):
    spec, workload = load_spec(name), workloads()[name]
    dimensions = parse_shape(spec, "6x256x16")
    inputs = {
        each: np.random.default_rng(len(each)).normal(size=spec.shape_of(each, dimensions))
        for each in spec.inputs
    }
    (expected,) = spec.evaluate(np, inputs, dimensions).values()
    for baseline in filter(None, (workload.eager, workload.library)):
        # The CPU's form of the fused library call uses erf.
        np.testing.assert_allclose(baseline(*map(torch.from_numpy, inputs.values())), expected, atol=1e-3)


def test_a_wrong_element_is_noticed():
    right = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    assert disagreement(right.bfloat16(), right, 0.05) is None
    for value in (torch.nan, 9.0):
        wrong = right.clone()
        wrong[3, 5] = value
        assert disagreement((right, wrong), (right, right), 0.05).startswith("1 of 4096")


def test_presents_saved_results_against_the_best_baseline(tmp_path):
    first = saved(
        tmp_path / "1.json", result("1x1x1", ours=10, library=40, compile=20), result("2x2x2", ours=1)
    )
    second = saved(tmp_path / "2.json", result("2x2x2", ours=16, library=8))
    ran = CliRunner().invoke(main, ["bench", *first, *second, "--out", str(tmp_path / "out")])
    assert ran.exit_code == 0
    assert "1.000× the best baseline in the geometric mean of 2 rows, from 0.500× to 2.000×" in ran.output
    assert (tmp_path / "out/results.png").read_bytes().startswith(b"\x89PNG")
    assert len(Results.read([tmp_path / "out/results.json"]).results) == 2


def test_showing_into_a_folder_keeps_its_rows_and_drops_no_file(tmp_path):
    first, second = (saved(tmp_path / f"{m}.json", result(f"{m}x1x1", ours=1, library=2)) for m in (1, 2))
    for shown in (first, second):
        assert CliRunner().invoke(main, ["bench", *shown, "--out", str(tmp_path / "out")]).exit_code == 0
    assert len(Results.read([tmp_path / "out/results.json"]).results) == 2
    assert "Repeat it" in CliRunner().invoke(main, ["bench", *first, second[1]]).stderr


def test_failed_rows_mixed_cards_and_other_files_are_errors(tmp_path):
    failed = saved(tmp_path / "1.json", Result(case=result("1x1x1").case, error="[wrong]"))
    (tmp_path / "3.json").write_text("[]")
    (tmp_path / "4.json").write_text('{"format": 2}')
    for arguments, message in (
        (failed, "[wrong]"),
        ([*failed, *saved(tmp_path / "2.json", gpu="A100")], "Keep them apart"),
        (["--show", str(tmp_path / "4.json")], "Upgrade VibeGEMM"),
        (["--show", str(tmp_path / "3.json")], "not a result"),
    ):
        ran = CliRunner().invoke(main, ["bench", *arguments])
        assert ran.exit_code == 1 and message in ran.output


@pytest.mark.gpu
def test_measures_on_a_gpu():
    ran = CliRunner().invoke(main, ["bench", "gemm", "--shape=64x256x256", "--baseline=library", "--json"])
    assert ran.exit_code == 0, ran.output
    (measured,) = json.loads(ran.stdout)["results"]
    assert set(measured["timing"]["rounds"]) == {"ours", "library"}


@pytest.mark.gpu
def test_a_shape_that_pytorch_refuses_fails_only_its_own_row():
    shapes = ["--shape=26x6144x11008", "--shape=64x256x512"]
    ran = CliRunner().invoke(main, ["bench", "fp8_blockwise", *shapes, "--baseline=library", "--json"])
    refused, measured = json.loads(ran.stdout)["results"]
    assert ran.exit_code == 1 and refused["error"].startswith("PyTorch cannot run this shape")
    assert "timing" in measured
