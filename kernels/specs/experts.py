"""Other forms of the built-in specs of experts, which are written with SiLU and with gate and up weights."""

from vibegemm.kernels.specs.graph import Step
from vibegemm.kernels.specs.model import Spec

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


def activation_of(spec: Spec) -> Step | None:
    """The one elementwise step that has a single input and no attributes, if there is just one."""
    found = [
        step
        for step in spec.steps
        if step.operation.kind == "elementwise" and len(step.inputs) == 1 and not step.attributes
    ]
    return found[0] if len(found) == 1 else None


def with_activation(spec: Spec, activation: str) -> Spec:
    if activation == "silu":
        return spec
    return spec.revised(
        variant_id=f"{spec.variant_id}_{activation}",
        ops=[{**dict(op), "op": activation if op.op == "silu" else op.op} for op in spec.ops],
    )


def gate_only(mixture: Spec) -> Spec:
    """With no up weights: `w13` is `[e, i, h]`, and the intermediate is the activated gate."""
    renamed = {"gate": "projected", "hidden": "activated"}
    return mixture.revised(
        variant_id=f"{mixture.variant_id}_gate_only",
        tensors={
            name: {**dict(each), "shape": ["i" if size == "2 * i" else size for size in each.shape]}
            for name, each in mixture.tensors.items()
        },
        ops=[
            {**dict(op), "inputs": [renamed.get(str(name), name) for name in op.inputs]}
            for op in mixture.ops
            if op.output not in ("gate", "up", "hidden")
        ],
    )
