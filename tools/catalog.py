"""Every tool, with the one way in that the server and `vibegemm call` share."""

import difflib
import importlib
import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from vibegemm.kernels.candidate.header import explain
from vibegemm.kernels.errors import InputError, MachineError
from vibegemm.tools.toolkit import Answer, clip

MAX_ANSWER_CHARACTERS = 20_000
"""Under 8,000 tokens even for code, which takes a token for every three characters or so."""


@dataclass(frozen=True)
class Tool:
    """The function of the same name in the module of the same name."""

    name: str
    title: str
    read_only: bool = False
    idempotent: bool = False

    @cached_property
    def function(self) -> Callable[..., Answer]:
        module = importlib.import_module(f"vibegemm.tools.{self.name}")
        function: Callable[..., Answer] = getattr(module, self.name)
        return function

    @property
    def description(self) -> str:
        return inspect.getdoc(self.function) or ""

    @cached_property
    def _arguments(self) -> type[BaseModel]:
        fields: dict[str, Any] = {
            name: (each.annotation, ... if each.default is each.empty else each.default)
            for name, each in inspect.signature(self.function, eval_str=True).parameters.items()
        }
        config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
        return create_model(self.name, __config__=config, **fields)

    @cached_property
    def schema(self) -> dict[str, Any]:
        """Flat: an optional argument has its plain type, since clients mangle `anyOf`."""
        schema = self._arguments.model_json_schema()
        del schema["title"]
        for field in schema["properties"].values():
            field.pop("title", None)
            field.update(field.pop("anyOf", [{}])[0])
            if field.get("default", ...) is None:
                del field["default"]
        return schema

    def __call__(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Take arguments as clients send them, and give the answer as bounded JSON."""
        fields = self.schema["properties"]
        for name in arguments:
            if name not in fields:
                raise InputError(f"{self.name} has no argument {name[:40]!r}. {_suggest(name, fields)}")
        given = {
            name: _lenient(value, fields[name]) for name, value in arguments.items() if value is not None
        }
        try:
            validated = self._arguments.model_validate(given)
        except ValidationError as error:
            raise InputError(f"The arguments of {self.name} are wrong. {explain(error)}") from None
        try:
            answer = self.function(**dict(validated)).model_dump(mode="json")
        except OSError as error:
            raise MachineError(f"A file cannot be used: {error}. Check its path and the disk.") from error
        answer["next"] = answer.pop("next")
        return bounded(answer)


TOOLS = {
    tool.name: tool
    for tool in (
        Tool("start_run", "Start a run"),
        Tool("next_trajectory_step", "Open the next step"),
        Tool("compile_and_check", "Submit a candidate"),
        Tool("profile", "Time a candidate and decide its step", idempotent=True),
        Tool("read_source", "Read a kernel", read_only=True),
        Tool("run_status", "See where a run stands", read_only=True),
        Tool("rollback", "Go back to an earlier head", idempotent=True),
        Tool("export_kernel", "Export a kernel", idempotent=True),
        Tool("localize_patch", "Find where a variant's work goes"),
        Tool("commit_integration", "Commit a variant's kernel"),
        Tool("query_records", "Search the techniques", read_only=True),
        Tool("compatible_pairs", "See which techniques combine", read_only=True),
        Tool("add_knowledge", "Save what a run taught"),
    )
}


def find_tool(name: str) -> Tool:
    if name not in TOOLS:
        raise InputError(f"There is no tool {name[:40]!r}. {_suggest(name, TOOLS)}")
    return TOOLS[name]


def _suggest(wrong: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(wrong[:40].lower(), known, n=1)
    return f"{f'Did you mean {close[0]!r}? ' if close else ''}The choices are {', '.join(known)}."


def _lenient(value: Any, field: Mapping[str, Any]) -> Any:
    """Clients send a list as its JSON or as its one item, and JSON text as the value that it spells."""
    if field.get("type") == "array" and isinstance(value, str):
        with suppress(ValueError, RecursionError):
            if isinstance(listed := json.loads(value), list):
                return listed
        return [value]
    if field.get("type") == "string" and isinstance(value, dict | list | bool):
        return json.dumps(value)
    return value


def bounded(answer: dict[str, Any]) -> dict[str, Any]:
    """The last guard on an answer's size: long texts and lists are cut until it fits, and it says so."""

    def cut(value: Any, limit: int) -> Any:
        match value:
            case str():
                return clip(value, limit)
            case list():
                return [cut(item, limit) for item in value[: limit // 100]]
            case dict():
                return {key: cut(item, limit) for key, item in value.items()}
        return value

    fitted, limit = answer, MAX_ANSWER_CHARACTERS
    while len(json.dumps(fitted, ensure_ascii=False)) > MAX_ANSWER_CHARACTERS and limit > 100:
        limit = limit * 3 // 4
        fitted = {**cut(answer, limit), "truncated": "Long parts were cut. Ask for less at a time."}
    return fitted
