"""What the tests of runs share: a plain kernel, ways to call the tools, and a judge that follows a script."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import patch

from mcp import Client, StdioServerParameters

from vibegemm.kernels.runtime.driver import Gpu
from vibegemm.kernels.storage import home
from vibegemm.sandbox.judge import judge
from vibegemm.sandbox.reports import LIBRARY, Analysis, CheckReport, Diagnostic, Measurement, ShapeTiming
from vibegemm.tools.catalog import find_tool

VIBEGEMM = [sys.executable, "-P", "-m", "vibegemm.server"]

HEADER = """\
// /// launch
// [[kernel]]
// name = "gemm"
// grid = ["cdiv(N, 16)", "cdiv(M, 16)"]
// block = [16, 16]
// args = ["A", "B", "D", "M", "N", "K"]
// ///
"""
BODY = """\
#include <cuda_fp16.h>
extern "C" __global__ void gemm(const __half* A, const __half* B, __half* D, int M, int N, int K) {
  const int row = blockIdx.y * 16 + threadIdx.y, column = blockIdx.x * 16 + threadIdx.x;
  if (row >= M || column >= N) return;
  float sum = 0;
  // region mma_accumulation_loop
  for (int k = 0; k < K; ++k) sum += __half2float(A[row * K + k]) * __half2float(B[column * K + k]);
  // endregion
  D[row * N + column] = __float2half(sum);
}
"""
PLAIN = HEADER + BODY


def call(tool, **arguments):
    return find_tool(tool)(arguments)


def command(*arguments, **options):
    return subprocess.run([*VIBEGEMM, *map(str, arguments)], capture_output=True, text=True, **options)


def ledger(run_id):
    return home() / "runs" / run_id / "ledger.jsonl"


def entries(run_id):
    return [json.loads(line)["entry"] for line in ledger(run_id).read_text().splitlines()]


def stdio_client(*options, cwd=None, **environment):
    """A client of a server in a process of its own."""
    kept = {
        name: os.environ[name]
        for name in ("VIBEGEMM_HOME", "PYTHONPATH", "LD_LIBRARY_PATH")
        if name in os.environ
    }
    executable, *arguments = VIBEGEMM
    parameters = StdioServerParameters(
        command=executable, args=[*arguments, "serve", *options], env=kept | environment, cwd=cwd
    )
    return Client(parameters)


async def ask(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.content[0].text
    return result.structured_content


def scripted(verdict="passed", times=(100,), name=""):
    """A source that tells `ScriptedJudge` its verdict, and its microseconds at each shape."""
    return f"{PLAIN}// script {json.dumps({'verdict': verdict, 'times': times, 'name': name})}\n"


class ScriptedJudge:
    """Stands in for the judge where the rules are tested, since they need timings that no CPU gives.

    A source without a script passes, and takes 100 microseconds. The verdict `flaky` passes its check and
    fails while it is timed, and `cpu_only` fails on a card.
    """

    def __init__(self):
        self.card = "Card A"
        self.measured = []

    @staticmethod
    def script(source):
        found = re.search(r"^// script (.*)$", source, re.MULTILINE)
        return json.loads(found[1]) if found else {"verdict": "passed", "times": [100]}

    def gpu(self, architecture):
        return self.card and Gpu(self.card, "0", architecture.capability, 132)

    def precompile(self, task, sources):
        pass

    def check(self, task, source):
        verdict = self.script(source)["verdict"]
        if verdict == "unchecked" and not self.card:
            return CheckReport(verdict="unchecked")
        if verdict == "cpu_only" and self.card:
            return self._report("wrong_result")
        if verdict in ("passed", "flaky", "cpu_only", "unchecked"):
            return self._report("passed").model_copy(update={"shapes": task.shapes, "diagnostics": ()})
        return self._report(verdict)

    def _report(self, verdict):
        diagnostics = [Diagnostic(kind="scripted", message="As scripted.")]
        checked_on = "gpu" if self.card else "cpu"
        return CheckReport(verdict=verdict, checked_on=checked_on, gpu=self.card, diagnostics=diagnostics)

    def measure(self, task, contenders):
        self.measured.append(list(contenders))
        scripts = {label: self.script(source) for label, source in contenders.items()}
        for label, script in scripts.items():
            if script["verdict"] == "flaky":
                return Measurement(gpu=self.card, failed=label, failure=self._report("wrong_result"))
        times = {label: script["times"] for label, script in scripts.items()} | {LIBRARY: [50]}
        timings = [
            ShapeTiming(
                shape=shape,
                flops=task.spec.flops(shape),
                rounds={label: [each[index % len(each)]] * 14 for label, each in times.items()},
            )
            for index, shape in enumerate(task.shapes)
        ]
        return Measurement(gpu=self.card, timings=timings, library="cuBLAS")

    def analyse(self, task, source, microseconds=None, *, counters=False):
        return [Analysis(shape=each, kernels=(), bottleneck="spills", explanation="") for each in task.shapes]


@contextmanager
def scripted_judge():
    """Put a `ScriptedJudge` in the place of this process's judge."""
    stand_in = ScriptedJudge()
    judge.cache_clear()
    try:
        with patch("vibegemm.sandbox.court.Court", lambda: stand_in):
            yield stand_in
    finally:
        judge.cache_clear()


def start(shapes=("256x256x256",), **arguments):
    return call("start_run", **{"spec": "gemm", "shapes": list(shapes), "dtype": "fp16", **arguments})[
        "run_id"
    ]


def take_step(run_id, source):
    """Open a step of the agent's own, submit the source and profile it."""
    call("next_trajectory_step", run_id=run_id, idea="An idea")
    candidate = call("compile_and_check", run_id=run_id, source=source)["candidate"]
    return call("profile", run_id=run_id, candidate=candidate)
