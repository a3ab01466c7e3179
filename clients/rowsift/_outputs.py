"""Writes outputs whole or not at all, and never over an input."""

import json
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rowsift._places import StrPath, expanded
from rowsift._records import format_of
from rowsift._sources import as_path
from rowsift.errors import InputError, _writing


def check_file(output: StrPath, inputs: Iterable[object] = ()) -> Path:
    """Finds what is wrong with an output file before any work is done."""
    path = expanded(output)
    if format_of(path.name) in (None, "text", "excel"):
        raise InputError(
            f"Cannot write {path} in the format of its name. End it in .parquet, .jsonl, .json, .csv or .tsv."
        )
    _check_place(path, inputs)
    return path


def check_files(outputs: Iterable[StrPath | None], inputs: Iterable[object]) -> None:
    """The same for each output that is asked for."""
    inputs = list(inputs)
    paths = [check_file(one, inputs).resolve() for one in outputs if one is not None]
    if len(set(paths)) < len(paths):
        raise InputError(f"{paths[0]} is given for two outputs. Give each its own file.")


def check_page(output: StrPath, inputs: Iterable[object]) -> None:
    if (path := expanded(output)).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report is a web page. End {path} in .html.")
    _check_place(path, inputs)


def check_folder(output: StrPath, names: Iterable[str], inputs: Iterable[object] = ()) -> Path:
    """The same for a folder, into which files of these names will go."""
    folder, inputs = expanded(output), list(inputs)
    for name in names:
        _check_place(folder / name, inputs)
    return folder


def _check_place(path: Path, inputs: Iterable[object]) -> None:
    with _writing(path):
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(path.stat().st_mode):
                raise InputError(f"{path} exists, and is not a plain file. Move it, or write somewhere else.")
        for given in filter(None, map(as_path, inputs)):
            if path.exists() and path.samefile(given):
                raise InputError(f"{path} is also an input, and would be overwritten. Write somewhere else.")
            if given.is_dir() and path.resolve().is_relative_to(given.resolve()):
                raise InputError(f"The output is inside {given}, and the next run would read it. Write somewhere else.")
        tempfile.TemporaryFile(dir=_nearest(path.parent)).close()


def _nearest(folder: Path) -> Path:
    return next(one for one in (folder, *folder.absolute().parents) if one.exists())


@contextmanager
def staged(folder: Path, what: object) -> Iterator[Path]:
    """A temporary folder. Only when all its files are written do they move into `folder`."""
    with _writing(what):
        stage = Path(tempfile.mkdtemp(prefix=".rowsift-", dir=_nearest(folder)))
        try:
            yield stage
            for path in sorted(one for one in stage.rglob("*") if one.is_file()):
                place = folder / path.relative_to(stage)
                place.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):
                    shutil.copymode(place, path)
                path.replace(place)
        finally:
            shutil.rmtree(stage, ignore_errors=True)


def write_text(output: StrPath, text: str) -> None:
    path = expanded(output)
    with staged(path.parent, path) as stage:
        put(stage / path.name, text)


def put(path: Path, text: str) -> None:
    """For a file in a staged folder."""
    path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def as_json(value: object) -> str:
    return json.dumps(value, indent=2) + "\n"
