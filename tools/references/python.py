"""The reference of the Python interface."""

import inspect
import re
import sys
import textwrap
from collections import Counter
from collections.abc import Collection, Iterable

from tools.references.markdown import Blocks, code, link, prose, table
from tools.surface.python import MODULES, UNSET, Member, constant, members

_WIDTH = 100
# An argument that this many of a class's methods take alike, and that its docstring explains, is listed once.
_MANY = 4


def page() -> Blocks:
    client, errors, plugins = map(members, MODULES)
    yield "# Python"
    yield "Start with the [introduction](../python.md). The stubs in `rowsift.v1` follow the [gRPC API](grpc.md)."
    yield "\n".join(
        f"- {link(code(name), name)}: {', '.join(link(code(one.name), one.name) for one in found)}".removesuffix(": ")
        for name, found in zip(MODULES, (_functions_first(client), [], _own(plugins, errors)), strict=True)
    )
    yield f"## {MODULES[0]}"
    yield _aliases(client)
    for member in _functions_first(client):
        yield from _function(member, "###") if member.kind == "function" else _class(member)
    yield f"## {MODULES[1]}"
    yield _doc(MODULES[1])
    yield table(("Error", "Bases", "`reason`", "Means"), _errors(errors))
    yield f"## {MODULES[2]}"
    yield f"{_doc(MODULES[2])} [Plug-ins](../plugins.md) has examples."
    rows = [(code(one.name), code(one.type), prose(one.doc)) for one in plugins if one.kind == "constant"]
    rows += [
        (code(one.name), link(code(f"{MODULES[1]}.{one.name}"), MODULES[1]), "") for one in plugins if one in errors
    ]
    yield table(("Name", "Is", "Use"), rows)
    for member in _own(plugins, errors):
        yield from (f"### {member.name}", prose(member.doc), _members(member.members))


def _functions_first(found: Iterable[Member]) -> list[Member]:
    return sorted(found, key=lambda one: one.kind != "function")


def _own(plugins: Iterable[Member], errors: Collection[Member]) -> list[Member]:
    return [one for one in plugins if one.kind == "class" and one not in errors]


def _doc(module: str) -> str:
    return prose(inspect.getdoc(sys.modules[module]) or "")


def _errors(errors: list[Member]) -> Iterable[tuple[str, ...]]:
    bases = {one.name: one.bases for one in errors}
    for one in errors:
        inherited = {base for name in one.bases for base in bases.get(name, ["Exception", "BaseException"])}
        direct = [name for name in one.bases if name not in inherited] or one.bases[:1]
        reason = next(inner.value for inner in one.members if inner.name == "reason")
        yield code(one.name), code(*direct), code(reason), prose(one.doc)


def _aliases(found: list[Member]) -> str:
    """The private names that signatures use for types."""
    functions = [*found, *(inner for one in found for inner in one.members)]
    used = {word for one in functions for each in one.parameters for word in re.findall(r"\w+", each.annotation)}
    modules = [module for name, module in sys.modules.items() if name.startswith("rowsift._")]
    aliases = (next(filter(None, (constant(module, name) for module in modules)), None) for name in sorted(used))
    return table(("Type", "Is", "Takes"), ((code(one.name), code(one.type), prose(one.doc)) for one in aliases if one))


def _class(kind: Member) -> Blocks:
    methods = [one for one in kind.members if one.kind == "function" and not one.name.startswith("_")]
    counts = Counter(one for method in methods for one in method.parameters if one.kind == one.KEYWORD_ONLY)
    shared = [one for one, count in counts.items() if count >= _MANY and code(one.name) in kind.doc]
    yield f"### {kind.name}"
    yield prose(kind.doc)
    yield table(
        ("Shared argument", "Type", "Default"),
        ((code(one.name), code(one.annotation), code(_spelled(one.default))) for one in sorted(shared, key=str)),
    )
    yield _members(one for one in kind.members if one.kind == "attribute")
    yield "A `with` block closes it." if any(one.name == "__exit__" for one in kind.members) else ""
    if len(methods) > _MANY:
        names = sorted(one.name for one in methods)
        yield f"Methods: {', '.join(link(code(name), f'{kind.name}.{name}') for name in names)}."
    for method in methods:
        yield from _function(method, "####", f"{kind.name}.", shared)


def _members(found: Iterable[Member]) -> str:
    def row(one: Member) -> tuple[str, ...]:
        name = f"{one.name}({', '.join(_arguments(one))})" if one.kind == "function" else one.name
        return code(name), code(one.type), code(_spelled(one.value)), prose(one.doc)

    return table(("Member", "Type", "Default", "Means"), map(row, found))


def _function(function: Member, level: str, owner: str = "", shared: Collection[inspect.Parameter] = ()) -> Blocks:
    taken = [one.name for one in function.parameters if one in shared]
    yield f"{level} {owner}{function.name}"
    yield f"```python\n{_signature(function, shared)}\n```"
    yield prose(function.doc)
    yield f"It also takes the {link('shared arguments', owner)} {code(*taken)}." if taken else ""
    if any(one.kind == one.VAR_KEYWORD and one.name == "settings" for one in function.parameters):
        yield "`settings` are the fields of [TrainSettings](grpc.md#trainsettings)."


def _arguments(function: Member, shared: Collection[inspect.Parameter] = ()) -> list[str]:
    parts: list[str] = []
    for one in function.parameters:
        if one.kind == one.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        if one not in shared:
            stars = {one.VAR_POSITIONAL.name: "*", one.VAR_KEYWORD.name: "**"}.get(one.kind.name, "")
            default = "" if one.default is UNSET else f" = {_spelled(one.default)}"
            parts.append(f"{stars}{one.name}: {one.annotation}{default}")
        elif "..." not in parts:
            parts.append("...")
    return sorted(parts, key=lambda part: (part.startswith("**"), part == "..."))


def _signature(function: Member, shared: Collection[inspect.Parameter]) -> str:
    parts = _arguments(function, shared)
    if len(line := f"{function.name}({', '.join(parts)}) -> {function.type}") <= _WIDTH:
        return line
    # Lines break only between arguments.
    joined = ", ".join(part.replace(" ", "\0") for part in parts)
    filled = textwrap.fill(joined, _WIDTH, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)
    return f"{function.name}(\n{filled}\n) -> {function.type}".replace("\0", " ")


def _spelled(value: object) -> str:
    return "" if value is UNSET or inspect.isroutine(value) else repr(value).replace("'", '"')
