"""The other forms of the quantised specs."""

from typing import Any

from vibegemm.kernels.errors import InputError
from vibegemm.kernels.specs.model import Spec
from vibegemm.kernels.specs.operations.quantised import GROUP_SIZES


def check_group(group: int) -> None:
    if group not in GROUP_SIZES:
        raise InputError(f"A group has 32, 64 or 128 weights, not {group}.")


def with_group(spec: Spec, group: int) -> Spec:
    """`w4a16` with this many weights to a scale."""
    check_group(group)
    if group == spec.steps[0].attributes["group"]:
        return spec
    tensors = {
        **spec.tensors,
        "groups": {**dict(spec.tensors["groups"]), "shape": (f"cdiv(K, {group})", "N", 2)},
    }
    return spec.revised(
        variant_id=f"{spec.variant_id}_g{group}", tensors=tensors, ops=_ops(spec, group=group)
    )


def with_fast_accum(spec: Spec) -> Spec:
    """`fp8_rowwise` whose sums may stay in the tensor cores."""
    return spec.revised(variant_id=f"{spec.variant_id}_fast", ops=_ops(spec, fast_accum=True))


def _ops(spec: Spec, **attributes: Any) -> list[dict[str, Any]]:
    return [{**dict(op), "attributes": attributes} for op in spec.ops]
