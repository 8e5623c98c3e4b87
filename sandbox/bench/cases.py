"""Which cases a benchmark runs."""

from collections.abc import Sequence

from vibegemm.kernels.errors import InputError
from vibegemm.kernels.specs import Spec, format_shape, load_spec, parse_shape
from vibegemm.sandbox.bench.results import Case
from vibegemm.sandbox.bench.workload import Row
from vibegemm.sandbox.bench.workloads import workloads


def select(
    spec_ids: Sequence[str], shapes: Sequence[str], dtype: str | None, only: Sequence[str]
) -> list[Case]:
    """These specs at these shapes or at their own, and of those the cases whose name holds one of `only`."""
    names = [load_spec(each).variant_id for each in spec_ids] or (["gemm"] if shapes else list(workloads()))
    cases: dict[str, Case] = {}
    for name in names:
        if name not in workloads():
            raise InputError(f"{name} has no benchmark. These have one: {', '.join(workloads())}.")
        for row in [Row(shape) for shape in shapes] or workloads()[name].rows:
            spec = load_spec(name, dtype or row.dtype)
            shape = format_shape(spec, parse_shape(spec, row.shape))
            case = Case(spec=name, shape=shape, dtype=_storage(spec), target=row.target)
            if not only or any(text in str(case) for text in only):
                cases[str(case)] = case
    if not cases:
        raise InputError(
            f"No row's name holds {' or '.join(map(repr, only))}. Names read 'gemm bf16 16x4096x4096'."
        )
    return list(cases.values())


def bind(case: Case) -> tuple[Spec, dict[str, int]]:
    spec = load_spec(case.spec, case.dtype)
    return spec, parse_shape(spec, case.shape)


def _storage(spec: Spec) -> str:
    return spec.tensors[spec.outputs[0]].dtype
