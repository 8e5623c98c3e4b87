"""Checking a run's folder against everything that it claims."""

from vibegemm.tools.runs.ledger import DamagedError
from vibegemm.tools.runs.store import Run, read_run


def verify(run_id: str, expected_hash: str | None = None) -> Run:
    """Replay the chain and the rules, and hash every blob. Raises `DamagedError`.

    `expected_hash` is one that was kept elsewhere. It vouches for the ledger up to its own entry.
    """
    run = read_run(run_id)
    for blob in dict.fromkeys(blob for entry in run.entries for blob in entry.blobs):
        run.ledger.load(blob)
    if expected_hash is not None and all(link.hash != expected_hash for link in run.ledger.links):
        fault = f"no entry has the hash {expected_hash[:80]!r}, so the ledger was truncated or rewritten"
        raise DamagedError(run.ledger.folder, fault)
    return run
