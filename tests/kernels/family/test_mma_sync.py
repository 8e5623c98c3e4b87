import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support.hopper import HOPPER, exact_job, gemm

from vibegemm.kernels.architectures import ARCHITECTURES
from vibegemm.kernels.candidate.regions import find_regions
from vibegemm.kernels.cost.search import shortlist
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.feasibility import obstacle
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.family.render import render
from vibegemm.kernels.runtime.compiler import compile_cached
from vibegemm.kernels.specs import load_spec
from vibegemm.knowledge.planner import History, remaining_steps

TARGETS = ("sm75", "sm80", "sm86", "sm89", "sm90")
RAGGED = {"M": 136, "N": 328, "K": 200}
DEEP = {"M": 24, "N": 136, "K": 648}
ODD = {"M": 131, "N": 197, "K": 139}

PLAIN = Config(mma="mma_sync")
PIPELINED = PLAIN.apply(
    {"load": "cp_async", "ldmatrix": True, "swizzle": True, "stages": 3, "overlap_mma": True}
)
LARGE = PIPELINED.apply({"tile_m": 128, "tile_n": 256, "warps_n": 4, "store": "staged", "band": 2})
TURING = LARGE.apply({"load": "threads", "stages": 2, "tile_k": 32, "overlap_mma": False})
DECODE = PIPELINED.apply({"tile_m": 16, "warps_m": 1, "warps_n": 4, "stages": 0})

NAMED = {
    "plain": ("sm80", PLAIN, gemm(), ODD),
    "plain, transposed": ("sm75", PLAIN.apply({"swizzle": True}), gemm("fp16", column="AB"), ODD),
    "one stage": ("sm86", PIPELINED.apply({"stages": 1, "overlap_mma": False}), gemm(), DEEP),
    "two stages": ("sm89", PIPELINED.apply({"stages": 2, "tile_n": 96}), gemm("fp16"), RAGGED),
    "large": ("sm80", LARGE, gemm(), RAGGED),
    "through registers": ("sm75", TURING, gemm("fp16"), RAGGED),
    "transposed batches": (
        "sm86",
        LARGE.apply({"tile_k": 32}),
        gemm(column="ABD", batched=True),
        {"L": 2, **DEEP},
    ),
    "unaligned": (
        "sm90",
        PIPELINED.apply({"repack": True, "store": "staged", "dependent_launch": True}),
        gemm(),
        ODD,
    ),
    "stream-K": (
        "sm89",
        PIPELINED.apply({"persistent": True, "stream_k": True, "store": "staged"}),
        gemm(),
        DEEP,
    ),
    "split": ("sm80", DECODE.apply({"splits": 3}), gemm(), DEEP),
    "second kernel": ("sm86", DECODE.apply({"splits": 20, "reduction": "second_kernel"}), gemm(), DEEP),
}

_CHOICES = {
    "load": ("threads", "cp_async", "cp_async"),
    "tile_m": (16, 32, 48, 64, 128),
    "tile_n": (32, 64, 96, 128, 256),
    "tile_k": (32, 64, 128),
    "warps_m": (1, 2, 4),
    "warps_n": (1, 2, 4),
    "stages": (0, 1, 2, 3),
    "store": ("direct", "staged"),
    "band": (1, 2, 3),
    "splits": (1, 1, 2, 3),
    "reduction": ("last_block", "second_kernel"),
    "repacked": ("both", "a", "b"),
} | dict.fromkeys(("ldmatrix", "swizzle", "overlap_mma", "persistent", "stream_k", "repack"), (False, True))


def random_case(seed):
    rng = random.Random(seed)
    target = TARGETS[seed % len(TARGETS)]
    dtype = "fp16" if target == "sm75" else rng.choice(["fp16", "bf16"])
    spec = gemm(dtype, [name for name in "ABD" if rng.random() < 0.3], batched=rng.random() < 0.25)
    step = rng.choice([8, 8, 1])
    shape = {name: 2 if name == "L" else rng.randrange(step, 300, step) for name in spec.dimensions}
    config, problem = PLAIN, Problem.of(spec, ARCHITECTURES[target], shape)
    for _ in range(200):
        changed = config.apply(
            {field: rng.choice(_CHOICES[field]) for field in rng.sample(list(_CHOICES), 2)}
        )
        config = config if obstacle(changed, problem) else changed
    return target, config, spec, shape


