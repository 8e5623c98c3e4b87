"""GEMMs with fused epilogues. A is `[..., K]` and weights are `[N, K]`, as in `torch.nn.Linear`."""

from collections.abc import Mapping

from torch import Tensor

from vibegemm.kernels.errors import InputError
from vibegemm.kernels.ops.operator import Operator
from vibegemm.kernels.specs import load_spec

rmsnorm = Operator(load_spec("rmsnorm"))
swiglu = Operator(load_spec("swiglu"))
bias_gelu_erf = Operator(load_spec("bias_gelu_erf"))
permute_rope_adjacent = Operator(load_spec("permute_rope_adjacent"))

_GELUS = {"tanh": Operator(load_spec("bias_gelu")), "none": bias_gelu_erf}
_ROPES = {"half": Operator(load_spec("permute_rope")), "adjacent": permute_rope_adjacent}


def bias_gelu(
    A: Tensor, B: Tensor, bias: Tensor, *, approximate: str = "tanh", out: Tensor | None = None
) -> Tensor:
    """`gelu(A @ B.T + bias)`. As in PyTorch, `approximate="none"` is the erf form."""
    result: Tensor = variant(_GELUS, "approximate", approximate).apply((A, B, bias), (), out)
    return result


def permute_rope(
    A: Tensor, B: Tensor, cos: Tensor, sin: Tensor, *, pairs: str = "half", out: Tensor | None = None
) -> Tensor:
    """A `[b, s, K]` projected to heads of 128, as `[b, h, s, 128]`, rotated by tables of `[s, 64]`."""
    result: Tensor = variant(_ROPES, "pairs", pairs).apply((A, B, cos, sin), (), out)
    return result


def variant(operators: Mapping[str, Operator], option: str, value: str) -> Operator:
    """The operator that an option's value selects."""
    if value not in operators:
        raise InputError(f"{option} must be {' or '.join(map(repr, operators))}, not {value!r}.")
    return operators[value]
