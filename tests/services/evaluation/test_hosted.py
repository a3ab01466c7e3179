"""A model behind a chat endpoint on loopback, and saved answers.

OpenAI's library is generated from the API's published specification, so its types check both sides of the mock.
"""

import re
import time
from datetime import timedelta

import pytest
from openai.types import ErrorObject
from openai.types.chat import ChatCompletion
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming as Request
from pydantic import TypeAdapter

from rowsift.errors import InputError, PreconditionError, UnavailableError
from rowsift_services.runtime.endpoints import Endpoint
from tests import support

MODEL = "endpoint:hosted"


def items(name, count):
    return [
        {"id": f"q{n}", "question": f"{name} {n}?", "choices": ["red", "green", "blue"], "label": 1}
        for n in range(count)
    ]


def number(body):
    return int(re.search(r"(\d+)\?", body["messages"][-1]["content"])[1])


def said(content, finish="stop", **more):
    choice = {"index": 0, "finish_reason": finish, "message": {"role": "assistant", "content": content, **more}}
    reply = {"id": "1", "object": "chat.completion", "created": 0, "model": "writer", "choices": [choice]}
    ChatCompletion.model_validate(reply)
    return 200, reply


def refused(status, code=None, param=None):
    error = {"message": "No.", "type": "invalid_request_error", "code": code, "param": param}
    assert set(error) <= set(ErrorObject.model_fields)
    return status, {"error": ErrorObject.model_validate(error).model_dump()}


def test_no_answer_is_counted_apart_from_a_wrong_one(client, hosted):
    replies = [
        (said("Answer: B"), "B"),
        (said("A seems right, but it is not.\n\n**Answer:** (B)"), "B"),
        (said("<think>The answer is A. No.</think>\ngreen"), "B"),
        (said("B", reasoning_content="The answer is A"), "B"),
        (said("The answer is C."), "C"),
        (said(""), None),
        (said(None, refusal="I cannot"), None),
        (said(None, "content_filter"), None),
        (said("<think>The answer is B, unless", "length"), None),
        (said("A good start is to", "length"), None),
        (refused(400, "context_length_exceeded"), None),
    ]
    hosted.answer = lambda body: replies[number(body)][0]
    result = client.eval(items("Kinds", len(replies)), MODEL, system="Be brief")
    assert [item["answer"] for item in result.records()] == [answer for _, answer in replies]
    summary = result.summary
    assert [summary[key] for key in ("right", "wrong", "unparsed", "cut_off")] == [4, 1, 6, 3]
    assert (summary["metrics"]["acc"], summary["metrics"]["acc_answered"]) == pytest.approx((4 / 11, 4 / 5))

    body = min(hosted.seen, key=number)
    assert (body.pop("path"), body.pop("key")) == ("/v1/chat/completions", "Bearer hosted-key")
    assert set(body) <= set(Request.__annotations__)
    checked = TypeAdapter(Request)
    assert list(checked.validate_python(body)["messages"]) == body["messages"]
    assert body["messages"][0] == {"role": "system", "content": "Be brief"}
    assert body["messages"][1]["content"].startswith("Question: Kinds 0?\nA. red\nB. green\nC. blue\n\nEnd your reply")


def test_a_limit_on_the_rate_is_waited_out_and_replies_are_kept(client, hosted):
    times = []

    def answer(body):
        times.append(time.monotonic())
        return (*refused(429), ("Retry-After", "1")) if len(times) == 1 else (503, {}) if len(times) == 2 else said("B")

    hosted.answer, benchmark = answer, items("Limited", 5)
    assert client.eval(benchmark, MODEL, limit=1).summary["right"] == 1
    assert times[1] - times[0] >= 1
    assert (client.eval(benchmark, MODEL).summary["right"], len(times)) == (5, 3 + 4)
    client.eval(benchmark, MODEL, fresh=True)
    assert len(times) == 3 + 4 + 5


def test_a_failure_stops_the_run_and_is_never_a_wrong_answer(client, hosted):
    benchmark = items("Failing", 3)
    for reply, kind, message in [
        ((*refused(429), ("Retry-After", "0")), UnavailableError, "still answers 429.*ROWSIFT_ENDPOINT_HOSTED_RPM"),
        (refused(429, "insufficient_quota"), PreconditionError, "used up its quota"),
        (refused(401), PreconditionError, "refuses its key"),
        (refused(404, "model_not_found"), PreconditionError, "answers 404"),
        ((200, {"text": "B"}), PreconditionError, "does not answer as OpenAI's chat API does"),
    ]:
        hosted.answer = lambda body, reply=reply: reply if number(body) == 2 else said("B")
        with pytest.raises(kind, match=message):
            client.eval(benchmark, MODEL)
    hosted.answer = lambda _: said("B")
    assert client.eval(benchmark, MODEL).summary["right"] == 3


def test_a_model_that_takes_no_temperature_is_asked_without(client, hosted):
    hosted.answer = lambda body: (
        refused(400, "unsupported_value", "temperature") if "temperature" in body else said("B")
    )
    result = client.eval(items("Warm", 3), MODEL)
    assert (result.summary["right"], "its answers are samples" in result.notices[0]) == (3, True)


def test_a_server_that_knows_only_max_tokens_is_given_that(client, hosted):
    refusal = {"detail": [{"type": "extra_forbidden", "loc": ["body", "max_completion_tokens"]}]}
    hosted.answer = lambda body: (422, refusal) if "max_completion_tokens" in body else said("B")
    result = client.eval(items("Old", 3), MODEL, max_new_tokens=50)
    assert (result.summary["right"], result.notices) == (3, [])
    assert [(body["max_tokens"], body["temperature"]) for body in hosted.seen if "max_tokens" in body] == [(50, 0)] * 3


