"""The vocabulary of constraints: the decisions about a kernel, and the facts of a problem."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Literal, get_args, get_type_hints

from vibegemm.kernels.family.config import Config
from vibegemm.knowledge.record import Record, Value

if TYPE_CHECKING:
    from vibegemm.kernels.family.problem import Problem

ShapeKind = Literal["decode", "skinny", "deep", "small", "shallow", "large"]
Workload = Literal["dense", "batched", "grouped", "mixed_input", "sparse", "complex", "convolution"]

NAIVE: dict[str, Value] = asdict(Config())
"""The decisions that the kernel family can carry out, at their starting values."""

FACETS: dict[str, object] = {
    **get_type_hints(Config),
    # Decisions that the family makes for itself, or leaves to an agent.
    "a_source": Literal["shared", "registers"],
    "accumulator": str,
    "shared_layout": str,
    "stage_results": str,
    "store_instruction": str,
    "operand_layout": str,
    "mainloop": str,
    "promotion": Literal["none", "periodic", "blockwise"],
    "fusion": str,
    "scheduler": str,
    "kernel": str,
    "operator": str,
    # Facts of a problem. No record provides them.
    "a_type": str,
    "b_type": str,
    "d_type": str,
    "workload": Workload,
    "shape": ShapeKind,
    **dict.fromkeys(
        ("ragged", "transposed", "fused", "activation", "gated", "row_reduction", "rotary", "scaled_along_k"),
        bool,
    ),
}
"""Each facet's type."""

_ACTIVATIONS = {"gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "mish"}


def type_faults(record: Record) -> list[str]:
    """Where the record's constraints or recipe leave the vocabulary."""
    stated = record.constraints
    used = [
        *(item for facets in (stated.provides, stated.requires, stated.excludes) for item in facets.items()),
        *((field, (value,)) for field, value in record.recipe.items()),
    ]
    faults = [f"{field} is no field of the family" for field in record.recipe if field not in NAIVE]
    for facet, values in used:
        kind = FACETS.get(facet)
        if kind is None:
            faults.append(f"{facet} is no facet")
        elif not values or not all(type(value) is kind or value in get_args(kind) for value in values):
            faults.append(f"{facet} cannot be {list(values)}")
    return faults


def shape_kind(problem: "Problem") -> ShapeKind:
    """Shapes of one kind are bound by the same thing, and so gain from the same strategies."""
    narrow, wide = sorted((problem.m, problem.n))
    waves = problem.batch * problem.m * problem.n / (128 * 128 * problem.sms)
    if narrow <= 64:
        return "decode"
    if waves < 1 and problem.k >= 8 * wide:
        return "deep"
    if narrow <= 512 and wide >= 4 * narrow:
        return "skinny"
    if waves < 2:
        return "small"
    return "shallow" if problem.k <= 1024 else "large"


def facts(problem: "Problem") -> Mapping[str, Value]:
    """What is settled before any record is chosen."""
    spec = problem.spec
    operations = [step.operation for step in spec.steps]
    kinds = [operation.kind for operation in operations]
    names = (spec.core.a, spec.core.b) if spec.has_core else spec.inputs[:2]
    operands = [spec.tensors[name] for name in names if name in spec.inputs]
    a_type = spec.core.dtype if spec.has_core else operands[0].dtype
    used = {operation.name for operation in operations}
    workloads: dict[Workload, bool] = {
        "grouped": not used.isdisjoint(("grouped_gemm", "routed_gemm")),
        "mixed_input": "int4_gemm" in used,
        "convolution": not spec.has_core,
        "batched": problem.batch > 1,
    }
    return {
        "a_type": a_type,
        "b_type": "uint4" if workloads["mixed_input"] else a_type,
        "d_type": spec.tensors[spec.outputs[0]].dtype,
        "workload": next((name for name, holds in workloads.items() if holds), "dense"),
        "shape": shape_kind(problem),
        "ragged": bool(problem.m % 128 or problem.n % 128),
        "transposed": any(operand.layout == "column" for operand in operands),
        "fused": spec.has_core and not spec.core.is_plain,
        "activation": not used.isdisjoint(_ACTIVATIONS),
        "gated": kinds.count("product") > 1,
        "row_reduction": "reduction" in kinds or "composite" in kinds,
        "rotary": "rotation" in kinds,
        "scaled_along_k": not used.isdisjoint(("block_scaled_gemm", "int4_gemm")),
    }
