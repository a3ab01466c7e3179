import json

import pyarrow.parquet as pq
import pytest
import safetensors.torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from rowsift.errors import InputError
from tests import support

ROWS = support.pairs(8)


def mean_loss(network):
    return support.token_loss(network, ROWS).item()


def test_an_adapter_loads_with_plain_peft_and_only_on_its_own_base(client, tmp_path_factory, tmp_path):
    model = support.save_model(tmp_path_factory.mktemp("base"))
    trained = client.train([*ROWS, {"text": ""}], model, output=tmp_path, epochs=20, learning_rate=0.01)
    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    assert trained.summary["first_loss"] == pytest.approx(mean_loss(support.load_plainly(model)), rel=1e-5)
    assert mean_loss(loaded) == pytest.approx(trained.summary["last_loss"], rel=0.01)
    assert mean_loss(loaded) < 0.8 * trained.summary["first_loss"]
    assert (trained.summary["rows"], trained.summary["skipped"]) == (8, 1)
    assert trained.summary["tokens"] == sum(len(support.pair_tokens(row)[0]) for row in ROWS)

    moments = safetensors.torch.load_file(tmp_path / "optimizer/moments.safetensors")
    shapes = {name: value.shape for name, value in loaded.named_parameters() if "lora_" in name}
    for kind in ("exp_avg/", "exp_avg_sq/"):
        assert {
            name.removeprefix(kind): moment.shape for name, moment in moments.items() if name.startswith(kind)
        } == shapes
    assert pq.read_table(tmp_path / "optimizer/steps.parquet")["step"].to_pylist() == list(range(1, 21))

    by_id, by_folder = (
        client.score(ROWS, ROWS[:1], method="grad-sim", model=source) for source in (trained.id, tmp_path)
    )
    assert by_id.records() == by_folder.records()
    support.save_model(model, seed=1)
    with pytest.raises(InputError, match="has changed since the adapter was trained"):
        client.score(ROWS, ROWS[:1], model=tmp_path)


def test_full_pretraining_loads_with_plain_transformers_and_replaces_an_earlier_output(client, model, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "rowsift.json").write_text(json.dumps({"files": ["adapter_config.json"]}))
    settings = {"tuning": "full", "objective": "pretrain", "schedule": "wsd", "learning_rate": 0.01, "epochs": 10}
    trained = client.train(ROWS, model, output=tmp_path, max_length=32, **settings)
    assert not (tmp_path / "adapter_config.json").exists()
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert trained.summary["target_tokens"] > 0.9 * trained.summary["tokens"]
    assert mean_loss(support.load_plainly(tmp_path)) < 0.8 * mean_loss(support.load_plainly(model))
    assert AutoTokenizer.from_pretrained(tmp_path)("The box").input_ids == support.tokenizer()("The box").input_ids


def test_a_model_that_rowsift_did_not_write_is_never_overwritten(client, model, adapter):
    with pytest.raises(InputError, match="which Rowsift did not write"):
        client.train(ROWS, model, output=adapter)
    with pytest.raises(InputError, match="Write somewhere else"):
        client.train(ROWS, model, output=model)


def test_an_error_in_the_training_process_reaches_the_user(client, model, tmp_path):
    with pytest.raises(InputError, match=r"No row can be trained on.*row 0 of the data.*`max_length`"):
        client.train([{"prompt": "late " * 9, "completion": " x"}], model, max_length=4, output=tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epochs": 0}, "epochs cannot be 0"),
        ({"learning_rate": 0}, "learning_rate cannot be 0"),
        ({"tuning": "qlora"}, "tuning cannot be 'qlora'. Give lora or full"),
        ({"lr": 1}, "no setting 'lr'"),
        ({"epochs": "two"}, "epochs cannot be 'two'"),
    ],
)
def test_bad_settings_are_named(client, model, settings, message):
    with pytest.raises(InputError, match=message):
        client.train(ROWS, model, **settings)


@pytest.mark.long
def test_two_processes_tune_a_bfloat16_model_in_full_and_save_it_in_float32(client, tmp_path):
    base = support.save_model(tmp_path / "base", "mixtral")
    support.network("mixtral").bfloat16().save_pretrained(base)
    settings = {"tuning": "full", "precision": "bfloat16", "learning_rate": 0.003, "epochs": 8}
    two = client.train(ROWS, base, output=tmp_path / "two", workers=2, **settings)
    alone = client.train(ROWS, base, output=tmp_path / "one", fresh=True, **settings)
    assert two.summary["last_loss"] == pytest.approx(alone.summary["last_loss"], rel=0.03)
    assert mean_loss(support.load_plainly(tmp_path / "two", dtype="float32")) < two.summary["last_loss"] * 1.03
    assert (tmp_path / "two/config.json").read_text() == (tmp_path / "one/config.json").read_text()
    weights = safetensors.torch.load_file(tmp_path / "two/model.safetensors")
    assert weights.keys() == safetensors.torch.load_file(base / "model.safetensors").keys()
    assert all(weight.ne(weight.bfloat16()).any() for weight in weights.values())
