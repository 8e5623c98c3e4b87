from fractions import Fraction

import numpy as np
import pytest
import torch
from support.torch_devices import normal
from torch.nn.functional import conv1d, silu

from vibegemm.kernels import ops
from vibegemm.kernels.errors import InputError
from vibegemm.kernels.specs import load_spec
from vibegemm.kernels.specs.convolutions import MODES, with_mode, with_width

# Width and tokens: every width, around one tile's length and far past it.
SIZES = [(1, 63), (2, 64), (3, 65), (4, 1026), (4, 1), (5, 4099), (6, 2), (7, 130), (8, 5)]


def operands(place, width, tokens, channels=37, sequences=2):
    x = normal(place, sequences, channels, width - 1 + tokens, dtype=torch.float32)
    return x, normal(place, channels, width, dtype=torch.float32)


def defined(x, w, mode):
    spec = with_mode(with_width(load_spec("ssm_conv_forward"), w.shape[1]), mode)
    shape = {"s": x.shape[0], "c": x.shape[1], "t": x.shape[2] - w.shape[1] + 1}
    inputs = {"x": x.double().cpu().numpy(), "w": w.double().cpu().numpy()}
    return torch.from_numpy(spec.evaluate(np, inputs, shape)["y"]).float()


def convolved(x, w):
    return conv1d(x, w[:, None], groups=len(w)).mT


def nearest_fp32(exact):
    guess = np.float32(exact)
    around = (guess, np.nextafter(guess, np.float32("inf")), np.nextafter(guess, np.float32("-inf")))
    return min(around, key=lambda each: (abs(Fraction(float(each)) - exact), each.view(np.int32) % 2))


def test_the_definitions_of_the_modes_agree_with_independent_arithmetic():
    torch.manual_seed(0)
    x, w = operands("cpu", 4, 1, channels=200, sequences=1)
    # 1 + 2^-24 + 2^-60 lies just past a tie, and rounding it to float64 first would put it on the tie.
    x[0, 0] = torch.tensor([1, 2**-12 + 2**-24, 0, 0])
    w[0] = torch.tensor([1, 2**-12 - 2**-24 + 2**-36, 0, 0])
    chained, separate = torch.zeros(200), torch.zeros(200)
    for j in range(4):
        separate = separate + x[0, :, j] * w[:, j]
        for c in range(200):
            exact = Fraction(x[0, c, j].item()) * Fraction(w[c, j].item()) + Fraction(chained[c].item())
            chained[c] = float(nearest_fp32(exact))
    assert chained[0] == 1 + 2**-23
    assert not torch.equal(chained, separate)
    for mode, expected in {"fma": chained, "separate": separate, "bf16": chained.bfloat16().float()}.items():
        assert torch.equal(defined(x, w, mode)[0, 0], expected), mode


@pytest.mark.parametrize(("size", "mode"), [*zip(SIZES, MODES * 3, strict=True)], ids=str)
def test_forward_is_right_bit_for_bit(place, size, mode):
    x, w = operands(place, *size)
    result = ops.ssm_conv_forward(x, w, mode=mode).cpu()
    assert torch.equal(result.view(torch.int32), defined(x, w, mode).contiguous().view(torch.int32))


