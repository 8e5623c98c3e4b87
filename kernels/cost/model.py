"""How long a configuration is likely to take. The figure ranks configurations; it is never a result."""

import math

from vibegemm.kernels.cost import ampere, hopper
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.feasibility import lay_out, obstacle
from vibegemm.kernels.family.layout import Layout
from vibegemm.kernels.family.mma_sync import MmaSyncLayout
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.family.specialists import specialist_of
from vibegemm.kernels.family.wgmma import WgmmaLayout

_NAIVE_MULTIPLY_ADDS = 0.5e6
"""In a microsecond."""


def estimate(config: Config, problem: Problem) -> float:
    """Microseconds on the architecture's best-known card. Infinity where the configuration cannot serve."""
    layout = lay_out(config, problem.spec, problem.architecture)
    if isinstance(layout, str) or obstacle(config, problem):
        return math.inf
    usual = _product_alone(layout, problem)
    specialist = specialist_of(problem.spec)
    return specialist.estimate(layout, problem, usual) if specialist else usual


def _product_alone(layout: Layout, problem: Problem) -> float:
    match layout:
        case WgmmaLayout():
            return hopper.microseconds(layout, problem)
        case MmaSyncLayout():
            return ampere.microseconds(layout, problem)
    # One thread's walk along K is serial, however few threads there are.
    on_h100 = 5 + problem.k / 20 + problem.batch * problem.m * problem.n * problem.k / _NAIVE_MULTIPLY_ADDS
    return on_h100 * ampere.H100.memory_bytes / ampere.card_of(problem.architecture).memory_bytes
