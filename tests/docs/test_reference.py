import anyio
from support.manual import ROOT

from vibegemm.server.reference import reference


def test_the_tool_reference_is_current():
    remedy = "Run: python -m vibegemm.server.reference > docs/tools.md"
    assert (ROOT / "docs/tools.md").read_text() == anyio.run(reference), remedy
