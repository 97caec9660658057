"""Write `api.md` from the docstrings: `python docs/api.py`.

The public names are those in each namespace's `__all__`, the classes that their annotations hand back, and
those classes' members, but for any with a leading underscore or with `:meta private:` in its docstring.
A member that several classes share is written out once, and the other classes link to it.
"""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

PAGE = Path(__file__).with_name("api.md")
NAMESPACES = [
    "",
    "losses",
    "penalties",
    "constraints",
    "features",
    "solvers",
    "convexity",
    "selection",
    "sklearn",
]
RESULTS = "Other results"
PLAINEST_RESULT = "jaxreg.Fit"
WIDTH = 110
INTRODUCTION = """`python docs/api.py` writes this page from the docstrings; it needs the `docs` extra.
In the examples, `np` is NumPy, `jnp` is `jax.numpy`, and a bare name is from the same namespace."""


def public_names() -> dict[str, dict[str, Any]]:
    """Each section's objects, by the name that users know."""
    package = griffe.load("jaxreg", search_paths=[PAGE.parents[1]], resolve_aliases=True)
    modules = [package[name] if name else package for name in NAMESPACES]
    sections = {module.path: _exports(module) for module in modules}
    found = [item for section in sections.values() for item in section.values()]
    for item in found:
        for part in (item, *members(item)):
            known = {other.canonical_path for other in found}
            found += [result for result in _handed_back(part, package) if result.path not in known]
    results = found[sum(map(len, sections.values())) :]
    return sections | {RESULTS: {item.name: item for item in sorted(results, key=lambda item: item.name)}}


def members(item: Any) -> list[Any]:
    """A class's public fields, properties and methods, its own first."""
    every = {**item.members, **item.inherited_members} if item.is_class else {}
    return [m for name, m in every.items() if name[0] != "_" and ":meta private:" not in docstring(m)]


def docstring(item: Any) -> str:
    """An object's docstring, or else that of the member which it overrides."""
    bases = item.parent.mro() if item.parent.is_class else []
    versions = [item, *(base[item.name] for base in bases if item.name in base.members)]
    return next((version.docstring.value for version in versions if version.docstring), "")


def page(sections: dict[str, dict[str, Any]]) -> str:
    """The whole reference, in Markdown."""
    blocks = ["# API reference", INTRODUCTION]
    index = [f"| {title} | {', '.join(map(_link, items))} |" for title, items in sections.items()]
    blocks.append("\n".join(["| Namespace | Names |", "|---|---|", *index]))
    homes = _homes(sections)
    for title, items in sections.items():
        package = next(iter(items.values())).modules_collection
        blocks += [f"## {title}", "" if title == RESULTS else _prose(package[title].docstring.value)]
        for name, item in items.items():
            blocks += [f"### `{name}`", *_entry(item), *_members(name, item, homes)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _homes(sections: dict[str, dict[str, Any]]) -> dict[tuple[str, ...], str]:
    """Where each member is written out: under `Fit` if that has it, or else the first class that does."""
    items = {name: item for section in sections.values() for name, item in section.items()}
    homes: dict[tuple[str, ...], str] = {}
    for name in sorted(items, key=lambda name: name != PLAINEST_RESULT):
        for member in members(items[name]):
            homes.setdefault(_text(member), name)
    return homes


def _text(member: Any) -> tuple[str, ...]:
    """All that the page would say of a member. An override that says nothing new has its base's text."""
    return member.name, *_entry(member)


def _exports(module: Any) -> dict[str, Any]:
    """Functions and constants, then classes."""
    items = sorted((module[name] for name in module.exports), key=lambda item: item.is_class)
    return {f"{module.path}.{item.name}": item for item in items if not item.is_module}


def _handed_back(item: Any, package: Any) -> Iterator[Any]:
    annotation = item.returns if item.is_function else item.annotation if item.is_attribute else None
    for node in annotation.iterate(flat=True) if isinstance(annotation, griffe.Expr) else ():
        if isinstance(node, griffe.ExprName) and node.canonical_path.startswith("jaxreg."):
            result = package.modules_collection[node.canonical_path]
            if result.is_class:
                yield result.final_target if result.is_alias else result


def _entry(item: Any) -> Iterator[str]:
    if item.is_function or (item.is_class and item.parameters and _is_built_by_users(item)):
        yield f"```text\n{_signature(item)}\n```"
    yield _prose(docstring(item))


def _members(name: str, item: Any, homes: dict[tuple[str, ...], str]) -> Iterator[str]:
    """A class's own attributes, links to the members that it shares, then its own methods."""
    by_home = defaultdict(list)
    for member in members(item):
        if member.is_function or docstring(member):
            by_home[homes[_text(member)]].append(member)
    own = by_home.pop(name, [])
    rows = [f"| `{field.name}` | {_cell(docstring(field))} |" for field in own if field.is_attribute]
    yield "\n".join(["| Attribute | Meaning |", "|---|---|", *rows]) if rows else ""
    for home, shared in by_home.items():
        names = ", ".join(f"`{name}`" for name in sorted(member.name for member in shared))
        yield textwrap.fill(f"As in {_link(home)}: {names}.", WIDTH)
    for method in filter(lambda member: member.is_function, own):
        yield from (f"#### `{item.name}.{method.name}`", *_entry(method))


def _is_built_by_users(item: Any) -> bool:
    """A class that its own example calls. The others are results, whose constructors are not public."""
    return re.search(rf"^>>> .*\b{item.name}\(", docstring(item), re.MULTILINE) is not None


def _signature(item: Any) -> str:
    parts = []
    for parameter in item.parameters:
        kind, default = parameter.kind.name, parameter.default
        if kind == "keyword_only" and not any(part.startswith("*") for part in parts):
            parts.append("*")
        if kind.startswith("var_"):
            parts.append("*" * (1 + (kind == "var_keyword")) + parameter.name)
        elif parameter.name != "self" and parameter.name[0] != "_":
            if str(default).startswith("_"):  # A private constant means nothing to the reader.
                default = item.modules_collection[default.canonical_path].value
            parts.append(parameter.name if parameter.required else f"{parameter.name}={default}")
    returns = f" -> {item.returns}" if item.is_function and str(item.returns) != "Any" else ""
    return textwrap.fill(f"{item.name}({', '.join(parts)}){returns}", WIDTH, subsequent_indent="    ")


def _prose(text: str) -> str:
    """A docstring as Markdown: its sections become lists, and its examples code blocks."""

    def as_list(section: re.Match[str]) -> str:
        body = re.sub(r"^    (\w+):", r"- `\1`:", section[2], flags=re.MULTILINE)
        return f"**{section[1]}**\n" + re.sub(r"^    ", "", body, flags=re.MULTILINE)

    text = re.sub(r"^(Args|Returns|Raises):((?:\n    .+)+)", as_list, text, flags=re.MULTILINE)
    return re.sub(r"^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", text, flags=re.MULTILINE)


def _cell(text: str) -> str:
    return " ".join(text.partition(">>>")[0].split()).replace("|", r"\|")


def _link(name: str) -> str:
    return f"[`{name.rpartition('.')[2]}`](#{name.replace('.', '').lower()})"


if __name__ == "__main__":
    PAGE.write_text(page(public_names()), encoding="utf-8")
