"""The manual says what the product does.

A block fenced as `sh run` or `python run` is executed, and one with `gpu` in place of `run` only on a GPU.
`file=NAME` saves a block. A page's blocks share one folder and one shell.
"""

import ast
import json
import re
import shlex
import subprocess
import sys

import click
import pytest
from support.manual import PAGES, blocks, tokens
from support.runs import VIBEGEMM

from vibegemm.server.cli import main
from vibegemm.tools.catalog import find_tool

# A command's words end at a comment, a pipe, a redirection or a closing parenthesis outside quotes.
COMMAND = re.compile(
    r"(?:^[ \t]*(?:\w+=\S* )*|\.venv/bin/|\$\()vibegemm "
    r"""((?:'[^']*'|"(?:\\.|[^"\\])*"|[^\n#|<>)&;])+)""",
    re.M,
)


def script(page, modes):
    """Python blocks that follow one another, with no shell block between, run as one program."""
    lines, program = ["set -euo pipefail"], []

    def end_program():
        if program:
            lines.append(shlex.join([sys.executable, "-c", "\n".join(program)]))
            program.clear()

    for block in blocks(page):
        names = (mark.removeprefix("file=") for mark in block.marks if mark.startswith("file="))
        lines.extend(f"printf %s {shlex.quote(block.text)} > {shlex.quote(name)}" for name in names)
        if modes & {*block.marks} and block.language == "python":
            program.append(block.text)
        elif modes & {*block.marks}:
            end_program()
            lines.append(block.text)
    end_program()
    return "\n".join(lines)


def examples():
    for page in PAGES:
        marks = {mark for block in blocks(page) for mark in block.marks}
        if "run" in marks:
            yield pytest.param(page, {"run"}, id=page.stem)
        if "gpu" in marks:
            yield pytest.param(page, {"run", "gpu"}, id=f"{page.stem}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "modes"), list(examples()))
def test_the_examples_run(page, modes, tmp_path):
    functions = (
        f'vibegemm() {{ {shlex.join(VIBEGEMM)} "$@"; }}\npython() {{ {shlex.quote(sys.executable)} "$@"; }}\n'
    )
    done = subprocess.run(
        ["bash", "-c", functions + script(page, modes)],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]


def parse(words):
    """Refuse an unknown subcommand, option or tool, without running anything."""
    command = main
    while isinstance(command, click.Group) and not words[0].startswith("-"):
        name, *words = words
        command = command.get_command(click.Context(command), name)
        assert command, f"There is no subcommand {name}."
    given, extra, _ = command.make_parser(click.Context(command)).parse_args(words)
    assert not extra
    if command.name == "call" and isinstance(given["tool"], str):
        find_tool(given["tool"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_block_is_well_formed(page):
    for block in blocks(page):
        assert all(mark in ("run", "gpu") or mark.startswith("file=") for mark in block.marks)
        if block.language in ("sh", "bash"):
            for line in COMMAND.findall(block.text.replace("\\\n", "")):
                parse(shlex.split(line))
        elif block.language == "python":
            ast.parse(block.text)
        elif block.language == "json":
            json.loads(block.text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    inline = (child for token in tokens(page) for child in token.children or ())
    for target in filter(None, (each.attrGet("href") or each.attrGet("src") for each in inline)):
        name, _, anchor = target.partition("#")
        if "://" not in name:
            linked = page.parent / name if name else page
            assert linked.exists(), target
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
