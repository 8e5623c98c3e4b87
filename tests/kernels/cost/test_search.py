"""The cost model only ranks, so these hold it to choices that an H100 confirms."""

import math
import random

import pytest
from support.hopper import HOPPER, LARGE, gemm

from vibegemm.kernels.architectures import ARCHITECTURES
from vibegemm.kernels.cost.model import estimate
from vibegemm.kernels.cost.search import shortlist
from vibegemm.kernels.expressions import cdiv
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.feasibility import obstacle
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.specs import load_spec


def problem(m, n, k, architecture=HOPPER):
    return Problem.of(gemm("fp16"), architecture, {"M": m, "N": n, "K": k})


@pytest.mark.parametrize("architecture", ["sm75", "sm80", "sm90a"])
@pytest.mark.parametrize("seed", range(5))
def test_a_shortlist_is_feasible_and_in_order(architecture, seed):
    draw = random.Random(seed)
    posed = problem(*(round(20000 ** draw.random()) for _ in range(3)), ARCHITECTURES[architecture])
    listed = shortlist(posed, 20)
    times = [estimate(each, posed) for each in listed]
    assert listed and not any(obstacle(each, posed) for each in listed)
    assert times == sorted(times) and 0 < times[0] <= times[-1] < math.inf


def test_what_cannot_serve_costs_infinity():
    assert estimate(LARGE, problem(4095, 4097, 4099)) == math.inf


@pytest.mark.parametrize("shape", [(16, 4096, 4096), (128, 4096, 14336), (256, 256, 65536), (1024,) * 3])
def test_a_small_output_still_keeps_most_sms_busy(shape):
    (best,) = shortlist(problem(*shape), 1)
    assert 110 <= cdiv(shape[0], best.tile_m) * cdiv(shape[1], best.tile_n) * best.splits <= 132


def test_a_large_product_gets_wide_tiles_that_share_operands():
    posed = problem(8192, 8192, 8192)
    (best,) = shortlist(posed, 1)
    assert best.persistent and best.tile_m * best.tile_n >= 128 * 192
    assert best.cluster_m * best.cluster_n == 2
    assert estimate(Config(), posed) > 100 * estimate(best, posed)


def test_neighbours_in_one_wave_share_what_their_cluster_does_not():
    posed = problem(1300, 1024, 4096)
    paired = next(each for each in shortlist(posed, 100) if (each.cluster_m, each.cluster_n) == (2, 1))
    assert paired.band == 1 and not paired.persistent
    assert estimate(paired, posed) < estimate(paired.apply({"band": 16}), posed)


def test_fused_rows_never_need_clusters_of_four_to_fit():
    posed = Problem.of(load_spec("rmsnorm"), HOPPER, {"M": 412, "N": 1536, "K": 4096})
    sizes = {
        (each.fuse_rows, each.cluster_m * each.cluster_n * each.cluster_k) for each in shortlist(posed, 1000)
    }
    assert {(True, 2), (False, 4)} <= sizes and (True, 4) not in sizes


def test_only_misaligned_operands_are_repacked():
    assert shortlist(problem(4095, 4097, 4099), 1)[0].repack
    assert not shortlist(problem(4096, 50257, 768), 1)[0].repack
