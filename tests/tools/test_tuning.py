"""The tuner's decisions under a judge whose times are scripted, and the whole of it on a GPU."""

import json

import pytest
from click.testing import CliRunner
from support.exports import write_export

from vibegemm.kernels.architectures import ARCHITECTURES
from vibegemm.kernels.cost.search import shortlist
from vibegemm.kernels.errors import InputError, MachineError
from vibegemm.kernels.family.render import render
from vibegemm.kernels.registry.dispatch import dispatch, modelled
from vibegemm.kernels.registry.kernel import Request
from vibegemm.kernels.runtime.driver import Gpu, describe
from vibegemm.kernels.specs import load_spec
from vibegemm.sandbox.reports import CheckReport, Measurement, ShapeTiming
from vibegemm.server.cli import main
from vibegemm.tools.tuning import launch_variants, register, tune

GEMM, HOPPER = load_spec("gemm"), ARCHITECTURES["sm90a"]
SHAPE = {"M": 256, "N": 256, "K": 8192}
REQUEST = Request.dense(GEMM, SHAPE, HOPPER, Gpu("Scripted", "0", (9, 0), 132))
WRONG = CheckReport(verdict="wrong_result")


class ScriptedJudge:
    """A source takes 10 µs, unless it holds a text that `times` lists."""

    def __init__(self, times=None, fails_check=None, fails_timing=None):
        self.times, self.fails_check, self.fails_timing = times or {}, fails_check, fails_timing

    def gpu(self, architecture):
        return REQUEST.gpu

    def precompile(self, task, sources):
        pass

    def check(self, task, source):
        return WRONG if self.fails_check and self.fails_check in source else CheckReport(verdict="passed")

    def measure(self, task, contenders):
        rounds = {}
        for label, source in contenders.items():
            if source == self.fails_timing:
                return Measurement(gpu="Scripted", failed=label, failure=WRONG)
            rounds[label] = (next((time for text, time in self.times.items() if text in source), 10.0),) * 14
        return Measurement(gpu="Scripted", timings=(ShapeTiming(shape=SHAPE, flops=1, rounds=rounds),))


def source(config):
    return render(config, GEMM, HOPPER)


def rivals():
    return [each for each in shortlist(REQUEST.problem, 12) if each != modelled(REQUEST).config]


def test_the_fastest_is_stored_after_its_neighbours_are_tried():
    leader = rivals()[-1]
    variant = launch_variants(leader, REQUEST)[0]
    (result,) = tune(ScriptedJudge({source(leader): 8.0, source(variant): 5.0}), GEMM, [SHAPE], 12)
    assert (result.microseconds, result.over_model.value) == (5, 2)
    assert (dispatch(REQUEST).origin, dispatch(REQUEST).config) == ("tuned", variant)


def test_a_gain_within_the_noise_keeps_the_models_choice():
    list(tune(ScriptedJudge({source(rivals()[0]): 9.99}), GEMM, [SHAPE], 12))
    assert dispatch(REQUEST).config == modelled(REQUEST).config


def test_wrong_kernels_never_win():
    cheat, unsound, honest = map(source, rivals()[:3])
    judge = ScriptedJudge({cheat: 1.0, unsound: 2.0, honest: 3.0}, fails_check=unsound, fails_timing=cheat)
    (result,) = tune(judge, GEMM, [SHAPE], 12)
    assert len(result.rejected) == 2
    assert source(dispatch(REQUEST).config) == honest


def test_nothing_is_stored_when_nothing_passes():
    with pytest.raises(MachineError, match="nothing was stored"):
        list(tune(ScriptedJudge(fails_check="gemm"), GEMM, [SHAPE], 2))
    assert dispatch(REQUEST).origin == "model"


@pytest.mark.parametrize(("time", "origin"), [(5.0, "registered"), (20.0, "tuned")])
def test_a_registered_kernel_is_dispatched_only_where_it_wins(tmp_path, time, origin):
    list(register(ScriptedJudge({"float(A[": time}), write_export(tmp_path, [SHAPE]), (), 2))
    assert dispatch(REQUEST).origin == origin
    # The next M is in the same bucket, but a header without preconditions claims only what was checked.
    assert dispatch(Request.dense(GEMM, SHAPE | {"M": 255}, HOPPER, REQUEST.gpu)).origin != "registered"


def test_a_wrong_or_unfit_export_is_not_registered(tmp_path, home):
    path = write_export(tmp_path, [SHAPE], ["K % 64 == 0"])
    with pytest.raises(InputError, match="not registered: wrong_result"):
        register(ScriptedJudge(fails_check="float(A["), path, (), 2)
    with pytest.raises(InputError, match="needs K % 64 == 0"):
        register(ScriptedJudge(), path, [SHAPE | {"K": 8}], 2)
    assert not (home / "registry").exists()


@pytest.mark.gpu
def test_registers_and_tunes_on_a_gpu(tmp_path):
    ran = CliRunner().invoke(
        main, ["register", str(write_export(tmp_path, [SHAPE])), "--candidates=3", "--json"]
    )
    assert ran.exit_code == 0, ran.output
    (result,) = json.loads(ran.stdout)["tuned"]
    assert result["rejected"] == [] and result["tried"] >= 4
    assert dispatch(Request.dense(GEMM, SHAPE, HOPPER, describe(0))).origin == "tuned"
