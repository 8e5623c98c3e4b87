"""Configurations of the Hopper backbone, named and random, and a product whose right answer is exact."""

import random

import numpy as np
from support.executors import Job

from vibegemm.kernels.architectures import ARCHITECTURES
from vibegemm.kernels.dtypes import DTYPES
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.feasibility import obstacle
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.family.render import render
from vibegemm.kernels.specs import load_spec

HOPPER = ARCHITECTURES["sm90a"]
PIPELINED = Config(mma="wgmma", load="tma", swizzle=True, stages=3, schedule="cooperative", overlap_mma=True)
LARGE = PIPELINED.apply(
    {"tile_m": 128, "tile_n": 256, "consumers": 2, "stages": 0, "store": "tma", "persistent": True, "band": 4}
)

_CHOICES = {
    "tile_m": (8, 16, 32, 48, 64, 64, 128, 128, 192, 256),
    "tile_n": (16, 24, 48, 64, 96, 104, 128, 128, 160, 192, 256),
    "tile_k": (64, 64, 128),
    "consumers": (1, 2, 3),
    "swap": (False, False, False, True),
    "stages": (0, 2, 3),
    "schedule": ("uniform", "cooperative", "cooperative", "pingpong"),
    "store": ("direct", "staged", "tma"),
    "band": (1, 2, 3),
    "cluster_m": (1, 1, 2),
    "cluster_n": (1, 1, 2),
    "cluster_k": (1, 2),
    "cache_policy": ("default", "default", "stream_a", "stream_b_output"),
    "splits": (1, 1, 2, 3),
    "reduction": ("last_block", "second_kernel"),
    "prefetch": (0, 0, 2),
    "repacked": ("both", "a", "b"),
} | dict.fromkeys(
    ("overlap_mma", "defer_store", "persistent", "serpentine", "stream_k", "dependent_launch", "repack"),
    (False, True),
)


def gemm(dtype="bf16", column=(), batched=False):
    """The plain GEMM, with some tensors stored by column, or with a batch axis."""
    spec = load_spec("gemm", dtype).revised(shapes=())
    return spec.with_tensors(
        {
            name: {"layout": "column" if name in column else "row", "shape": ("L",) * batched + tensor.shape}
            for name, tensor in spec.tensors.items()
        }
    )


def random_case(seed):
    """A feasible configuration, with a spec and a ragged shape for it."""
    rng = random.Random(seed)
    column = [name for name in "ABD" if rng.random() < 0.25]
    spec = gemm(rng.choice(["fp16", "bf16"]), column, batched=rng.random() < 0.25)
    step = rng.choice([8, 8, 8, 1])
    shape = {name: rng.randrange(step, 520, step) for name in "MNK"}
    shape |= {"L": 2} if "L" in spec.dimensions else {}
    problem = Problem.of(spec, HOPPER, shape)
    # A walk through feasible configurations reaches the ones that need several choices at once.
    config = PIPELINED.apply({"repack": True})
    for _ in range(400):
        fields = rng.sample(list(_CHOICES), rng.choice([1, 2, 3]))
        changed = config.apply({field: rng.choice(_CHOICES[field]) for field in fields})
        config = config if obstacle(changed, problem) else changed
    return config, spec, shape


def exact_job(config, spec, shape, sms=4):
    """A job on small whole numbers, which FP32 sums exactly, and the output that it must give."""
    rng = np.random.default_rng(0)
    dtype = DTYPES[spec.tensors["D"].dtype].numpy
    a, b = (rng.integers(-3, 4, spec.shape_of(name, shape)).astype(np.float32) for name in "AB")
    d = a @ b.swapaxes(-1, -2)

    def stored(name, values):
        return (values.swapaxes(-1, -2) if spec.tensors[name].layout == "column" else values).astype(dtype)

    tensors = {"A": stored("A", a), "B": stored("B", b), "D": stored("D", d * np.nan)}
    return Job(render(config, spec, HOPPER), tensors, shape, sms=sms), stored("D", d).astype(np.float32)
