"""Talks to servers that speak OpenAI's API: requests, retries, rate limits and the endpoints that an operator names."""

import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests

from rowsift._shared.wire import is_local
from rowsift.errors import InputError, PreconditionError, UnavailableError
from rowsift_services.runtime.settings import Setting
from rowsift_services.runtime.store.store import digest_of

Item = TypeVar("Item")
Result = TypeVar("Result")

# The reasons of a `RequestFailure` that has no answer.
TOO_SLOW = "is too slow"
UNREACHABLE = "cannot be reached"

# A model may reason at length before it answers.
ANSWER_SECONDS = 600
# The longest wait that a server may ask for.
LONGEST_DELAY_SECONDS = 120

_RETRIES = 4
_FIRST_DELAY_SECONDS = 0.5
_CONNECT_SECONDS = 10
# How often a wait looks whether its job has been cancelled.
_POLL_SECONDS = 0.25


class RequestFailure(Exception):
    """A request got no usable answer. The message continues a sentence about the server, as in "answers 503"."""

    def __init__(self, reason: str, *, transient: bool, response: requests.Response | None = None) -> None:
        super().__init__(reason)
        # Whether the same request may succeed later.
        self.transient = transient
        self.status: int | None = None
        # The start of the server's own words, and the fields of the API's error object.
        self.detail = ""
        self.code: str | None = None
        self.param: str | None = None
        # How many seconds the server asks its callers to wait.
        self.retry_after: float | None = None
        if response is not None:
            self.status = response.status_code
            self.detail = response.text[:300]
            self.retry_after = _retry_after(response)
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                error = response.json()["error"]
                self.code = error.get("code")
                self.param = error.get("param")


class RequestRefused(Exception):
    """An endpoint will not take a request, however often it is sent. The message lacks its full stop."""

    def __init__(self, message: str, failure: RequestFailure) -> None:
        super().__init__(message)
        self.code = failure.code


