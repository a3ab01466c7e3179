"""When stored or cached work is used again, and when it must not be."""

import json
import shutil
from itertools import count

import safetensors.torch

from rowsift_services.runtime.store import manifests
from rowsift_services.runtime.store.store import Store
from rowsift_services.variantgen import backends
from tests import questions, support
from tests.services.variantgen.test_sidecar import REQUEST, well_behaved


def test_variants_are_stored_and_only_other_settings_write_them_again(client, sage, hosted):
    numbers, items = count(), questions.records(questions.originals(2))
    # As a loaded server does, it answers the same request and seed with other text.
    hosted.answer = lambda _: questions.chat(json.dumps(questions.TEXTS | {"reason": f"It was day {next(numbers)}."}))

    def reasons(**changes):
        settings = {"types": "causal", "verifier": sage.folder / "verifier", "backend": "hosted", "threshold": 0}
        built = client.augment(items, **settings | {"seed": 41} | changes)
        return {row["choices"][row["label"]] for row in built.records()}

    def days(first):
        return {f"It was day {first}.", f"It was day {first + 1}."}

    assert [reasons(), reasons(), reasons(temperature=0.3), reasons(seed=42), reasons()] == [
        *map(days, (0, 0, 2, 4, 0))
    ]
    assert hosted.seen[2]["temperature"] == 0.3
    assert all(0 < request["max_completion_tokens"] < 1000 for request in hosted.seen)


def test_new_weights_in_the_same_folder_are_served_under_a_new_name(
    client, server, instruction_model, hosted, tmp_path, monkeypatch
):
    monkeypatch.setenv("ROWSIFT_VLLM_URL", hosted.url)
    run = client._start_run()
    folder = support.save_adapter(tmp_path, instruction_model)
    cards = [{"id": "label", "root": run.read_model(instruction_model).id}]

    def answer(body):
        if "lora_name" in body:
            cards.append({"id": body["lora_name"], "parent": "label", "root": body["lora_path"]})
        return (200, {"data": cards}) if body["path"].endswith("/models") else well_behaved(body)

    def served():
        generator = manifests.load(Store(server._log.parent), client._start_run().read_model(folder).id)
        backends.open_vllm(generator, "float32", lambda _: None, lambda: None, may_lower_precision=False).generate(
            [REQUEST], lambda _: None
        )
        (card,) = (listed for listed in cards if listed["id"] == hosted.seen[-1]["model"])
        return safetensors.torch.load_file(f"{card['root']}/adapter_model.safetensors")

    hosted.answer, before = answer, safetensors.torch.load_file(folder / "adapter_model.safetensors")
    assert all(weight.equal(before[name]) for name, weight in served().items())
    after = {name: 2 * weight for name, weight in before.items()}
    safetensors.torch.save_file(after, folder / "adapter_model.safetensors")
    assert all(weight.equal(after[name]) for name, weight in served().items())
    assert len(cards) == 3


def test_another_tokenizer_in_the_same_folder_is_another_job(client, model, tmp_path):
    folder, rows = shutil.copytree(model, tmp_path / "model"), support.pairs(2)
    before = client.eval(rows, folder).records()
    support.tokenizer(chat=True).save_pretrained(folder)
    after = client.eval(rows, folder).records()
    assert before != after == client.eval(rows, folder, fresh=True).records()
