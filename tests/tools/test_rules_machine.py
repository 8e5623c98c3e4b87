"""The rules of a run against a model of them, over random calls. Every call rereads the ledger."""

from dataclasses import dataclass
from statistics import geometric_mean

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from support.runs import call, ledger, scripted, scripted_judge, start

from vibegemm.kernels.errors import InputError
from vibegemm.tools.runs.verify import verify

SUBMISSIONS, ABANDONED = 14, 4
# Powers of 1.25, so that two means are equal or differ by more than the scripted judge's noise.
TIMES = st.tuples(st.sampled_from([64, 80, 100, 125, 195.3125]), st.sampled_from([64, 100, 125]))
VERDICTS = st.sampled_from(["passed"] * 4 + ["compile_error", "wrong_result", "timeout", "flaky"])


@dataclass(eq=False)
class Kernel:
    id: str
    times: tuple
    verdict: str
    parent: "Kernel | None" = None
    decision: str | None = None

    @property
    def mean(self):
        return round(geometric_mean(self.times), 6)

    @property
    def line(self):
        return [self, *(self.parent.line if self.parent else ())]

    @property
    def usable(self):
        return self.verdict in ("passed", "flaky")


class Rules(RuleBasedStateMachine):
    @initialize(repairs=st.integers(0, 2))
    def begin(self, repairs):
        self.repairs = repairs
        self.run_id = start(["256x256x256", "64x64x64"], source=scripted(), max_repairs=repairs)
        self.head = self.best = Kernel("c0", (100, 100), "passed", decision="accepted")
        self.kernels = [self.head]
        self.step = None
        self.abandoned = 0

    def call(self, tool, allowed, **arguments):
        if allowed:
            return call(tool, run_id=self.run_id, **arguments)
        before = ledger(self.run_id).read_bytes()
        with pytest.raises(InputError):
            call(tool, run_id=self.run_id, **arguments)
        assert ledger(self.run_id).read_bytes() == before
        return None

    @property
    def takes_more(self):
        return self.step is not None and len(self.step) <= self.repairs and len(self.kernels) <= SUBMISSIONS

    def leave(self):
        self.abandoned += self.step is not None
        self.step = None

    def leave_if_spent(self):
        if not self.takes_more and not any(kernel.usable for kernel in self.step):
            self.leave()

    @rule()
    def open(self):
        self.leave()
        done = self.abandoned >= ABANDONED or len(self.kernels) > SUBMISSIONS
        assert self.call("next_trajectory_step", True, idea="Another")["done"] == done
        self.step = None if done else []

    @rule(verdict=VERDICTS, times=TIMES)
    def submit(self, verdict, times):
        kernel = Kernel(f"c{len(self.kernels)}", times, verdict, self.head)
        answer = self.call("compile_and_check", self.takes_more, source=scripted(verdict, times, kernel.id))
        if answer:
            self.kernels.append(kernel)
            self.step.append(kernel)
            left = min(self.repairs + 1 - len(self.step), SUBMISSIONS + 1 - len(self.kernels))
            assert (answer["candidate"], answer["repairs_left"]) == (kernel.id, left)
            assert (answer["verdict"] == "passed") == kernel.usable
            self.leave_if_spent()

    @rule(back=st.integers(0, 3))
    def profile(self, back):
        kernel = self.kernels[-1 - back % len(self.kernels)]
        is_due = kernel.usable and kernel in (self.step or ())
        answer = self.call("profile", is_due or kernel.decision, candidate=kernel.id)
        if is_due and kernel.verdict == "flaky":
            kernel.verdict = "wrong_result"
            assert (answer["verdict"], answer["timed"]) == ("wrong_result", False)
            self.leave_if_spent()
            return
        if is_due:
            fastest = min(reversed(self.head.line), key=lambda each: each.mean)
            too_slow = any(
                ours > 1.3 * theirs for ours, theirs in zip(kernel.times, fastest.times, strict=True)
            )
            kernel.decision = "rolled_back" if too_slow else "accepted"
            if not too_slow:
                self.head, self.best = kernel, min(self.best, kernel, key=lambda each: each.mean)
            self.step, self.abandoned = None, 0
        if answer:
            assert answer["decision"] == kernel.decision

    @rule(verdict=VERDICTS, times=TIMES)
    def whole_step(self, verdict, times):
        """Without this, few random sequences would grow a long ancestry."""
        self.open()
        self.submit(verdict, times)
        self.profile(0)

    @rule(index=st.integers(0, SUBMISSIONS))
    def roll_back(self, index):
        kernel = self.kernels[index % len(self.kernels)]
        if self.call("rollback", kernel.decision == "accepted", candidate=kernel.id):
            self.leave()
            self.head = kernel

    @rule(times=TIMES)
    def branch(self, times):
        """The best may lie on another branch, where it sets no threshold."""
        self.whole_step("passed", (64, 64))
        self.roll_back(0)
        self.whole_step("passed", times)

    @rule()
    def drift(self):
        """Each loss is under the threshold, and together they are over it."""
        for _ in range(2):
            self.whole_step("passed", tuple(time * 1.25 for time in self.head.times))

    @rule(written=st.binary(min_size=1, max_size=20).filter(lambda text: b"\n" not in text))
    def die_in_the_middle_of_a_write(self, written):
        with ledger(self.run_id).open("ab") as file:
            file.write(b'{"torn' + written)

    @invariant()
    def the_server_agrees(self):
        status = call("run_status", run_id=self.run_id)
        assert (status["head"]["candidate"], status["best"]["candidate"]) == (self.head.id, self.best.id)
        submissions = status["open_step"] and status["open_step"]["submissions"]
        assert submissions == (self.step and [kernel.id for kernel in self.step])

    def teardown(self):
        if hasattr(self, "run_id"):
            verify(self.run_id)


def test_random_calls_follow_the_rules(monkeypatch):
    monkeypatch.setenv("VIBEGEMM_MAX_SUBMISSIONS", str(SUBMISSIONS))
    monkeypatch.setenv("VIBEGEMM_MAX_ABANDONED", str(ABANDONED))
    seeded = settings(
        max_examples=20,
        stateful_step_count=30,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    with scripted_judge():
        run_state_machine_as_test(Rules, settings=seeded)
