"""One piece of work at a time on a GPU, across threads and processes."""

import os

from filelock import FileLock

from vibegemm.kernels.runtime.driver import Gpu


def gpu_lock(gpu: Gpu) -> FileLock:
    """Hold this while anything runs on the card, or it spoils another's measurement."""
    # The folder is fixed, since servers with other state folders and environments share the card.
    return FileLock(f"/tmp/vibegemm-{os.getuid()}-{gpu.uuid}.lock")
