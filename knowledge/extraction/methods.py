"""Parameterised methods: CUTLASS's policies and class templates, found and explained by methods.toml."""

import re
from collections.abc import Iterator
from typing import Any

from vibegemm.knowledge.extraction.curated import read_tables
from vibegemm.knowledge.extraction.cutlass import Cutlass, Declaration
from vibegemm.knowledge.naming import since, slug, words
from vibegemm.knowledge.record import Constraints, Facets, Record


def method_records(cutlass: Cutlass) -> Iterator[Record]:
    tables = read_tables("methods")
    for group in tables["groups"]:
        # A template's specialisations follow it under the same name, and are the same method.
        methods: dict[str, Declaration] = {}
        for file in (file for pattern in group["files"] for file in cutlass.files(pattern)):
            for declaration in cutlass.declarations(file):
                if re.fullmatch(group["names"], declaration.name):
                    methods.setdefault(declaration.name, declaration)
        for method in methods.values():
            meanings = [meaning for word, meaning in tables["words"].items() if re.search(word, method.name)]
            yield _record(method, group, meanings)


def _record(method: Declaration, group: dict[str, Any], meanings: list[dict[str, Any]]) -> Record:
    def merged(key: str) -> Facets:
        return {facet: values for each in (group, *meanings) for facet, values in each.get(key, {}).items()}

    phrases = [meaning["says"] for meaning in meanings if "says" in meaning]
    provides: Facets = {group["decides"]: (group.get("value", method.name),)} if "decides" in group else {}
    return Record(
        id=slug(group["noun"], *words(method.name)),
        level=group["level"],
        kind="parameterised",
        title=f"The {method.name} {group['noun']}",
        strategy=group["is"] + (f" This one {'; '.join(phrases)}." if phrases else ""),
        primitives=(method.name,),
        parameters=_parameters(method.template),
        constraints=Constraints(
            provides=provides,
            requires=merged("requires"),
            excludes=merged("excludes"),
            parts=(group["part"],),
        ),
        architectures=since(max(each.get("since", "sm75") for each in (group, *meanings))),
        source=(method.evidence,),
        tags=tuple(dict.fromkeys(map(slug, (group["noun"], *words(method.name))))),
    )


def _parameters(template: str) -> Facets:
    """The names of a template's parameters. Their values are open."""
    code = re.sub(r"//[^\n]*|/\*.*?\*/", "", template, flags=re.S).partition("<")[2]
    # Defaults may hold commas and brackets of their own.
    while (flatter := re.sub(r"<[^<>]*>|\([^()]*\)", "", code)) != code:
        code = flatter
    declared = (re.findall(r"\w+", each.partition("=")[0]) for each in code.split(","))
    return {names[-1].rstrip("_"): () for names in declared if len(names) > 1}
