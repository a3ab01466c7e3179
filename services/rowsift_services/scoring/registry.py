"""Finds methods by their entry points, and checks their options."""

import dataclasses
import hashlib
import inspect
import sys
from collections.abc import Mapping
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from rowsift.errors import InputError
from rowsift_services.plugins import Method
from rowsift_services.runtime import rpc

_GROUP = "rowsift.methods"


def names() -> list[str]:
    return sorted(entry_points(group=_GROUP).names)


def automatic(has_model: bool) -> str:
    return "rep-sim" if has_model else "bm25"


@cache
def load(name: str) -> type[Method]:
    points = {point.value: point for point in entry_points(group=_GROUP, name=name)}
    if not points:
        raise InputError(
            f"There is no method {name!r}.{rpc.did_you_mean(name, names())} Choose from {', '.join(names())}."
        )
    if len(points) > 1:
        raise InputError(f"The method {name!r} is installed twice, as {' and '.join(points)}. Uninstall one.")
    (point,) = points.values()
    try:
        kind = point.load()
    except Exception as error:
        raise InputError(
            f"The plug-in {name!r} ({point.value}) does not load: {error!r}. Mend or remove it."
        ) from error
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise InputError(f"The plug-in {name!r} ({point.value}) is not a subclass of Method. Mend or remove it.")
    # The source is read as it is imported, so that a later edit cannot lend its digest to the old code.
    version(kind)
    return kind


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


def version(kind: type[Method]) -> str:
    package = kind.__module__.partition(".")[0]
    return kind.version if package == "rowsift_services" else f"{kind.version}+{_source_digest(package)}"


@cache
def _source_digest(name: str) -> str:
    """Covers a plug-in's whole package, since a method may keep its logic in any file of it."""
    package = sys.modules[name]
    files = [file for folder in getattr(package, "__path__", []) for file in sorted(Path(folder).rglob("*.py"))]
    digests = (hashlib.sha256(file.read_bytes()).digest() for file in files or [Path(inspect.getfile(package))])
    return hashlib.sha256(b"".join(digests)).hexdigest()
