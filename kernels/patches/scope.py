"""The variables that are in scope at the end of some CUDA, found by its brackets and not by a parser."""

import re

_NOT_CODE = re.compile(r'//.*|/\*(?s:.*?)\*/|"(?:[^"\\\n]|\\.)*"|^[ \t]*#.*', re.MULTILINE)
_CLOSED_BLOCK = re.compile(r"\{[^{}]*\}")
_CLOSED_BRACKETS = re.compile(r"\([^()]*\)(?!\s*(?:const\s*)?\{)")
"""Those before a block that is still open hold its parameters, or its loop's counter."""
_PIECE = re.compile(r"(?:^|([;{(),]))([^;{(),]*)")
_STATEMENTS = "if|else|for|while|do|case|return|goto|asm|using"
_DECLARATOR = r"(?P<name>[A-Za-z_]\w*)\s*(?:[\[@]|=(?!=)|$)"
_DECLARATION = re.compile(rf"\s*(?!(?:{_STATEMENTS})\b)(?:[A-Za-z_][\w:<>]*[\s*&]+)+{_DECLARATOR}")
_FURTHER = re.compile(rf"[\s*&]*{_DECLARATOR}")


def variables_in_scope(source: str) -> dict[str, int]:
    """Those of the function in which the text ends, each with the line that declares it, in that order."""
    code = _without(_CLOSED_BLOCK, _without(_NOT_CODE, source, " "), "@")
    # An initialiser is part of its declaration. Any other block ends a statement.
    code = re.sub(r"@(?!\s*,)", ";", code)
    code = _without(_CLOSED_BRACKETS, code, " ")
    start = max(code.rfind("__global__"), code.rfind("__device__"), 0)
    found: dict[str, int] = {}
    declared = None
    for piece in _PIECE.finditer(code, code.find("(", start)):
        continues = declared and piece[1] == ","
        declared = _DECLARATION.match(piece[2]) or (_FURTHER.match(piece[2]) if continues else None)
        if declared:
            found[declared["name"]] = code.count("\n", 0, piece.start(2) + declared.start("name")) + 1
    return dict(sorted(found.items(), key=lambda each: each[1]))


def _without(pattern: re.Pattern[str], code: str, mark: str) -> str:
    """From the innermost outwards. The lines keep their numbers."""
    count = 1
    while count:
        code, count = pattern.subn(lambda found: mark + "\n" * found[0].count("\n"), code)
    return code
