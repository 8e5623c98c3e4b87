"""Where state lives, and how a file is replaced without a moment of being half written."""

import os
import tempfile
from pathlib import Path

from platformdirs import user_data_path


def home() -> Path:
    """The state folder: `$VIBEGEMM_HOME`, or the user's data folder."""
    chosen = os.environ.get("VIBEGEMM_HOME")
    return Path(chosen).expanduser().absolute() if chosen else user_data_path("vibegemm")


def write_atomically(path: Path, content: bytes, *, durable: bool = True) -> None:
    """Replace `path` in one step. A `durable` write also survives a loss of power."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        partial = Path(folder, path.name)
        partial.write_bytes(content)
        if durable:
            sync(partial)
        partial.replace(path)
    if durable:
        sync(path.parent)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    if os.name == "nt":  # which cannot open a folder, and journals its names
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
