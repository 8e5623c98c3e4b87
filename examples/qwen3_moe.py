"""Run the experts of a Hugging Face Qwen3-MoE block on VibeGEMM, and compare its output and its time.

    python examples/qwen3_moe.py [TOKENS ...]

The block has the sizes of Qwen3-30B-A3B and random weights, so nothing is downloaded. It needs a GPU and
`transformers` 5. Times are of whole calls from Python, with the router, and with no CUDA graph.
"""

import argparse
import statistics
import sys
import time
from typing import Any

import torch
from torch import Tensor
from transformers import Qwen3MoeConfig
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from vibegemm.kernels import ops

THEIRS = ("eager", "grouped_mm")
TOLERANCE = 0.02
"""Of the difference's norm over the output's. Eager PyTorch itself rounds to bf16 at every step."""


def vibegemm_experts(experts: Any, hidden_states: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """All that the swap takes: transformers stores the weights just as `ops.moe` reads them."""
    activation = experts.config.hidden_act
    return ops.moe(
        hidden_states, experts.gate_up_proj, experts.down_proj, ids, weights, activation=activation
    )


ALL_EXPERTS_FUNCTIONS.register("vibegemm", vibegemm_experts)


def random_block(config: Qwen3MoeConfig, device: str) -> Qwen3MoeSparseMoeBlock:
    with torch.device(device):
        block = Qwen3MoeSparseMoeBlock(config).bfloat16().requires_grad_(False)
    for weight in block.parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5)
    return block


def run(block: Qwen3MoeSparseMoeBlock, implementation: str, x: Tensor) -> Tensor:
    block.experts.config._experts_implementation = implementation
    result: Tensor = block(x)
    return result


def difference(block: Qwen3MoeSparseMoeBlock, x: Tensor) -> float:
    ours, theirs = (run(block, each, x).float() for each in ("vibegemm", "eager"))
    return float((ours - theirs).norm() / theirs.norm())


def microseconds(block: Qwen3MoeSparseMoeBlock, batches: Tensor) -> dict[str, float]:
    """Medians over rounds in which the implementations take turns. Each batch is routed differently."""
    rounds: dict[str, list[float]] = {each: [] for each in (*THEIRS, "vibegemm")}
    for _ in range(4):
        for implementation, times in rounds.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for x in batches:
                run(block, implementation, x)
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) * 1e6 / len(batches))
    return {implementation: statistics.median(times[1:]) for implementation, times in rounds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokens", type=int, nargs="*", default=[1, 32, 4096])
    counts = parser.parse_args().tokens
    if min(counts) < 1:
        parser.error("a number of tokens must be 1 or more")
    if not torch.cuda.is_available():
        sys.exit("This example needs a GPU that PyTorch can use.")
    torch.manual_seed(0)
    config = Qwen3MoeConfig(norm_topk_prob=True)
    block = random_block(config, "cuda")
    print(f"{torch.cuda.get_device_name()}, microseconds a call")
    print(*(f"{title:>11}" for title in ("tokens", *THEIRS, "vibegemm", "difference")))
    for tokens in counts:
        batches = torch.randn(8, 1, tokens, config.hidden_size, device="cuda", dtype=torch.bfloat16)
        if not (error := difference(block, batches[0])) <= TOLERANCE:
            sys.exit(f"At {tokens} tokens the outputs differ by {error:.3g} of their norm.")
        times = microseconds(block, batches).values()
        print(f"{tokens:11}", *(f"{each:11.1f}" for each in times), f"{error:11.1e}")


if __name__ == "__main__":
    main()
