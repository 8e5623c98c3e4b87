"""The tool reference, from what the server lists. `python -m vibegemm.server.reference` prints it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import anyio
from mcp_types import Tool

from vibegemm.server.adapter import Server

_OPENING = """\
# Tools, prompts and resources

<!-- Generated: python -m vibegemm.server.reference > docs/tools.md -->

This is what an agent is told. Arguments are flat, and every answer ends with the next move. A failed
candidate is a normal answer; a bad argument or a broken rule is a tool error, and leaves the run unchanged.
`vibegemm call TOOL 'JSON'` calls any tool but `view_chart` from a shell.
"""


def _table(*rows: tuple[str, ...]) -> str:
    heading, *body = (f"| {' | '.join(cell.replace('|', '&#124;') for cell in row)} |" for row in rows)
    return "\n".join([heading, "| --- " * len(rows[0]) + "|", *body, ""])


def _argument(name: str, field: Mapping[str, Any], is_required: bool) -> tuple[str, ...]:
    kind = "list of strings" if field["type"] == "array" else field["type"]
    choices = ", ".join(f"`{each}`" for each in field.get("enum", ()))
    default = f"`{field['default']}`" if field.get("default", "") != "" else ""
    return f"`{name}`", choices or kind, "required" if is_required else default, field.get("description", "")


def _tool(tool: Tool) -> Iterator[str]:
    yield f"## {tool.name}\n"
    # A description is plain text, in which only a run of comment lines needs marking as code.
    yield re.sub(r"(?m)(^//.*\n)+", r"```cuda\n\g<0>```\n", f"{tool.description}\n")
    fields, required = tool.input_schema["properties"], tool.input_schema.get("required", ())
    arguments = (_argument(name, field, name in required) for name, field in fields.items())
    yield _table(("Argument", "Type", "Default", "Meaning"), *arguments)


async def reference() -> str:
    server = Server()
    tools = await server.list_tools()
    overview = (
        (
            f"[`{tool.name}`](#{tool.name})",
            tool.title or "",
            "yes" if tool.annotations and tool.annotations.read_only_hint else "",
        )
        for tool in tools
    )
    prompts = (
        (
            f"`{each.name}`",
            ", ".join(f"`{argument.name}`" for argument in each.arguments or ()),
            each.description or "",
        )
        for each in await server.list_prompts()
    )
    resources = [
        *((f"`{each.uri}`", each.description or "") for each in await server.list_resources()),
        *(
            (f"`{each.uri_template}`", each.description or "")
            for each in await server.list_resource_templates()
        ),
    ]
    return "\n".join(
        [
            _OPENING,
            _table(("Tool", "Use", "Read-only"), *overview),
            _table(("Prompt", "Arguments", "Use"), *prompts),
            _table(("Resource", "Content"), *resources),
            *(part for tool in tools for part in _tool(tool)),
        ]
    )


if __name__ == "__main__":
    print(anyio.run(reference), end="")
