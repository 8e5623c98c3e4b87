"""MCP prompts: a task that the user fills in, followed by the workflow."""

from typing import Annotated

from mcp.server.mcpserver import MCPServer
from pydantic import Field

from vibegemm.server.guides import guide

_DType = Annotated[str, Field(description="fp16 or bf16. Default: bf16.")]
_Architecture = Annotated[str, Field(description="Such as sm90a or H100. Default: the server's GPU.")]


def optimize_shape(
    shape: Annotated[str, Field(description="MxNxK, such as 4096x4096x4096.")],
    dtype: _DType = "",
    architecture: _Architecture = "",
) -> str:
    """Make the fastest GEMM kernel for a shape, and export it."""
    return _task(
        f"Make the fastest GEMM kernel that you can for the shape {shape}. Take the planned steps, then go "
        "beyond them with edits of your own for as long as they pay.",
        dtype,
        architecture,
    )


def fuse_variant(
    variant: Annotated[
        str, Field(description="A built-in spec such as bias_gelu, a spec's JSON, or the operation in words.")
    ],
    shape: Annotated[str, Field(description="Such as 4096x16384x4096. Default: the spec's own.")] = "",
    dtype: _DType = "",
    run_id: Annotated[str, Field(description="A run that has optimised the plain GEMM already.")] = "",
    architecture: _Architecture = "",
) -> str:
    """Fuse an activation, a norm or other work into a fast GEMM kernel, and export it."""
    backbone = f"the best kernel of run {run_id}" if run_id else "a plain GEMM that you optimise first"
    return _task(
        f"Fuse this variant into {backbone}, at {f'the shape {shape}' if shape else 'its own shapes'}:\n\n"
        f"{variant}\n\nIf that is not a spec yet, write one, and show it to me with the result.",
        dtype,
        architecture,
    )


def _task(task: str, dtype: str, architecture: str) -> str:
    target = f" for {architecture}" if architecture else ""
    return f"{task} Use the VibeGEMM tools, in {dtype or 'bf16'}{target}.\n\n{guide('workflow')}"


def add_to(server: MCPServer[None]) -> None:
    server.prompt(title="Optimise a shape")(optimize_shape)
    server.prompt(title="Fuse a variant")(fuse_variant)
