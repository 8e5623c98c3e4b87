"""A first launch header for a kernel that has none, guessed from its parameters and its host code.

The guess is only ever shown to its author, so plain patterns do where a compiler would otherwise be needed.
"""

import ast
import json
import re
from collections.abc import Iterator
from itertools import islice

from vibegemm.kernels import expressions
from vibegemm.kernels.candidate.header import MissingHeaderError, parse_header
from vibegemm.kernels.errors import InputError
from vibegemm.kernels.specs import Spec
from vibegemm.kernels.specs.sizes import show

UNKNOWN = "FILL_IN"

_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_ATTRIBUTE = re.compile(r"__(?:launch_bounds|cluster_dims|maxnreg)__ ?\((?:[^()]|\([^()]*\)){0,200}\)")
_KERNEL = re.compile(r"__global__[\w ]{0,80}? (\w{1,128}) ?\(([^()]{0,2000})\) ?\{")
_HOST_CODE = {
    "a <<<...>>> launch": r"<<<",
    "main()": r"\bmain ?\(",
    "CUDA API calls": r"\b(?:cuda(?:Malloc|Memcpy|Free|DeviceSynchronize|Event|Func)|cublas)\w* ?\(",
    "host headers": r"#include ?[<\"](?:iostream|vector|string|c?stdio|c?stdlib|cuda\.h|torch/|ATen/|cublas)",
}
_USUAL_NUMBERS: dict[str, str | float] = {"alpha": 1.0, "beta": 0.0}


def require_header(source: str, spec: Spec) -> None:
    """Raise `InputError` unless the header is well formed. Where there is none, the message drafts one."""
    try:
        parse_header(source)
    except MissingHeaderError:
        raise MissingHeaderError(_drafted(source, spec)) from None


def tensor_types(spec: Spec) -> list[str]:
    """Each tensor as it is stored, like `A: fp16[M, K]`."""
    return [f"{name}: {each.dtype}{show(each.stored_shape)}" for name, each in spec.tensors.items()]


def host_code_advice(source: str) -> list[str]:
    code = _code(source)
    found = [name for name, pattern in _HOST_CODE.items() if re.search(pattern, code)]
    if not found:
        return []
    return [
        f"The source has host code ({'; '.join(found)}), which is never run. Remove it, or put it between "
        "'#ifndef __CUDACC_RTC__' and '#endif'."
    ]


def _code(source: str) -> str:
    """Without comments, and on one line."""
    ended = re.sub(r"(?m)^([ \t]*#[ \t]*define\b.*)$", r"\1;", _COMMENT.sub(" ", source))
    return " ".join(ended.split())


def _drafted(source: str, spec: Spec) -> str:
    code = _ATTRIBUTE.sub("", _code(source))
    kernels = list(islice(_KERNEL.finditer(code), 8))
    if not kernels:
        return (
            "The source has no launch header, and no __global__ function to draft one for. Give CUDA "
            "device code that starts with a '// /// launch' comment, as compile_and_check describes."
        )
    tables = [line for kernel in kernels for line in _table(kernel[1], kernel[2], code, spec)]
    header = "\n".join(f"// {line}" for line in ["/// launch", *tables, "///"])
    tensors = ", ".join(tensor_types(spec))
    advice = [f"Check args against the spec's row-major tensors: {tensors}."]
    if UNKNOWN in header:
        advice.append(
            f"Replace each {UNKNOWN}. Sizes are numbers or expressions over {', '.join(spec.dimensions)} and "
            'SMS, such as "cdiv(N, 16)".'
        )
    if len(kernels) > 1:
        advice.append("Every [[kernel]] is launched, in order. Delete the tables that should not be.")
    for kernel in kernels:
        declaration = re.split(r"[;{}]", code[max(kernel.start() - 200, 0) : kernel.start()])[-1]
        if re.search(r"\btemplate\b", declaration):
            advice.append(
                f'{kernel[1]} is a template. Make it an extern "C" function with its arguments fixed.'
            )
        elif 'extern "C"' not in declaration and 'extern "C" {' not in code:
            advice.append(f'Declare {kernel[1]} as extern "C".')
    steps = "".join(f"\n- {each}" for each in [*advice, *host_code_advice(source)])
    return f"The source has no launch header. Put this draft at its top:\n\n{header}\n\nThen:{steps}"


