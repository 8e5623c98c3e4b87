"""Other forms of the built-in convolution specs, which are written for four taps."""

from typing import get_args

from vibegemm.kernels.specs.model import Spec
from vibegemm.kernels.specs.operations.convolution import Mode, check_width

MODES: tuple[str, ...] = get_args(Mode)


def with_width(spec: Spec, width: int) -> Spec:
    halo = check_width(width) - 1
    shapes = {
        **dict.fromkeys(("w", "d_w"), (spec.tensors["w"].shape[0], width)),
        **dict.fromkeys(("x", "d_x"), ("s", "c", f"t + {halo}")),
        **dict.fromkeys(("state", "new_state"), ("b", halo, "N")),
    }
    return spec.with_tensors({name: {"shape": shape} for name, shape in shapes.items()})


def with_mode(forward: Spec, mode: str) -> Spec:
    (op,) = forward.ops
    if op.attributes["mode"] == mode:
        return forward
    return forward.revised(
        variant_id=f"{forward.variant_id}_{mode}", ops=[{**dict(op), "attributes": {"mode": mode}}]
    )


def without_state(fused: Spec) -> Spec:
    """Zeros come before each sequence, and nothing is carried on."""
    return fused.revised(
        variant_id=f"{fused.variant_id}_stateless",
        tensors={name: each for name, each in fused.tensors.items() if not name.endswith("state")},
        ops=[
            {**dict(op), "inputs": [name for name in op.inputs if name != "state"]}
            for op in fused.ops
            if op.output != "new_state"
        ],
        outputs=["D"],
    )
