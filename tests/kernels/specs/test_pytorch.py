from dataclasses import replace

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from support.modules import MODULES, K, M, N, example  # noqa: E402
from support.variants import HOPPER, run_variant, serves  # noqa: E402

from vibegemm.kernels.errors import InputError  # noqa: E402
from vibegemm.kernels.specs.pytorch import spec_from_torch  # noqa: E402


@pytest.mark.parametrize("name", MODULES)
def test_a_module_becomes_a_spec_that_agrees_with_it_and_a_kernel_that_passes(name):
    function, arguments = example(name)
    spec = spec_from_torch(function, arguments)
    is_module = isinstance(function, torch.nn.Module)
    arguments = [each.double() for each in arguments]
    given = [*arguments, *(function.double().parameters() if is_module else ())]
    inputs = {
        name: (each.mT if spec.tensors[name].layout == "column" else each).detach().numpy()
        for name, each in zip(spec.inputs, given, strict=True)
    }
    expected = function(*arguments)
    exact = spec.evaluate(np, inputs, spec.shapes[0])
    for output, each in zip(
        spec.outputs, expected if isinstance(expected, tuple) else [expected], strict=True
    ):
        np.testing.assert_allclose(exact[output], each.detach().numpy(), rtol=1e-5, atol=1e-6)

    # The example's sizes do not bind the spec.
    shape = {name: {"N": 160, "K": 40}.get(name, size + 1) for name, size in spec.shapes[0].items()}
    fused = replace(HOPPER, fuse_rows=True)
    run_variant(spec, fused if serves(fused, spec, shape) else HOPPER, shape)


def _changes_its_input(x, weight):
    x += 1
    return x @ weight.T


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, weight: torch.cumsum(x @ weight.T, 1), "aten.cumsum"),
        (lambda x, weight: (x @ weight.T).sum(), "aten.sum.*one named axis"),
        (lambda x, weight: (x @ weight.T).max(1).indices, "indices"),
        (lambda x, weight: x.relu(), "no Linear layer"),
        (lambda x, weight: x @ weight, "cannot trace"),
        (_changes_its_input, "changes an input"),
    ],
)
def test_what_is_not_supported_is_named(function, message):
    with pytest.raises(InputError, match=message):
        spec_from_torch(function, [torch.ones(M, K).half(), torch.ones(N, K).half()])
