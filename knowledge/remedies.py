"""Which strategies answer each bottleneck that profiling can name."""

from vibegemm.kernels.architectures import Architecture
from vibegemm.knowledge.repository import repository

_SHOWN = 4
REMEDIES = {
    "no_tensor_cores": ("wgmma", "mma-sync"),
    "spills": ("narrow-tile", "tall-tile", "unserialised-wgmma", "resident-blocks", "warp-grid"),
    "serialised_mma": ("unserialised-wgmma", "overlap-mma"),
    "idle_sms": ("wave-filling-width", "narrow-tile", "split-k", "stream-k", "split-k-two-kernels"),
    "launch_overhead": ("dependent-launch", "prefetch-tensor-maps", "weight-prefetch", "constant-shapes"),
    "memory_bandwidth": ("multistage", "short-tile", "weight-prefetch", "cache-hints", "narrow-tile"),
    "data_movement": ("multistage", "wide-tile", "cooperative", "multicast", "swizzle", "banded-order"),
    "at_ceiling": ("power-limit", "serpentine", "even-grid", "banded-order"),
}


def remedies(bottleneck: str, architecture: Architecture) -> list[str]:
    records = repository().records
    return [name for name in REMEDIES[bottleneck] if architecture.name in records[name].architectures][
        :_SHOWN
    ]