def _table(name: str, parameters: str, code: str, spec: Spec) -> Iterator[str]:
    site = re.search(rf"\b{name} ?(?:<[^<>;]{{0,200}}>)? ?<<<(.{{1,400}}?)>>>", code)
    grid, block, shared, *_ = [*(_split(site[1]) if site else []), "", "", ""]
    arguments = list(_arguments([each for each in _split(parameters)[:64] if each not in ("", "void")], spec))
    for argument in arguments:
        if str(argument).endswith("_map"):
            yield from ["[[tensor_map]]", f'name = "{argument}"', f'tensor = "{str(argument)[:-4]}"']
            yield from [f'box = ["{UNKNOWN}", "{UNKNOWN}"]', "swizzle = 0"]
    yield from ["[[kernel]]", f'name = "{name}"']
    for key, written in (("grid", grid), ("block", block)):
        yield f"{key} = {json.dumps([_size(side, code, spec) for side in _sides(written, code)])}"
    if "extern __shared__" in code:
        yield f"shared_memory = {json.dumps(_size(shared, code, spec))}"
    yield f"args = {json.dumps(arguments)}"


def _split(text: str) -> list[str]:
    """At the commas outside parentheses."""
    parts, depth = [""], 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts]


def _arguments(parameters: list[str], spec: Spec) -> Iterator[str | float]:
    """Each parameter by its name if the spec has it, and otherwise pointers by their order."""
    known = {name.lower(): name for name in (*spec.tensors, *spec.dimensions, *spec.scalars)}
    known.setdefault("c", spec.outputs[0])
    pitches = {f"ld{word}": f"{name}.pitch" for word, name in known.items() if name in spec.tensors}
    words = [
        re.sub(r"^(?:d|g|ptr|tma|map)_|_(?:ptr|map|desc)$", "", re.split(r"\W", each)[-1].lower())
        for each in parameters
    ]
    named = {known.get(word) for word in words}
    spare = iter([name for name in (*spec.inputs, *spec.outputs) if name not in named])
    for parameter, word in zip(parameters, words, strict=True):
        if "*" in parameter or "tensormap" in parameter.lower():
            tensor = known[word] if known.get(word) in spec.tensors else next(spare, UNKNOWN)
            yield tensor if "*" in parameter else f"{tensor}_map"
        else:
            yield {**_USUAL_NUMBERS, **pitches, **known}.get(word, UNKNOWN)


def _sides(written: str, code: str) -> list[str]:
    """The sizes of a `dim3`, given by its name or in place."""
    name = re.escape(written)
    declared = re.search(
        rf"\b{name} ?(?:= ?(?:dim3)? ?)?[({{]([^;]{{1,300}}?)[)}}] ?(?:;|, ?\w+ ?[({{])", code
    )
    if (
        written.isidentifier()
        and declared
        and re.search(rf"\bdim3 [^;]{{0,200}}?\b{name}\b|\bdim3 {name}\b", code)
    ):
        return _split(declared[1])[:3]
    return _split(written[5:-1])[:3] if written.startswith("dim3(") else [written]


def _size(written: str, code: str, spec: Spec) -> int | str:
    """A C++ size as a header's expression, with the source's constants put in."""
    dimensions = {name.lower(): name for name in spec.dimensions}

    def replaced(found: re.Match[str]) -> str:
        name, axis = found[1], found[2]
        if axis:
            return f"({[*_sides(name, code), '1', '1']['xyz'.index(axis)]})"
        if re.fullmatch(r"(?i)cdiv|ceil_?div|div_?(up|ceil)", name):
            return "cdiv"
        if name.lower() in dimensions:
            return dimensions[name.lower()]
        defined = re.search(rf"(?:define {name} |\b{name} ?= ?)([^;,]{{1,100}})[;,]", code)
        return f"({defined[1].strip()})" if defined else name

    try:
        for _ in range(4):
            if len(written) <= expressions.MAX_LENGTH:
                written = re.sub(r"\b([A-Za-z_]\w*)(?:\.([xyz])\b)?", replaced, written)
        used = expressions.names(written)
        if used <= set(spec.dimensions):
            return ast.unparse(expressions.parse(written)) if used else expressions.evaluate(written, {})
    except InputError:
        pass
    return UNKNOWN
