"""The manual's example is a run in ledger format 1, which every release must open whole."""

import shutil
from pathlib import Path

from support.manual import ROOT
from support.runs import call

from vibegemm.tools.runs.verify import verify

RUN_ID = "20270104-210057-dc4c35"
LAST_HASH = "44178d7df34e1f7ec94aa212839448614c13305965a6214c47f90c8847d824cf"


def test_it_verifies_exports_and_goes_on(home):
    shutil.copytree(ROOT / "examples" / "runs", home / "runs")
    run = verify(RUN_ID, LAST_HASH)
    assert [each.id for each in run.candidates.values() if each.failed] == ["c6"]
    assert (run.head.id, run.goal.spec.variant_id) == ("c8", "scaled_sigmoid_gate")
    exported = call("export_kernel", run_id=RUN_ID, directory=str(home))
    assert "st.async" in Path(exported["kernel"]).read_text()
    assert not call("next_trajectory_step", run_id=RUN_ID, idea="Widen the tile")["done"]
