"""The most memory that a process and those below it have held. It needs Linux."""

from collections.abc import Iterator
from pathlib import Path

import psutil


def count_anew(root: int) -> None:
    for folder in _folders(root):
        (folder / "clear_refs").write_text("5")


def peak_bytes(root: int) -> int:
    """The sum of each process's own peak."""
    lines = (line for folder in _folders(root) for line in (folder / "status").read_text().splitlines())
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def _folders(root: int) -> Iterator[Path]:
    return (Path(f"/proc/{pid}") for pid in (root, *(one.pid for one in psutil.Process(root).children(recursive=True))))