class ApiServer:
    """The address and the key of one server. `noun` is what messages call the address."""

    def __init__(self, url: str, key: str | None, noun: str) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise PreconditionError(f"{noun} is not a URL. Set it like http://127.0.0.1:8000/v1.")
        self.url = url.rstrip("/")
        if not parts.path.strip("/"):
            self.url += "/v1"
        key = (key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise PreconditionError(f"The key that goes with {noun} is not plain text. Set it again, without quotes.")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        # A proxy has no way to this machine's loopback.
        self._may_use_proxy = not is_local(f"{parts.hostname}:0")

    def request(self, path: str, body: Mapping[str, object] | None, seconds: float) -> requests.Response:
        """Send one request, a GET if it has no body. Raise `RequestFailure` unless the server reports success."""
        try:
            response = self._send(path, body, seconds)
        except requests.ReadTimeout:
            raise RequestFailure(TOO_SLOW, transient=True) from None
        except requests.RequestException:
            raise RequestFailure(UNREACHABLE, transient=True) from None
        status = response.status_code
        if status >= 300:
            is_transient = status in (408, 409, 429) or status >= 500
            raise RequestFailure(f"answers {status}", transient=is_transient, response=response)
        return response

    def _send(self, path: str, body: Mapping[str, object] | None, seconds: float) -> requests.Response:
        with requests.Session() as session:
            session.trust_env = self._may_use_proxy
            return session.request(
                "GET" if body is None else "POST",
                f"{self.url}/{path}",
                json=body,
                headers=self._headers,
                timeout=(_CONNECT_SECONDS, seconds),
                allow_redirects=False,
            )


def with_retries(
    attempt: Callable[[], Result], *, retries: int, first_delay: float, wait: Callable[[float], None]
) -> Result:
    """Return `attempt()`, calling it again after each transient `RequestFailure`, at most `retries` times.

    Between calls, `wait` is given the delay that the server asked for, or else one that doubles each time.
    """
    for retry in range(retries):
        try:
            return attempt()
        except RequestFailure as failure:
            if not failure.transient:
                raise
            delay = first_delay * 2**retry if failure.retry_after is None else failure.retry_after
        wait(delay)
    return attempt()


def map_in_threads(
    function: Callable[[Item], Result], items: Sequence[Item], threads: int, on_wait: Callable[[int], None]
) -> list[Result]:
    """Return `function(item)` for each item, and meanwhile tell `on_wait` how many are done.

    If either of them raises, no more calls are started.
    """
    pool = ThreadPoolExecutor(threads)
    try:
        futures = [pool.submit(function, item) for item in items]
        while True:
            done, not_done = wait(futures, _POLL_SECONDS, FIRST_EXCEPTION)
            if not not_done:
                return [future.result() for future in futures]
            for future in done:
                future.result()
            on_wait(len(done))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def sleep_cancellably(seconds: float, on_wait: Callable[[], None]) -> None:
    """Sleep in short steps, and call `on_wait` before each so that it can raise for a cancelled job."""
    end = time.monotonic() + seconds
    while (seconds_left := end - time.monotonic()) > 0:
        on_wait()
        time.sleep(min(seconds_left, _POLL_SECONDS))


def configured_names() -> list[str]:
    """Return the names of the endpoints that the operator has set up."""
    matches = [re.fullmatch(r"ROWSIFT_ENDPOINT_(\w+)_URL", variable) for variable in os.environ]
    return sorted(match[1].lower() for match in matches if match)


def check_name(name: str) -> None:
    """Refuse a URL in place of an endpoint's name. Only the operator decides where rows and keys are sent."""
    if not re.fullmatch(r"\w+", name, re.ASCII):
        raise InputError(
            "endpoint is a name, and not an address. Set ROWSIFT_ENDPOINT_<NAME>_URL where the services run, and give "
            "that name."
        )


class _RateLimiter:
    """Spaces the requests that all of this process's jobs send to one endpoint."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next_request_time = 0.0

    def acquire(self, gap_seconds: float, on_wait: Callable[[], None]) -> None:
        """Wait until a request may be sent, and hold the next one back for `gap_seconds`."""
        while True:
            with self._lock:
                now = time.monotonic()
                seconds_left = self._next_request_time - now
                if seconds_left <= 0:
                    self._next_request_time = now + gap_seconds
                    return
            sleep_cancellably(seconds_left, on_wait)

    def hold_back(self, seconds: float) -> None:
        """Let no request through for some seconds."""
        with self._lock:
            self._next_request_time = max(self._next_request_time, time.monotonic() + seconds)


_rate_limiters: dict[str, _RateLimiter] = defaultdict(_RateLimiter)


class Endpoint:
    """A hosted model that the operator has named, in the variables ROWSIFT_ENDPOINT_<NAME>_URL, _MODEL and _KEY."""

    def __init__(self, name: str) -> None:
        check_name(name)
        self.noun = f"The endpoint {name!r}"
        self.prefix = f"ROWSIFT_ENDPOINT_{name.upper()}"
        url = os.environ.get(f"{self.prefix}_URL")
        if not url:
            raise PreconditionError(
                f"There is no endpoint {name!r}. Set {self.prefix}_URL and _MODEL where the services run."
            )
        self._address = ApiServer(url, os.environ.get(f"{self.prefix}_KEY"), f"{self.prefix}_URL")
        self.model = os.environ.get(f"{self.prefix}_MODEL", "")
        # A server's default model changes, and stored results would then be mixed with new ones.
        if not self.model:
            raise PreconditionError(f"{self.noun} has no model. Set {self.prefix}_MODEL where the services run.")
        # Two servers may give one name to different weights.
        self.identity = f"{self.model} {digest_of(self._address.url.encode())[:16]}"
        requests_per_minute = Setting(f"{self.prefix}_RPM", 0)
        self._gap_seconds = 60 / requests_per_minute() if os.environ.get(requests_per_minute.name) else 0
        self._rate_limiter = _rate_limiters[self.prefix]

    def send(
        self, path: str, body: Mapping[str, object], on_wait: Callable[[], None], seconds: float = ANSWER_SECONDS
    ) -> requests.Response:
        """Send one request, once the rate limit allows it. A wait that the server asks for holds back every job."""
        self._rate_limiter.acquire(self._gap_seconds, on_wait)
        try:
            return self._address.request(path, {"model": self.model, **body}, seconds)
        except RequestFailure as failure:
            self._raise_if_no_request_can_succeed(failure)
            if failure.transient and failure.retry_after:
                self._rate_limiter.hold_back(failure.retry_after)
            raise

    def retry(self, attempt: Callable[[], Result]) -> Result:
        """Return `attempt()`, which calls `send`. After a transient failure, hold back every job and try again."""
        try:
            return with_retries(
                attempt, retries=_RETRIES, first_delay=_FIRST_DELAY_SECONDS, wait=self._rate_limiter.hold_back
            )
        except RequestFailure as failure:
            if not failure.transient:
                message = f"{self.noun} {failure}: {failure.detail!r}. Check {self.prefix}_URL and {self.prefix}_MODEL"
                raise RequestRefused(message, failure) from None
            remedy = f"with a lower {self.prefix}_RPM" if failure.status == 429 else "when it is well"
            raise UnavailableError(
                f"{self.noun} still {failure} after {_RETRIES + 1} tries. Run the command again {remedy}; finished "
                "work is kept."
            ) from None

    def post(self, path: str, body: Mapping[str, object], on_wait: Callable[[], None]) -> Any:
        """Send a request with retries, and return the answer's JSON, or None if it is not JSON."""
        response = self.retry(lambda: self.send(path, body, on_wait))
        try:
            return response.json()
        except ValueError:
            return None

    def _raise_if_no_request_can_succeed(self, failure: RequestFailure) -> None:
        if failure.status in (401, 403):
            raise PreconditionError(f"{self.noun} refuses its key. Correct {self.prefix}_KEY where the services run.")
        if failure.code == "insufficient_quota":
            raise PreconditionError(f"{self.noun} has used up its quota. Add to it, and run the command again.")
        if failure.transient and (failure.retry_after or 0) > LONGEST_DELAY_SECONDS:
            raise UnavailableError(
                f"{self.noun} {failure}, and asks for a wait of {failure.retry_after:,.0f} seconds. Run the command "
                "again after that; finished work is kept."
            )


def _retry_after(response: requests.Response) -> float | None:
    """Return the seconds that the Retry-After header asks for. It holds a number or a date."""
    header = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", header):
        return float(header)
    try:
        return parsedate_to_datetime(header).timestamp() - time.time()
    except ValueError:
        return None