def test_requests_keep_to_the_rate_that_is_set(hosted, monkeypatch):
    for name, value in {"URL": hosted.url, "MODEL": "m", "RPM": "600"}.items():
        monkeypatch.setenv(f"ROWSIFT_ENDPOINT_SLOW_{name}", value)
    hosted.answer, started = lambda _: said("B"), time.monotonic()
    for _ in range(4):
        Endpoint("slow").post("chat/completions", {}, lambda: None)
    assert time.monotonic() - started >= 0.3


def test_a_key_and_an_address_are_checked(hosted, monkeypatch):
    for name, value in {"URL": hosted.url, "MODEL": "m", "KEY": "secret\r"}.items():
        monkeypatch.setenv(f"ROWSIFT_ENDPOINT_OWN_{name}", value)
    hosted.answer, first = lambda _: said("B"), Endpoint("own")
    first.post("chat/completions", {}, lambda: None)
    assert hosted.seen[-1]["key"] == "Bearer secret"
    monkeypatch.setenv("ROWSIFT_ENDPOINT_OWN_URL", f"{hosted.url}/other")
    assert Endpoint("own").identity != first.identity
    monkeypatch.setenv("ROWSIFT_ENDPOINT_OWN_KEY", "\u201csecret\u201d")
    with pytest.raises(PreconditionError, match="not plain text"):
        Endpoint("own")


def test_free_answers_and_variants(client, hosted):
    hosted.answer = lambda body: [said("2 and 2. The answer is 4."), said("First, 4", "length")][number(body)]
    results = client.eval([{"question": f"Free {n}?", "answer": "4"} for n in range(2)], MODEL).records()
    assert [(item["acc"], item["unparsed"]) for item in results] == [(1, False), (0, True)]
    hosted.answer, originals = lambda _: said("Answer: B"), items("Robust", 2)
    variants = [
        {"context": f"Again {n}?", "choices": ["x", "y"], "label": n, "original_id": f"q{n}", "type": "restatement"}
        for n in range(2)
    ]
    metrics = client.eval(originals, MODEL, variants=variants).summary["metrics"]
    assert (metrics["oa"], metrics["ara"]) == (1, 0.5)


def test_every_model_of_a_table_is_asked_in_one_way(client, hosted, model, tmp_path):
    hosted.answer, originals = lambda body: said(["B", "I cannot say"]["Other" in str(body)]), items("Mixed", 2)
    variants = [
        {"context": f"Other {n}?", "choices": ["x", "y"], "label": n, "original_id": f"q{n}", "type": "restatement"}
        for n in range(2)
    ]
    result = client.eval(originals, [model, MODEL], variants=variants, max_new_tokens=2, report=tmp_path / "page.html")
    assert result.summary["modes"] == ["generation"]
    assert "(no answer)" in (tmp_path / "page.html").read_text()
    with pytest.raises(InputError, match="is hosted"):
        client.eval(originals, [model, MODEL], variants=variants, mode="letter")


def test_what_an_endpoint_cannot_do_is_refused(client):
    with pytest.raises(InputError, match="need a model's weights"):
        client.eval(items("a", 2), MODEL, mode="likelihood")
    with pytest.raises(InputError, match="only `eval` can use"):
        client.train(support.pairs(2), MODEL)
    with pytest.raises(InputError, match="a name, and not an address"):
        client.eval(items("a", 2), "endpoint:http://127.0.0.1:1/v1")


def test_pruning_clears_old_replies(tmp_path):
    from rowsift_services.artifacts import pruning
    from rowsift_services.runtime.store.store import Store

    store = Store(tmp_path)
    store.create("replies/1", b"{}")
    for days in (1, 0):
        pruning.prune(store, timedelta(days=days), dry_run=False)
        assert store.exists("replies/1") == bool(days)


def test_saved_answers_are_joined_by_id_row_or_order(client, cli, tmp_path):
    benchmark, texts = items("Saved", 4), ["B", "blue", "", "Answer: B"]
    for predictions in (
        [{"prediction": text} for text in texts],
        [{"id": f"q{n}", "Prediction": texts[n]} for n in (3, 1, 0)],
        [{"row": n, "prediction": texts[n], "question": f"Saved {n}?"} for n in (1, 0, 3)],
    ):
        result = client.eval(benchmark, predictions=predictions, output=tmp_path / "marks.csv")
        assert [item["answer"] for item in result.records()] == ["B", "C", None, "B"]
    support.write_jsonl(tmp_path / "items.jsonl", benchmark)
    done = cli("eval", "items.jsonl", "--predictions", "marks.csv", "--column", "prediction=output")
    assert "2 right, 1 wrong, 1 with no answer" in done.stdout


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        ([{"prediction": "B"}], "1 predictions for 2 items"),
        ([{"id": "q7", "prediction": "B"}], "'q7', which no test item has"),
        ([{"row": 0, "prediction": "B"}] * 2, "'0', and so has"),
        (
            [{"id": f"q{n}", "question": f"Saved {1 - n}?", "prediction": "B"} for n in (1, 0)],
            "answers another question",
        ),
        ([{"answer": "B"}] * 2, "columns={'prediction': 'output'}"),
    ],
)
def test_saved_answers_that_do_not_line_up_are_refused(client, predictions, message):
    with pytest.raises(InputError, match=message):
        client.eval(items("Saved", 2), predictions=predictions)
