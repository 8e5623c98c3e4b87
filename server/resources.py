"""MCP resources for guides, specs, records and sources, and the tool that shows a run's chart."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ResourceNotFoundError
from mcp.server.mcpserver.resources import FunctionResource
from mcp_types import ToolAnnotations

from vibegemm.kernels.errors import VibeGemmError
from vibegemm.server import guides
from vibegemm.tools.toolkit import RunId

# The functions import what they need, so that a client's first message is answered at once.


@contextmanager
def _explained() -> Iterator[None]:
    """The SDK hides the text of every error but its own."""
    try:
        yield
    except VibeGemmError as error:
        raise ResourceNotFoundError(str(error)) from None


@_explained()
def spec(spec_id: str) -> str:
    """A built-in spec, such as bias_gelu, to copy and change."""
    from vibegemm.kernels.specs import load_spec

    return json.dumps(json.loads(load_spec(spec_id).text), indent=1)


@_explained()
def record(record_id: str) -> str:
    """A technique, whole. query_records finds the ids."""
    from vibegemm.knowledge.repository import repository

    return repository().record(record_id).model_dump_json(indent=1, exclude_defaults=True)


@_explained()
def source(run_id: str, name: str) -> str:
    """The whole text of a candidate or a proposal: c3, p3, head or best."""
    from vibegemm.tools.runs.store import read_run

    run = read_run(run_id)
    return run.ledger.load(run.blob(name))


@_explained()
def view_chart(run_id: RunId) -> list[Image | str]:
    """See a run as an image: TFLOPS by version, against a dashed line for cuBLAS. It changes nothing."""
    from vibegemm.server.report.chart import NOT_TIMED, draw
    from vibegemm.tools.runs.store import read_run
    from vibegemm.tools.runs.views import next_move

    run = read_run(run_id)
    image = draw(run, "png")
    return [Image(data=image, format="png") if image else NOT_TIMED, next_move(run)]


def add_to(server: MCPServer[None]) -> None:
    for name, title in guides.TITLES.items():
        uri, read = f"vibegemm://guides/{name}", partial(guides.guide, name)
        server.add_resource(
            FunctionResource(uri=uri, name=name, description=title, mime_type="text/markdown", fn=read)
        )
    server.resource("vibegemm://specs/{spec_id}", mime_type="application/json")(spec)
    server.resource("vibegemm://records/{record_id}", mime_type="application/json")(record)
    server.resource("vibegemm://runs/{run_id}/sources/{name}", mime_type="text/x-cuda")(source)
    hints = ToolAnnotations(
        read_only_hint=True, destructive_hint=False, idempotent_hint=True, open_world_hint=False
    )
    server.add_tool(view_chart, title="See a run's chart", annotations=hints, structured_output=False)
