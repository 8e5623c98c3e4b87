"""The launch header: TOML in a comment, which states how a candidate's kernels are launched."""

import re
import tomllib
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, ValidationError

from vibegemm.kernels import expressions
from vibegemm.kernels.dtypes import parse_dtype
from vibegemm.kernels.errors import InputError

FORMAT = 1
MAX_SOURCE_BYTES = 512 * 1024

_OPENING = re.compile(r"^[ \t]*//[ \t]*///[ \t]*launch[ \t]*$", re.MULTILINE)
_CLOSING = re.compile(r"^[ \t]*//[ \t]*///[ \t]*$", re.MULTILINE)
_PLAIN_WORDS = {
    r"a valid tuple": "a list",
    r"^Tuple": "The list",
    r"a valid dictionary( or instance of \w+)?": "a table of keys",
    r"Extra inputs are not permitted": "There is no such key here",
}


class MissingHeaderError(InputError):
    """The source has no launch header at all."""


def _parsed(expression: int | str) -> int | str:
    if isinstance(expression, str):
        expressions.parse(expression)
    return expression


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Name = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", max_length=128)]
Size = Annotated[StrictInt | str, AfterValidator(_parsed)]
Extent = Annotated[tuple[Size, ...], BeforeValidator(_listed), Field(min_length=1, max_length=3)]
DTypeName = Annotated[str, AfterValidator(lambda text: parse_dtype(text).name)]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Workspace(_Table):
    name: Name
    bytes: Size
    zeroed: bool = False
    """Whether it is all zeros before the first launch. The kernels must leave it so for the next."""


class TensorMap(_Table):
    """A tiled TMA descriptor. Its lists run from the outermost dimension to the contiguous one."""

    name: Name
    tensor: Name
    box: tuple[Size, ...] = Field(min_length=1, max_length=5)
    shape: tuple[Size, ...] | None = None
    """By default the tensor's shape as stored."""
    strides: tuple[Size, ...] | None = None
    """In elements, for every dimension but the last. By default the tensor's own, or those of `shape`."""
    offset: Size = 0
    """In elements, from the start of the tensor."""
    dtype: DTypeName | None = None
    swizzle: Literal[0, 32, 64, 128] = 0
    l2_promotion: Literal[0, 64, 128, 256] = 128


class Kernel(_Table):
    name: Name
    grid: Extent
    block: Extent
    args: tuple[Size | float, ...] = Field(max_length=64)
    cluster: Extent = (1,)
    shared_memory: Size = 0
    """Dynamic shared memory, in bytes."""
    dependent_launch: bool = False
    """Whether it may start before the previous kernel ends, and so runs `griddepcontrol.wait` itself."""
    cooperative: bool = False
    """Whether its blocks wait for one another, so that the driver must run them all at once."""
    when: Size = 1
    """It is launched only where this is not zero."""


class Header(_Table):
    format: Literal[1] = 1
    preconditions: Annotated[tuple[Size, ...], BeforeValidator(_listed)] | None = Field(None, max_length=64)
    """What a shape must meet. Without the key, only the shapes that were checked are claimed."""
    deterministic: bool = False
    constants: dict[Name, Size] = Field(default_factory=dict, max_length=64)
    """Named expressions, each of which may use those before it. A caller may override them."""
    workspace: tuple[Workspace, ...] = Field((), max_length=16)
    tensor_map: tuple[TensorMap, ...] = Field((), max_length=32)
    kernel: tuple[Kernel, ...] = Field(min_length=1, max_length=16)


def normalise(source: str) -> str:
    """The one form of a source that is hashed, stored and compiled: no byte-order mark, plain spaces, LF."""
    if len(source) > MAX_SOURCE_BYTES or len(source.encode(errors="replace")) > MAX_SOURCE_BYTES:
        raise InputError(
            f"The source is larger than the limit of {MAX_SOURCE_BYTES // 1024} KiB. Shorten it."
        )
    if "\0" in source:
        raise InputError("The source holds NUL bytes. Save it as UTF-8 text.")
    return re.sub(r"\r\n?", "\n", source.encode(errors="replace").decode("utf-8-sig")).replace("\xa0", " ")


def header_span(source: str) -> tuple[int, int]:
    """Where the header starts and ends in a normalised source, with its two marker lines."""
    opening = _OPENING.search(source)
    if opening is None:
        raise MissingHeaderError("The source has no launch header. Add one that starts with '// /// launch'.")
    closing = _CLOSING.search(source, opening.end())
    if closing is None:
        raise InputError("The launch header never ends. Close it with the line '// ///'.")
    if _OPENING.search(source, opening.end()):
        raise InputError("The source has two launch headers. Keep one, with a [[kernel]] table a kernel.")
    return opening.start(), closing.end()


@lru_cache(maxsize=256)
def parse_header(source: str) -> Header:
    """Read the header of a normalised source. Raises `InputError`, which names the line or the key."""
    start, end = header_span(source)
    first_line = source.count("\n", 0, start) + 1
    # Leading blank lines make the TOML reader's line numbers those of the source.
    lines = [""] * first_line
    for line in source[start:end].split("\n")[1:-1]:
        if line.strip() and not line.lstrip().startswith("//"):
            raise InputError(
                f"Line {len(lines) + 1} is inside the launch header, so it must start with '//'."
            )
        lines.append(line.lstrip().removeprefix("//"))
    try:
        return Header.model_validate(tomllib.loads("\n".join(lines)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"The launch header is not valid TOML: {error}.") from None
    except ValidationError as error:
        raise InputError(f"The launch header is wrong. {explain(error)}{_advice(error)}") from None


def _advice(error: ValidationError) -> str:
    tables: dict[int | str, type[_Table]] = {
        "workspace": Workspace,
        "tensor_map": TensorMap,
        "kernel": Kernel,
    }
    for fault in error.errors():
        table, key = fault["loc"][0], fault["loc"][-1]
        if fault["type"] == "tuple_type" and key in tables:
            return f" Open each such table with [[{key}]]."
        if fault["type"] == "extra_forbidden" and key in Header.model_fields:
            return f" Put {key} above the first table."
        if fault["type"] == "extra_forbidden":
            return f" The keys there are {', '.join(tables.get(table, Header).model_fields)}."
    return ""


def explain(error: ValidationError) -> str:
    """The first few faults that pydantic found, each with its place."""
    sentences = []
    faults = error.errors()
    # A list whose items are wrong is also called too short, which says nothing more.
    parents = {fault["loc"][:end] for fault in faults for end in range(len(fault["loc"]))}
    for fault in [each for each in faults if each["type"] != "too_short" or each["loc"] not in parents][:4]:
        place, text = ".".join(map(str, fault["loc"]))[:80], fault["msg"].removeprefix("Value error, ")
        for pattern, words in _PLAIN_WORDS.items():
            text = re.sub(pattern, words, text)
        sentences.append(f"{place}: {text}" + "." * (not text.endswith((".", "?"))))
    return " ".join(sentences)
