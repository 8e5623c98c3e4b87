"""The interpreter against a real GPU. Nearly all the time is the CPU's, so run these with `-n 16`."""

from itertools import product

import numpy as np
import pytest
from support.executors import Job
from support.probes import PROBES
from support.probes.scalars import APPROXIMATIONS

from vibegemm.kernels.architectures import ARCHITECTURES
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.render import render
from vibegemm.kernels.specs import load_spec

pytestmark = pytest.mark.gpu

_TILED = {"swizzle": True, "tile_m": 128, "tile_n": 128}
_AMPERE = {**_TILED, "mma": "mma_sync", "ldmatrix": True, "load": "cp_async", "stages": 3}
_TMA = {**_TILED, "mma": "wgmma", "load": "tma", "consumers": 2, "stages": 3}
_SPECIALISED = {**_TMA, "schedule": "cooperative", "overlap_mma": True}
_PERSISTENT = {**_SPECIALISED, "persistent": True, "store": "tma", "band": 2}
RECIPES = {
    "naive": {},
    "mma_sync": {"mma": "mma_sync"},
    "cp_async": _AMPERE,
    "cp_async, overlapped": {**_AMPERE, "overlap_mma": True, "store": "staged"},
    "cp_async, split": {**_AMPERE, "splits": 2},
    "wgmma": {"mma": "wgmma"},
    "wgmma, swizzled": {"mma": "wgmma", "swizzle": True},
    "tma": _TMA,
    "specialised": {**_SPECIALISED, "tile_n": 256, "store": "staged"},
    "pingpong": {**_PERSISTENT, "schedule": "pingpong"},
    "cluster 2x1": {**_PERSISTENT, "cluster_m": 2, "defer_store": True, "dependent_launch": True},
    "cluster 2x2": {**_PERSISTENT, "cluster_m": 2, "cluster_n": 2},
    "stream_k": {**_PERSISTENT, "stream_k": True},
    "split, last block": {**_SPECIALISED, "splits": 3},
    "split, second kernel": {**_SPECIALISED, "splits": 2, "reduction": "second_kernel"},
    "split, in a cluster": {**_SPECIALISED, "splits": 2, "cluster_k": 2},
    "three consumers": {**_PERSISTENT, "tile_m": 192, "consumers": 3, "serpentine": True},
    "repacked": {**_PERSISTENT, "repack": True, "store": "staged"},
    "short tile": {**_SPECIALISED, "consumers": 1, "tile_m": 16},
    "swapped": {**_SPECIALISED, "consumers": 1, "tile_m": 32, "swap": True},
}
LAYOUTS = {"NT": {}, "NN": {"B": {"layout": "column"}}, "TN": {"A": {"layout": "column"}}}
CASES = [
    (name, dtype, layout)
    for name, dtype, layout in product(RECIPES, ("fp16", "bf16"), LAYOUTS)
    if layout != "TN" or RECIPES[name].get("tile_m", 64) >= 64
]
DIMENSIONS = {"M": 264, "N": 328, "K": 456}


def _job(recipe, dtype, layout, draw):
    spec = load_spec("gemm", dtype).with_tensors(LAYOUTS[layout])
    tensors = {
        name: draw(view.shape).astype(view.dtype.numpy) for name, view in spec.views(DIMENSIONS).items()
    }
    return Job(render(Config().apply(recipe), spec, ARCHITECTURES["sm90a"]), tensors, DIMENSIONS)


@pytest.mark.parametrize(("name", "dtype", "layout"), CASES)
def test_a_kernel_of_the_family_gives_the_same_results(name, dtype, layout, record_property):
    random = np.random.default_rng(0)
    whole = _job(RECIPES[name], dtype, layout, lambda shape: random.integers(-8, 9, shape))
    assert whole.interpret()["D"].tobytes() == whole.launch()["D"].tobytes()

    # Tensor cores truncate as they add, so on real numbers a result may round the other way.
    real = _job(RECIPES[name], dtype, layout, lambda shape: random.uniform(-0.5, 1, shape))
    here, there = (run()["D"].view(np.int16).astype(int) for run in (real.interpret, real.launch))
    record_property("share_rounded_differently", float(np.mean(here != there)))
    assert np.abs(here - there).max() <= (name != "naive")
    assert np.mean(here != there) < 0.01


@pytest.mark.parametrize("name", PROBES)
def test_instructions_give_the_same_bits(name):
    probe = PROBES[name]
    here, there = probe.results(probe.job.interpret()), probe.results(probe.job.launch())
    assert [case for case in probe.cases if not np.array_equal(here[case], there[case])] == []


def test_approximate_instructions_are_close():
    job = APPROXIMATIONS.job
    here, there = APPROXIMATIONS.results(job.interpret()), APPROXIMATIONS.results(job.launch())
    # Three threads in four of the second half have operands between -8 and 8.
    ordinary = [thread for thread in range(1024, 2048) if thread % 4]
    for case, dtype in APPROXIMATIONS.floats.items():
        ours, theirs = (rows[case][ordinary].view(dtype).astype(np.float64) for rows in (here, there))
        tolerance = 2**-7 if dtype != "float32" else 2**-10 if "tanh" in case else 2**-19
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, err_msg=case)
