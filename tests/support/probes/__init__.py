"""Small kernels that each pin down what some instructions do, bit for bit, on the GPU and on the CPU."""

from support.probes import copies, matrices, scalars, threads

PROBES = {**scalars.PROBES, **threads.PROBES, **copies.PROBES, **matrices.PROBES}
