"""PyTorch modules and functions of the kinds that users fuse, each with the shapes of its arguments."""

import torch
import torch.nn.functional as F
from torch import nn

M, N, K = 24, 48, 32


class Residual(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.linear, self.after = nn.Linear(K, N), after

    def forward(self, x, residual):
        y = self.linear(x)
        y += residual
        return self.after(y)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(K, N, bias=False), nn.Linear(K, N, bias=False)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


def linear_then(*layers):
    return nn.Sequential(nn.Linear(K, N), *layers)


def llama_norm(x, weight, gamma):
    y = (x @ weight.T).float()
    return gamma * (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def packed_gate(x, weight):
    gate, up = F.linear(x, weight).chunk(2, dim=-1)
    return F.gelu(gate) * up


def split_heads(x, weight):
    return F.linear(x, weight).unflatten(-1, (3, 16)).transpose(1, 2)


def with_row_maximum(x, weight):
    y = torch.clamp(2 - F.linear(x, weight) / 3, -1, 4)
    return y, y.max(dim=-1).values


class Llama(nn.Module):
    """The query's projection and rotation, as Hugging Face writes them."""

    def __init__(self):
        super().__init__()
        self.q_proj = nn.Linear(K, 64, bias=False)

    def forward(self, x, cos, sin):
        q = self.q_proj(x).view(*x.shape[:-1], -1, 32).transpose(1, 2)
        turned = torch.cat((-q[..., q.shape[-1] // 2 :], q[..., : q.shape[-1] // 2]), dim=-1)
        return q * cos.unsqueeze(1) + turned * sin.unsqueeze(1)


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(K, N) for _ in "kv")

    def forward(self, x):
        return tuple(layer(x) for layer in self.layers)


X = (M, K)
MODULES = {
    "relu": (lambda: linear_then(nn.ReLU(inplace=True), nn.Dropout()), [X]),
    "gelu": (lambda: linear_then(nn.GELU()), [(2, M // 2, K)]),
    "mish_twice": (lambda: linear_then(nn.Mish(), nn.Mish()), [X]),
    "leaky_hardtanh": (lambda: linear_then(nn.LeakyReLU(0.1), nn.Hardtanh(), nn.Softplus(beta=2)), [X]),
    "elu_hardswish": (lambda: linear_then(nn.ELU(0.5), nn.Hardswish(), nn.Sigmoid()), [X]),
    "residual_tanh": (lambda: Residual(nn.Tanh()), [X, (M, N)]),
    "residual_layernorm": (lambda: Residual(nn.LayerNorm(N)), [X, (M, N)]),
    "rmsnorm": (lambda: linear_then(nn.RMSNorm(N, eps=1e-6)), [X]),
    "softmax": (lambda: linear_then(nn.GELU("tanh"), nn.Softmax(dim=1)), [X]),
    "log_softmax": (lambda: linear_then(nn.LogSoftmax(dim=-1)), [X]),
    "swiglu": (Gated, [X]),
    "llama_norm": (lambda: llama_norm, [X, (N, K), (N,)]),
    "packed_gate": (lambda: packed_gate, [X, (2 * N, K)]),
    "split_heads": (lambda: split_heads, [(2, M // 2, K), (N, K)]),
    "row_maximum": (lambda: with_row_maximum, [X, (N, K)]),
    "llama_rope": (Llama, [(2, M // 2, K), (2, M // 2, 32), (2, M // 2, 32)]),
    "projections": (Projections, [X]),
    "addmm": (lambda: lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=2), [(M, N), X, (K, N)]),
}


def example(name):
    """A function in bf16, and its arguments."""
    torch.manual_seed(0)
    make, shapes = MODULES[name]
    function = make()
    if isinstance(function, nn.Module):
        function = function.bfloat16().eval()
    return function, [torch.randn(shape).bfloat16() for shape in shapes]
