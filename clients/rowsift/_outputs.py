"""Writes outputs whole or not at all, and never over an input."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rowsift._places import StrPath
from rowsift._records import format_of
from rowsift._sources import as_path
from rowsift.errors import InputError, _writing


def check_file(output: StrPath, inputs: Iterable[object] = ()) -> Path:
    """Finds what is wrong with an output file before any work is done."""
    path = Path(output).expanduser()
    if format_of(path.name) in (None, "text"):
        raise InputError(
            f"Cannot tell which format {path} should have. End it in .parquet, .jsonl, .json, .csv or .tsv."
        )
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give a file to write.")
    _check_place(path, inputs)
    return path


def check_folder(output: StrPath, names: Iterable[str] = (), inputs: Iterable[object] = ()) -> Path:
    """The same for a folder, into which files of these names will go."""
    folder = Path(output).expanduser()
    inputs = list(inputs)
    for path in (folder / name for name in (*names, "any")):
        _check_place(path, inputs)
    return folder


def _check_place(path: Path, inputs: Iterable[object]) -> None:
    for given in filter(None, map(as_path, inputs)):
        if path.exists() and path.samefile(given):
            raise InputError(f"{path} is also an input, and would be overwritten. Write somewhere else.")
        if given.is_dir() and path.resolve().is_relative_to(given.resolve()):
            raise InputError(f"The output is inside {given}, and the next run would read it. Write somewhere else.")
    with _writing(path.parent):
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
