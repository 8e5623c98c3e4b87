"""The manual's example kernels are exports in format 1, which every release must open and pass."""

import json

import pytest
from support.manual import ROOT
from support.runs import command


@pytest.mark.parametrize("architecture", ["sm80", "sm90a"])
def test_it_passes_by_its_own_manifest(architecture):
    path = ROOT / "examples" / "kernels" / f"gemm_{architecture}.cu"
    done = command("check", path, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["verdict"] == "passed"
