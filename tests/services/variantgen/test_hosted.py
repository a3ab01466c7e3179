"""A hosted generator, against stand-ins for the kinds of server that people use."""

import threading
import time
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import pytest

from rowsift.errors import CancelledError, PreconditionError, UnavailableError
from rowsift_services.runtime import endpoints
from rowsift_services.variantgen import remote
from rowsift_services.variantgen.generation import GenerationRequest
from rowsift_services.variantgen.hosted import EndpointBackend
from rowsift_services.variants.prompts import Prompt
from tests import questions

REQUEST = GenerationRequest(Prompt("causal", "Context"), {"properties": {"reason": {}}}, 20, 0.7, 1)
ANSWER = '{"reason": "So </think> it is."}'


@pytest.fixture
def notices():
    return []


@pytest.fixture
def backend(hosted, notices, monkeypatch):
    """A back end that sends one request at a time."""
    monkeypatch.setenv("ROWSIFT_ENDPOINT_OWN_URL", hosted.url)
    monkeypatch.setenv("ROWSIFT_ENDPOINT_OWN_MODEL", "writer")
    monkeypatch.setattr(endpoints, "_rate_limiters", defaultdict(endpoints._RateLimiter))
    made = EndpointBackend(endpoints.Endpoint("own"), notices.append)
    made.concurrency = 1
    return made


@pytest.fixture
def waits(monkeypatch):
    """The pauses that are made, on a clock that moves only by them."""
    pauses = []
    monkeypatch.setattr(endpoints, "sleep_cancellably", lambda seconds, _: pauses.append(seconds))
    for module in (endpoints, remote):
        monkeypatch.setattr(module, "time", SimpleNamespace(time=time.time, monotonic=lambda: sum(pauses)))
    return pauses


def generate(backend, count=1):
    return backend.generate([REQUEST] * count, lambda _: None)


