"""The pages that agents read. Each is a link to the skill or to the manual, so that it is written once."""

from importlib.resources import files

TITLES = {
    "workflow": "When to take a proposal, when to edit, how to read a profile and how to repair",
    "candidates": "The candidate format: the launch header, regions and what a kernel may use",
    "variants": "The spec format, its operations, and how a variant is fused",
}


def guide(name: str) -> str:
    """Markdown, without the front matter that makes a page a skill."""
    text = (files(__name__) / f"{name}.md").read_text(encoding="utf-8")
    return text.split("---\n", 2)[2].lstrip() if text.startswith("---\n") else text
