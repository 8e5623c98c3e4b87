"""Taking the judge's word into a run, and passing what it measured on to the knowledge's memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from vibegemm.kernels.errors import MachineError
from vibegemm.kernels.family.problem import Problem
from vibegemm.sandbox.judge import judge
from vibegemm.tools.runs.entries import Goal, Moved, Rechecked, Submitted
from vibegemm.tools.runs.rules import Candidate
from vibegemm.tools.runs.store import Run, changing
from vibegemm.tools.toolkit import progress


@contextmanager
def settled(run_id: str) -> Iterator[Run]:
    """The run, to change, with nothing left provisional that this machine can time."""
    with changing(run_id) as run:
        settle(run)
        yield run


def settle(run: Run) -> None:
    """Where there is a GPU, check and time each provisional kernel, oldest first, under the usual rules."""
    gpu = judge().gpu(run.architecture)
    if gpu is None:
        return
    if gpu.name != run.gpu:
        run.record(Moved(gpu=gpu.name))
    waiting = [each for each in run.candidates.values() if each.stands and not each.is_proven]
    for candidate in waiting:
        judge().precompile(run.task(candidate.goal), [run.text(candidate)])
    for candidate in waiting:
        _time(run, candidate)


def submit(run: Run, source: str) -> Candidate:
    """Check a source as the open step's next submission."""
    step, name = run.submitting_step(), run.next_candidate_id
    progress(f"Compiling and checking {name}")
    check = judge().check(run.task(step.goal), source)
    run.record(Submitted(candidate=name, source=run.ledger.store(source), check=check))
    candidate = run.candidates[name]
    if candidate.failed and (run.open_step is None or candidate.source == step.opened.proposal):
        _remember(run, candidate, None)
    return candidate


def decide(run: Run, candidate: Candidate) -> None:
    """Close the open step with this candidate, unless it fails while it is timed."""
    run.deciding_step(candidate)
    if judge().gpu(run.architecture):
        _time(run, candidate)
    if candidate.decision is None and not candidate.failed:
        run.record(run.decide(candidate, None))


def problems(run: Run, goal: Goal) -> list[Problem]:
    gpu = judge().gpu(run.architecture)
    return [Problem.of(goal.spec, run.architecture, shape, gpu.sms if gpu else None) for shape in goal.shapes]


def _time(run: Run, candidate: Candidate) -> None:
    task = run.task(candidate.goal)
    if candidate.check.gpu != run.gpu:
        progress(f"Checking {candidate.id} on the {run.gpu}")
        run.record(Rechecked(candidate=candidate.id, check=judge().check(task, run.text(candidate))))
    # A rival that fails while it is timed loses its standing, and the others are timed again without it.
    while candidate.check.verdict == "passed" and not candidate.measurement:
        progress(f"Timing {candidate.id}")
        contenders = {each.id: run.text(each) for each in (candidate, *run.rivals(candidate).values())}
        measurement = judge().measure(task, contenders)
        if measurement.failure is None:
            run.record(run.decide(candidate, measurement))
        elif measurement.failed in contenders:
            run.record(Rechecked(candidate=measurement.failed, check=measurement.failure))
        else:
            raise MachineError("The library baseline failed while it was timed. Run `vibegemm doctor`.")
    if candidate.measurement and (head := candidate.rivals.get("head")) and head is candidate.parent:
        timings = candidate.measurement.timings
        _remember(run, candidate, [timing.speedup(candidate.id, head.id).value for timing in timings])


def _remember(run: Run, candidate: Candidate, speedups: Sequence[float] | None) -> None:
    step, gpu = candidate.step, judge().gpu(run.architecture)
    if gpu and step and step.opened.record:
        # The graphs behind it take half a second to import, which most calls can spare.
        from vibegemm.knowledge.memory import remember

        base = step.parent.config
        remember(
            problems(run, step.goal),
            gpu.name,
            step.opened.record,
            base,
            base and step.opened.config,
            speedups,
        )
