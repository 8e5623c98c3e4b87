"""TFLOPS by version, against a dashed line for the library."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from vibegemm.kernels.specs import format_shape
from vibegemm.tools.runs.entries import Goal
from vibegemm.tools.runs.rules import Candidate, State
from vibegemm.tools.runs.views import Kernel

FORMATS = ("png", "svg", "pdf")
NOT_TIMED = "No kernel of this run was timed on a GPU, so it has no chart."

_MOST_PANELS = 6
_MOST_TITLES = 32
"""Beyond this many versions, the axis has room only for ids."""
_KEPT, _LOST, _BEST, _LIBRARY, _GRID = "#2563eb", "#dc2626", "#f59e0b", "#475569", "#e2e8f0"


def draw(run: State, image_format: str) -> bytes | None:
    """A panel for each goal, since kernels are compared only within one. None if nothing was timed."""
    panels: list[tuple[Goal, list[Candidate]]] = []
    for candidate in run.candidates.values():
        if candidate.measurement and candidate.measurement.gpu == run.gpu and not candidate.failed:
            if all(goal != candidate.goal for goal, _ in panels):
                panels.append((candidate.goal, []))
            next(timed for goal, timed in panels if goal == candidate.goal).append(candidate)
    panels = panels[-_MOST_PANELS:]
    if not panels:
        return None
    # Not pyplot, whose global state is unsafe on a server's threads.
    figure = Figure(
        figsize=(11, 6.2 * len(panels)), dpi=120, layout=ConstrainedLayoutEngine(h_pad=0.15, w_pad=0.15)
    )
    for (axes,), (goal, timed) in zip(figure.subplots(len(panels), squeeze=False), panels, strict=True):
        kernels = [Kernel.of(each) for each in timed]
        _plot(axes, kernels, run.best_of(goal))
        _label(axes, kernels, f"{goal_title(goal)}, on {run.gpu}")
    image = io.BytesIO()
    figure.savefig(image, format=image_format)
    return image.getvalue()


def goal_title(goal: Goal) -> str:
    spec = goal.spec
    dtype = spec.core.dtype if spec.has_core else spec.tensors[spec.outputs[0]].dtype
    return f"{spec.variant_id}, {dtype}, {'; '.join(format_shape(spec, shape) for shape in goal.shapes)}"


def _plot(axes: Axes, kernels: Sequence[Kernel], best: Candidate | None) -> None:
    def series(points: dict[Any, float], label: str, **style: Any) -> None:
        if points:
            axes.plot(list(points), list(points.values()), label=label, clip_on=False, **style)

    speeds = {place: each.tflops or 0 for place, each in enumerate(kernels)}
    kept = {place: speed for place, speed in speeds.items() if kernels[place].decision == "accepted"}
    # Clocks drift, so the library's line is what it reached beside each version, and is not flat.
    library = {
        place + side: speeds[place] / each.speedup_over_cublas
        for place, each in enumerate(kernels)
        for side in (-0.25, 0.25)
        if each.speedup_over_cublas
    }
    series(library, "cuBLAS, timed beside each", color=_LIBRARY, linestyle="--", linewidth=1.4)
    series(kept, "Accepted", color=_KEPT, marker="o", markersize=5, linewidth=2)
    lost = {place: speed for place, speed in speeds.items() if place not in kept}
    series(lost, "Rolled back", color=_LOST, marker="x", linestyle="", markeredgewidth=2)
    for place, kernel in enumerate(kernels):
        if best and kernel.candidate == best.id:
            ratio = f", {kernel.speedup_over_cublas:.3f}× cuBLAS" if kernel.speedup_over_cublas else ""
            label = f"Best: {kernel.tflops:g} TFLOPS{ratio}"
            series({place: speeds[place]}, label, color=_BEST, marker="*", markersize=17, linestyle="")
    axes.set_ylim(0, 1.08 * max(*speeds.values(), *library.values(), 1e-9))
    axes.set_xlim(-0.6, len(kernels) - 0.4)
    axes.legend(loc="best", framealpha=1, edgecolor=_GRID)


def _label(axes: Axes, kernels: Sequence[Kernel], title: str) -> None:
    if len(kernels) <= _MOST_TITLES:
        labels = [f"{_plain(each.title, 40)}  {each.candidate}" for each in kernels]
        axes.set_xticks(range(len(kernels)), labels, rotation=40, ha="right", rotation_mode="anchor")
    else:
        places = range(0, len(kernels), len(kernels) // 20)
        axes.set_xticks(places, [kernels[place].candidate for place in places])
    axes.set_title(textwrap.fill(_plain(title, 300), 100), loc="left", fontweight="bold")
    axes.set_ylabel("TFLOPS")
    axes.tick_params(axis="x", labelsize=8.5)
    axes.grid(axis="y", color=_GRID)
    axes.spines[["top", "right"]].set_visible(False)


def _plain(text: str, limit: int) -> str:
    """An agent's words, with nothing that matplotlib would take for TeX or that XML forbids."""
    short = text if len(text) <= limit else f"{text[: limit - 1]}…"
    return "".join(each if each.isprintable() else " " for each in short).replace("$", r"\$")
