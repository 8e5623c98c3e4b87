"""`vibegemm serve`."""

import os
from pathlib import Path

import click


@click.command()
@click.option(
    "--allow",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder that tools may read and write, beside the state folder and the working folder.",
)
@click.option("--max-repairs", type=int, help="Repairs a step.  [default: 5]")
@click.option("--max-slowdown", type=float, help="The slowdown that is rolled back.  [default: 0.3]")
@click.option("--max-submissions", type=int, help="Submissions a run.  [default: 200]")
@click.option("--max-abandoned", type=int, help="Abandoned steps in a row that end a run.  [default: 5]")
def command(allow: tuple[Path, ...], **limits: float | None) -> None:
    """Run the MCP server on stdio."""
    from vibegemm.server.adapter import Server
    from vibegemm.tools import settings

    settings.allow(*allow)
    for name, value in limits.items():
        if value is not None:
            os.environ[settings.limit_variable(name)] = str(value)
    # A wrong limit stops the server here, and not each run later.
    settings.limits()
    Server().run()
