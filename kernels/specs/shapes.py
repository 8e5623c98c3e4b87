"""A spec's dimensions from a shape as people write it, or from the shapes of its tensors."""

import re
from collections.abc import Mapping, Sequence

from vibegemm.kernels.errors import InputError
from vibegemm.kernels.expressions import evaluate, symbolic
from vibegemm.kernels.specs.model import Spec
from vibegemm.kernels.specs.sizes import Size, dimensions_of, show

_MAX_LENGTH = 200
_NAMED = re.compile(r"([A-Za-z]\w*?)\s*[=:]?\s*(-?\d+)(?:[\s,;]+|$)")
_SIDES = re.compile(r"(?<![^\s,;])(\d+)[xX×](\d+)[xX×](\d+)(?![^\s,;])")


def parse_shape(spec: Spec, text: str) -> dict[str, int]:
    """Read `4096x4096x4096`, `M=16,N=64,K=64`, `b2 s4096 h32 k4096` or `e64 512x1536x2048`."""
    written = text.strip().strip("()[]")
    try:
        if len(written) > _MAX_LENGTH:
            raise InputError(f"It is longer than {_MAX_LENGTH} characters.")
        if re.fullmatch(r"-?\d+(\s*[xX×*,\s]\s*-?\d+)*", " ".join(written.split())):
            found = _positional(spec, [int(size) for size in re.findall(r"-?\d+", written)])
        elif written and not _NAMED.sub("", named := _SIDES.sub(r"M\1 N\2 K\3", written)):
            found = _named(spec, _NAMED.findall(named))
        else:
            raise InputError("It is neither a list of sizes nor of names with sizes.")
        spec.check_shape(found)
    except InputError as error:
        example = format_shape(spec, spec.shapes[0] if spec.shapes else dict.fromkeys(spec.dimensions, 256))
        raise InputError(f"The shape {text[:60]!r} is wrong. {error} Write it like {example!r}.") from None
    return {name: found[name] for name in spec.dimensions}


def format_shape(spec: Spec, dimensions: Mapping[str, int]) -> str:
    """The text that `parse_shape` reads back."""
    if spec.has_core and spec.dimensions in ((), (spec.core.m, spec.core.n, spec.core.k)):
        return "x".join(str(evaluate(size, dimensions)) for size in (spec.core.m, spec.core.n, spec.core.k))
    return ",".join(f"{name}={dimensions[name]}" for name in spec.dimensions)


def _named(spec: Spec, pairs: Sequence[tuple[str, str]]) -> dict[str, int]:
    spellings = {name.lower(): name for name in spec.dimensions}
    found = {
        name if name in spec.dimensions else spellings.get(name.lower(), name): int(size)
        for name, size in pairs
    }
    if len(found) < len(pairs):
        raise InputError("It gives a dimension twice.")
    return found


def _positional(spec: Spec, given: Sequence[int]) -> dict[str, int]:
    if len(given) == 3 and spec.has_core:
        core = spec.core
        labels = [f"The GEMM's {letter}" for letter in "MNK"]
        if min(given) < 1:
            raise InputError("Every size must be 1 or more.")
        return _solve(list(zip(labels, (core.m, core.n, core.k), given, strict=True)), spare_are_one=True)
    if len(given) != len(spec.dimensions):
        raise InputError(f"It has {len(given)} sizes, for the dimensions {', '.join(spec.dimensions)}.")
    return dict(zip(spec.dimensions, given, strict=True))


def solve_dimensions(
    spec: Spec, shapes: Mapping[str, Sequence[int]], *, check: bool = True
) -> dict[str, int]:
    """The dimensions at which these tensors have these logical shapes. Sizes may be zero.

    Without `check`, which tries every operation at those dimensions, they may be PyTorch's symbolic integers.
    """
    equations = []
    for name, shape in shapes.items():
        declared = spec.tensors[name].shape
        if len(declared) != len(shape):
            raise InputError(f"{name} must have the shape {show(declared)}, not {show(tuple(shape))}.")
        equations += [(f"Axis {axis} of {name}", size, shape[axis]) for axis, size in enumerate(declared)]
    found = _solve(equations, spare_are_one=False)
    if check:
        spec.check_shape(found, smallest=0)
    return {name: found[name] for name in spec.dimensions}


def _solve(equations: Sequence[tuple[str, Size, int]], *, spare_are_one: bool) -> dict[str, int]:
    """Solve `size = value` for one unknown at a time, plain names first. Sizes grow with their names."""
    found: dict[str, int] = {}

    def unknowns(size: Size) -> list[str]:
        return [name for name in dimensions_of([size]) if name not in found]

    pending = list(equations)
    while pending:
        pending.sort(key=lambda each: (len(unknowns(each[1])), not str(each[1]).isidentifier()))
        label, size, value = pending.pop(0)
        if names := unknowns(size):
            if len(names) > 1 and not spare_are_one:
                raise InputError(f"{label} is {size}, and no other size tells {' from '.join(names[:2])}.")
            found.update(dict.fromkeys(names, 1))
            found[names[-1]] = value if size == names[-1] else _root(size, names[-1], value, found)
        if (actual := symbolic(size, found)) != value:
            needed = size if names or isinstance(size, int) else f"{size} = {actual}"
            raise InputError(f"{label} is {value}, and it must be {needed}.")
    return found


def _root(size: Size, name: str, value: int, known: Mapping[str, int]) -> int:
    """Where a size that is linear in `name` has this value."""
    low, high = (symbolic(size, {**known, name: probe}) for probe in (0, 2**16))
    return (value - low) * 2**16 // (high - low) if high != low else 1
