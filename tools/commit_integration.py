"""The tool that makes a variant's kernel the head, all at once or not at all."""

from itertools import pairwise
from typing import Annotated

from pydantic import Field

from vibegemm.kernels.candidate.regions import make_diff
from vibegemm.kernels.errors import InputError
from vibegemm.kernels.patches.confinement import require_confined, stages
from vibegemm.tools.localize_patch import Localisation
from vibegemm.tools.runs.entries import Committed, Transition
from vibegemm.tools.runs.judging import settle, settled
from vibegemm.tools.runs.views import Kernel, Speed, evidence, next_move
from vibegemm.tools.toolkit import Answer, RunId


class Integrated(Answer):
    committed: bool
    variant: str
    head: Kernel
    evidence: str
    speeds: list[Speed]
    backbone: str
    chain: list[Transition]
    """Each group's patch, between the hashes of the texts before and after it."""


def commit_integration(
    run_id: RunId,
    candidate: Annotated[str, Field(description="One that passed in the step that localize_patch opened.")],
) -> Integrated:
    """Commit a variant's kernel. It becomes the head, and the variant becomes the run's spec.

    The candidate must have passed compile_and_check against the variant, must patch every group, and must
    leave the backbone as it was outside what localize_patch opened. Otherwise nothing is committed, and the
    step stays open for a repair. The change is stored as one hash-linked patch for each group. With a GPU the
    new head is then timed. Go on with next_trajectory_step, since a variant's best tile often differs from
    the backbone's; rollback returns to the backbone.
    """
    with settled(run_id) as run:
        chosen = run.candidate(candidate)
        if chosen.step is None or chosen.step.opened.localisation is None:
            raise InputError(f"{chosen.id} integrates no variant. Call localize_patch, and submit its patch.")
        if chosen.step.chosen is None and chosen.parent is not run.head:
            raise InputError(
                f"The parent of {chosen.id} is stale: the head is {run.head.id}. Call localize_patch again."
            )
        step = run.deciding_step(chosen)
        localisation = Localisation.model_validate_json(run.ledger.load(chosen.step.opened.localisation))
        backbone, source = run.text(step.parent), run.text(chosen)
        require_confined(backbone, source, localisation.fixed_text)
        texts = [backbone, *stages(backbone, source, localisation.claims)]
        store = run.ledger.store
        chain = [
            Transition(
                group=claim.group, parent=store(old), patch=store(make_diff(old, new)), result=store(new)
            )
            for claim, (old, new) in zip(localisation.claims, pairwise(texts), strict=True)
        ]
        run.record(Committed(candidate=chosen.id, transitions=tuple(chain)))
        settle(run)
        if chosen.failed:
            faults = " ".join(map(str, chosen.check.diagnostics[:2]))
            raise InputError(f"{chosen.id} failed on the GPU, so the head is {run.head.id} again. {faults}")
        return Integrated(
            committed=True,
            variant=chosen.goal.spec.variant_id,
            head=Kernel.of(chosen),
            evidence=evidence(chosen),
            speeds=Speed.of(chosen),
            backbone=step.parent.id,
            chain=chain,
            next=next_move(run),
        )
