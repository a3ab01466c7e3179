"""Finds methods by their entry points or files, and checks their options."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from rowsift import _method_files
from rowsift.errors import InputError
from rowsift_services.plugins import Method
from rowsift_services.runtime import registry, rpc

_METHODS = registry.Registry("rowsift.methods", "method", Method, _method_files.configured)
names, load, version = _METHODS.names, _METHODS.load, registry.version


def automatic(has_model: bool, aggregate: str) -> str:
    """docs/choosing.md has the figures behind this choice."""
    if not has_model:
        return "bm25"
    return "fusion" if aggregate in load("fusion").aggregates else "rep-sim"


def build(name: str, options: Mapping[str, Any]) -> Method:
    kind = load(name)
    known = [field.name for field in dataclasses.fields(kind)]
    if unknown := [key for key in options if key not in known]:
        remedy = f"Its options are {', '.join(known)}." if known else "It has none, so leave --option out."
        raise InputError(f"{name} has no option {unknown[0]!r}.{rpc.did_you_mean(unknown[0], known)} {remedy}")
    return rpc.parse(kind, options)


def defaults(kind: type[Method]) -> dict[str, Any]:
    """Each option's default, or None where it must be given."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(kind):
        value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        values[field.name] = None if value is dataclasses.MISSING else value
    return rpc.plain(values)


def description(kind: type[Method]) -> str:
    return inspect.cleandoc(kind.__doc__ or "").partition("\n")[0]