def test_rounding_to_bf16_keeps_ties_even_and_special_values(place):
    values = [1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, -torch.inf, torch.nan, 2**-133, 2**-140]
    x = torch.tensor(values, device=place)[None, None]
    result = ops.ssm_conv_forward(x, torch.ones(1, 1, device=place), mode="bf16")
    torch.testing.assert_close(result, x.mT.bfloat16().float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_autograd_gives_both_gradients(place, size):
    x, w = (each.requires_grad_() for each in operands(place, *size))
    d_out = normal(place, 2, size[1], 37, dtype=torch.float32)
    ours = torch.autograd.grad(ops.ssm_conv_forward(x, w), (x, w), d_out)
    exact = torch.autograd.grad(convolved(x.double(), w.double()), (x, w), d_out.double())
    torch.testing.assert_close(ours[0], exact[0], rtol=1e-6, atol=4e-6)
    torch.testing.assert_close(ours[1], exact[1], rtol=1e-6, atol=4e-6 * size[1] ** 0.5)


def test_views_and_empty_sizes(place):
    wide, w = operands(place, 4, 12)
    x, d_out = wide[:, :, 1:9], normal(place, 2, 37, 5, dtype=torch.float32).mT
    assert torch.equal(ops.ssm_conv_forward(x, w).cpu(), defined(x, w, "fma"))
    dense = ops.ssm_conv_backward(d_out.contiguous(), x.contiguous(), w)
    assert all(map(torch.equal, ops.ssm_conv_backward(d_out, x, w), dense))
    for empty_d_out, empty_x in ((d_out[:0], x[:0]), (d_out[:, :0], x[..., :3])):
        assert ops.ssm_conv_forward(empty_x, w).shape == empty_d_out.shape
        d_x, d_w = ops.ssm_conv_backward(empty_d_out, empty_x, w)
        assert (d_x.shape, d_w.shape, d_x.count_nonzero(), d_w.count_nonzero()) == (
            empty_x.shape,
            w.shape,
            0,
            0,
        )


def projection(place, sequences, tokens, n, width, dtype=torch.bfloat16):
    """Small whole numbers, so that the projection is the same in any order of summing."""
    a, b = (
        torch.randint(-2, 3, shape, device=place).to(dtype) for shape in ((sequences, tokens, 72), (n, 72))
    )
    state = normal(place, sequences, width - 1, n, dtype=dtype)
    return a, b / 8, normal(place, n, width, dtype=dtype), state


def assert_fused(result, a, b, w, state):
    before = torch.cat([state.double(), (a.double() @ b.double().T).to(a.dtype).double()], 1)
    inner = convolved(before.mT, w.double())
    bound = torch.finfo(a.dtype).eps / 2 * silu(inner).abs() + 2**-11 * inner.abs() + 1e-5
    assert ((result[0].double() - silu(inner)).abs() <= bound).all()
    assert torch.equal(result[1].double(), before[:, a.shape[1] :])


@pytest.mark.parametrize(
    "size",
    [(3, 65, 72, 4), (1, 1026, 40, 4), (19, 1, 136, 4), (70, 2, 33, 8), (2, 63, 24, 1), (2, 0, 24, 4)],
    ids=str,
)
def test_the_fused_projection_is_right_across_tiles_and_sequences(place, size):
    inputs = projection(place, *size, dtype=torch.float16 if size[3] == 8 else torch.bfloat16)
    result = ops.gemm_conv_silu(*inputs)
    if size[1]:
        assert_fused(result, *inputs)
    else:
        assert (result[0].shape, torch.equal(result[1], inputs[3])) == ((2, 0, 24), True)


def test_decoding_from_the_carried_state_repeats_the_whole_sequence_exactly(place):
    a, b, w, state = projection(place, 2, 7, 40, 4)
    whole, pieces = ops.gemm_conv_silu(a, b, w), []
    state.zero_()
    for tokens in a.split([4, 1, 2], dim=1):
        pieces.append(torch.empty_like(whole[:, : tokens.shape[1]]))
        ops.gemm_conv_silu(tokens, b, w, state, out=(pieces[-1], state))
    assert torch.equal(torch.cat(pieces, 1), whole)
    assert torch.equal(ops.gemm_conv_silu(a[1], b, w), whole[1])


def test_a_strided_output_keeps_its_surroundings(place):
    a, b, w, _ = projection(place, 2, 7, 40, 4)
    wide = torch.zeros(2, 7, 48, dtype=a.dtype, device=place)
    ops.gemm_conv_silu(a, b, w, out=wide[..., :40])
    assert torch.equal(wide[..., :40], ops.gemm_conv_silu(a, b, w))
    assert not wide[..., 40:].any()


def test_they_compile_into_one_graph(place):
    def layer(x, w, *fused):
        return ops.ssm_conv_forward(x, w), *ops.gemm_conv_silu(*fused)

    x, w = (each.requires_grad_() for each in operands(place, 4, 5))
    inputs = x, w, *projection(place, 2, 7, 40, 4)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")(*inputs)
    eager = layer(*inputs)
    assert all(map(torch.equal, compiled, eager))
    assert all(map(torch.equal, *(torch.autograd.grad(each[0].sum(), (x, w)) for each in (compiled, eager))))


def test_bad_arguments_are_named(place):
    x, w = operands(place, 4, 5)
    a, b, taps, state = projection(place, 2, 7, 40, 4)
    for call, message in [
        (lambda: ops.ssm_conv_forward(*operands(place, 9, 5)), "from 1 to 8"),
        (lambda: ops.ssm_conv_forward(x, w, mode="exact"), "'fma' or 'separate' or 'bf16'"),
        (lambda: ops.ssm_conv_forward(x, w[:, None]), r"\[channels, width\]"),
        (lambda: ops.ssm_conv_forward(x, w[1:]), "Axis 0 of w is 36"),
        (lambda: ops.ssm_conv_forward(x[..., :2], w), "t is -1"),
        (lambda: ops.ssm_conv_forward(x.half(), w), "torch.float32"),
        (lambda: ops.gemm_conv_silu(a, b, taps, state[:, 1:]), "Axis 1 of state is 2"),
        (lambda: ops.gemm_conv_silu(a, b, taps, state[:, :0]), r"\[2, 3, 40\]"),
        (lambda: ops.gemm_conv_silu(a, b, taps.float(), state), "all bf16"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.gpu
def test_backward_repeats_bit_for_bit_and_offsets_are_64_bit():
    x, w = operands("cuda", 4, 4099, channels=8192, sequences=65)
    y = ops.ssm_conv_forward(x, w)
    assert y.numel() > 2**31
    assert torch.equal(y[-1:, :, -40:].cpu(), defined(x[-1:, -40:], w[-40:], "fma"))
    d_x, d_w = ops.ssm_conv_backward(y, x, w)
    assert torch.equal(d_x[-1:], ops.ssm_conv_backward(y[-1:], x[-1:], w)[0])
    assert torch.equal(d_w, ops.ssm_conv_backward(y, x, w, out=(d_x, torch.empty_like(d_w)))[1])
