"""Where Rowsift keeps its files."""

import os
from pathlib import Path

StrPath = str | os.PathLike[str]


def expanded(path: StrPath) -> Path:
    """Unlike Path.expanduser, it leaves a name such as ~notes alone, as a shell does."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rowsift")


def default_store() -> Path:
    return Path(os.environ.get("ROWSIFT_STORE") or cache_folder() / "store")
