"""What every client of a server that speaks OpenAI's API needs."""

import time
from collections.abc import Callable
from urllib.parse import urlsplit

from rowsift._wire import is_local
from rowsift.errors import PreconditionError


class Address:
    def __init__(self, url: str, key: str | None, noun: str) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise PreconditionError(f"{noun} is not a URL. Set it like http://127.0.0.1:8000/v1.")
        self.url = url.rstrip("/") + ("" if parts.path.strip("/") else "/v1")
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        # A proxy has no way to this machine's loopback.
        self.takes_proxy = not is_local(f"{parts.hostname}:0")


def pause(seconds: float, waiting: Callable[[], None]) -> None:
    """In short steps, so that a cancelled job stops."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        waiting()
        time.sleep(min(left, 0.25))
