"""The main job, run outside the checkout from a wheel and from a git URL."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from vibegemm.tools.runs.verify import verify

CHECKOUT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(
    not (shutil.which("uv") and (CHECKOUT / ".git").exists()), reason="needs uv and a git checkout"
)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def install(requirement, folder):
    run("uv", "pip", "install", "--no-deps", "--python", sys.executable, "--target", folder, requirement)
    return folder


def optimize(site, folder, *options):
    """The installed command, which finds its own package before the checkout's."""
    outside = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(site), "VIBEGEMM_EXECUTOR": "cpu"}}
    origin = run(sys.executable, "-c", "import vibegemm.kernels as k; print(k.__file__)", **outside)
    assert Path(origin).is_relative_to(site)
    arguments = ["optimize", "gemm", "--shape", "8192x8192x8192", "--dtype", "fp16", "--json", *options]
    result = json.loads(run(site / "bin" / "vibegemm", *arguments, **outside))
    assert (result["verdict"], result["checked_on"], result["timed"]) == ("passed", "cpu", False)
    assert Path(result["kernel"]).parent == folder and "not timed" in Path(result["kernel"]).read_text()
    return result


def shipped(site):
    files = (path for path in (site / "vibegemm").rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(site / "vibegemm").as_posix() for path in files}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a new repository, so that the checkout gets no build folder."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT
    ).splitlines():
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--message=Snapshot"]):
        run("git", *arguments, cwd=folder)
    return folder


def test_a_wheel_runs_the_whole_main_job(repository, tmp_path):
    run("uv", "build", "--wheel", "--python", sys.executable, "--out-dir", tmp_path, repository)
    site = install(next(tmp_path.glob("*.whl")), tmp_path / "site")
    assert {path.name.partition("-")[0] for path in site.glob("[!.]*")} == {"bin", "vibegemm"}
    result = optimize(site, tmp_path, "--budget", "250")
    assert len(result["steps"]) > 10 and {step["outcome"] for step in result["steps"]} == {"provisional"}
    assert verify(result["run_id"]).head.id == result["candidate"]


def test_a_git_url_installs_every_file_and_runs(repository, tmp_path):
    site = install(f"git+{repository.as_uri()}", tmp_path / "site")
    packages = ("server", "tools", "knowledge", "sandbox", "kernels")
    assert shipped(site) == set(run("git", "ls-files", *packages, cwd=repository).splitlines())
    optimize(site, tmp_path, "--budget", "0")
