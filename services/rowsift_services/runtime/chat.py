"""Asks a hosted model for replies through OpenAI's chat API, in the form that its server takes.

Servers differ. Reasoning models refuse a temperature and `max_tokens`, older servers know no other limit, and some take
no schema. A client finds this out from the answers, and remembers it.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from requests import Response

from rowsift_services.runtime.endpoints import ANSWER_SECONDS, Endpoint, RequestFailure

_LIMIT = "max_completion_tokens"
_OLD_LIMIT = "max_tokens"
# The words with which a server's error may name a parameter, where those are more than its name.
_MENTIONS = {"response_format": "response_format|schema"}


class NotAChatAnswer(Exception):
    """The server reports success, but what it sends is not an answer of the chat API."""


@dataclass(frozen=True)
class ChatReply:
    """A hosted model's reply. The token counts are 0 if the server gives none."""

    text: str
    finish_reason: str | None
    prompt_tokens: int
    written_tokens: int
    # Whether the server shows that the model reasoned apart from the text.
    has_reasoned: bool
    # The options that were left out of the request, because the server refuses them.
    dropped_options: frozenset[str]


class ChatClient:
    """Sends chat requests to one endpoint. Several threads may share it."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._refused_parameters: set[str] = set()
        self._seems_to_ignore_limit = False

    def ask(
        self,
        messages: Sequence[Mapping[str, object]],
        max_tokens: int,
        options: Mapping[str, object],
        on_wait: Callable[[], None],
        seconds: float = ANSWER_SECONDS,
    ) -> ChatReply:
        """Return the reply to a conversation, leaving out any of `options` that the server refuses.

        `max_tokens` includes any reasoning. Any other failure raises `RequestFailure`, and the caller may try again.
        """
        refused = set(self._refused_parameters)
        while True:
            parameters = {name: value for name, value in options.items() if name not in refused}
            parameters[self._choose_limit_name(refused)] = max_tokens
            try:
                response = self.endpoint.send(
                    "chat/completions", {"messages": messages, **parameters}, on_wait, seconds
                )
            except RequestFailure as failure:
                blamed = _find_blamed_parameter(failure, parameters.keys() - refused)
                if blamed is None:
                    raise
                refused.add(blamed)
                continue
            # Only a success shows that the parameters were at fault, and not this one conversation.
            self._refused_parameters |= refused
            reply = _read_reply(response, frozenset(refused & options.keys()))
            self._seems_to_ignore_limit |= _shows_another_limit(reply, max_tokens)
            return reply

    def _choose_limit_name(self, refused: Collection[str]) -> str:
        needs_old_name = _LIMIT in refused or self._seems_to_ignore_limit
        return _OLD_LIMIT if needs_old_name and _OLD_LIMIT not in refused else _LIMIT


def _find_blamed_parameter(failure: RequestFailure, names: Collection[str]) -> str | None:
    """Return the one of some parameters that a server's error is about, if it is about any."""
    if failure.status == 429:
        return None
    if failure.transient:
        # Some servers report a schema that they cannot compile as a fault of their own.
        names = [name for name in names if name == "response_format"]
    if failure.param:
        # It may be a path, such as response_format.json_schema.
        name = str(failure.param).partition(".")[0]
        return name if name in names else None
    # An error may go on to quote the whole request, so the first mention counts.
    mentions = {name: re.search(_MENTIONS.get(name, name), failure.detail, re.IGNORECASE) for name in names}
    positions = {name: mention.start() for name, mention in mentions.items() if mention}
    return min(positions, key=positions.__getitem__, default=None)


def _read_reply(response: Response, dropped_options: frozenset[str]) -> ChatReply:
    try:
        answer = response.json()
        choice = answer["choices"][0]
        message = choice["message"]
        text = message.get("content") or ""
        usage = answer.get("usage") or {}
        prompt_tokens = int(usage.get("prompt_tokens") or 0)
        written_tokens = int(usage.get("completion_tokens") or 0)
        # Each provider shows reasoning in its own way. Some only count it in the total.
        signs_of_reasoning = (
            message.get("reasoning_content"),
            message.get("reasoning"),
            (usage.get("completion_tokens_details") or {}).get("reasoning_tokens"),
            int(usage.get("total_tokens") or 0) > prompt_tokens + written_tokens,
        )
    except (ValueError, LookupError, TypeError, AttributeError):
        raise NotAChatAnswer from None
    if not isinstance(text, str):
        raise NotAChatAnswer
    return ChatReply(
        text=text,
        finish_reason=choice.get("finish_reason"),
        prompt_tokens=prompt_tokens,
        written_tokens=written_tokens,
        has_reasoned=any(signs_of_reasoning),
        dropped_options=dropped_options,
    )


def _shows_another_limit(reply: ChatReply, max_tokens: int) -> bool:
    """Return whether a reply ran past its limit or was cut short of it, as when a server passes over the limit."""
    if reply.has_reasoned or not reply.written_tokens:
        return False
    was_cut_short = reply.finish_reason == "length" and reply.written_tokens < max_tokens
    return was_cut_short or reply.written_tokens > max_tokens
