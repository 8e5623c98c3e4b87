"""The `vibegemm` command."""

import importlib
import pkgutil
from typing import Any

import click

from vibegemm.kernels.errors import VibeGemmError
from vibegemm.server import __version__, commands


class _Commands(click.Group):
    """Finds the subcommands in `commands`, and shows their errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        found = pkgutil.iter_modules(commands.__path__)
        return [module.name for module in found if not module.name.startswith("_")]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name}").command
        command.name = cmd_name
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (VibeGemmError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__, prog_name="vibegemm")
def main() -> None:
    """Write fast GEMM kernels, and prove them right."""
