"""Code that the interpreter's small shapes did not reach: further shapes that may, and what to say if not."""

from collections.abc import Mapping, Sequence

from vibegemm.kernels.candidate.header import Header
from vibegemm.kernels.errors import InputError
from vibegemm.sandbox.checks import shapes
from vibegemm.sandbox.reports import Shape
from vibegemm.sandbox.task import Task

_FURTHER: tuple[shapes.Target, ...] = (
    (3, 21, 4171),  # A ring of stages that is refilled late.
    (256, 256, 256),  # Paths for whole, aligned tiles.
    (2309, 21, 8),
    (3, 4360, 8),
    (3, 21, 16459),
)
_MOST_FLOPS = 2**30
_LINES_NAMED = 12


def further_shapes(task: Task, header: Header, done: Sequence[Shape]) -> list[Shape]:
    """Each is long in one dimension. Without preconditions, it has the task's own size there."""
    if header.preconditions is not None:
        found = shapes.on_cpu(task, header, _FURTHER)
    else:
        found = [{**done[0], name: size} for shape in task.shapes for name, size in reversed(shape.items())]
    return [
        shape
        for index, shape in enumerate(found)
        if shape not in (*done, *found[:index]) and _is_affordable(task, shape)
    ]


def _is_affordable(task: Task, shape: Shape) -> bool:
    try:
        task.spec.check_shape(shape)
    except InputError:
        return False
    return task.spec.flops(shape) <= _MOST_FLOPS


def unreached_lines(coverage: Mapping[tuple[int, ...], bool]) -> list[int]:
    """Where a whole call never ran, the line of the call stands for it."""
    reached = {lines[start:] for lines, ran in coverage.items() if ran for start in range(len(lines))}
    # Code that the compiler has merged from several calls has lost its callers.
    merged = {lines[:end] for lines, ran in coverage.items() if ran for end in range(1, len(lines))}
    return sorted(
        {
            next(lines[start] for start in reversed(range(len(lines))) if lines[start:] not in reached)
            for lines in coverage
            if lines not in reached and lines not in merged
        }
    )


def unreached_note(lines: Sequence[int], kernels: Sequence[str]) -> str:
    named = [f"the kernel {name}" for name in kernels] + [f"line {line}" for line in lines[:_LINES_NAMED]]
    more = f" and {len(lines) - _LINES_NAMED} more lines" if len(lines) > _LINES_NAMED else ""
    return f"No checked shape ran this code, so the pass says nothing of it: {', '.join(named)}{more}."
