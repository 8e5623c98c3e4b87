"""A CUTLASS source tree: finding it, and pointing at places in it."""

import hashlib
import importlib.metadata
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vibegemm.kernels.errors import InputError
from vibegemm.knowledge.record import Evidence

GENERATOR = "python/cutlass_library/"
_VERSION_FILE = "include/cutlass/version.h"
_CHECKOUT = Path(__file__).resolve().parents[2] / "cutlass-main"
_EXCERPT_LINES = 60
_CITED_LINES = 30


@dataclass(frozen=True)
class Declaration:
    """A top-level struct or class that has a body."""

    name: str
    template: str
    """The text of its template parameters."""
    body: str
    evidence: Evidence


class Cutlass:
    """Files are named as in CUTLASS's repository, wherever the wheel puts them."""

    def __init__(self, source: Path, generator: Path) -> None:
        self.source, self.generator = source, generator
        self.hashes: dict[str, str] = {}
        """Of every file that was read."""

    @property
    def version(self) -> str:
        numbers = re.findall(r"define CUTLASS_(?:MAJOR|MINOR|PATCH) (\d+)", self.text(_VERSION_FILE))
        return ".".join(numbers)

    def text(self, file: str) -> str:
        """Empty if this release has no such file. Line ends are normalised, and hashed so."""
        path = (
            self.generator / file.removeprefix(GENERATOR)
            if file.startswith(GENERATOR)
            else self.source / file
        )
        if not path.is_file():
            return ""
        text = path.read_text(encoding="utf-8", errors="replace")
        self.hashes[file] = hashlib.sha256(text.encode()).hexdigest()
        return text

    def files(self, pattern: str) -> list[str]:
        return sorted(path.relative_to(self.source).as_posix() for path in self.source.glob(pattern))

    def evidence(self, file: str, first: int, last: int) -> Evidence:
        if file not in self.hashes:
            self.text(file)
        return Evidence(file=file, lines=(first, last), sha256=self.hashes[file])

    def cite(self, file: str, words: str) -> Evidence | None:
        """The passage that starts where these words first stand, if they still do."""
        text = self.text(file)
        found = re.search(re.escape(words.strip()) + r"(?!\w)", text)
        if not found:
            return None
        first = text.count("\n", 0, found.start()) + 1
        return self.evidence(file, first, min(first + _CITED_LINES, text.count("\n")))

    def declarations(self, file: str) -> Iterator[Declaration]:
        text = self.text(file)
        line, position = 1, 0
        for found in re.finditer(r"^(?:struct|class) (\w+)[^;{]*\{(?:[^\n]*\};|.*?^\};)", text, re.M | re.S):
            before = text[position : found.start()]
            line += before.count("\n")
            opening = before.rfind("\ntemplate")
            is_template = opening >= 0 and not re.search(r";\s*$", before[opening:], re.M)
            template = before[opening + 1 :] if is_template else ""
            last = line + found[0].count("\n")
            evidence = self.evidence(file, line - template.count("\n"), last)
            yield Declaration(found[1], template, found[0], evidence)
            line, position = last, found.end()

    def excerpt(self, evidence: Evidence) -> str | None:
        """The start of the cited lines, or None if this tree's file is not the one that was cited."""
        text = self.text(evidence.file)
        if self.hashes.get(evidence.file) != evidence.sha256:
            return None
        first, last = evidence.lines
        return "\n".join(text.split("\n")[first - 1 : last][:_EXCERPT_LINES])


def find_cutlass(folder: Path | None = None) -> Cutlass | None:
    """The tree in `folder`; without one, a checkout in cutlass-main/, or else the installed wheel."""
    wheels = importlib.metadata.distributions(name="nvidia-cutlass")
    roots = (
        [folder] if folder else [_CHECKOUT, *(Path(str(w.locate_file("cutlass_library"))) for w in wheels)]
    )
    for root in roots:
        for source, generator in ((root, root / GENERATOR), (root / "source", root)):
            if (source / _VERSION_FILE).is_file() and (generator / "generator.py").is_file():
                return Cutlass(source, generator)
    if folder:
        raise InputError(f"{folder} is not a CUTLASS checkout: it needs {_VERSION_FILE} and {GENERATOR}.")
    return None
