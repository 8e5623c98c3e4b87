"""Reading PTX text into functions, statements and declarations. Nothing here knows what they mean."""

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod

from vibegemm.kernels.runtime.compiler import SOURCE_NAME
from vibegemm.sandbox.interpreter.errors import Unsupported
from vibegemm.sandbox.interpreter.formats import TYPES, Type


@dataclass(frozen=True)
class Address:
    """`[base+offset]`, or `[base, {coordinates}]` for a tensor map."""

    base: str
    offset: str
    coordinates: tuple["Operand", ...]


Operand = str | Address | tuple["Operand", ...]


@dataclass(eq=False)
class Register:
    type: Type


@dataclass(eq=False)
class Label:
    """A place among a function's statements."""


@dataclass(eq=False)
class Variable:
    name: str
    space: str
    type: Type
    size: int
    """Zero for dynamic shared memory."""
    alignment: int
    initial: list[str]


class Scope(dict[str, Register | Label | Variable | None]):
    """The names within a pair of braces. One that is declared nowhere gives None."""

    def __init__(self, outer: "Scope | None" = None) -> None:
        self.outer = outer

    def __missing__(self, name: str) -> Register | Label | Variable | None:
        return None if self.outer is None else self.outer[name]


@dataclass
class Statement:
    opcode: str
    operands: tuple[Operand, ...]
    guard: str | None
    scope: Scope
    lines: tuple[int, ...]
    """Its line in the candidate, and then those of the calls that it was inlined into."""


@dataclass(eq=False)
class Function:
    parameters: list[Variable]
    results: list[Variable]
    directives: dict[str, tuple[int, ...]]
    body: list[Statement | Label] = field(default_factory=list)


@dataclass
class Module:
    functions: dict[str, Function] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)


