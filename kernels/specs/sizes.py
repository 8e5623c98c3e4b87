"""Sizes that are numbers or expressions over a spec's dimensions, and shapes made of them."""

import ast
import itertools
import keyword
import math
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from vibegemm.kernels import expressions
from vibegemm.kernels.errors import InputError

MAX_RANK = 6
MAX_DIMENSIONS = 8
MAX_SIZE = 2**31 - 1

Size = int | str
Shape = tuple[Size, ...]

RESERVED = {"SMS", "cdiv", "min", "max", *keyword.kwlist}
_PRIMES = ((2, 3, 5, 7, 11, 13, 17, 19), (23, 13, 7, 17, 3, 2, 5, 11))


def checked_name(name: str) -> str:
    """A name that is safe to write into a launch header and into CUDA."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,47}", name):
        raise InputError(f"{name[:60]!r} is not a name. Use a letter, then up to 47 letters, digits or _.")
    if name in RESERVED:
        raise InputError(f"{name!r} has a meaning in size expressions. Choose another name.")
    return name


def _canonical(size: Any) -> Size:
    if type(size) not in (int, str):
        raise InputError(f"{size!r:.40} is not a size. Write an integer, or an expression such as 'N / 2'.")
    if not [checked_name(name) for name in expressions.names(size)]:
        return expressions.evaluate(size, {})
    # Printing the tree drops the comments and line breaks that an expression may hold.
    return ast.unparse(expressions.parse(size))


Name = Annotated[str, AfterValidator(checked_name)]
WrittenSize = Annotated[Size, BeforeValidator(_canonical)]


def dimensions_of(sizes: Iterable[Size]) -> tuple[str, ...]:
    """The names that these sizes read, in the order written."""
    words = (word for size in sizes for word in re.findall(r"[A-Za-z]\w*", str(size)))
    return tuple(word for word in dict.fromkeys(words) if word not in RESERVED)


@lru_cache(maxsize=4096)
def same(left: Size, right: Size) -> bool:
    """Whether two sizes agree at unrelated, evenly divisible values of the dimensions."""
    if left == right:
        return True
    try:
        probes = [_probe((left, right), primes) for primes in _PRIMES]
        return all(expressions.symbolic(left, each) == expressions.symbolic(right, each) for each in probes)
    except ZeroDivisionError:
        raise InputError(f"One of the sizes {show((left, right))} divides by zero.") from None


def _probe(sizes: Shape, primes: Iterable[int]) -> dict[str, int]:
    """A value for each dimension, such that `N / 96` and `N / h` leave no remainder."""
    nodes = (node for size in sizes for node in ast.walk(expressions.parse(str(size))))
    divisors = [
        ast.unparse(node.right)
        for node in nodes
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div | ast.FloorDiv)
    ]
    values = dict(zip(dimensions_of(sizes), (128 * prime for prime in itertools.cycle(primes)), strict=False))
    unit = math.prod(abs(expressions.symbolic(divisor, values)) or 1 for divisor in divisors)
    return {name: value * (1 if name in dimensions_of(divisors) else unit) for name, value in values.items()}


def same_shape(left: Shape, right: Shape) -> bool:
    return len(left) == len(right) and all(map(same, left, right))


def product(sizes: Iterable[Size]) -> Size:
    factors = list(sizes)
    constant = math.prod(size for size in factors if isinstance(size, int))
    terms = [f"({size})" for size in factors if isinstance(size, str)]
    return _canonical(" * ".join([*terms, str(constant)] if constant != 1 or not terms else terms))


def combine(template: str, *sizes: Size) -> Size:
    """A new size from others, as in `combine("{} // 2", width)`."""
    return _canonical(template.format(*(f"({size})" for size in sizes)))


def squeeze(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def show(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def broadcast(*shapes: Shape) -> Shape:
    """The shape that these broadcast to, as in NumPy."""
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = squeeze(sizes) or (1,)
        if not all(same(first, other) for other in others):
            raise InputError(
                f"The shapes {' and '.join(map(show, shapes))} do not broadcast. "
                "Axes are matched from the last, so one value a row has the shape [M, 1]."
            )
        result.append(first)
    return tuple(reversed(result))


def axis_of(axis: int, shape: Shape) -> int:
    """An axis counted from the front."""
    if not -len(shape) <= axis < len(shape):
        raise InputError(f"The shape {show(shape)} has no axis {axis}.")
    return axis % len(shape)