def reply(text, finish_reason, message=(), **usage):
    choice = {"message": {"content": text, **dict(message)}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": usage}


def limits(hosted):
    return [{name: value for name, value in body.items() if name.startswith("max_")} for body in hosted.seen]


def test_a_model_that_does_not_reason_gets_one_request_with_the_plain_limit(backend, hosted, notices):
    hosted.answer = lambda _: reply('{"reason": "And', "length", completion_tokens=20)
    assert [(completion.cut_off, completion.failure) for completion in generate(backend, 2)] == [(True, "")] * 2
    assert limits(hosted) == [{"max_completion_tokens": 20}] * 2
    assert (hosted.seen[0]["temperature"], hosted.seen[0]["seed"], notices) == (0.7, 1, [])


@pytest.mark.parametrize(
    "cut_reply",
    [
        reply("", "length"),
        reply('{"rea', "length", completion_tokens_details={"reasoning_tokens": 17}),
        reply('{"rea', "length", {"reasoning_content": "Let me see."}),
        reply('{"rea', "length", prompt_tokens=9, completion_tokens=3, total_tokens=29),
        reply("<think>Let me", "length"),
        reply('Let me see.</think>{"rea', "length"),
    ],
)
def test_a_model_that_reasons_is_given_room_and_keeps_it(backend, hosted, cut_reply):
    whole_reply = reply(f"<think>Let me see.</think>{ANSWER}", "stop")
    hosted.answer = lambda body: whole_reply if body["max_completion_tokens"] > 5000 else cut_reply
    assert [completion.text for completion in generate(backend, 2)] == [ANSWER] * 2
    assert [body["max_completion_tokens"] for body in hosted.seen] == [20, 2020, 8020, 8020]


@pytest.mark.parametrize("window", [4096, 10**6])
def test_reasoning_that_never_ends_is_a_failure_with_its_cost(backend, hosted, window):
    def answer(body):
        limit = body.get("max_completion_tokens") or body["max_tokens"]
        if limit > window:
            return 400, {"error": {"message": "'max_tokens' or 'max_completion_tokens' is too large"}}
        return reply(None, "length", completion_tokens=limit)

    hosted.answer = answer
    (completion,) = generate(backend)
    assert (completion.failure, completion.transient) == ("the model was still reasoning at its limit", False)
    assert completion.written_tokens == (2040 if window == 4096 else 35_080)

    hosted.answer, hosted.seen = lambda _: reply(ANSWER, "stop"), []
    assert generate(backend)[0].text == ANSWER
    assert limits(hosted) == [{"max_completion_tokens": 20}]


def test_a_server_that_refuses_unknown_fields_gets_those_it_knows(backend, hosted, notices):
    def answer(body):
        for name in ("max_completion_tokens", "seed"):
            if name in body:
                return 422, {"detail": [{"loc": ["body", name], "input": {"temperature": body["temperature"]}}]}
        return reply(ANSWER, "stop")

    hosted.answer = answer
    assert [completion.text for completion in generate(backend, 2)] == [ANSWER] * 2
    assert limits(hosted)[2:] == [{"max_tokens": 20}] * 2
    assert {"temperature", "response_format"} <= hosted.seen[-1].keys()
    assert notices == ["The endpoint does not take a seed, so a fresh run may write other variants."]


@pytest.mark.parametrize(("own_limit", "finish_reason"), [(500, "stop"), (16, "length")])
def test_a_server_that_passes_over_the_limit_gets_its_old_name(backend, hosted, own_limit, finish_reason):
    hosted.answer = lambda body: reply(ANSWER, finish_reason, completion_tokens=body.get("max_tokens", own_limit))
    generate(backend, 3)
    assert limits(hosted) == [{"max_completion_tokens": 20}, {"max_tokens": 20}, {"max_tokens": 20}]


def test_one_refused_prompt_does_not_cost_the_others_their_temperature(backend, hosted, notices):
    refusal = 400, {"error": {"message": "The prompt 'At what temperature' is not allowed."}}
    hosted.answer = lambda body: refusal if "At what" in str(body) else reply(ANSWER, "stop")
    requests = [replace(REQUEST, prompt=Prompt("causal", "At what temperature?")), REQUEST]
    refused, written = backend.generate(requests, lambda _: None)
    assert (refused.failure, written.text) == ("the generator's server answers 400", ANSWER)
    assert (hosted.seen[-1]["temperature"], notices) == (0.7, [])


def test_no_request_is_sent_before_the_time_that_the_server_asks_for(backend, hosted, waits):
    def answer(_):
        return (429, "Slow down.", ("Retry-After", "30")) if sum(waits) < 30 else reply(ANSWER, "stop")

    hosted.answer = answer
    assert [(completion.text, completion.retries) for completion in generate(backend, 2)] == [(ANSWER, 1), (ANSWER, 0)]
    assert (len(hosted.seen), sum(waits)) == (3, 30)


@pytest.mark.parametrize(
    ("refusal", "error", "message"),
    [
        ((429, "Tomorrow.", ("Retry-After", "86400")), UnavailableError, "a wait of 86,400 seconds"),
        ((429, {"error": {"code": "insufficient_quota"}}), PreconditionError, "used up its quota"),
        ((401, "No."), PreconditionError, "ROWSIFT_ENDPOINT_OWN_KEY"),
    ],
)
def test_what_waiting_cannot_mend_ends_the_job(backend, hosted, refusal, error, message):
    hosted.answer = lambda _: refusal
    with pytest.raises(error, match=message):
        generate(backend)


def test_a_cancelled_job_does_not_send_what_was_waiting(backend, hosted):
    def cancel_once_refused(done):
        if done:
            raise CancelledError("Cancelled.")

    hosted.answer = lambda _: (429, "Slow down.", ("Retry-After", "5"))
    threads_before = set(threading.enumerate())
    with pytest.raises(CancelledError):
        backend.generate([REQUEST] * 2, cancel_once_refused)
    for thread in set(threading.enumerate()) - threads_before:
        thread.join()
    assert len(hosted.seen) == 1


def test_requests_keep_to_the_endpoints_rate(backend, hosted, waits, monkeypatch):
    monkeypatch.setenv("ROWSIFT_ENDPOINT_OWN_RPM", "30")
    hosted.answer = lambda _: questions.chat(ANSWER)
    paced = EndpointBackend(endpoints.Endpoint("own"), lambda _: None)
    paced.concurrency = 1
    assert [completion.text for completion in generate(paced, 4)] == [ANSWER] * 4
    assert waits == [2, 2, 2]
