"""Recognises RoPE, which models write as arithmetic on two halves that are then joined again."""

from collections.abc import Mapping, Sequence

from vibegemm.kernels.specs.pytorch.builder import Builder, Operand

Terms = dict[int, tuple[int, Operand]]
"""A sum with at most one term for each half: by the half's index, its sign and its factor."""


def as_rope(build: Builder, parts: Sequence[str], pairs: str) -> str | None:
    """The rotation that joining these parts amounts to, if any. `rotate_half` is one by a right angle."""
    if len(parts) != 2:
        return None
    for x, halves in _halves(build, pairs).items():
        first, second = (_terms(build, part, halves) for part in parts)
        cos, sin = second.get(1, (1, 0.0))[1], second.get(0, (1, 0.0))[1]
        wanted = ({0: (1, cos), 1: (-1, sin)}, {0: (1, sin), 1: (1, cos)})
        is_rotation = [first, second] == [{i: term for i, term in each.items() if term[1]} for each in wanted]
        if first and is_rotation and all(build.size(parts[0]) == build.size(half) for half in halves):
            return build.emit("rope", x, cos, sin, pairs=pairs)
    return None


def _halves(build: Builder, pairs: str) -> dict[str, dict[str, int]]:
    """For each value that is sliced into pairs along its last axis, the index of each slice."""
    found: dict[str, dict[str, int]] = {}
    for name, step in build.steps.items():
        if step.operation.name == "slice":
            *leading, width = build.size(step.names[0])
            places = [(0, 1), (width // 2, 1)] if pairs == "half" else [(0, 2), (1, 2)]
            place = build.example(step.attributes["start"]), step.attributes["step"]
            if build.size(name) == (*leading, width / 2) and place in places:
                found.setdefault(step.names[0], {})[name] = places.index(place)
    return found


def _terms(build: Builder, name: Operand, halves: Mapping[str, int]) -> Terms:
    """Empty where the value is no such sum."""
    if name in halves:
        return {halves[str(name)]: (1, 1.0)}
    if step := build.step(name, "neg"):
        return _negated(_terms(build, step.inputs[0], halves))
    if step := build.step(name, "add", "sub"):
        left, right = (_terms(build, each, halves) for each in step.inputs)
        if len(left) == len(right) == 1 and left.keys() != right.keys():
            return left | (right if step.operation.name == "add" else _negated(right))
    elif step := build.step(name, "mul"):
        for half, factor in (step.inputs, step.inputs[::-1]):
            if half in halves:
                return {halves[str(half)]: (1, factor)}
    return {}


def _negated(terms: Terms) -> Terms:
    return {index: (-sign, factor) for index, (sign, factor) in terms.items()}
