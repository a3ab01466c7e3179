"""The whole surface as a flat list of promises, and the rules for which changes break one.

A promise's name is its owner's, a space and one more word. Its traits hold no prose, so any wording may change.
"""

import dataclasses
import inspect
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import TypeAdapter

from rowsift.v1 import training_pb2
from tools.surface import cli, python, settings

Traits = dict[str, Any]
Promises = Iterator[tuple[str, Traits]]

_BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}


def current() -> dict[str, Traits]:
    return dict(sorted([*_command_line(), *_python(), *_settings()], key=lambda promise: promise[0]))


def dumps(promises: Mapping[str, Traits]) -> str:
    """JSON with a line for each promise, so that two releases can be compared by eye."""
    lines = (f"  {json.dumps(name)}: {json.dumps(traits)}" for name, traits in promises.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def breaks(old: Mapping[str, Traits], new: Mapping[str, Traits]) -> list[str]:
    """A sentence for each way in which a program that was written against `old` could fail on `new`."""
    found = []
    for name in sorted(old.keys() | new.keys()):
        owner = name.rpartition(" ")[0]
        if name not in new:
            if owner in new or owner not in old:
                found.append(f"{name} is gone")
        elif name in old:
            found += (f"{name} {change}" for change in _changes(old[name], new[name]))
        elif new[name].get("required") and owner in old:
            found.append(f"{name} is new, and required")
    return found


def _changes(old: Traits, new: Traits) -> Iterator[str]:
    if new.get("required") and not old.get("required"):
        yield "is now required"
    for trait in sorted((old.keys() | new.keys()) - {"required"}):
        was, now = old.get(trait), new.get(trait)
        if sign := _BOUNDS.get(trait):
            kept = now is None or sign * now <= (-math.inf if was is None else sign * was)
        elif trait == "choices":
            kept = now is None or (was is not None and set(was) <= set(now))
        elif trait in ("bases", "holds", "types"):
            kept = set(was or ()) <= set(now or ())
        else:
            kept = trait not in old or was == now
        if not kept:
            yield f"has changed its {trait} from {json.dumps(was)} to {json.dumps(now)}"


def _command_line() -> Promises:
    for command in cli.commands():
        name = f"cli {command.name}"
        yield name, {}
        for place, argument in enumerate(command.arguments, start=1):
            yield f"{name} #{place}", {"meaning": (argument.metavar or "").strip("[]."), **_cli_traits(argument)}
        for flag in command.flags:
            yield from ((f"{name} {one}", _cli_traits(flag)) for one in flag.spellings)
            yield from ((f"{name} {one}", {"negates": flag.spellings[-1]}) for one in flag.negations)


def _cli_traits(one: cli.Parameter) -> Traits:
    traits = {"type": one.type} | ({"required": True} if one.required else {"default": one.default})
    limits = {"many": one.many or None, "minimum": one.minimum, "maximum": one.maximum}
    return traits | {name: value for name, value in limits.items() if value is not None}


def _python() -> Promises:
    for module in python.MODULES:
        for member in python.members(module):
            yield from _member(f"python {module}.{member.name}", member)
    for field in training_pb2.TrainSettings.DESCRIPTOR.fields:
        yield f"python **settings {field.name}", {}


def _member(name: str, member: python.Member) -> Promises:
    traits: Traits = {"kind": member.kind} | ({"bases": member.bases} if member.bases else {})
    if member.kind == "constant" and isinstance(member.value, tuple):
        traits["holds"] = list(member.value)
    elif member.kind == "attribute" and member.value is not python.UNSET:
        traits["default"] = _spelled(member.value)
    yield name, traits
    for place, one in enumerate(member.parameters, start=1):
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            yield f"{name} {'*' if one.kind == one.VAR_POSITIONAL else '**'}", {}
        else:
            position = {} if one.kind == one.KEYWORD_ONLY else {"position": place}
            need = {"required": True} if one.default is one.empty else {"default": _spelled(one.default)}
            yield f"{name} {one.name}=", position | need
    for inner in member.members:
        yield from _member(f"{name} {inner.name}", inner)


def _spelled(value: Any) -> str:
    return "a function" if inspect.isroutine(value) else repr(value)


def _settings() -> Promises:
    for group, classes in settings.built_in().items():
        for name, kind in classes.items():
            traits = {"holds": list(aggregates)} if (aggregates := getattr(kind, "aggregates", None)) else {}
            yield f"plug-in {group} {name}", traits
            if dataclasses.is_dataclass(kind):
                yield from _fields(f"plug-in {group} {name}", kind)
    for job, spec in settings.job_specs().items():
        yield f"job {job}", {}
        yield from _fields(f"job {job}", spec)
    for variable, default in settings.variables().items():
        yield f"variable {variable}", {} if default is None else {"default": default}
    for path in settings.chart_values():
        yield f"chart {path}", {}


def _fields(owner: str, kind: Any) -> Promises:
    whole = TypeAdapter(kind).json_schema()

    def alternatives(schema: Traits) -> list[Traits]:
        return [
            whole["$defs"][one["$ref"].split("/")[-1]] if "$ref" in one else one
            for one in schema.get("anyOf", [schema])
        ]

    def walk(name: str, schema: Traits, resolved: Traits) -> Promises:
        """An outer default has been through the validators, which fill in such values as the learning rate."""
        for key, field in schema.get("properties", {}).items():
            forms, default = alternatives(field), resolved.get(key, field.get("default"))
            nested = [
                inner for form in forms for inner in alternatives(form.get("items", form)) if "properties" in inner
            ]
            traits: Traits = {"types": sorted({form.get("type", "any") for form in forms})}
            if key in schema.get("required", ()):
                traits["required"] = True
            elif not nested:
                traits["default"] = default
            for form in forms:
                traits |= {bound: form[bound] for bound in _BOUNDS if bound in form}
                if "enum" in form or "const" in form:
                    traits["choices"] = form.get("enum") or [form["const"]]
            yield f"{name} {key}", traits
            for inner in nested:
                yield from walk(f"{name} {key}", inner, default if isinstance(default, dict) else {})

    return walk(owner, whole, {})


if __name__ == "__main__":
    print(dumps(current()), end="")
