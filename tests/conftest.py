import os

import pytest

from vibegemm.kernels.runtime.driver import gpus


def pytest_collection_modifyitems(items):
    marked = [item for item in items if item.get_closest_marker("gpu")]
    if marked and not any(gpu.capability == (9, 0) for gpu in gpus()):
        for item in marked:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU, and this machine has none"))


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    """Compiled binaries are shared by all tests, and by all workers of a parallel run."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch, shared_cache):
    """Each test has a state folder of its own."""
    folder = tmp_path_factory.mktemp("home")
    (folder / "cache").symlink_to(shared_cache)
    monkeypatch.setenv("VIBEGEMM_HOME", str(folder))
    return folder
