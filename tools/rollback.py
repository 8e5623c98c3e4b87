"""The tool that goes back to an earlier head."""

from typing import Annotated

from pydantic import Field

from vibegemm.tools.runs.entries import RolledBack
from vibegemm.tools.runs.judging import settled
from vibegemm.tools.runs.views import next_move
from vibegemm.tools.toolkit import Answer, RunId


class NewHead(Answer):
    head: str
    best: str | None
    spec: str
    abandoned_step: int | None


def rollback(
    run_id: RunId,
    candidate: Annotated[str, Field(description="A kernel that was once the head, such as c3 or `best`.")],
) -> NewHead:
    """Make an earlier head the head again, so that the next steps build on it. An open step is abandoned.

    Nothing is lost: the best stays the best, and the head that you leave is itself a rollback target. Going
    back to a backbone leaves its variant, so that another can be fused. run_status lists the targets.
    """
    with settled(run_id) as run:
        left = run.open_step.number if run.open_step else None
        run.record(RolledBack(rollback_target=run.candidate(candidate).id))
        return NewHead(
            head=run.head.id,
            best=run.best.id if run.best else None,
            spec=run.goal.spec.variant_id,
            abandoned_step=left,
            next=next_move(run),
        )
