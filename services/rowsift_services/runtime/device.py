"""A process has one device lock and keeps one model warm."""

import gc
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

_lock = threading.RLock()
_warm: dict[Hashable, Any] = {}


@contextmanager
def turn(waiting: Callable[[], None]) -> Iterator[None]:
    """Holds the device. `waiting` is called until it is free, so that a queued job can notice a cancel."""
    while not _lock.acquire(timeout=0.5):
        waiting()
    try:
        yield
    finally:
        _lock.release()


def warm(key: Hashable, load: Callable[[], T]) -> T:
    with _lock:
        if key not in _warm:
            empty()
            _warm[key] = load()
        return _warm[key]


def empty() -> None:
    with _lock:
        _warm.clear()
        gc.collect()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
