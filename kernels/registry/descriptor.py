"""What a kernel of the family is, read from its configuration, and how far a launch may vary it."""

from dataclasses import dataclass, replace
from typing import Self

from vibegemm.kernels.errors import InputError
from vibegemm.kernels.expressions import cdiv
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.feasibility import lay_out, obstacle
from vibegemm.kernels.family.layout import MAX_SPLITS, TiledLayout
from vibegemm.kernels.registry.kernel import Kernel, Request
from vibegemm.kernels.specs.sizes import show

WORKSPACE_BYTES = 64 * 2**20
"""The most that splitting K may add to a launch's workspace."""
_OPTIONS = ("swap", "cluster_k", "fuse_rows", "on_chip")


@dataclass(frozen=True)
class TensorDescriptor:
    name: str
    dtype: str
    shape: str
    """In the spec's terms, which shows the packing of quantised weights and the groups of their scales."""
    order: str
    striding: str
    """`dense`, `pitched` rows that start on 16 bytes, or `any` pitch."""
    repacked: bool


@dataclass(frozen=True)
class Descriptor:
    architecture: str
    instruction: str
    tensors: tuple[TensorDescriptor, ...]
    tile: tuple[int, int, int]
    cluster: tuple[int, int]
    stages: int
    schedule: str
    cache_policy: str
    splits: int
    band: int
    options: tuple[str, ...]
    """Those of `_OPTIONS` that are on."""

    @classmethod
    def of(cls, config: Config, request: Request) -> Self:
        layout = lay_out(config, request.spec, request.architecture)
        if isinstance(layout, str):
            raise InputError(f"This configuration cannot serve {request.spec.variant_id}: {layout}.")
        pitched = {layout.product.output.name, *(each.source.name for each in layout.operands)}
        repacked = {each.source.name for each in layout.operands if each.matrix != each.source}
        tensors = tuple(
            TensorDescriptor(
                name,
                tensor.dtype,
                show(tensor.shape),
                tensor.layout,
                "dense" if name not in pitched else "pitched" if name in layout.aligned else "any",
                name in repacked,
            )
            for name, tensor in request.spec.tensors.items()
        )
        return cls(
            request.architecture.name,
            config.mma,
            tensors,
            (config.tile_m, config.tile_n, config.tile_k),
            (config.cluster_m, config.cluster_n),
            layout.stages if isinstance(layout, TiledLayout) else 1,
            "stream_k" if config.stream_k else config.schedule,
            config.cache_policy,
            config.splits,
            config.band,
            tuple(name for name in _OPTIONS if name in config.recipe()),
        )

    def __str__(self) -> str:
        words = [self.instruction, "x".join(map(str, self.tile)), f"{self.stages} stages", self.schedule]
        optional = {
            f"cluster {self.cluster[0]}x{self.cluster[1]}": self.cluster != (1, 1),
            f"{self.splits} splits": self.splits > 1,
            f"band {self.band}": self.band > 1,
            self.cache_policy: self.cache_policy != "default",
            "repacked": any(each.repacked for each in self.tensors),
        }
        return ", ".join([*words, *(word for word, applies in optional.items() if applies), *self.options])


def describe(kernel: Kernel, request: Request) -> str:
    """One line for a table."""
    return str(Descriptor.of(kernel.config, request)) if kernel.config else "an exported kernel"


def most_splits(config: Config, request: Request, workspace_bytes: int = WORKSPACE_BYTES) -> int:
    """The most parts into which K can be cut: each gets a K block, and their sums fit the workspace."""

    def needed(splits: int) -> int:
        kernel = Kernel.of_family(replace(config, splits=splits), request.spec, request.architecture, "model")
        return sum(each.bytes for each in kernel.plan(request).workspaces if each.name == "partials")

    if obstacle(replace(config, splits=2), request.problem):
        return 1
    blocks = cdiv(request.problem.k, config.tile_k)
    return max(1, min(MAX_SPLITS, blocks, workspace_bytes // max(1, cdiv(needed(2), 2))))


def largest_band(config: Config, request: Request) -> int:
    """The widest swizzle of the tile order that still changes it, as a power of two."""
    rows = cdiv(request.problem.m, config.tile_m * config.cluster_m)
    bands = (1 << power for power in range(rows.bit_length()))
    return max(
        (band for band in bands if not obstacle(replace(config, band=band), request.problem)), default=1
    )
