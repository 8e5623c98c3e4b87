"""An optimisation on a terminal: a line for each step as it ends, and a table when all have."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from vibegemm.sandbox.reports import LIBRARY
from vibegemm.server.drivers.builtin import Row


def _figures(row: Row) -> tuple[str, str]:
    tflops = "-" if row.tflops is None else f"{row.tflops:.1f}"
    return tflops, "-" if row.speedup_over_cublas is None else f"{row.speedup_over_cublas:.3f}x"


def progress_line(row: Row) -> Text:
    speed = "" if row.tflops is None else f", {_figures(row)[0]} TFLOPS"
    return Text(f"{row.candidate:>4}  {row.title}: {row.outcome}{speed}", style="dim")


def table(rows: Sequence[Row], exported: str) -> Table:
    steps = Table("Kernel", "Step", box=box.SIMPLE_HEAD)
    steps.add_column("TFLOPS", justify="right")
    steps.add_column("vs cuBLAS", justify="right", no_wrap=True)
    steps.add_column("Decision", no_wrap=True)
    for row in rows:
        style = "bold green" if row.candidate == exported else ""
        steps.add_row(row.candidate, Text(row.title), *_figures(row), row.outcome, style=style)
    return steps


def conclusion(exported: dict[str, Any]) -> list[str]:
    lines = [f"{exported['candidate']}: {exported['evidence']}"]
    for speed in exported["speeds"]:
        ratio = speed["speedup_over"].get(LIBRARY)
        beside = ", {value:.3f}x cuBLAS ({low:.3f} to {high:.3f})".format(**ratio) if ratio else ""
        lines.append(
            f"{speed['shape']}: {speed['microseconds']['value']:g} us, {speed['tflops']} TFLOPS{beside}"
        )
    if not exported["timed"]:
        lines.append("There is no GPU for this architecture here, so nothing was timed.")
    return lines
