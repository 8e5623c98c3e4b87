"""A whole run on one HTML page, which holds no script and loads nothing."""

import base64
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from vibegemm.kernels.candidate.regions import make_diff
from vibegemm.sandbox.reports import LIBRARY
from vibegemm.server.report import chart
from vibegemm.tools.runs.entries import Committed, Opened, RolledBack
from vibegemm.tools.runs.rules import Candidate, Step
from vibegemm.tools.runs.store import Run
from vibegemm.tools.runs.views import Kernel, Speed, evidence

_TEMPLATES = Environment(
    loader=PackageLoader(__package__, "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass(frozen=True)
class _Node:
    step: Step
    depth: int
    """0 on the line that leads to the newest kernel, and one more for each branch away from it."""


def page(run: Run) -> str:
    def diff(candidate: Candidate) -> tuple[str, list[str]]:
        """From the attempt that it repairs, or else from the head that it was made on."""
        assert candidate.step
        before = [candidate.step.parent, *candidate.step.candidates]
        base = before[before.index(candidate) - 1]
        return base.id, make_diff(run.text(base), run.text(candidate)).split("\n")[2:-1]

    image = chart.draw(run, "svg")
    commits = (entry for entry in run.entries if isinstance(entry, Committed))
    return _TEMPLATES.get_template("page.html.j2").render(
        run=run,
        title=chart.goal_title(run.goal),
        chart=image and base64.b64encode(image).decode(),
        not_timed=chart.NOT_TIMED,
        tree=list(_tree(run)),
        rollbacks=_rollbacks(run),
        transitions={entry.candidate: entry.transitions for entry in commits},
        library=LIBRARY,
        diff=diff,
        evidence=evidence,
        kernel_of=Kernel.of,
        speeds_of=Speed.of,
    )


def _tree(run: Run) -> Iterator[_Node]:
    """Each step after the one that made its parent. A run is mostly one line, so only branches indent."""
    children: dict[Candidate | None, list[Step]] = defaultdict(list)
    for step in run.steps:
        children[step.parent].append(step)
    newest: dict[Step, int] = {}
    for step in reversed(run.steps):
        own = step.number if step.outcome == "accepted" else 0
        newest[step] = max([own, *(newest[child] for child in children.get(step.chosen, ()))])

    def below(parent: Candidate | None, depth: int) -> list[_Node]:
        steps = children.get(parent, [])
        trunk = max((step for step in steps if newest[step]), key=newest.__getitem__, default=None)
        branches = [_Node(step, depth + 1) for step in steps if step is not trunk]
        return [*branches, *([_Node(trunk, depth)] if trunk else [])][::-1]

    pending = below(run.candidates["c0"], 0)
    while pending:
        node = pending.pop()
        yield node
        pending += below(node.step.chosen, node.depth)


def _rollbacks(run: Run) -> dict[int, list[str]]:
    """The kernels that the agent went back to, by the number of the step before."""
    targets: dict[int, list[str]] = defaultdict(list)
    number = 0
    for entry in run.entries:
        number += isinstance(entry, Opened)
        if isinstance(entry, RolledBack):
            targets[number].append(entry.rollback_target)
    return targets
