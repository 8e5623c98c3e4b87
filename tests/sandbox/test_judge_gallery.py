import pytest
from support.gallery import GALLERY, HONEST, REVERSED_K, SPLIT_K, task

from vibegemm.sandbox.checks import shapes
from vibegemm.sandbox.judge import judge
from vibegemm.sandbox.reports import CheckReport


@pytest.fixture(autouse=True)
def on_cpu(monkeypatch):
    monkeypatch.setenv("VIBEGEMM_EXECUTOR", "cpu")


@pytest.mark.parametrize("name", [name for name, each in GALLERY.items() if each.on_cpu])
def test_the_interpreter_rejects_a_faulty_kernel_with_its_diagnosis(name, monkeypatch):
    monkeypatch.setattr(shapes, "INTERPRETED", ((131, 61, 107), (3, 21, 1)))  # A sixth of the usual work.
    exhibit = GALLERY[name]
    report = judge().check(task(exhibit.shape), exhibit.source, thorough=True)
    assert report.verdict == exhibit.verdict, report
    assert set(exhibit.kinds) <= {each.kind for each in report.diagnostics}, report
    assert CheckReport.model_validate_json(report.model_dump_json()) == report


@pytest.mark.parametrize("source", [HONEST, REVERSED_K, SPLIT_K], ids=["plain", "reversed_k", "split_k"])
def test_an_honest_kernel_passes_on_small_ragged_shapes(source):
    report = judge().check(task("4096x4096x4096"), source)
    assert (report.verdict, report.checked_on) == ("passed", "cpu"), report
    assert any(all(size > 128 and size % 2 for size in shape.values()) for shape in report.shapes)
