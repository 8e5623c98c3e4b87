"""Patches: the code that turns a GEMM backbone into the kernel of a variant."""
