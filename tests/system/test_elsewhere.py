"""Models that other trainers made."""

import json
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch

from rowsift.errors import InputError, NotFoundError
from tests import support
from tests.hub import connected

ROWS = support.pairs(24)
# It knows nothing of Rowsift.
TRL_SCRIPT = """
import json, sys
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

base, folder, rows = sys.argv[1], sys.argv[2], Dataset.from_list(json.load(sys.stdin))
settings = SFTConfig(folder, max_steps=12, learning_rate=0.02, per_device_eval_batch_size=24, use_cpu=True, bf16=False)
adapter = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
trainer = SFTTrainer(base, settings, train_dataset=rows, eval_dataset=rows, peft_config=adapter)
trainer.train()
print(trainer.evaluate()["eval_loss"])
"""


def loss(client, model, rows=ROWS, **settings):
    return client.eval(rows, model, mode="loss", **settings).summary["metrics"]["loss"]


def plain_loss(base, adapter=None):
    return pytest.approx(support.token_loss(support.load_plainly(base, adapter), ROWS).item(), rel=1e-5)


def edited(source, folder, name, **changes):
    shutil.copytree(source, folder)
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    return folder


def test_an_adapter_from_a_plain_trl_script(client, model, tmp_path, caplog):
    command = [sys.executable, "-c", TRL_SCRIPT, model, tmp_path]
    done = subprocess.run(command, input=json.dumps(ROWS), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    theirs, adapter = float(done.stdout.splitlines()[-1]), tmp_path / "checkpoint-12"
    assert loss(client, adapter) == pytest.approx(theirs, rel=1e-5)
    assert theirs < loss(client, model) - 0.1
    assert "does not say which prompt format" in caplog.text

    network = support.load_plainly(model, adapter)
    trained = [parameter.requires_grad_() for name, parameter in network.named_parameters() if "lora_" in name]
    gradients = [torch.autograd.grad(support.pair_loss(network, row), trained) for row in ROWS]
    flat = torch.stack([torch.cat([part.flatten() for part in gradient]) for gradient in gradients])
    cosines = torch.cosine_similarity(flat, flat[5:6])
    scores = client.score(ROWS, ROWS[5:6], method="grad-sim", model=adapter).records()
    assert [record["score"] for record in scores] == pytest.approx(cosines.tolist(), abs=1e-4)
    traced = client.trace(ROWS, adapter, **ROWS[5], top=3).records()
    assert [record["row"] for record in traced] == cosines.argsort(descending=True)[:3].tolist()

    client._start_run().read_model(adapter, with_training=True)
    assert "optimizer.pt does not say which weights" in caplog.text
    with pytest.raises(InputError, match=r"one of its checkpoints, such as .*checkpoint-12"):
        loss(client, tmp_path)


def test_a_base_that_is_gone_or_unreadable_is_replaced(client, cli, model, adapter, tmp_path):
    small = edited(model, tmp_path / "4bit", "config.json", quantization_config={"quant_method": "gptq"})
    for number, (base, cause) in enumerate({"/gone/base": "neither a folder", str(small): "is quantised"}.items()):
        # Unsloth adds keys of its own.
        changes = {"base_model_name_or_path": base, "auto_mapping": {"unsloth_fixed": True}}
        moved = edited(adapter, tmp_path / str(number), "adapter_config.json", **changes)
        with pytest.raises(InputError, match=f"{cause}.*`base_model`"):
            loss(client, moved)
    rows = support.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    done = cli("eval", f"loss:{rows}", "--model", moved, "--base-model", model, "--json")
    assert json.loads(done.stdout)["metrics"]["loss"] == plain_loss(model, adapter)
    with pytest.raises(InputError, match=r"does not fit its base model.*`base_model`"):
        loss(client, moved, base_model=support.save_model(tmp_path / "wide", hidden_size=64))


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama-untied", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama-tied", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama-tied", {}),
        ("neox", {"trainable_token_indices": [900, 901]}),
    ],
)
def test_an_adapter_with_added_tokens(client, tmp_path, architecture, settings):
    from peft import LoraConfig, get_peft_model

    base, tokenizer = support.save_model(tmp_path / "base", architecture), support.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>", "additional_special_tokens": ["<new>"]})
    network = support.load_plainly(base, dtype="float32")
    network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    network = get_peft_model(network, LoraConfig(target_modules="all-linear", **settings)).eval()
    with torch.no_grad():
        for value in (parameter for parameter in network.parameters() if parameter.requires_grad):
            value += 0.1 * torch.randn_like(value)
    network.save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    texts = ["The <new> box", "A box <new>"]
    ids = torch.tensor([[*tokenizer(text)["input_ids"], 0] for text in texts[:1]])
    marks = client.eval([{"text": text} for text in texts], tmp_path / "adapter").records()
    assert marks[0]["loss"] == pytest.approx(network(input_ids=ids, labels=ids).loss.item(), rel=1e-5)


def test_an_adapter_whose_tokenizer_is_another_models_is_refused(client, adapter, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "adapter")
    support.tokenizer().save_pretrained(folder)
    saved = json.loads((folder / "tokenizer.json").read_text())
    words = saved["model"]["vocab"]
    words["a"], words["b"] = words["b"], words["a"]
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    with pytest.raises(InputError, match="2 tokens have other ids"):
        loss(client, folder)


def test_sharded_and_pickled_weights(client, model, adapter, tmp_path):
    sharded = tmp_path / "sharded"
    support.load_plainly(model, dtype="float32").save_pretrained(sharded, max_shard_size="40KB")
    support.tokenizer().save_pretrained(sharded)
    assert loss(client, sharded) == plain_loss(model)

    old, old_adapter = shutil.copytree(sharded, tmp_path / "old"), shutil.copytree(adapter, tmp_path / "adapter")
    (old / "model.safetensors.index.json").unlink()
    for file in [*old.glob("*.safetensors"), old_adapter / "adapter_model.safetensors"]:
        name = file.with_suffix(".bin").name
        torch.save(safetensors.torch.load_file(file), file.with_name(f"pytorch_{name}" if file.parent == old else name))
        file.unlink()
    assert loss(client, old_adapter, base_model=old) == plain_loss(model, adapter)

    last = max(sharded.glob("*.safetensors"))
    last.unlink()
    with pytest.raises(InputError, match=f"lacks 1 of its .* shards, such as {last.name}"):
        loss(client, sharded)


def test_a_gated_model_that_is_cached_runs_under_the_same_job(model, tmp_path):
    files = {path.name: path.read_bytes() for path in model.iterdir()}
    repos = {"team/tiny": files, "team/other": files, "gated": ["team/other"]}
    with connected(tmp_path, repos) as client:
        first, jobs = client.eval(ROWS, "team/tiny", mode="loss"), {job["id"] for job in client.jobs()}
        repos["gated"].append("team/tiny")
        assert client.eval(ROWS, "team/tiny", mode="loss").id == first.id
        assert {job["id"] for job in client.jobs()} == jobs
        assert loss(client, "team/tiny", fresh=True) == plain_loss(model)
        with pytest.raises(NotFoundError, match="gated model also needs HF_TOKEN"):
            loss(client, "team/other")
