"""From an exported program to a spec."""

import operator
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export.graph_signature import OutputKind

from vibegemm.kernels.dtypes import parse_dtype
from vibegemm.kernels.errors import InputError
from vibegemm.kernels.specs.graph import at
from vibegemm.kernels.specs.model import Spec
from vibegemm.kernels.specs.pytorch.aten import RESHAPES, RULES
from vibegemm.kernels.specs.pytorch.builder import Builder


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def spec_from_torch(
    function: Callable[..., Any], example_inputs: Sequence[torch.Tensor], variant_id: str = "variant"
) -> Spec:
    """The spec of a function or a module, with the dtypes of the example and its shape as the default.

    The spec's inputs are the arguments and then the parameters and buffers, named as in PyTorch with
    underscores for dots. Raises `InputError`, which names an operation that is not supported.
    """
    module = function if isinstance(function, torch.nn.Module) else _Function(function)
    examples = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else tuple(example_inputs)
    try:
        # An empty table decomposes nothing, and still rewrites in-place operators as pure ones.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            program = torch.export.export(module, examples).run_decompositions({})
    except Exception as error:
        raise InputError(f"torch.export cannot trace it: {str(error)[:400]}") from error
    signature = program.graph_signature
    if any(each.kind != OutputKind.USER_OUTPUT for each in signature.output_specs):
        raise InputError(
            "It changes an input or a buffer, which a spec cannot. Call eval() on a module first."
        )

    build = Builder()
    results: dict[torch.fx.Node, Any] = {}
    nodes = {node.name: node for node in program.graph.nodes}
    for given in sorted(signature.input_specs, key=lambda each: each.target is not None):
        node = nodes[given.arg.name]
        if isinstance(example := node.meta.get("val"), torch.Tensor):
            name = re.sub(r"^(?=[\d_])", "layer", re.sub(r"\W", "_", given.target or node.name))
            results[node] = build.add_input(name, example.shape, _dtype(node))
    for node in nodes.values():
        if node.op == "call_function" and node.users:
            results[node] = _apply(build, node, results)
    outputs = program.graph.output_node().args[0]
    spec = build.finish(variant_id, [(results[node], _dtype(node)) for node in outputs])
    if not spec.has_core:
        raise InputError("It has no Linear layer or matrix product, so there is no GEMM to fuse into.")
    return spec


def _dtype(node: torch.fx.Node) -> str:
    return parse_dtype(str(node.meta["val"].dtype)).name


def _apply(build: Builder, node: torch.fx.Node, results: dict[torch.fx.Node, Any]) -> Any:
    positional: Any = torch.fx.node.map_arg(node.args, results.__getitem__)
    named: Any = torch.fx.node.map_arg(node.kwargs, results.__getitem__)
    if node.target is operator.getitem:
        parts, index = positional
        if index >= len(parts):
            raise InputError(f"The indices that {node.args[0]} returns are not supported, only its values.")
        return parts[index]
    schema = getattr(node.target, "_schema", None)
    name = schema.name.removeprefix("aten::") if schema else ""
    with at(f"The PyTorch operation {node.target}"):
        if name in RESHAPES:
            return RULES["reshape"](build, positional[0], node.meta["val"].shape)
        if schema is None or name not in RULES:
            raise InputError("It is not supported. Apply it before or after the function that is fused.")
        rest = (named.get(each.name, each.default_value) for each in schema.arguments[len(positional) :])
        return RULES[name](build, *positional, *rest)
