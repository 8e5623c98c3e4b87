"""Causal depthwise convolutions for state-space layers. Their width is that of the taps, from 1 to 8."""

from functools import cache
from typing import Any

from torch import Tensor

from vibegemm.kernels.errors import InputError
from vibegemm.kernels.ops.calls import Tensors
from vibegemm.kernels.ops.fused import variant
from vibegemm.kernels.ops.operator import Operator, follow_dtypes
from vibegemm.kernels.specs import Spec, load_spec
from vibegemm.kernels.specs.convolutions import MODES, with_mode, with_width, without_state


def ssm_conv_forward(x: Tensor, w: Tensor, *, mode: str = "fma", out: Tensor | None = None) -> Tensor:
    """`y[s, t, c] = sum(x[s, c, t + j] * w[c, j] for j in range(width))`, in FP32 and in that order.

    `mode` says what is rounded: each fused multiply-add (`fma`), each product and each sum (`separate`), or
    each fused multiply-add and then the result to bf16 (`bf16`), which is still stored as FP32.
    """
    result: Tensor = variant(_FORWARD, "mode", mode).apply((x, w), (), out)
    return result


def gemm_conv_silu(A: Tensor, B: Tensor, w: Tensor, state: Tensor | None = None, *, out: Any = None) -> Any:
    """`silu` of `A @ B.T` convolved along the tokens of A `[..., tokens, K]`, by the taps w `[N, width]`.

    Without `state`, zeros come before each sequence and the result is D. With it, the `[..., width - 1, N]`
    projections that came before, the result is `(D, new_state)`.
    """
    if state is None:
        return _stateless.apply((A, B, w), (), out)
    if (
        not isinstance(state, Tensor)
        or not isinstance(A, Tensor)
        or 0 not in (*A.shape[-2:-1], *state.shape[-2:-1])
    ):
        return _stateful.apply((A, B, w, state), (), out)
    # With no tokens, or with one tap, the state stays as it is.
    if state.shape != (expected := (*A.shape[:-2], w.shape[-1] - 1, B.shape[0])):
        raise InputError(f"state must have the shape {list(expected)}, not {list(state.shape)}.")
    result = _stateless.apply((A, B, w), (), None if out is None else out[0])
    return result, state.clone() if out is None else out[1].copy_(state)


def _adapt(spec: Spec, inputs: Tensors) -> Spec:
    taps = inputs[spec.inputs.index("w")]
    if taps.dim() != 2:
        raise InputError(f"w must have the shape [channels, width], not {list(taps.shape)}.")
    return follow_dtypes(_of_width(spec, int(taps.shape[1])), inputs)


def _backward(context: Any, gradient: Tensor) -> Tensors:
    gradients: Tensors = ssm_conv_backward.apply((gradient, *context.saved_tensors))
    return gradients


_of_width = cache(with_width)
_FORWARD = {
    mode: Operator(with_mode(load_spec("ssm_conv_forward"), mode), adapt=_adapt, backward=_backward)
    for mode in MODES
}
ssm_conv_backward = Operator(load_spec("ssm_conv_backward"), adapt=_adapt)
_stateful = Operator(load_spec("gemm_conv_silu"), adapt=_adapt)
_stateless = Operator(without_state(_stateful.spec), adapt=_adapt)