_NAME = r"[A-Za-z_$%][\w$]*"
_COMMENT = re.compile(
    r'//(?! (?:begin|end) inline asm)[^\n]*|/\*.*?\*/|\.(?:pragma|file)[^"]*"[^\n]*', re.DOTALL
)
_ITEM = re.compile(
    rf"""\s*(?:
      (?P<location>\.loc\s[^\n]*) | //\ (?P<assembly>begin|end)\ inline\ asm | (?P<brace>[{{}}])
    | (?P<label>{_NAME})\s*:(?!:) | \.(?:version|target|address_size)[^\n]* | \.section[^}}]*}} | ;
    | (?P<function>(?:\.\w+\s+)*?\.(?:entry|func)\b[^{{;]*)(?P<opening>[{{;])
    | (?P<declaration>\.[^;]*); | (?:@(?P<guard>!?\s*{_NAME})\s+)?(?P<opcode>[\w.:]+)(?P<operands>[^;]*);
    )""",
    re.VERBOSE,
)
_FUNCTION = re.compile(rf"\.(?:entry|func)\s*(?:\(([^)]*)\))?\s*({_NAME})\s*(?:\(([^)]*)\))?(.*)", re.DOTALL)
_DECLARATION = re.compile(r"((?:\s*\.\w+(?:\s+\d+|\([^)]*\))?)+)\s*([^=]*)(?:=(.*))?", re.DOTALL)
_SPACES = ("reg", "param", "shared", "local", "const", "global")
_OPERATORS: dict[type, Callable[..., int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: lambda number, count: number << count % 64,
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
}
_Position = tuple[int, ...]


def integer(text: str) -> int:
    """A constant expression, as in `8+-4` or `(0xF0&0xCC)|0xAA`. Raises `ValueError` for anything else."""

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
                return _OPERATORS[type(sign)](value(operand))
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                return _OPERATORS[type(sign)](value(left), value(right))
        raise ValueError(text)

    if re.fullmatch(r"-?[1-9]\d*|0", text):
        return int(text)
    try:
        return value(ast.parse(re.sub(r"\b0(?=\d)", "0o", text.replace("U", "")), mode="eval").body)
    except SyntaxError:
        raise ValueError(text) from None


def _operands(opcode: str, text: str) -> tuple[Operand, ...]:
    text = "".join(text.split())
    if opcode.startswith("call"):
        text = text.replace("(", "{").replace(")", "}")
    stack: list[list[Operand]] = [[]]
    for token in re.findall(r"[\[\]{}]|[^\[\]{},]+", text):
        if token in "[{":
            stack.append([])
        elif token == "]":
            place, *rest = stack.pop()
            base, _, offset = str(place).partition("+")
            coordinates = rest[0] if rest and isinstance(rest[0], tuple) else tuple(rest)
            stack[-1].append(Address(base, offset or "0", coordinates))
        elif token == "}":
            group = tuple(stack.pop())
            stack[-1].append(group)
        else:
            stack[-1].append(token)
    return tuple(stack[0])


def _declare(text: str, scope: Scope) -> list[Variable]:
    """Enter a declaration's names in the scope, and return those that are in memory."""
    found = _DECLARATION.match(text)
    words = re.findall(r"\.(\w+)", found[1]) if found else []
    space = next((word for word in words if word in _SPACES), None)
    dtype = next((TYPES[word] for word in words if word in TYPES), None)
    if found is None or space is None or dtype is None or {"v2", "v4"} & set(words):
        # Only a statement that uses the name makes a kernel unsupported.
        return []
    names = "".join(found[2].split()).split(",")
    if space == "reg":
        for name in names:
            stem, _, count = name.rstrip(">").partition("<")
            numbered = [f"{stem}{number}" for number in range(int(count))] if count else [stem]
            scope.update({each: Register(dtype) for each in numbered})
        return []
    stated = re.search(r"\.align\s+(\d+)", found[1].partition(".ptr")[0])
    variables = [
        Variable(
            name=name.partition("[")[0],
            space=space,
            type=dtype,
            size=dtype.itemsize * prod(int(size or 0) for size in re.findall(r"\[(\d*)\]", name)),
            alignment=int(stated[1]) if stated else dtype.itemsize,
            initial=re.findall(r"[^\s,{}]+", found[3] or ""),
        )
        for name in names
    ]
    scope.update({variable.name: variable for variable in variables})
    return variables


def _function(heading: str, scope: Scope) -> tuple[str, Function]:
    found = _FUNCTION.search(heading)
    if found is None:
        raise Unsupported(heading.strip()[:80])
    results, parameters = (
        [variable for text in (listed or "").split(",") for variable in _declare(text, scope)]
        for listed in (found[1], found[3])
    )
    directives = {
        name: tuple(map(int, re.findall(r"\d+", values)))
        for name, values in re.findall(r"\.(\w+)([\d\s,]*)", found[4])
    }
    return found[2], Function(parameters, results, directives)


class _Locations:
    """Follows `.loc` directives, to give each statement its lines in the candidate."""

    def __init__(self, ptx: str) -> None:
        found = re.search(rf'\.file\s+(\d+)\s+"(?:[^"]*/)?{re.escape(SOURCE_NAME)}"', ptx)
        self._file = int(found[1]) if found else 1
        self._chains: dict[_Position, tuple[_Position, ...]] = {}
        self._chain: tuple[_Position, ...] = ()
        self.in_assembly = False

    def move(self, directive: str) -> None:
        here, *caller = (tuple(map(int, each)) for each in re.findall(r"\s(\d+) (\d+) (\d+)", directive))
        self._chain = self._chains[here] = (here, *(self._chains.get(caller[0], caller) if caller else ()))

    def lines(self, opcode: str) -> tuple[int, ...]:
        # Inline assembly sits in a thin wrapper, whose caller is the line that a reader wants.
        # `__ldg` and its kin are assembly too, but their wrappers leave no line.
        is_wrapped = self.in_assembly and not opcode.startswith(("ld.global", "st.global"))
        chain = self._chain[1:] if is_wrapped and len(self._chain) > 1 else self._chain
        return tuple(line for file, line, _ in chain if file == self._file and line)


def source_line(ptx: str, number: int) -> int | None:
    """The candidate's line that gave a line of PTX. It serves for PTX that is wrong, too."""
    locations = _Locations(ptx)
    for line in ptx.split("\n")[: number - 1]:
        if re.match(r"\s*\.loc\s+\d+ \d+ \d+", line):
            locations.move(line)
    return next(iter(locations.lines("")), None)


@lru_cache(maxsize=8)
def parse(ptx: str) -> Module:
    """Read PTX that ptxas has accepted."""
    module, locations = Module(), _Locations(ptx)
    scope = Scope()
    body: list[Statement | Label] = []
    text, position = _COMMENT.sub("", ptx).rstrip(), 0
    while position < len(text):
        item = _ITEM.match(text, position)
        if item is None:
            raise Unsupported(text[position : position + 80].strip())
        position = item.end()
        if item["opcode"]:
            operands = _operands(item["opcode"], item["operands"])
            body.append(
                Statement(item["opcode"], operands, item["guard"], scope, locations.lines(item["opcode"]))
            )
        elif item["location"]:
            locations.move(item["location"])
        elif item["assembly"]:
            locations.in_assembly = item["assembly"] == "begin"
        elif item["brace"] == "{":
            scope = Scope(scope)
        elif item["brace"] and scope.outer is not None:
            scope = scope.outer
        elif item["label"]:
            scope[item["label"]] = label = Label()
            body.append(label)
        elif item["declaration"]:
            module.variables += _declare(item["declaration"], scope)
        elif item["opening"] == "{":
            scope = Scope(scope)
            name, function = _function(item["function"], scope)
            module.functions[name], body = function, function.body
    return module
