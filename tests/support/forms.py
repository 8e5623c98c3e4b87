"""Puts one form of a kernel before the judge, on the interpreter and, where there is one, on the GPU."""

import re

import pytest

from vibegemm.kernels.architectures import ARCHITECTURES
from vibegemm.kernels.family.render import render
from vibegemm.kernels.specs import parse_shape
from vibegemm.sandbox.judge import Task, judge


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def check(request, monkeypatch):
    """Judges a spec, configuration, architecture and shape from the module's `CASES`, after one edit."""
    if request.param == "cpu":
        monkeypatch.setenv("VIBEGEMM_EXECUTOR", "cpu")

    def checked(name, old="", new=""):
        spec, config, target, shape = request.module.CASES[name]
        source = render(config, spec, ARCHITECTURES[target])
        assert old in source
        if request.param == "cpu":
            # Without preconditions, only the case's own shape is checked.
            source = re.sub(r"// preconditions = .*\n", "", source)
        architecture = ARCHITECTURES[target if request.param == "cpu" else "sm90a"]
        task = Task(spec, architecture, (parse_shape(spec, shape),))
        report = judge().check(task, source.replace(old, new))
        assert report.checked_on == request.param, report.diagnostics
        return report

    return checked
