"""Every command on a quantised model gives what it gives on a plain model with the same, rounded, weights."""

import json
import shutil

import pytest
import torch

from rowsift.errors import InputError
from rowsift_services.scoring import registry
from tests import quantized, questions, support
from tests.architectures import catalog

POOL, REFERENCES = support.pairs(24), support.pairs(3, seed=1)
NF4 = {"quantization": "nf4"}
_QUICK_METHODS = ("grad-sim", "fusion", "mates-probe")
# The methods that run a causal language model of the user's.
_METHODS = [
    name if name in _QUICK_METHODS else pytest.param(name, marks=pytest.mark.long)
    for name in registry.names()
    if (method := registry.load(name)).needs_model and not method.own_model and name not in ("classifier", "mates")
]


@pytest.fixture(scope="module")
def rounded(tmp_path_factory, model):
    return quantized.save_rounded(tmp_path_factory.mktemp("rounded") / "model", model)


@pytest.fixture(scope="module")
def saved_in_nf4(tmp_path_factory, model):
    return quantized.save_with_bitsandbytes(tmp_path_factory.mktemp("nf4") / "model", model)


def values(artifact, key="score"):
    return [record[key] for record in artifact.records()]


def about_quantization(artifact):
    return " ".join(notice for notice in artifact.notices if "nf4" in notice)


@pytest.mark.parametrize("method", _METHODS)
def test_scores(method, client, model, rounded):
    options = {"judge": {"prompt": "Is {text} good?"}, "mates-probe": {"learning_rate": 0.001}}.get(method, {})
    in_nf4 = client.score(POOL, REFERENCES, method=method, model=model, options=options, **NF4)
    expected = values(client.score(POOL, REFERENCES, method=method, model=rounded, options=options))
    assert values(in_nf4) == pytest.approx(expected, rel=1e-3, abs=1e-4 * max(map(abs, expected)))
    assert in_nf4.summary["quantization"] == "nf4"


def test_a_checkpoint_in_nf4_is_named_as_such(client, model, rounded, saved_in_nf4):
    result = client.eval(POOL, saved_in_nf4, mode="loss")
    expected = support.token_loss(support.load_plainly(rounded), POOL).item()
    assert result.summary["metrics"]["loss"] == pytest.approx(expected, rel=1e-5)
    assert result.summary["quantization"] == "nf4"
    assert "The model is quantised" in about_quantization(result)
    run = client._start_run()
    assert run.read_model(saved_in_nf4).summary["parameters"] == run.read_model(model).summary["parameters"]


def test_generation(client, model, rounded):
    questions = [{"question": row["prompt"], "answer": "7"} for row in POOL[:4]]
    in_nf4 = client.eval(questions, model, mode="generation", max_new_tokens=6, **NF4)
    assert in_nf4.records() == client.eval(questions, rounded, mode="generation", max_new_tokens=6).records()


def test_trace_and_its_index(client, model, rounded):
    def token_scores(traced):
        return [token["score"] or 0 for tokens in values(traced, "tokens") for token in tokens]

    plain_index = client.index(POOL, model)
    in_nf4 = client.trace(POOL, model, **REFERENCES[0], top=2, **NF4)
    expected = client.trace(POOL, rounded, **REFERENCES[0], top=2)
    assert values(in_nf4, "row") == values(expected, "row")
    assert token_scores(in_nf4) == pytest.approx(token_scores(expected), abs=1e-5)
    assert not in_nf4.spec["index"]
    with pytest.raises(InputError, match="differ in their quantization"):
        client.trace(POOL, model, **REFERENCES[0], index=plain_index, **NF4)


def test_an_adapter_keeps_what_it_was_trained_on(client, model, rounded, tmp_path):
    settings = {"batch_size": 8, "learning_rate": 0.01, "lora_rank": 2}
    trained = client.train(POOL, model, output=tmp_path / "adapter", **settings, **NF4)
    assert trained.summary["quantization"] == "nf4"
    matched = client.eval(POOL, tmp_path / "adapter", mode="loss", **NF4)
    plain_loss = support.token_loss(support.load_plainly(rounded, tmp_path / "adapter"), POOL).item()
    assert matched.summary["metrics"]["loss"] == pytest.approx(plain_loss, rel=1e-5)
    assert plain_loss < support.token_loss(support.load_plainly(rounded), POOL).item()
    assert not about_quantization(matched)
    for adapter in (trained, tmp_path / "adapter"):
        notice = about_quantization(client.eval(POOL, adapter, mode="loss"))
        assert "trained on a base in nf4, and here its base is not quantised" in notice


