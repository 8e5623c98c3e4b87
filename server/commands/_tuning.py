"""What `vibegemm tune` and `vibegemm register` share."""

import json
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from vibegemm.tools.tuning import Tuned


def options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        click.option("--json", "as_json", is_flag=True, help="Print the results as JSON."),
        click.option(
            "--candidates",
            type=click.IntRange(1, 256),
            default=12,
            help="How many of the family's kernels to time.",
        ),
        click.option("--shape", "shapes", multiple=True, help="Such as 4096x4096x4096. May be repeated."),
    ):
        command = option(command)
    return command


def show(results: "Iterable[Tuned]", as_json: bool) -> None:
    """Each winner as it is found, and so stored."""
    found = []
    for result in results:
        ratios = {"the model's choice": result.over_model, "cuBLAS": result.over_library}
        speeds = "".join(f", {ratio.value:.3f}× {name}" for name, ratio in ratios.items() if ratio)
        click.echo(
            f"{result.shape}: {result.microseconds:.1f} µs{speeds}; best of {result.tried}: {result.kernel}",
            err=as_json,
        )
        for fault in result.rejected:
            click.echo(f"  rejected {fault}", err=True)
        found.append(result.model_dump())
    if as_json:
        click.echo(json.dumps({"format": 1, "tuned": found}))
