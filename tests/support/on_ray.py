"""A program that starts a Ray of its own, judges on it, and writes what it saw to seen.json."""

import json
import os
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import ray
from support import jobs
from support.gallery import GALLERY, HONEST, task

from vibegemm.sandbox.cancellation import CancelledError, cancellable
from vibegemm.sandbox.court import Court
from vibegemm.sandbox.workers.cluster import RayPool


def cancelled(pool, pids):
    event = threading.Event()

    def cancel_when_started():
        while not pids.exists():
            time.sleep(0.02)
        event.set()

    threading.Thread(target=cancel_when_started, daemon=True).start()
    try:
        with cancellable(event):
            pool.run(partial(jobs.hang, 60, pids))
    except CancelledError:
        return True
    return False


def main(folder):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray must be cut off from every network."
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "VIBEGEMM_EXECUTOR": "cpu"}
    started = ray.init(
        "local",
        num_cpus=1,
        num_gpus=2,
        include_dashboard=False,
        object_store_memory=80 * 2**20,
        _node_ip_address="127.0.0.1",
    )
    pool = RayPool(started.address_info["gcs_address"], jobs.pool_of_the_visible_card)
    court, (card, _) = Court(pool), pool.gpus
    (meeting := folder / "meeting").mkdir()
    with ThreadPoolExecutor(2) as threads:
        cards = list(threads.map(lambda _: pool.run(partial(jobs.meet, meeting, 2), card).result, range(2)))
    seen = {
        "cards": cards,
        "verdicts": [court.check(task(), each).verdict for each in (HONEST, GALLERY["zeros"].source)],
        "lost_station": pool.run(partial(jobs.die_once, folder / "station", with_parent=True), card).result,
        "lost_task": pool.run(partial(jobs.die_once, folder / "task", with_parent=True)).result,
        "cancelled": cancelled(pool, folder / "pids"),
    }
    ray.shutdown()
    (folder / "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
