"""What a candidate is judged on."""

from dataclasses import dataclass

from vibegemm.kernels.architectures import Architecture
from vibegemm.kernels.specs import Spec
from vibegemm.sandbox.reports import Shape


@dataclass(frozen=True)
class Task:
    spec: Spec
    architecture: Architecture
    shapes: tuple[Shape, ...]
