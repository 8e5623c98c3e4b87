import numpy as np
import pytest

torch = pytest.importorskip("torch")

from vibegemm.kernels.specs import load_spec  # noqa: E402
from vibegemm.sandbox.bench.workloads.layers import WORKLOADS  # noqa: E402


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.spec_id)
def test_a_layers_spec_says_what_pytorch_computes(workload):
    spec, shape, generator = load_spec(workload.spec_id), {"M": 3, "N": 5, "K": 7}, np.random.default_rng(0)
    inputs = {name: generator.normal(size=spec.shape_of(name, shape)) for name in spec.inputs}
    expected = workload.eager(*map(torch.from_numpy, inputs.values()))
    np.testing.assert_allclose(spec.evaluate(np, inputs, shape)["D"], expected, atol=1e-9)
