import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
from support import jobs

from vibegemm.sandbox.cancellation import CancelledError, cancellable
from vibegemm.sandbox.rejection import RejectedError
from vibegemm.sandbox.workers import process
from vibegemm.sandbox.workers.pool import LocalPool


@pytest.fixture(scope="module")
def pool():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", jobs.PYTHONPATH)
        patch.setenv("ANTHROPIC_API_KEY", "made up")
        patch.setenv("CUDA_SERVICE_TOKEN", "made up")
        made = LocalPool(lambda: jobs.named_cards("test-0", "test-1"))
        yield made
        made.close()


def eventually(condition):
    end = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)


def all_gone(pid_file):
    def gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return lambda: all(gone(int(pid)) for pid in pid_file.read_text().split())


def test_a_worker_sees_no_secrets(pool):
    assert "made up" not in pool.run(partial(jobs.environment)).result.values()


def test_printed_text_is_bounded_and_belongs_to_its_job(pool):
    done = pool.run(partial(jobs.chatter, 50_000))
    assert done.result == 50_000
    assert done.printed.startswith("chatter")
    assert len(done.printed) < process.MAX_PRINTED + 50
    assert pool.run(partial(jobs.chatter, 0)).printed == ""


def test_a_deadline_kills_the_worker_and_its_children(pool, tmp_path):
    with pytest.raises(RejectedError, match="Late"):
        pool.run(partial(jobs.hang, 0.1, tmp_path / "pids"))
    eventually(all_gone(tmp_path / "pids"))
    assert pool.run(partial(jobs.chatter, 1)).result == 1


def test_memory_is_limited(pool, monkeypatch):
    monkeypatch.setattr(process, "MAX_MEMORY", 2**28)
    with pytest.raises(RejectedError):
        pool.run(partial(jobs.hoard, 2**28))


def test_cancelling_kills_the_worker(pool, tmp_path):
    event, pids = threading.Event(), tmp_path / "pids"
    threading.Thread(target=lambda: (eventually(pids.exists), event.set())).start()
    with cancellable(event), pytest.raises(CancelledError):
        pool.run(partial(jobs.hang, 60, pids))
    eventually(all_gone(pids))


def test_a_lost_workers_job_is_run_again(pool, tmp_path):
    assert pool.run(partial(jobs.die_once, tmp_path / "marker")).result == "survived"


def test_workers_die_with_a_parent_that_is_killed_outright(pool, tmp_path):
    program = "import sys; from support.jobs import *; from functools import partial\n"
    program += "LocalPool().run(partial(hang, 60, sys.argv[1]))"
    with subprocess.Popen([sys.executable, "-c", program, tmp_path / "pids"]) as parent:
        eventually((tmp_path / "pids").exists)
        parent.kill()
    eventually(all_gone(tmp_path / "pids"))


def test_jobs_spread_over_the_cards_and_never_share_one(pool, tmp_path):
    with ThreadPoolExecutor(4) as threads:
        met = threads.map(lambda _: pool.run(partial(jobs.meet, tmp_path, 2), pool.gpus[0]), range(2))
        assert len({done.result for done in met}) == 2
        # Another pool with the same card stands for another server.
        pools = [LocalPool(lambda: jobs.named_cards("test-0")) for _ in range(2)]
        job = partial(jobs.alone, tmp_path / "marker")
        assert all(threads.map(lambda each: each.run(job, each.gpus[0]).result, pools * 3))
    for each in pools:
        each.close()
