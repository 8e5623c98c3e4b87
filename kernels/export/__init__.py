"""An exported kernel: one file that nvcc builds with its launcher, and that VibeGEMM can read back."""

from vibegemm.kernels.export.file import Export, read_export

__all__ = ["Export", "read_export"]
