"""How many blocks of a kernel one SM holds."""

from vibegemm.kernels.architectures import Architecture
from vibegemm.kernels.expressions import cdiv

REGISTERS_PER_SM = 65536
RESERVED_SHARED_BYTES = 1024
"""The GPU keeps the first bytes of a block's shared memory for itself."""
_BLOCKS_PER_SM = 32


def block_registers(threads: int, registers: int) -> int:
    """Registers are handed out to whole warps, eight a thread at a time."""
    return cdiv(threads, 32) * 32 * 8 * cdiv(max(registers, 1), 8)


def blocks_per_sm(architecture: Architecture, threads: int, registers: int, shared_memory: int) -> int:
    return min(
        _BLOCKS_PER_SM,
        architecture.threads_per_sm // (cdiv(threads, 32) * 32),
        REGISTERS_PER_SM // block_registers(threads, registers),
        (architecture.shared_memory + RESERVED_SHARED_BYTES) // (shared_memory + RESERVED_SHARED_BYTES),
    )
