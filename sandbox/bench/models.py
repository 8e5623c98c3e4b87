"""GEMM shapes drawn from the layers of public language models."""

import random
from typing import NamedTuple

_MOST_TOKENS = 16384
_MOST_LOGITS = 512
"""A server computes logits only for the last token of each sequence."""


class Model(NamedTuple):
    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int

    def layers(self) -> list[tuple[int, int, int]]:
        """N, K and the largest M of the QKV, output, gate and up, down, and logits projections."""
        return [
            ((self.heads + 2 * self.key_heads) * self.head_size, self.hidden, _MOST_TOKENS),
            (self.hidden, self.heads * self.head_size, _MOST_TOKENS),
            (2 * self.intermediate, self.hidden, _MOST_TOKENS),
            (self.hidden, self.intermediate, _MOST_TOKENS),
            (self.vocabulary, self.hidden, _MOST_LOGITS),
        ]


MODELS = {
    "Llama 2 7B": Model(4096, 11008, 32, 32, 128, 32000),
    "Llama 2 13B": Model(5120, 13824, 40, 40, 128, 32000),
    "Llama 3 8B": Model(4096, 14336, 32, 8, 128, 128256),
    "Llama 3 70B": Model(8192, 28672, 64, 8, 128, 128256),
    "Llama 3.2 1B": Model(2048, 8192, 32, 8, 64, 128256),
    "Qwen2.5 7B": Model(3584, 18944, 28, 4, 128, 152064),
    "Qwen2.5 32B": Model(5120, 27648, 40, 8, 128, 152064),
    "Gemma 2 9B": Model(3584, 14336, 16, 8, 256, 256000),
    "Phi-3 mini": Model(3072, 8192, 32, 32, 96, 32064),
}


def llm_shapes(seed: int, count: int = 40) -> list[str]:
    """Distinct shapes, with M spread evenly over its logarithm."""
    generator = random.Random(seed)
    layers = [layer for model in MODELS.values() for layer in model.layers()]
    shapes: set[tuple[int, int, int]] = set()
    while len(shapes) < count:
        n, k, most = generator.choice(layers)
        shapes.add((round(most ** generator.random()), n, k))
    return [f"{m}x{n}x{k}" for m, n, k in sorted(shapes)]
