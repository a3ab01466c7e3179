"""A vLLM that misbehaves. tests/system/test_vllm.py has the real one."""

import json
import re
import time

import grpc
import pytest

import rowsift
from rowsift.errors import PreconditionError
from rowsift.v1 import variantgen_pb2, variantgen_pb2_grpc
from rowsift_services.runtime import endpoints
from rowsift_services.variantgen import vllm
from rowsift_services.variantgen.generation import GenerationRequest
from rowsift_services.variants.prompts import Prompt
from tests import questions, support

REQUEST = GenerationRequest(Prompt("causal", "Context"), {"properties": {"reason": {}}}, 20, 0.7, 1)


def well_behaved(body):
    if body["path"].endswith("/models"):
        return 200, {"data": [{"id": "label", "root": "team/base", "max_model_len": 100}]}
    text = body.get("structured_outputs", {}).get("choice", ["{}"])[0]
    return 200, {"choices": [{"text": text, "logprobs": body.get("model")}]}


def ready_backend(server, tmp_path):
    wanted = vllm.RequiredModel(("team/base",), "model-digest", tmp_path)
    made = vllm.VllmBackend(
        endpoints.ApiServer(server.url, None, "vLLM"), wanted, support.tokenizer(chat=True), lambda _: None
    )
    made.make_ready(lambda: None)
    return made


def test_the_constraint_is_the_layout_that_a_generator_is_trained_on():
    texts = {"reason": 'He said "好".\n', "a.b": "\\"}
    allows = re.compile(vllm.schema_as_regex({"properties": texts})).fullmatch
    assert allows(json.dumps(texts, ensure_ascii=False))
    assert allows(json.dumps(texts))
    assert not allows(json.dumps(texts, separators=(",", ":")))
    assert not allows(json.dumps({"reason": "", "a-b": ""}))


def test_an_adapter_of_another_base_is_a_failed_precondition(sage, hosted, tmp_path, monkeypatch):
    hosted.answer = well_behaved
    monkeypatch.setenv("ROWSIFT_VLLM_URL", hosted.url)
    with rowsift.serve(listen="127.0.0.1:0", store=tmp_path) as server, rowsift.connect(server.address) as client:
        with pytest.raises(PreconditionError, match="vLLM serves team/base"):
            client.augment(questions.records(questions.originals()), model=sage.folder)
        roles = {artifact["summary"].get("kind", artifact["kind"]): artifact["id"] for artifact in client.artifacts()}
        base = next(
            artifact["id"]
            for artifact in client.artifacts()
            if artifact["kind"] == "model" and "base" not in artifact["summary"]
        )
        spec = {"benchmark": roles["question"], "generator": base, "verifier": {"model": base}}
        with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as refused:
            variantgen_pb2_grpc.VariantGenServiceStub(channel).Augment(variantgen_pb2.AugmentRequest(spec=spec))
    assert refused.value.code() == grpc.StatusCode.FAILED_PRECONDITION


def test_sage_train_learns_of_another_base_before_it_trains(instruction_model, hosted, tmp_path, monkeypatch):
    hosted.answer = well_behaved
    monkeypatch.setenv("ROWSIFT_VLLM_URL", hosted.url)
    with rowsift.connect(store=tmp_path, progress=False) as client:
        with pytest.raises(PreconditionError, match=r"vLLM serves team/base.*vllm\.model"):
            client.sage_train(questions.variant_records(), model=instruction_model, options=questions.OPTIONS)
        assert "train-variant-model" not in {job["kind"] for job in client.jobs()}


@pytest.mark.parametrize(
    ("choice", "message"),
    [({"text": "Sure", "logprobs": 1}, "ignores structured outputs"), ({"text": "ready", "logprobs": 1}, "no effect")],
)
def test_a_server_that_would_be_wrong_in_silence_is_refused(hosted, tmp_path, choice, message):
    hosted.answer = lambda body: (200, {"choices": [choice]}) if "prompt" in body else well_behaved(body)
    with pytest.raises(PreconditionError, match=message):
        ready_backend(hosted, tmp_path)


def test_a_restarted_sidecar_gets_the_adapter_again(hosted, tmp_path):
    loaded = set()

    def answer(body):
        loaded.add(body.get("lora_name"))
        return well_behaved(body) if body.get("model") in {*loaded, "label"} else (404, "no such model")

    hosted.answer = answer
    ready = ready_backend(hosted, tmp_path)
    loaded.clear()
    (reply,) = ready.generate([REQUEST], lambda _: None)
    assert (reply.text, reply.retries, hosted.seen[-1]["model"]) == ("{}", 1, "model-digest")


def test_a_slow_server_costs_a_bounded_number_of_time_outs(hosted, tmp_path, monkeypatch):
    monkeypatch.setenv("ROWSIFT_GENERATOR_SECONDS", "1")
    monkeypatch.setattr(endpoints, "sleep_cancellably", lambda *_: None)
    hosted.answer = lambda body: ("seed" in body and time.sleep(1.5)) or well_behaved(body)
    slow = ready_backend(hosted, tmp_path)
    slow.concurrency = 1
    replies = slow.generate([REQUEST] * 10, lambda _: None)
    assert {(reply.failure, reply.retries) for reply in replies} == {("the generator's server is too slow", 3)}
    assert sum("seed" in request for request in hosted.seen) == 4


def test_a_busy_sidecar_is_left_alone_for_as_long_as_it_asks(hosted, tmp_path, monkeypatch):
    waits = []
    monkeypatch.setattr(endpoints, "sleep_cancellably", lambda seconds, _: waits.append(seconds))
    refusals = [(503, "busy", ("Retry-After", "30"))]
    hosted.answer = lambda body: refusals.pop() if refusals and "seed" in body else well_behaved(body)
    (reply,) = ready_backend(hosted, tmp_path).generate([REQUEST], lambda _: None)
    assert (reply.text, waits) == ("{}", [pytest.approx(30, abs=10)])
