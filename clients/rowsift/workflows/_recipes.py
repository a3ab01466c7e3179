"""Saves a workflow's settings as a recipe, which is a YAML file, and turns a recipe into a call again.

An ordinary recipe names the user's files by their paths. A pinned one, which `--print-job` saves, names only
artifacts, and so runs from any machine that reaches the server.
"""

import inspect
import io
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from rowsift._io import row_files
from rowsift._io.sources import as_path, is_artifact_id
from rowsift._run.artifact import Artifact
from rowsift._run.pins import PinnedInput, Pins
from rowsift._run.run import Run
from rowsift._shared import terminal
from rowsift._shared.option_groups import check_arguments
from rowsift._shared.places import expanded
from rowsift._shared.wire import file_digest
from rowsift._transport.connection import Connection
from rowsift.errors import InputError, NotFoundError
from rowsift.options import StrPath
from rowsift.workflows import _recipe_paths

FILE = "recipe.yaml"
_DEFAULT_OUTPUT = "rowsift-run"
# Version 2 adds `salt` and `inputs`. A recipe that has neither is saved as version 1, which any release can run.
_FORMAT_VERSIONS = (1, 2)
_KEYS = ("format_version", "rowsift", "workflow", "settings", "files", "salt", "inputs")
_METHODS_BY_WORKFLOW = {
    "curate": "curate",
    "harden": "harden",
    "clean": "clean",
    "bench": "bench",
    "sage train": "sage_train",
}
# These say where and how a run goes, and not what it finds. A pinned recipe keeps the first two, for its Job. Every
# recipe keeps `device_memory`, because a run's precision and its scored parameters may follow from that.
_EXECUTION_SETTINGS = ("batch_tokens", "workers")
_CALL_SETTINGS = ("self", "output", "fresh", "dry_run", "print_job")


# Saving


def text(run: Run, workflow: str, settings: Mapping[str, object], folder: Path) -> str:
    """Return the recipe for a file in `folder`. Paths are relative to it, and hub ids are pinned to their commits."""
    if run.pins.recipe_text is not None:
        return run.pins.recipe_text
    saved_settings = _recipe_paths.for_saving(run, _without(settings, _EXECUTION_SETTINGS + _CALL_SETTINGS), folder)
    files = {_recipe_paths.relative_path(path, folder): digest for path, digest in run.digests.items() if path.exists()}
    return _dump(workflow, saved_settings, run.salt, run.pins.inputs, files)


def pinned_text(workflow: str, settings: Mapping[str, object], salt: str, inputs: Mapping[str, PinnedInput]) -> str:
    """Return the recipe for settings whose sources are all artifact ids."""
    return _dump(workflow, _without(settings, _CALL_SETTINGS), salt, inputs, files=None)


def _without(settings: Mapping[str, object], names: tuple[str, ...]) -> dict[str, object]:
    return {name: value for name, value in settings.items() if name not in names and value is not None}


def _dump(
    workflow: str,
    settings: Mapping[str, object],
    salt: str,
    inputs: Mapping[str, PinnedInput],
    files: Mapping[str, str] | None,
) -> str:
    from ruamel.yaml import YAML

    document: dict[str, object] = {
        "format_version": 2 if salt or inputs else 1,
        "rowsift": version("rowsift"),
        "workflow": workflow,
        "settings": settings,
    }
    if files is not None:
        document["files"] = files
    if salt:
        document["salt"] = salt
    if inputs:
        document["inputs"] = {
            artifact_id: {key: value for key, value in vars(pinned).items() if value}
            for artifact_id, pinned in inputs.items()
        }
    yaml = YAML()
    # Folding a long line would make it harder to edit.
    yaml.width = 1 << 30
    stream = io.StringIO()
    yaml.dump(_plain_values(document), stream)
    return stream.getvalue()