def job_for(target, config, spec, shape):
    job, expected = exact_job(Config(), spec, shape)
    return replace(job, source=render(config, spec, ARCHITECTURES[target]), architecture=target), expected


def assert_compiles_cleanly(source, target):
    binary = compile_cached(source, ARCHITECTURES[target])
    assert "warning" not in binary.log
    assert [entry.spill_bytes for entry in binary.entries.values() if entry.spill_bytes] == []


@pytest.mark.parametrize("name", NAMED)
def test_each_technique_is_exact_and_compiles_cleanly_for_its_target(name):
    job, expected = job_for(*NAMED[name])
    np.testing.assert_array_equal(job.interpret()["D"].astype(np.float32), expected)
    assert_compiles_cleanly(job.source, job.architecture)
    marked = {region.name for region in find_regions(job.source)}
    assert marked >= {"mainloop_input_movement", "mma_accumulation_loop", "epilogue"}


@pytest.mark.parametrize("seed", range(10))
def test_random_feasible_configurations_are_exact(seed):
    job, expected = job_for(*random_case(seed))
    np.testing.assert_array_equal(job.interpret()["D"].astype(np.float32), expected)


@pytest.mark.gpu
def test_the_same_sources_are_exact_on_hopper():
    cases = [*NAMED.values(), *map(random_case, range(50))]
    jobs = [job_for(*case) for case in cases]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda each: compile_cached(each[0].source, HOPPER), jobs))
    wrong = [
        (case[0], case[1].recipe(), case[3])
        for case, (job, expected) in zip(cases, jobs, strict=True)
        if not np.array_equal(
            replace(job, architecture=HOPPER.name).launch()["D"].astype(np.float32), expected
        )
    ]
    assert wrong == []


@pytest.mark.parametrize("target", TARGETS)
def test_a_run_climbs_from_the_naive_kernel_to_the_model_s_choice(target):
    problem = Problem.of(gemm("fp16"), ARCHITECTURES[target], dict.fromkeys("MNK", 4096))
    steps = remaining_steps([problem], History(Config()))
    climb = list(itertools.takewhile(lambda step: step.trajectory.startswith("climb"), steps))
    assert len(climb) >= 8
    assert climb[-1].config in shortlist(problem, 8)
    assert_compiles_cleanly(render(climb[-1].config, problem.spec, problem.architecture), target)


@pytest.mark.parametrize(
    "spec_id", ["gemm", "bias_gelu", "rmsnorm", "swiglu", "permute_rope", "gemm_conv_silu"]
)
def test_tensor_cores_serve_every_shape_and_variant(spec_id):
    spec = load_spec(spec_id, "fp16")
    for target, rows, depth in itertools.product(("sm75", "sm80"), (1, 4097), (1024, 1027)):
        shape = {**spec.shapes[0], "M" if "M" in spec.dimensions else "s": rows, "K": depth}
        assert shortlist(Problem.of(spec, ARCHITECTURES[target], shape), 1)[0].mma == "mma_sync"


@pytest.mark.parametrize(
    ("target", "recipe", "spec", "shape", "reason"),
    [
        ("sm86", {}, gemm(), RAGGED, "shared memory"),
        ("sm80", {"warps_n": 2}, gemm(), RAGGED, "registers"),
        ("sm75", {}, gemm("fp16"), RAGGED, "cp.async needs SM80"),
        ("sm75", TURING.recipe(), gemm(), RAGGED, "fp16 only"),
        ("sm80", {"tile_m": 48}, gemm(), RAGGED, "multiple of 16"),
        ("sm80", {"tile_n": 192}, gemm(column="B"), RAGGED, "cannot share out"),
        ("sm80", {"cluster_m": 2}, gemm(), RAGGED, "no use for cluster_m"),
        ("sm80", {}, gemm(), ODD, "repack"),
    ],
)
def test_an_obstacle_is_named(target, recipe, spec, shape, reason):
    assert reason in obstacle(LARGE.apply(recipe), Problem.of(spec, ARCHITECTURES[target], shape))
