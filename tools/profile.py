"""The tool that times a candidate, and so decides its step."""

from typing import Annotated

from pydantic import Field

from vibegemm.knowledge.remedies import remedies
from vibegemm.sandbox.judge import judge
from vibegemm.sandbox.reports import Analysis, Bottleneck, Diagnostic, Verdict
from vibegemm.tools.runs import judging
from vibegemm.tools.runs.entries import Decision
from vibegemm.tools.runs.rules import Candidate
from vibegemm.tools.runs.store import Run
from vibegemm.tools.runs.views import Kernel, Speed, evidence, next_move
from vibegemm.tools.toolkit import Answer, RunId, progress


class Profiled(Answer):
    decision: Decision
    reason: str
    candidate: str
    verdict: Verdict
    timed: bool
    tflops: float | None
    speedup_over_cublas: float | None
    head: str
    best: str | None
    gpu: str | None = None
    library: str | None = None
    """What `cublas` stands for with this spec."""
    speeds: list[Speed]
    bottleneck: Bottleneck | None = None
    remedies: list[str] = Field(default_factory=list)
    """Ids of the records that address the bottleneck, less those of the kernel's own steps."""
    analysis: list[Analysis] = Field(default_factory=list)
    diagnostics: list[Diagnostic]


def profile(
    run_id: RunId,
    candidate: Annotated[
        str | None,
        Field(description="Such as c3. Default: the open step's last submission, or else the head."),
    ] = None,
    analyse: Annotated[bool, Field(description="False skips the analysis, for speed.")] = True,
    counters: Annotated[
        bool, Field(description="Add Nsight Compute counters, where ncu exists. Slow.")
    ] = False,
) -> Profiled:
    """Time a candidate that passed, beside the head, the best and cuBLAS, and let the rules decide its step.

    `decision` is accepted (it is the new head), rolled_back (over 30% slower, at some shape, than the fastest
    kernel in its ancestry; the head stays), or provisional (no GPU here: it is the head, and nothing was
    timed). The step is then closed. Ratios are paired and have intervals; above 1 the candidate is faster.
    The likely `bottleneck` comes with the ids of records that address it, for query_records. The first
    decision is final: profiling a candidate again, or the head, repeats its figures and changes nothing.
    """
    with judging.settled(run_id) as run:
        submitted = run.open_step.candidates if run.open_step else []
        chosen = run.candidate(candidate) if candidate else [run.head, *submitted][-1]
        if chosen.decision is None and not run.deciding_step(chosen).opened.variant:
            judging.decide(run, chosen)
        kernel, measurement = Kernel.of(chosen), chosen.measurement
        answer = Profiled(
            decision="rolled_back" if chosen.failed else chosen.decision or "provisional",
            reason=_reason(run, chosen),
            candidate=chosen.id,
            verdict=kernel.verdict,
            timed=kernel.tflops is not None,
            tflops=kernel.tflops,
            speedup_over_cublas=kernel.speedup_over_cublas,
            head=run.head.id,
            best=run.best.id if run.best else None,
            gpu=measurement.gpu if measurement else None,
            library=measurement.library if measurement else None,
            speeds=Speed.of(chosen),
            diagnostics=list(chosen.check.diagnostics[:10]),
            next=next_move(run),
        )
    if (analyse or counters) and not chosen.failed:
        _analyse(run, chosen, answer, counters)
    return answer


def _reason(run: Run, candidate: Candidate) -> str:
    if candidate.failed:
        return f"It failed a later check ({candidate.check.verdict}), so it cannot be the head."
    if candidate.decision is None:
        return "A variant's kernel is timed, and becomes the head, when commit_integration takes it."
    if candidate.decision == "provisional":
        return f"Nothing was timed, and it cannot be the best until a GPU has timed it. {evidence(candidate)}"
    if candidate.decision == "rolled_back":
        rival = candidate.rivals.get("fastest_ancestor")
        return (
            f"At some shape it was over {run.limits.max_slowdown:.0%} slower than the fastest kernel in its "
            f"ancestry{f', {rival.id}' if rival else ''}. Its trajectory has ended."
        )
    return "It is the run's best." if candidate is run.best else "It is no measurable gain on the run's best."


def _analyse(run: Run, candidate: Candidate, answer: Profiled, counters: bool) -> None:
    progress(f"Analysing {candidate.id}")
    times = [speed.microseconds.value for speed in answer.speeds] or None
    answer.analysis = list(
        judge().analyse(run.task(candidate.goal), run.text(candidate), times, counters=counters)
    )
    answer.bottleneck = answer.analysis[0].bottleneck
    applied = {each.step.opened.record for each in (candidate, *candidate.ancestry()) if each.step}
    answer.remedies = [name for name in remedies(answer.bottleneck, run.architecture) if name not in applied]
