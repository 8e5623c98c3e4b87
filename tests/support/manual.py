"""The manual's pages and their code blocks."""

from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@dataclass(frozen=True)
class Block:
    language: str
    marks: list[str]
    """The other words after the opening fence."""
    text: str


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def blocks(page):
    fences = [(each.info.split() or [""], each.content) for each in tokens(page) if each.type == "fence"]
    return [Block(language, marks, text) for (language, *marks), text in fences]
