"""The job that evaluates a model behind OpenAI's chat API."""

import threading
from collections.abc import Callable
from functools import cached_property
from typing import TypedDict

from rowsift.errors import PreconditionError
from rowsift.results import EvaluationSummary
from rowsift_services.data import transcripts
from rowsift_services.data.layouts.questions import CUE
from rowsift_services.data.rows import Conversation, Question, Unusable
from rowsift_services.data.tables import DatasetRow
from rowsift_services.data.turns import Turn, with_system
from rowsift_services.evaluation.base_job import BaseEvaluateHandler
from rowsift_services.evaluation.items import ItemResult
from rowsift_services.runtime.chat import ChatClient, NotAChatAnswer
from rowsift_services.runtime.endpoints import Endpoint, RequestRefused, map_in_threads
from rowsift_services.runtime.failures import Interrupted
from rowsift_services.runtime.store.store import canonical_json, digest_of

# Reasoning counts against it too.
_DEFAULT_NEW_TOKENS = 4096
_CONCURRENT_REQUESTS = 8
_LETTER_INSTRUCTION = 'End your reply with a line of the form "Answer: X", where X is the letter of the right choice.'
_FREE_ANSWER_INSTRUCTION = 'End your reply with "The answer is", followed by the answer alone.'
_UNFINISHED_REASONS = ("length", "content_filter", "error")
# These are about one item. Any other refusal would meet them all.
_ITEM_REFUSALS = ("context_length_exceeded", "content_filter", "content_policy_violation", "invalid_prompt")


class _StoredReply(TypedDict):
    """An endpoint's reply to one item, as the store keeps it."""

    text: str
    cut_off: bool
    # Notices, each of which continues a sentence about the endpoint.
    remarks: list[str]


class AskEndpointHandler(BaseEvaluateHandler):
    """Answers the items with a hosted model, and stores each reply so that it is paid for only once."""

    def answer(self, entries: list[DatasetRow]) -> list[ItemResult]:
        """Send the usable items to the endpoint, several at a time."""
        results: list[ItemResult] = [{"skipped": entry.skipped} for entry in entries]
        conversations: dict[int, list[Turn]] = {}
        for index, entry in enumerate(entries):
            if entry.row is None:
                continue
            try:
                mode, row, shots = self.prompt_builder.build(entry.row, entry.group)
                assert isinstance(row, Question | Conversation)
                conversations[index] = self._make_messages(row)
                results[index].update({"mode": mode, "shots": shots})
            except Unusable as error:
                results[index]["skipped"] = str(error)

        replies = self._ask_all(list(conversations.values()))
        for index, reply in zip(conversations, replies, strict=True):
            results[index].update({"output": reply["text"], "cut_off": reply["cut_off"]})
        for remark in {remark for reply in replies for remark in reply["remarks"]}:
            self.job.add_notice(f"{self._client.endpoint.noun} {remark}.")
        return results

    def complete_summary(self, summary: EvaluationSummary) -> None:
        summary["endpoint_model"] = self._client.endpoint.model

    @cached_property
    def _client(self) -> ChatClient:
        endpoint = Endpoint(self.spec.endpoint or "")
        self.check_versions(endpoint.noun, outside=endpoint.identity)
        return ChatClient(endpoint)

    def _make_messages(self, row: Question | Conversation) -> list[Turn]:
        if isinstance(row, Question):
            turns = [_question_turn(row, has_grader=bool(self.spec.grader))]
        else:
            turns = _context_turns(row)
        return with_system(turns, self.spec.encoding.system)

    def _ask_all(self, conversations: list[list[Turn]]) -> list[_StoredReply]:
        """Return the stored reply to each conversation, and ask the endpoint for those that have none."""
        client = self._client
        salt = self.job.request()["salt"]
        max_tokens = self.spec.max_new_tokens or _DEFAULT_NEW_TOKENS
        stopped = threading.Event()

        def raise_if_stopped() -> None:
            if stopped.is_set():
                raise Interrupted("The job has stopped.")

        def get_reply(messages: list[Turn]) -> _StoredReply:
            body = {"messages": messages, "max_completion_tokens": max_tokens}
            # Replies cost money, so they outlive the job: another limit or grader asks only for what is new.
            key = f"replies/{digest_of(canonical_json([client.endpoint.identity, body, salt]))}"
            if not self.store.exists(key):
                self.store.create(key, canonical_json(_ask(client, messages, max_tokens, raise_if_stopped)))
            return self.store.read_json(key)

        def report(done: int) -> None:
            self.report_progress(done / len(conversations))
            self.stop_if_draining()

        try:
            return map_in_threads(get_reply, conversations, _CONCURRENT_REQUESTS, report)
        finally:
            stopped.set()


def _ask(client: ChatClient, messages: list[Turn], max_tokens: int, on_wait: Callable[[], None]) -> _StoredReply:
    """Return the greedy reply, or a sample if the model allows no other. It is empty if this item alone is refused."""
    endpoint = client.endpoint
    try:
        reply = endpoint.retry(lambda: client.ask(messages, max_tokens, {"temperature": 0}, on_wait))
    except RequestRefused as refusal:
        return _reply_for_refusal(refusal)
    except NotAChatAnswer:
        raise PreconditionError(
            f"{endpoint.noun} does not answer as OpenAI's chat API does. Check {endpoint.prefix}_URL."
        ) from None
    remarks = ["does not take temperature 0, so its answers are samples"] if reply.dropped_options else []
    return {"text": reply.text, "cut_off": reply.finish_reason in _UNFINISHED_REASONS, "remarks": remarks}


def _question_turn(row: Question, *, has_grader: bool) -> Turn:
    """Return a question as a user's turn, with an instruction on the form of the answer in place of its cue."""
    parts = [row.prompt.removesuffix(CUE).removesuffix("\nA:")]
    if row.choices:
        parts.append(_LETTER_INSTRUCTION)
    elif not has_grader:
        parts.append(_FREE_ANSWER_INSTRUCTION)
    return {"role": "user", "content": "\n\n".join(filter(None, parts))}


def _context_turns(row: Conversation) -> list[Turn]:
    """Return the turns before a conversation's last reply."""
    if row.tools or any(turn["role"] == "tool" or "tool_calls" in turn for turn in row.messages):
        raise Unusable("it uses tools, which are not sent to an endpoint")
    if row.passage or len(row.messages) < 2:
        raise Unusable("it is a text to continue, and a chat endpoint only replies")
    # The endpoint applies its own chat template, so one that the prompt already holds is taken off.
    transcript = transcripts.parse(row.messages[0]["content"]) if len(row.messages) == 2 else None
    context = transcript.messages() if transcript else row.messages[:-1]
    return [{"role": turn["role"], "content": turn["content"]} for turn in context]


def _reply_for_refusal(refusal: RequestRefused) -> _StoredReply:
    """Return an empty reply if only this item is refused. Any other refusal ends the job."""
    # vLLM has no code for it.
    if "maximum context length" in str(refusal):
        cause = "too long with --max-new-tokens"
    elif refusal.code in _ITEM_REFUSALS:
        cause = refusal.code
    else:
        raise PreconditionError(f"{refusal}.") from None
    return {"text": "", "cut_off": False, "remarks": [f"refused some items ({cause}): they have no answer"]}
