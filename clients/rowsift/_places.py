"""Where Rowsift keeps its files."""

import os
from pathlib import Path

StrPath = str | os.PathLike[str]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rowsift")


def default_store() -> Path:
    return Path(os.environ.get("ROWSIFT_STORE") or cache_folder() / "store")
