"""The one feasibility predicate, which trajectories, the tuner and the dispatcher share."""

from functools import lru_cache

from vibegemm.kernels.architectures import Architecture
from vibegemm.kernels.expressions import evaluate, names
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.extension import InfeasibleError, extend
from vibegemm.kernels.family.layout import Layout, NaiveLayout
from vibegemm.kernels.family.mma_sync import MmaSyncLayout
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.family.specialists import specialist_of
from vibegemm.kernels.family.wgmma import WgmmaLayout
from vibegemm.kernels.specs import Spec

_BACKBONES: dict[str, type[Layout]] = {"scalar": NaiveLayout, "mma_sync": MmaSyncLayout, "wgmma": WgmmaLayout}


@lru_cache(maxsize=16384)
def lay_out(config: Config, spec: Spec, architecture: Architecture) -> Layout | str:
    """The layout of a configuration, or why there is none for any shape."""
    try:
        specialist = specialist_of(spec)
        backbone = (specialist and specialist.backbone(config)) or _BACKBONES[config.mma]
        return backbone(config, extend(spec, config), architecture)
    except InfeasibleError as reason:
        return str(reason)


def obstacle(config: Config, problem: Problem) -> str | None:
    """Why this configuration cannot serve this problem, or None where it can."""
    layout = lay_out(config, problem.spec, problem.architecture)
    if isinstance(layout, str):
        return layout
    for name in layout.aligned:
        if name in problem.misaligned:
            remedy = "a staged or direct store" if name in problem.spec.outputs else "repack"
            return f"the rows of {name} do not start on 16 bytes, which calls for {remedy}"
    for condition in layout.preconditions:
        if names(condition) <= problem.values.keys() and not evaluate(condition, problem.values):
            return f"the shape does not meet {condition}"
    return None
