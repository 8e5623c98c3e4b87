"""A spec from a PyTorch function or module, through torch.export. Importing this imports PyTorch."""

from vibegemm.kernels.specs.pytorch.convert import spec_from_torch

__all__ = ["spec_from_torch"]