def _plain_values(value: object) -> object:
    """Return a value made of the dicts, lists and scalars that YAML can write."""
    if isinstance(value, Mapping):
        return {str(key): _plain_values(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_plain_values(member) for member in value]
    # NumPy's numbers.
    return value.item() if hasattr(value, "item") else value


# Running


@dataclass(frozen=True)
class Recipe:
    """A recipe that has been read."""

    # Its path or its artifact id, for messages.
    name: str
    # None for a recipe from the store.
    path: Path | None
    workflow: str
    # Under the names of Python's arguments, and with paths as the recipe has them.
    settings: Mapping[str, object]
    # The digest of each file that the run which saved it uploaded. A recipe that was written by hand has none.
    digests: Mapping[str, str] | None
    pins: Pins

    @property
    def method_name(self) -> str:
        """The name of the client's method that runs it."""
        return _METHODS_BY_WORKFLOW[self.workflow]

    def with_changes(self, changes: Mapping[str, object]) -> "Recipe":
        """Return the recipe as it is to be run. One whose results a change may alter is no longer saved as it was."""
        alters_results = bool(changes.get("fresh")) or bool(changes.keys() - {*_EXECUTION_SETTINGS, *_CALL_SETTINGS})
        pins = replace(self.pins, recipe_text=None) if alters_results else self.pins
        return replace(self, pins=pins)

    def arguments_for(self, method: Callable[..., object], changes: Mapping[str, object]) -> dict[str, object]:
        """Return the checked arguments for the workflow's method, and say which files have changed since."""
        folder = self.path.parent if self.path else Path()
        arguments = _recipe_paths.for_running(self.settings, folder)
        arguments["output"] = self._default_output(folder)
        arguments = self._checked(method, arguments | dict(changes))
        next_recipe = as_path(expanded(str(arguments["output"])) / FILE)
        if self.path and next_recipe and next_recipe.samefile(self.path) and self.pins.recipe_text is None:
            raise InputError(f"{self.path} is also an input, and would be overwritten. Write somewhere else, with -o.")
        if self.digests is not None:
            _warn_of_changed_files(self.digests, arguments, folder)
        return arguments

    def _default_output(self, folder: Path) -> StrPath:
        if "output" in self.settings:
            return folder / expanded(str(self.settings["output"]))
        # The folder that was given with --print-job is still waiting for its outputs.
        if self.pins.recipe_text is not None and self.path and self.path.name == FILE:
            return folder
        return _DEFAULT_OUTPUT

    def _checked(self, method: Callable[..., object], arguments: Mapping[str, object]) -> dict[str, object]:
        """Return each argument as the type that the method declares, and refuse those that are unknown or missing."""
        parameters = inspect.signature(method).parameters
        for name, parameter in parameters.items():
            is_required = parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD
            if is_required and name not in arguments:
                raise InputError(f"{self.name} has no {name}. Add it under `settings`.")
        if arguments.get("print_job") and "print_job" not in parameters:
            raise InputError(
                f"--print-job is for curate, harden and clean, and {self.name} is a recipe of {self.workflow}. Leave "
                "it out, and run the recipe on a machine that stays on."
            )
        try:
            return check_arguments(method, arguments)
        except InputError as error:
            raise InputError(f"In {self.name}: {error}") from None


def read(connection: Connection, source: StrPath) -> Recipe:
    """Read a recipe from a file, from a folder that holds one, or from the store by its id."""
    if is_artifact_id(source):
        stored = Artifact(connection, str(source))
        if stored.kind != "recipe":
            raise InputError(f"{stored.id} is not a recipe. Give a YAML file, or an id that starts with 'recipe-'.")
        return _parse(stored.spec["text"].encode(), str(source), None)
    path = expanded(source)
    if path.is_dir():
        path = path / FILE
    try:
        data = path.read_bytes()
    except OSError as error:
        error_type = NotFoundError if isinstance(error, FileNotFoundError) else InputError
        raise error_type(f"Cannot read the recipe {path}: {error.strerror}. Check the path.") from None
    return _parse(data, os.fspath(path), path)


def _parse(data: bytes, name: str, path: Path | None) -> Recipe:
    document = _load_yaml(data, name)
    if not (isinstance(document, dict) and isinstance(document.get("settings"), dict)):
        raise InputError(f"{name} is not a recipe. Give one with `workflow` and `settings`, such as a saved {FILE}.")
    if document.get("format_version", 1) not in _FORMAT_VERSIONS:
        raise InputError(f"{name} has a format_version that this Rowsift does not know. Upgrade it.")
    if unknown_keys := [key for key in document if key not in _KEYS]:
        raise InputError(f"{name} has {unknown_keys[0]!r} at its top. Indent it under `settings`, or remove it.")
    workflow = str(document.get("workflow"))
    if workflow not in _METHODS_BY_WORKFLOW:
        raise InputError(f"{name} names no workflow that can be run. Choose from {', '.join(_METHODS_BY_WORKFLOW)}.")
    digests = document.get("files", {})
    if not (isinstance(digests, dict) and all(isinstance(file_name, str) for file_name in digests)):
        raise InputError(f"In {name}, `files` is not a digest for each path. Remove it.")
    pins = _parse_pins(document, name)
    # A recipe with `files` has paths, which are relative to where it lies, so its text cannot be saved elsewhere.
    if pins.inputs and "files" not in document:
        pins = replace(pins, recipe_text=_decode(data))
    return Recipe(
        name=name,
        path=path,
        workflow=workflow,
        settings=_by_argument_name(document["settings"], name),
        digests=digests if "files" in document else None,
        pins=pins,
    )


def _load_yaml(data: bytes, name: str) -> object:
    """Parse YAML 1.2, in which 1e-3 is a number, and a key that stands twice is a mistake."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    try:
        return YAML(typ="safe", pure=True).load(data)
    except (YAMLError, ValueError, RecursionError) as error:
        position = getattr(error, "problem_mark", None)
        at_line = f" at line {position.line + 1}" if position else ""
        cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise InputError(f"{name} is not valid YAML{at_line}: {cause}. Mend it, and save it as UTF-8.") from None


def _decode(data: bytes) -> str:
    """Return the text of valid YAML, which is in UTF-8 unless it starts with the mark of UTF-16."""
    return data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8")


def _parse_pins(document: Mapping[str, object], name: str) -> Pins:
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(Pins).validate_python({key: document[key] for key in ("salt", "inputs") if key in document})
    except ValidationError as error:
        key = error.errors()[0]["loc"][0]
        raise InputError(f"In {name}, `{key}` is not as Rowsift saved it. Remove it.") from None


def _by_argument_name(settings: Mapping[object, object], recipe_name: str) -> dict[str, object]:
    """Return settings under the names of Python's arguments. A name may be written as its flag is, with hyphens."""
    arguments: dict[str, object] = {}
    for name, value in settings.items():
        if value is None:
            continue
        argument = str(name).replace("-", "_")
        if argument in arguments and arguments[argument] != value:
            raise InputError(f"{recipe_name} gives {argument} two values, under two spellings. Remove one.")
        arguments[argument] = value
    return arguments


def _warn_of_changed_files(digests: Mapping[str, str], arguments: Mapping[str, object], folder: Path) -> None:
    """Name the files that differ from a saved recipe's, and those that a folder or a glob has lost or gained."""
    changes = []
    for name, digest in digests.items():
        if not (folder / name).is_file():
            changes.append(f"{name} has gone")
        elif file_digest(folder / name) != digest:
            changes.append(f"{name} has changed")
    saved_files = {(folder / name).resolve() for name in digests}
    for setting in ("pool", "reference"):
        files = row_files.files_of(arguments.get(setting))
        new_files = [file for file in files if file.resolve() not in saved_files]
        # A source with none of the saved files was replaced on purpose.
        if len(new_files) < len(files):
            changes += [f"{file.name} has joined the {setting}" for file in new_files]
    for change in changes:
        terminal.log.warning(f"{change} since the recipe was saved, so the result may differ.")
