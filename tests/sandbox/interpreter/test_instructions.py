"""The interpreter gives the bits that an H100 gave. Record them again with `python -m support.probes`."""

import json

import pytest
from support.probes import PROBES, RECORDED
from support.probes.probe import digest

RESULTS = json.loads(RECORDED.read_text())["probes"]


@pytest.mark.parametrize("name", RESULTS)
def test_instructions_give_the_recorded_results(name):
    probe, recorded = PROBES[name], RESULTS[name]
    assert {case: digest(row) for case, row in probe.results(probe.job.interpret()).items()} == recorded
