"""Specs, CUDA sources, patches, the cost model, compilation and launch, the registry and the ops."""

import importlib
from os import PathLike
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vibegemm.kernels.ops.operator import Operator


def load(path: str | PathLike[str]) -> "Operator":
    """An exported kernel as a function of PyTorch tensors."""
    from vibegemm.kernels.ops.custom import load

    return load(path)


def __getattr__(name: str) -> ModuleType:
    """`ops` is imported when it is first used, since nothing else here needs PyTorch."""
    if name != "ops":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.ops")
