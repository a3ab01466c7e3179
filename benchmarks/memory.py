"""Measures the most memory that a process and its descendants have held. It needs Linux."""

import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

_POLL_SECONDS = 0.1


class LargestPeak:
    """Within a `with` statement, follows the largest peak of any one descendant of this process."""

    def __init__(self) -> None:
        self.bytes = 0
        self._is_done = threading.Event()
        self._thread = threading.Thread(target=self._follow)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_done.set()
        self._thread.join()

    def _follow(self) -> None:
        while not self._is_done.wait(_POLL_SECONDS):
            for folder in _proc_folders(os.getpid())[1:]:
                with suppress(OSError):
                    self.bytes = max(self.bytes, _own_peak(folder))


def reset_peaks(root_pid: int) -> None:
    """Make the kernel forget the peaks so far."""
    for folder in _proc_folders(root_pid):
        (folder / "clear_refs").write_text("5")


def peak_bytes(root_pid: int) -> int:
    """Return the sum of each process's own peak."""
    return sum(map(_own_peak, _proc_folders(root_pid)))


def _own_peak(folder: Path) -> int:
    lines = (folder / "status").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def _proc_folders(root_pid: int) -> list[Path]:
    descendants = psutil.Process(root_pid).children(recursive=True)
    pids = [root_pid, *(process.pid for process in descendants)]
    return [Path(f"/proc/{pid}") for pid in pids]
