"""Evens out rendered CUDA, whose line lengths depend on the configuration."""

import re
import textwrap

WIDTH = 120
_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|//.*|[(\[{]|[)\]}]|, | (?=[+?:] |&& |\|\| )')


def tidy(text: str) -> str:
    """Without trailing spaces or runs of blank lines, and with long statements folded."""
    lines = (folded for line in text.split("\n") for folded in _fold(line.rstrip()))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines))


def _fold(line: str) -> list[str]:
    # Comments stay whole, as the launch header is one, and so do preprocessor lines.
    if len(line) <= WIDTH or line.lstrip().startswith(("//", "#")):
        return [line]
    indent = " " * (len(line) - len(textwrap.dedent(line)) + 4)
    lines = []
    while len(line) > WIDTH and (at := _best_break(line)):
        lines.append(line[:at].rstrip())
        line = indent + line[at:]
    return [*lines, line]


def _best_break(line: str) -> int | None:
    """The last of the least nested places, after a comma or before an operator, that leave the line short."""
    depth, places = 0, []
    for token in _TOKEN.finditer(line):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] in (", ", " ") and WIDTH // 2 < token.end() <= WIDTH:
            places.append((-depth, token.end()))
    return max(places)[1] if places else None
