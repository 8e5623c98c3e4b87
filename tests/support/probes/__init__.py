"""Small kernels that each pin down what some instructions do, bit for bit, on the GPU and on the CPU."""

from pathlib import Path

from support.probes import copies, matrices, scalars, threads

PROBES = {**scalars.PROBES, **threads.PROBES, **copies.PROBES, **matrices.PROBES}
RECORDED = Path(__file__).with_name("recorded.json")
"""A digest of what a GPU gave in each case."""
