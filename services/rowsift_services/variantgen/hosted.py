"""The back end that generates with a hosted model, which may reason before it answers."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from rowsift_services.runtime import settings
from rowsift_services.runtime.chat import ChatClient, ChatReply, NotAChatAnswer
from rowsift_services.runtime.endpoints import Endpoint, RequestFailure
from rowsift_services.runtime.failures import Interrupted
from rowsift_services.variantgen.generation import Completion, GenerationRequest, OnProgress
from rowsift_services.variantgen.remote import NOT_THE_API, HttpBackend

# The tokens that a reply may spend on reasoning, from the first try to the last. They start at none, because providers
# count a request's limit against the rate limit, and a server refuses a limit that does not fit its window.
_REASONING_ROOMS = (0, 2_000, 8_000, 25_000)
_STILL_REASONING = "the model was still reasoning at its limit"
_NOTICES_BY_DROPPED_OPTION = {
    "response_format": "The endpoint does not take JSON schemas, so its output is not constrained.",
    "temperature": "The endpoint does not take this temperature, so it samples at its own.",
    "seed": "The endpoint does not take a seed, so a fresh run may write other variants.",
}


class EndpointBackend(HttpBackend):
    """Generates with the hosted model of an endpoint that the operator has named."""

    def __init__(self, endpoint: Endpoint, notice: Callable[[str], None]) -> None:
        super().__init__(notice)
        self._client = ChatClient(endpoint)
        # The most room that a finished reply has needed. Later requests start with it.
        self._reasoning_room = 0
        self._dropped_options: set[str] = set()
        self._has_stopped = threading.Event()

    def generate(self, requests: Sequence[GenerationRequest], on_progress: OnProgress) -> list[Completion]:
        """Return a completion for each request, and tell the user what the endpoint has turned down."""
        try:
            completions = super().generate(requests, on_progress)
        except BaseException:
            # Requests that are waiting out a rate limit would otherwise still be sent, and paid for.
            self._has_stopped.set()
            raise
        for option in sorted(self._dropped_options):
            self._notice(_NOTICES_BY_DROPPED_OPTION[option])
        return completions

    def send(self, request: GenerationRequest) -> Completion:
        """Ask for a reply, and again with more room for as long as reasoning uses its tokens up.

        A reply that never gets past its reasoning is a failure of the request, and not a faulty variant.
        """
        cut_replies: list[ChatReply] = []
        for room in [room for room in _REASONING_ROOMS if room >= self._reasoning_room]:
            try:
                reply = self._ask(request, room)
            except NotAChatAnswer:
                return NOT_THE_API
            except RequestFailure as failure:
                if failure.transient or not cut_replies:
                    raise
                # The server allows no more room.
                self.failure_detail = failure.detail
                break
            if not _was_cut_by_reasoning(reply):
                self._reasoning_room = max(self._reasoning_room, room)
                completion = Completion(text=_without_reasoning(reply.text), cut_off=reply.finish_reason == "length")
                return _with_cost(completion, [*cut_replies, reply])
            cut_replies.append(reply)
        return _with_cost(Completion(failure=_STILL_REASONING), cut_replies)

    def _ask(self, request: GenerationRequest, reasoning_room: int) -> ChatReply:
        schema = {"name": "variant", "schema": request.schema, "strict": True}
        options = {
            "temperature": request.temperature,
            "seed": request.seed,
            "response_format": {"type": "json_schema", "json_schema": schema},
        }
        messages = request.prompt.as_single_turn()
        max_tokens = request.max_tokens + reasoning_room
        reply = self._client.ask(messages, max_tokens, options, self._raise_if_stopped, settings.GENERATOR_SECONDS())
        self._dropped_options |= reply.dropped_options
        return reply

    def _raise_if_stopped(self) -> None:
        if self._has_stopped.is_set():
            raise Interrupted("The job has stopped.")


def _was_cut_by_reasoning(reply: ChatReply) -> bool:
    """Return whether a reply reached its limit with some or all of its tokens spent on reasoning."""
    answer = _without_reasoning(reply.text)
    has_reasoned = reply.has_reasoned or answer != reply.text or not answer.strip()
    return reply.finish_reason == "length" and has_reasoned


def _without_reasoning(text: str) -> str:
    """Return a reply without the reasoning before it, which some servers leave in the text."""
    if text.lstrip().startswith(("{", "```")):
        return text
    # The chat template may have written the opening tag.
    _, closing_tag, answer = text.partition("</think>")
    if closing_tag or text.lstrip().startswith("<think>"):
        return answer
    return text


def _with_cost(completion: Completion, replies: Sequence[ChatReply]) -> Completion:
    return replace(
        completion,
        prompt_tokens=sum(reply.prompt_tokens for reply in replies),
        written_tokens=sum(reply.written_tokens for reply in replies),
    )
