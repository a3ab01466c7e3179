"""What the back ends share that generate through a server that speaks OpenAI's API, with many requests at once.

A request that keeps failing costs only its own attempt at a variant, and does not end the job.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import NotRequired, TypedDict

from requests import JSONDecodeError, Response

from rowsift.errors import PreconditionError
from rowsift_services.runtime import endpoints, settings
from rowsift_services.runtime.endpoints import ApiServer, RequestFailure
from rowsift_services.variantgen.generation import Completion, GenerationRequest, OnProgress

_RETRIES = 3
_FIRST_DELAY_SECONDS = 1

NOT_THE_API = Completion(failure="the generator's server does not answer as OpenAI's API does", transient=True)


class ApiChoice(TypedDict):
    """The parts of a choice in an answer of the completions API that Rowsift reads."""

    text: str
    finish_reason: NotRequired[str | None]
    logprobs: object


class ApiAnswer(TypedDict):
    """The parts of a server's answer that Rowsift reads."""

    choices: list[ApiChoice]
    usage: NotRequired[dict[str, int | None] | None]


def call(server: ApiServer, path: str, body: Mapping[str, object] | None = None) -> Response:
    """Send one request to the generator's server. Raise `RequestFailure` unless it succeeds."""
    try:
        return server.request(path, body, settings.GENERATOR_SECONDS())
    except RequestFailure as failure:
        if failure.status in (401, 403):
            raise PreconditionError(
                "The generator's server refuses its key. Correct it where the services run."
            ) from None
        # A vLLM that has started again answers 404 for the adapter that it had.
        failure.transient |= failure.status == 404
        raise


def describe_failure(failure: RequestFailure) -> str:
    """Return a failure as a clause. There are few such clauses, so that attempts can be counted by them."""
    return f"the generator's server {failure}"


def make_completion(answer: ApiAnswer, text: str | None) -> Completion:
    """Return a completion with this text, and with the answer's token counts."""
    usage = answer.get("usage") or {}
    return Completion(
        text=str(text or ""),
        prompt_tokens=int(usage.get("prompt_tokens") or 0),
        written_tokens=int(usage.get("completion_tokens") or 0),
        cut_off=answer["choices"][0].get("finish_reason") == "length",
    )


class HttpBackend:
    """Sends requests in parallel and retries them. Subclasses say how one is sent, and how the server is restored."""

    concurrency = 8

    def __init__(self, notice: Callable[[str], None]) -> None:
        self._notice = notice
        self.failure_detail = ""

    def send(self, request: GenerationRequest) -> Completion:
        """Send one request, once."""
        raise NotImplementedError

    def recover(self, waiting: Callable[[], None]) -> None:
        """Make the server usable again before a retry, if there is anything to do."""

    def generate(self, requests: Sequence[GenerationRequest], on_progress: OnProgress) -> list[Completion]:
        """Send all requests, and then a few times more those that failed through the server's fault."""
        completions: dict[int, Completion] = {}
        pending = list(range(len(requests)))
        retry_numbers = count()

        def report(finished_of_pending: int = 0) -> None:
            on_progress((len(requests) - len(pending) + finished_of_pending) / len(requests))

        def send_pending() -> None:
            retries = next(retry_numbers)
            sent, asked_wait = self._send_all([requests[index] for index in pending], report)
            for index, completion in zip(pending, sent, strict=True):
                completions[index] = replace(completion, retries=retries)
            pending[:] = [index for index in pending if completions[index].transient]
            if pending:
                failure = RequestFailure("has not answered every request", transient=True)
                failure.retry_after = asked_wait
                raise failure

        def wait_and_recover(seconds: float) -> None:
            endpoints.sleep_cancellably(seconds, report)
            self.recover(report)

        try:
            endpoints.with_retries(
                send_pending, retries=_RETRIES, first_delay=_FIRST_DELAY_SECONDS, wait=wait_and_recover
            )
        except RequestFailure as failure:
            # The completions of the unanswered requests already say why.
            self.failure_detail = failure.detail or self.failure_detail
        return [completions[index] for index in range(len(requests))]

    def _send_all(
        self, requests: list[GenerationRequest], report: Callable[[int], None]
    ) -> tuple[list[Completion], float | None]:
        """Send each request once, and return the completions and how much longer the server has asked to be left.

        A failure becomes a completion with no text.
        """
        has_timed_out = threading.Event()
        retry_times: list[float] = []

        def try_sending(request: GenerationRequest) -> Completion:
            try:
                # After one time-out the rest wait for the retry, or a hung server would cost one for each of them.
                if has_timed_out.is_set():
                    raise RequestFailure(endpoints.TOO_SLOW, transient=True)
                return self.send(request)
            except RequestFailure as failure:
                if str(failure) == endpoints.TOO_SLOW:
                    has_timed_out.set()
                if failure.retry_after is not None:
                    retry_times.append(time.monotonic() + min(failure.retry_after, endpoints.LONGEST_DELAY_SECONDS))
                self.failure_detail = failure.detail or self.failure_detail
                return Completion(failure=describe_failure(failure), transient=failure.transient)
            except (JSONDecodeError, LookupError, TypeError, AttributeError):
                return NOT_THE_API

        completions = endpoints.map_in_threads(try_sending, requests, self.concurrency, report)
        return completions, max(0, max(retry_times) - time.monotonic()) if retry_times else None
