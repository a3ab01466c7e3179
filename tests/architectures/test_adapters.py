"""Adapters of multimodal models through the real server: notices, and Adam's moments under either set of names."""

import shutil

import pytest
import torch

from rowsift._shared.wire import MOMENTS_FILE
from rowsift.errors import InputError
from rowsift_services.runtime.store import manifests, models
from rowsift_services.runtime.store.store import Store
from rowsift_services.training import optimizer_state
from tests import support
from tests.architectures import catalog
from tests.architectures.test_wrappers import rename_weights, save_foreign_adapter

ROWS = support.pairs(4)


def test_the_user_is_told_that_an_adapters_vision_weights_are_left_out(client, saved, tmp_path):
    save_foreign_adapter(tmp_path, catalog.load_plainly("gemma3", saved("gemma3")))
    run = client._start_run()
    run.read_model(tmp_path)
    assert "weights for images or sound" in " ".join(run.notices)


def test_less_reads_moments_under_the_text_models_names_and_the_wrappers(client, saved, tmp_path):
    trained = client.train(ROWS, saved("gemma3"), output=tmp_path / "now")
    assert "load its base as Gemma3ForConditionalGeneration" in " ".join(trained.notices)
    # Rowsift 0.1.0 trained Gemma 3 inside its wrapper.
    older = shutil.copytree(tmp_path / "now", tmp_path / "older")
    rename_weights(older / MOMENTS_FILE, r"model\.layers", "model.language_model.layers")
    (older / "rowsift.json").unlink()
    scores = [client.score(ROWS, ROWS[:1], method="less", model=model) for model in (trained, older)]
    assert scores[0].id != scores[1].id
    assert scores[0].records() == scores[1].records()


def test_a_resumed_run_on_a_wrapper_is_the_whole_run(client, saved):
    run = client._start_run()
    inputs = {"data": run.read_dataset(ROWS, "data"), "model": run.read_model(saved("mistral3"))}
    whole = run.train("Training", {}, **inputs)
    _, resumed = run.train_by_epoch("Training", {}, **inputs)
    assert resumed.id != whole.id
    assert resumed._files == whole._files


@pytest.mark.parametrize(
    ("architecture", "always", "in_training"),
    [
        ("llama", [], []),
        ("lfm2", [], []),
        ("gemma3", ["wrapper"], ["wrapper"]),
        ("phi3-longrope", ["longrope"], ["longrope"]),
        ("olmoe", [], ["lora-targets"]),
    ],
)
def test_only_jobs_on_unusual_models_have_more_versions(client, server, saved, architecture, always, in_training):
    model = manifests.load(Store(server._log.parent), client._start_run().read_model(saved(architecture)).id)
    assert list(models.architecture_versions(model)) == always
    assert list(models.architecture_versions(model, for_training=True)) == in_training


def test_a_run_does_not_resume_without_a_weight_that_it_trained():
    weight = torch.nn.Parameter(torch.zeros(1))
    state = {"weight/kept": torch.ones(1), "weight/experts": torch.ones(1), "step/experts": torch.tensor(1.0)}
    with pytest.raises(InputError, match="trained experts, which this one does not"):
        optimizer_state.load_state(torch.optim.AdamW([weight]), {"kept": weight}, state)
