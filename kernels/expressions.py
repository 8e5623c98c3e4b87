"""Integer expressions over named sizes, as launch headers and specs write them."""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from vibegemm.kernels.errors import InputError

MAX_LENGTH = 400
_MAX_VALUE = 2**63 - 1


def cdiv(numerator: int, denominator: int) -> int:
    """Division that rounds up."""
    return -(-numerator // denominator)


_FUNCTIONS: dict[str, Callable[..., int]] = {"cdiv": cdiv, "min": min, "max": max}
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


@lru_cache(maxsize=4096)
def parse(text: str) -> ast.expr:
    """The tree of an expression, which holds nothing but what `evaluate` knows."""
    if len(text) > MAX_LENGTH:
        raise InputError(f"The expression {text[:40]!r}... is longer than {MAX_LENGTH} characters.")
    try:
        tree = ast.parse(text.replace("&&", " and ").replace("||", " or ").strip(), mode="eval").body
    except (SyntaxError, ValueError):
        raise InputError(f"{text!r} is not an expression. Write one such as 'cdiv(N, 128) * 2'.") from None
    for node in ast.walk(tree):
        if not _is_allowed(node):
            raise InputError(
                f"{text!r} is not allowed. An expression has integers, names, + - * / %, comparisons, "
                "and, or, not, 'x if c else y', cdiv(a, b), min(a, b, ...) and max(a, b, ...)."
            )
    return tree


def _is_allowed(node: ast.AST) -> bool:
    match node:
        case ast.Constant(value):
            return isinstance(value, int)
        case ast.Call(ast.Name(function), arguments, []):
            return (
                len(arguments) == 2 if function == "cdiv" else function in _FUNCTIONS and len(arguments) > 1
            )
        case ast.Attribute(ast.Name()) | ast.Name() | ast.Load() | ast.And() | ast.Or():
            return True
        case ast.BinOp() | ast.UnaryOp() | ast.BoolOp() | ast.Compare() | ast.IfExp():
            return True
    return type(node) in _OPERATORS


def names(expression: int | str) -> set[str]:
    """The names that an expression reads. `A.pitch` is one name."""

    def visit(node: ast.AST) -> set[str]:
        if isinstance(node, ast.Name | ast.Attribute):
            return {ast.unparse(node)}
        children = node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
        return {name for child in children for name in visit(child)}

    return set() if isinstance(expression, int) else visit(parse(expression))


def evaluate(expression: int | str, values: Mapping[str, int]) -> int:
    """The value of an expression. Division rounds down, and a condition is 0 or 1."""
    try:
        value = int(symbolic(expression, values))
    except KeyError as missing:
        known = ", ".join(name for name in values if "." not in name)
        raise InputError(f"{expression!r} uses {missing}, which is not defined. Known: {known}.") from None
    except ZeroDivisionError:
        raise InputError(f"{expression!r} divides by zero.") from None
    if abs(value) > _MAX_VALUE:
        raise InputError(f"{expression!r} does not fit in 64 bits.")
    return value


def symbolic(expression: int | str, values: Mapping[str, Any]) -> Any:
    """`evaluate` over values that only act like integers, such as PyTorch's symbolic sizes."""
    return expression if isinstance(expression, int) else _compute(parse(expression), values)


def _compute(node: ast.expr, values: Mapping[str, int]) -> Any:
    match node:
        case ast.Name(name):
            return values[name]
        case ast.Constant(value):
            return value
        case ast.Attribute(ast.Name(name), attribute):
            return values[f"{name}.{attribute}"]
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](_compute(left, values), _compute(right, values))
        case ast.Call(ast.Name(function), arguments):
            return _FUNCTIONS[function](*(_compute(argument, values) for argument in arguments))
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_compute(operand, values))
        case ast.BoolOp(op, operands):
            return (all if isinstance(op, ast.And) else any)(
                _compute(operand, values) for operand in operands
            )
        case ast.Compare(left, ops, rest):
            sides = [_compute(side, values) for side in (left, *rest)]
            return all(_OPERATORS[type(op)](sides[i], sides[i + 1]) for i, op in enumerate(ops))
        case ast.IfExp(test, body, otherwise):
            return _compute(body if _compute(test, values) else otherwise, values)
    raise AssertionError(f"parse() let {ast.dump(node)} through")
