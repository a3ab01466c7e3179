"""The commands, with their arguments and flags."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args
from unittest import mock

import typer
from typer.core import TyperArgument

import rowsift.cli


@dataclass(frozen=True)
class Parameter:
    # Empty for a positional argument.
    spellings: tuple[str, ...]
    # Those that turn a switch off.
    negations: tuple[str, ...]
    metavar: str | None
    type: str
    required: bool
    many: bool
    default: Any
    minimum: float | None
    maximum: float | None
    help: str


@dataclass(frozen=True)
class Command:
    name: str
    help: str
    is_group: bool
    arguments: list[Parameter]
    flags: list[Parameter]


def commands() -> list[Command]:
    """From `rowsift` itself down, each group before its commands."""
    # Only `main` is public, and only it knows which modules add commands.
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as run:
        rowsift.cli.main()
    return list(_walk("rowsift", typer.main.get_command(run.call_args.args[0])))


def _walk(name: str, command: Any) -> Iterator[Command]:
    parameters, children = [*map(_parameter, command.params)], getattr(command, "commands", {})
    yield Command(
        name,
        inspect.cleandoc(command.help or ""),
        is_group=bool(children),
        arguments=[one for one in parameters if not one.spellings],
        flags=[one for one in parameters if one.spellings],
    )
    for word, child in children.items():
        yield from _walk(f"{name} {word}", child)


def _parameter(one: Any) -> Parameter:
    annotation, many = one.type_descriptor.annotation, one.multiple or one.nargs == -1
    return Parameter(
        spellings=() if isinstance(one, TyperArgument) else tuple(one.opts),
        negations=tuple(one.secondary_opts),
        metavar=one.metavar,
        type=(get_args(annotation)[0] if many else annotation).__name__,
        required=one.required,
        many=many,
        default=one.default,
        minimum=one.min,
        maximum=one.max,
        help=one.help or "",
    )
