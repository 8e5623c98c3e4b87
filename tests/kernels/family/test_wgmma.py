from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.hopper import HOPPER, LARGE, PIPELINED, exact_job, gemm, random_case

from vibegemm.kernels.candidate.regions import find_regions
from vibegemm.kernels.errors import InputError
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.feasibility import obstacle
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.family.render import render
from vibegemm.kernels.runtime.compiler import compile_cached

RAGGED = {"M": 392, "N": 776, "K": 328}
SMALL = {"M": 40, "N": 136, "K": 648}
ODD = {"M": 131, "N": 389, "K": 197}
PINGPONG = LARGE.apply({"tile_n": 128, "schedule": "pingpong", "cluster_m": 2, "dependent_launch": True})

NAMED = {
    "naive": (Config(), gemm(column="A", batched=True), {"L": 2, "M": 19, "N": 21, "K": 23}),
    "threads": (Config(mma="wgmma"), gemm("fp16"), ODD),
    "threads, transposed": (Config(mma="wgmma"), gemm(column="AB"), ODD),
    "one stage": (Config(mma="wgmma", load="tma", swizzle=True), gemm(), SMALL),
    "deferred store": (
        LARGE.apply({"defer_store": True, "cluster_m": 2, "serpentine": True}),
        gemm(),
        RAGGED,
    ),
    "ping-pong": (PINGPONG, gemm("fp16"), RAGGED),
    "transposed multicast": (LARGE.apply({"cluster_m": 2, "cluster_n": 2}), gemm(column="AB"), RAGGED),
    "batches": (PINGPONG, gemm(column="D", batched=True), {"L": 3, **SMALL}),
    "stream-K": (PINGPONG.apply({"stream_k": True}), gemm(), {"M": 136, "N": 328, "K": 1288}),
    "unaligned": (PINGPONG.apply({"repack": True, "store": "staged"}), gemm(), ODD),
    "short tile": (PIPELINED.apply({"tile_m": 16, "tile_n": 24, "tile_k": 256, "splits": 3}), gemm(), SMALL),
    "swapped": (PIPELINED.apply({"tile_m": 8, "swap": True, "splits": 2}), gemm(), SMALL),
    "swapped TMA store": (PINGPONG.apply({"tile_m": 136, "swap": True}), gemm(), RAGGED),
    "odd width": (LARGE.apply({"tile_n": 88, "dependent_launch": True, "prefetch": 2}), gemm(), RAGGED),
    "pair of splits": (PIPELINED.apply({"tile_m": 32, "splits": 2, "cluster_k": 2}), gemm(), SMALL),
    "pairs that multicast": (
        LARGE.apply({"persistent": False, "splits": 2, "cluster_k": 2, "cluster_n": 2}),
        gemm(),
        RAGGED,
    ),
    "second kernel": (PIPELINED.apply({"splits": 20, "reduction": "second_kernel"}), gemm(), SMALL),
}


@pytest.mark.parametrize("name", NAMED)
def test_each_technique_is_exact_and_compiles_cleanly(name):
    job, expected = exact_job(*NAMED[name])
    np.testing.assert_array_equal(job.interpret()["D"].astype(np.float32), expected)
    binary = compile_cached(job.source, HOPPER)
    assert "warning" not in binary.log
    assert binary.notes == []
    assert [entry.spill_bytes for entry in binary.entries.values() if entry.spill_bytes] == []


@pytest.mark.parametrize("seed", range(12))
def test_random_feasible_configurations_are_exact(seed):
    job, expected = exact_job(*random_case(seed))
    np.testing.assert_array_equal(job.interpret()["D"].astype(np.float32), expected)


@pytest.mark.gpu
def test_named_and_random_configurations_are_exact_on_the_gpu():
    cases = [*NAMED.values(), *map(random_case, range(150))]
    jobs = [exact_job(*case, sms=(4, 132)[index % 2]) for index, case in enumerate(cases)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda each: compile_cached(each[0].source, HOPPER), jobs))
    wrong = [
        (case[0].recipe(), case[2])
        for case, (job, expected) in zip(cases, jobs, strict=True)
        if not np.array_equal(job.launch()["D"].astype(np.float32), expected)
    ]
    assert wrong == []


@pytest.mark.parametrize("name", ["naive", "threads", "ping-pong", "second kernel"])
def test_every_kernel_marks_the_regions_that_take_patches(name):
    config, spec, _ = NAMED[name]
    marked = {region.name for region in find_regions(render(config, spec, HOPPER))}
    assert marked >= {"mainloop_input_movement", "mma_accumulation_loop", "epilogue"}


def test_a_source_holds_only_what_its_configuration_uses():
    plain = render(Config(mma="wgmma"), gemm(), HOPPER)
    assert not [word for word in ("mbarrier", "TensorMap", "CLUSTER", "setmaxnreg", "#if") if word in plain]


@pytest.mark.parametrize(
    ("recipe", "shape", "reason"),
    [
        ({"stages": 5}, RAGGED, "shared memory"),
        ({"tile_m": 256}, RAGGED, "registers"),
        ({"schedule": "uniform"}, RAGGED, "producer warp"),
        ({"tile_n": 100}, RAGGED, "multiple of 8"),
        ({"ldmatrix": True}, RAGGED, "no use for ldmatrix"),
        ({}, ODD, "repack"),
        ({"repack": True}, ODD, "staged or direct store"),
        ({"repack": True, "repacked": "a", "store": "staged"}, ODD, "rows of B"),
    ],
)
def test_an_obstacle_is_named(recipe, shape, reason):
    assert reason in obstacle(LARGE.apply(recipe), Problem.of(gemm(), HOPPER, shape))


def test_an_infeasible_configuration_does_not_render():
    with pytest.raises(InputError, match="shared memory"):
        render(LARGE.apply({"stages": 9}), gemm(), HOPPER)
