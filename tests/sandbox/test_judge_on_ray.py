import importlib.util
import json
import os
import subprocess
import sys

import pytest
from support import jobs

# Ray listens on every interface without authentication, so it only ever starts where there is just loopback.
# The process namespace takes all of Ray's processes with it.
ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && "$@"', "sh"),
]


def test_jobs_spread_over_a_cluster_and_outlive_its_workers(tmp_path):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs the ray extra")
    if subprocess.run(["env", *ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare, ip and user namespaces, to keep Ray off the network")
    finished = subprocess.run(
        [*ISOLATED, sys.executable, "-m", "support.on_ray", tmp_path],
        env={**os.environ, "PYTHONPATH": jobs.PYTHONPATH},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert finished.returncode == 0, finished.stderr[-3000:]
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert sorted(seen.pop("cards")) == ["0/0", "1/0"]
    assert seen == {
        "verdicts": ["passed", "wrong_result"],
        "lost_station": "survived",
        "lost_task": "survived",
        "cancelled": True,
    }
