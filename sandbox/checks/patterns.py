"""From wrong elements to a likely cause: what the values have in common, and where they lie."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from vibegemm.kernels.specs.operations.row import Array
from vibegemm.sandbox.checks.bounds import Expected
from vibegemm.sandbox.checks.inputs import HostArray
from vibegemm.sandbox.checks.tensors import host
from vibegemm.sandbox.reports import Diagnostic

_WINDOW = 256
_EXAMPLES = 3
_SAMPLED = 32
_NEARLY_ALL = 0.95
_TILES = (8, 16, 32, 64, 128, 256)


@dataclass(frozen=True)
class Evidence:
    """One wrong output. The arrays may be on a GPU."""

    name: str
    wrong: Array
    bits: Array
    actual: Array
    expected: Expected
    operands: tuple[Array, Array] | None
    """A and B, if the output is nothing but their product."""


@dataclass(frozen=True)
class _Window:
    """The output as a matrix, around its first wrong element."""

    top: int
    left: int
    wrong: HostArray
    bits: HostArray
    actual: HostArray
    value: HostArray
    low: HostArray
    high: HostArray


def diagnose(evidence: Evidence, first_row: int = 0) -> tuple[Diagnostic, ...]:
    """`first_row` is where these arrays start in the whole output."""
    shape = evidence.wrong.shape or (1,)
    wrong = host(evidence.wrong).reshape(-1, shape[-1])
    top, left = (index // _WINDOW * _WINDOW for index in divmod(int(wrong.argmax()), shape[-1]))
    expected = evidence.expected
    arrays = (wrong, evidence.bits, evidence.actual, expected.value, expected.low, expected.high)
    area = np.s_[top : top + _WINDOW, left : left + _WINDOW]
    window = _Window(top, left, *(host(each.reshape(wrong.shape)[area]) for each in arrays))
    with np.errstate(all="ignore"):
        kind, cause = next(_causes(window, evidence.operands))
    region_kind, region = _region(wrong, first_row * (wrong.shape[0] // shape[0]))
    examples = []
    for row, column in np.argwhere(window.wrong)[:_EXAMPLES]:
        first, *rest = np.unravel_index((top + row) * shape[-1] + left + column, shape)
        low, high, actual = (each[row, column] for each in (window.low, window.high, window.actual))
        allowed = f"{low:.8g}" if low == high else f"{low:.8g} to {high:.8g}"
        index = ", ".join(map(str, (first + first_row, *rest)))
        examples.append(f"{evidence.name}[{index}] is {actual:.8g}, and must be {allowed}")
    count = f"{np.count_nonzero(wrong)} of {wrong.size} elements of {evidence.name} are wrong"
    return (
        Diagnostic(kind=kind, message=f"{count}. {cause}"),
        Diagnostic(kind=region_kind, message=region),
        Diagnostic(kind="examples", message="; ".join(examples) + "."),
    )


def _causes(window: _Window, operands: tuple[Array, Array] | None) -> Iterator[tuple[str, str]]:
    """Those that fit, most specific first."""
    actual, value = window.actual[window.wrong], window.value[window.wrong]
    bits = window.bits[window.wrong]
    unwritten = bits == np.iinfo(bits.dtype).max
    if _nearly_all(unwritten):
        yield "unwritten", "They were never written. Check the grid, and the guards on the stores."
    if bits.itemsize > 1 and np.isnan(actual[unwritten]).any() and np.isfinite(actual[~unwritten]).all():
        yield (
            "unwritten",
            "Some were never written, and others are wrong. Check the stores' indices.",
        )
    if not np.isfinite(actual).all():
        yield (
            "not_finite",
            "They are NaN or infinite. Look for an overflow, and for a read of what was never set: a "
            "variable or accumulator, the output, a workspace, or the memory around a tensor.",
        )
    if actual.size > _EXAMPLES and not actual.any():
        yield "zeros", "They are zeros. The sums were not computed, were not stored, or underflowed."
    if actual.size > _EXAMPLES:
        yield from _rearrangements(window)
        factor = np.median((actual / value)[value != 0])
        if abs(factor - 1) > 0.02 and _nearly_all(_close(actual, factor * value)):
            yield "scaled", f"They are {factor:.3g} times the right values."
    if operands is not None:
        yield from _misread_operands(window, *operands)
    share = float(np.sqrt(np.mean((actual - value) ** 2) / np.nanmean(window.value**2)))
    if share < 0.1:
        yield (
            "imprecise",
            f"They are off by {share:.1e} of a typical value, which is more than FP32 sums and one rounding "
            "to nearest allow. Look for 16-bit sums, a rounding that the spec lacks, or a lost term.",
        )
    yield (
        "unrelated",
        f"They are far from the right values. Check {'' if operands else 'each step of the spec, '}the "
        "operands' indices, and that fragments, swizzles and descriptors agree with the tiles' layout.",
    )


def _nearly_all(mask: HostArray) -> bool:
    return bool(mask.size and mask.mean() >= _NEARLY_ALL)


def _close(actual: HostArray, wanted: HostArray) -> HostArray:
    """Alike but for a rounding to 16 bits."""
    return np.asarray(np.abs(actual - wanted) <= 0.01 * np.abs(wanted) + 1e-4 * np.nanmean(np.abs(wanted)))


def _rearrangements(window: _Window) -> Iterator[tuple[str, str]]:
    if _nearly_all(_close(window.actual[window.wrong], window.value[window.wrong])):
        return
    side = min(window.actual.shape)
    if window.top == window.left and side > 1:
        square = np.s_[:side, :side]
        if _nearly_all(_close(window.actual[square], window.value[square].T)[window.wrong[square]]):
            yield "transposed", "The output is transposed. Swap the row and the column in the store."
    for height, width in ((1, 8), (1, 16), (1, 32), (1, 64), (8, 1), (16, 1), (8, 8), (16, 16), (8, 64)):
        if (
            _sorted_tiles(window.wrong, height, width).any()
            and _close(*(_sorted_tiles(each, height, width) for each in (window.actual, window.value))).all()
        ):
            yield (
                "permuted",
                f"The right values are there, but permuted within groups of {height} row(s) by {width} "
                "column(s). The store and the layout of the fragments or the swizzle atom disagree.",
            )


def _sorted_tiles(matrix: HostArray, height: int, width: int) -> HostArray:
    down, across = matrix.shape[0] // height, matrix.shape[1] // width
    tiles = matrix[: down * height, : across * width].reshape(down, height, across, width)
    return np.sort(tiles.swapaxes(1, 2).reshape(down * across, height * width))


def _misread_operands(window: _Window, a: Array, b: Array) -> Iterator[tuple[str, str]]:
    """Try likely mistakes on a sample of the wrong elements. Both operands have K as their second axis."""
    places = np.argwhere(window.wrong)
    if len(places) < _SAMPLED // 4:
        return
    rows, columns = places[:: max(len(places) // _SAMPLED, 1)][:_SAMPLED].T
    actual, value = window.actual[rows, columns], window.value[rows, columns]

    def terms(first: Array, second: Array) -> HostArray:
        pairs = zip((window.top + rows).tolist(), (window.left + columns).tolist(), strict=True)
        return np.array([host(first[i]) * host(second[j]) for i, j in pairs])

    yield from _k_ranges(terms(a, b), value - actual)
    if _nearly_all(_close(actual, value)):
        return
    for which, operand in (("first", a), ("second", b)):
        for misread, axis in (
            (operand.reshape(operand.shape[::-1]).T, "is"),
            (operand.T.reshape(operand.shape), "is not"),
        ):
            products = terms(misread, b) if operand is a else terms(a, misread)
            if _nearly_all(_close(actual, products.sum(axis=1))):
                yield (
                    "operand_layout",
                    f"The {which} operand is read transposed. In memory, K {axis} its contiguous axis.",
                )


def _k_ranges(terms: HostArray, lacking: HostArray) -> Iterator[tuple[str, str]]:
    """Look for one range of K whose terms are just what the elements lack, or have twice."""
    depth = terms.shape[1]
    sums = np.pad(terms.cumsum(axis=1), ((0, 0), (1, 0)))
    blocks = [(start, min(start + size, depth)) for size in (1, *_TILES) for start in range(0, depth, size)]
    starts, ends = np.array([*blocks, *((start, depth) for start in range(1, depth))]).T
    for sign, kind, fault in ((1, "missing_k", "are missing"), (-1, "repeated_k", "are added twice")):
        misfit = np.linalg.norm(sign * (sums[:, ends] - sums[:, starts]) - lacking[:, None], axis=0)
        best = misfit.argmin()
        if misfit[best] < 0.25 * np.linalg.norm(lacking):
            yield kind, f"The terms for k = {starts[best]} to {ends[best] - 1} (K = {depth}) {fault}."


def _region(wrong: HostArray, first_row: int) -> tuple[str, str]:
    height, width = wrong.shape
    rows, columns = np.flatnonzero(wrong.any(axis=1)), np.flatnonzero(wrong.any(axis=0))
    box = (
        f"rows {first_row + rows[0]} to {first_row + rows[-1]} and columns {columns[0]} to {columns[-1]} "
        f"of {first_row + height} by {width}"
    )
    if len(rows) == len(columns) == 1:
        return "one_element", f"It is in row {first_row + rows[0]}, column {columns[0]}."
    for tile in _TILES:
        whole_rows, whole_columns = height // tile * tile, width // tile * tile
        if whole_rows and whole_columns and not wrong[:whole_rows, :whole_columns].any():
            return "last_partial_tile", f"All lie in the last, partial tiles of {tile}: {box}."
    for period in (16, 32, 64, 128, 256):
        within = np.unique((first_row + rows) % period)
        is_one_run = within[-1] - within[0] + 1 == len(within) <= period // 2
        if is_one_run and rows[-1] - rows[0] >= period and len(rows) * 2 > len(within) * (height // period):
            return (
                "warp_rows",
                f"All lie in rows {within[0]} to {within[-1]} of every {period}, as one warp's share does.",
            )
    return "region", f"They lie in {box}."