@pytest.mark.long
def test_training_gives_the_adapter_that_the_rounded_model_gets(client, model, rounded, saved_in_nf4):
    settings = {"batch_size": 8, "learning_rate": 0.01, "lora_rank": 2}
    expected = client.train(POOL, rounded, **settings).summary["last_loss"]
    assert client.train(POOL, model, **settings, **NF4).summary["last_loss"] == pytest.approx(expected, rel=1e-4)
    trained = client.train(POOL, saved_in_nf4, **settings)
    assert trained.summary["last_loss"] == pytest.approx(expected, rel=1e-4)
    assert client.eval(POOL, trained, mode="loss").summary["quantization"] == "nf4"


def test_an_adapter_of_plain_weights_on_quantised_ones_is_said(client, adapter):
    assert "does not record that it was trained on that" in about_quantization(client.eval(POOL, adapter, **NF4))


def test_an_adapter_from_unsloth_on_another_base_is_said(client, model, adapter, tmp_path):
    path = shutil.copytree(adapter, tmp_path / "adapter") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": "unsloth/tiny-bnb-4bit"}))
    assert "trained on a base in nf4" in about_quantization(client.eval(POOL, path.parent, base_model=model))


def test_full_tuning_is_refused_with_the_remedy(client, model, saved_in_nf4):
    with pytest.raises(InputError, match=r"saved in nf4\. Give the model that it was made from"):
        client.train(POOL, saved_in_nf4, tuning="full")
    with pytest.raises(InputError, match="Give one of the two"):
        client.train(POOL, model, tuning="full", **NF4)


def test_weights_that_will_be_dequantised_come_with_their_size(client, model, tmp_path):
    def pack(name, tensor):
        if "embed_tokens" not in name:
            return {}
        blocks = torch.zeros(5, 1000, 25, 16, dtype=torch.uint8)
        return {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": blocks[..., 0].clone()}

    saved = quantized.save_repacked(tmp_path / "saved", model, pack, quantization_config={"quant_method": "mxfp4"})
    imported = client._start_run().read_model(saved)
    assert imported.summary == {"parameters": 4_000_000, "saved_quantization": "mxfp4"}
    assert "takes 0.008 GB in bfloat16, or 0.016 GB in float32" in about_quantization(imported)


@pytest.mark.long
def test_a_classifier_runs_in_nf4(client, tmp_path):
    from transformers import AutoModelForSequenceClassification

    encoder = support.save_encoder(tmp_path / "plain", ["rating"])
    network = AutoModelForSequenceClassification.from_pretrained(encoder)
    quantized.round_weights(network.base_model)
    network.save_pretrained(shutil.copytree(encoder, tmp_path / "rounded"))
    expected = values(client.score(POOL, method="classifier", model=tmp_path / "rounded"))
    assert values(client.score(POOL, method="classifier", model=encoder, **NF4)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("architecture", ["qwen3-moe", "gpt-oss", "gemma3"])
def test_experts_and_wrappers_train_in_bfloat16(architecture, client, tmp_path):
    base = catalog.save(tmp_path, architecture, dtype="bfloat16")
    settings = {"precision": "bfloat16", **NF4}
    trained = client.train(POOL, base, batch_size=8, epochs=3, learning_rate=0.01, **settings)
    before, after = (
        client.eval(POOL, model, mode="loss", **settings).summary["metrics"]["loss"] for model in (base, trained)
    )
    assert after < before - 0.05


@pytest.mark.long
def test_variants_are_written_and_verified_in_nf4(client, sage):
    items = questions.records(questions.originals(4))
    variants = client.augment(items, model=sage.folder, types="causal", quota=1, threshold=0, **NF4)
    assert variants.spec["quantization"] == variants.spec["verifier"]["quantization"] == "nf4"
    assert "The adapter's base is in nf4 here" in about_quantization(variants)
    plain, in_nf4 = (client.verify(questions.variant_records(4), model=sage.folder, **flag) for flag in ({}, NF4))
    assert "The adapter's base is in nf4 here" in about_quantization(in_nf4)
    assert in_nf4.records() != plain.records()
