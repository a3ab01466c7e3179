"""DataInf, EK-FAC, LESS and TracIn through the services, against `tests.formulas`."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.torch

from rowsift.errors import InputError
from rowsift_services.scoring.methods.less import LESS
from tests import formulas, support

POOL = [*support.pairs(30), {"prompt": "the parcel " * 40, "completion": " is late" * 20}]
REFERENCES = support.pairs(5, seed=1)
EXACT = {"aggregate": "matrix", "precision": "float64"}


def matrix(scores):
    return np.array([record["scores"] for record in scores.records()])


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def both(network, pattern):
    return [formulas.gradients(network, rows, pattern) for rows in (POOL, REFERENCES)]


@pytest.mark.parametrize("damping", [None, 1e-5])
def test_datainf_is_the_mean_of_the_rows_inverses(client, model, adapter, damping):
    found = client.score(
        POOL, REFERENCES, method="datainf", model=adapter, options={"damping": damping}, block=2, **EXACT
    )
    assert_close(matrix(found), formulas.datainf(*both(support.load_plainly(model, adapter), "lora_"), damping))


@pytest.mark.parametrize(
    ("architecture", "parameters", "damping"),
    [("llama-tied", "lora", None), ("llama-tied", "lora", 1e-3), ("gpt2", r"h\.1\.(attn\.c_proj|ln_1)", None)],
)
def test_ekfac_inverts_the_explicit_fisher(client, tmp_path, architecture, parameters, damping):
    base = support.save_model(tmp_path / "base", architecture)
    adapter = support.save_adapter(tmp_path / "adapter", base) if parameters == "lora" else None
    network, settings = support.load_plainly(base, adapter), {"parameters": parameters, "options": {"damping": damping}}
    found = client.score(POOL, REFERENCES, method="ekfac", model=adapter or base, block=3, **settings, **EXACT)
    assert_close(matrix(found), formulas.ekfac(network, POOL, *both(network, parameters), damping))


@pytest.mark.parametrize("method", ["datainf", "ekfac"])
def test_influence_covers_experts(client, tmp_path, method):
    base = support.save_model(tmp_path, "mixtral", intermediate_size=4)
    pattern = r"1\.(mlp\.experts\.down_proj|self_attn\.v_proj)"
    settings = {"parameters": pattern, "aggregate": "matrix", "precision": "float32"}
    found = client.score(POOL, REFERENCES, method=method, model=base, **settings)
    network = support.load_plainly(base, dtype="float32")
    gradients = both(network, pattern)
    wanted = formulas.datainf(*gradients) if method == "datainf" else formulas.ekfac(network, POOL, *gradients)
    np.testing.assert_allclose(matrix(found), wanted, rtol=0, atol=1e-4 * np.abs(wanted).max())


@pytest.mark.parametrize("method", ["datainf", "ekfac"])
def test_every_kind_of_parameter_gives_the_same_scores_in_any_batches(client, model, method):
    alone, batched = (
        matrix(
            client.score(POOL[-6:], REFERENCES[:2], method=method, model=model, batch_tokens=size, fresh=True, **EXACT)
        )
        for size in (1, 4096)
    )
    assert_close(batched, alone)


@pytest.fixture(scope="module")
def run(client, model, tmp_path_factory):
    """The folders of a run's two checkpoints, with the mean learning rate of each epoch."""
    folder = tmp_path_factory.mktemp("run")
    settings = {"epochs": 2, "learning_rate": 0.01, "lora_rank": 2, "lora_dropout": 0.1}
    client.train(POOL, model, output=folder, each_epoch=True, **settings)
    assert client.train(POOL, model, **settings)._files == client.train(POOL, model, each_epoch=True, **settings)._files
    rates = np.reshape(pq.read_table(folder / "optimizer/steps.parquet")["learning_rate"], (2, -1)).mean(1)
    return [folder / "epoch-1", folder], rates


def test_tracin_weighs_each_checkpoints_own_gradients_by_its_rate(client, model, run):
    folders, rates = run
    each = [
        formulas.flat(pool) @ formulas.flat(wanted).T
        for pool, wanted in (both(support.load_plainly(model, folder), "lora_") for folder in folders)
    ]
    settings = {"method": "tracin", "model": folders[1], "checkpoints": folders[:1], **EXACT}
    assert np.abs(each[0] - each[1]).max() > 0.1 * np.abs(each[0]).max()
    assert_close(matrix(client.score(POOL, REFERENCES, block=3, **settings)), np.tensordot(rates, each, 1))
    assert_close(matrix(client.score(POOL, REFERENCES, options={"rates": [3, 1]}, **settings)), 3 * each[0] + each[1])


def test_checkpoints_that_cannot_be_weighed_are_refused(client, adapter, run):
    for settings, message in (
        ({"checkpoints": [adapter]}, "its learning rate is unknown"),
        ({"checkpoints": run[0]}, "given twice"),
        ({"checkpoints": run[0][:1], "options": {"rates": [1]}}, "each of 2 checkpoints"),
    ):
        with pytest.raises(InputError, match=message):
            client.score(POOL, REFERENCES, method="tracin", model=run[0][1], **settings)


@pytest.mark.parametrize("projection", [0, 512])
def test_less_is_the_weighted_cosine_of_adams_steps(client, model, run, projection):
    folders, rates = run

    def features(parts):
        if not projection:
            return formulas.flat(parts)
        places = {
            name: LESS(projection=projection).draw_projection(name, rows.shape[1]) for name, rows in parts.items()
        }
        return sum(rows * places[name][1] @ np.eye(projection)[places[name][0]] for name, rows in parts.items())

    pairs, pooled = [], []
    for folder in folders:
        pool, wanted = both(support.load_plainly(model, folder), "lora_")
        steps = formulas.adam_steps(pool, safetensors.torch.load_file(folder / "optimizer/moments.safetensors"))
        pairs.append(formulas.cosines(features(steps), features(wanted)))
        pooled.append(formulas.cosines(features(steps), features(wanted).sum(0, keepdims=True))[:, 0])
        # A projection moves a cosine by about one over the root of its dimensions.
        assert np.std(pairs[-1] - formulas.cosines(formulas.flat(steps), formulas.flat(wanted))) < 2 / 512**0.5
    settings = {
        "method": "less",
        "model": folders[1],
        "checkpoints": folders[:1],
        "options": {"projection": projection},
    }
    assert_close(matrix(client.score(POOL, REFERENCES, **settings, **EXACT)), np.average(pairs, 0, rates))
    found = client.score(POOL, REFERENCES, **settings, **EXACT | {"aggregate": "pooled"})
    assert_close([record["score"] for record in found.records()], np.average(pooled, 0, rates))


def test_less_warms_up_a_model_that_has_no_optimiser_state(client, model):
    options = {"warmup_epochs": 2, "warmup_rows": "50%"}
    scores = client.score(POOL, REFERENCES, method="less", model=model, options=options)
    first, last = map(client.artifact, [*scores.spec["checkpoints"], scores.spec["model"]])
    assert [(checkpoint.summary["rows"], checkpoint.summary["steps"]) for checkpoint in (first, last)] == [
        (15, 2),
        (15, 4),
    ]
    assert (scores.spec["parameters"], scores.summary["skipped"]) == ("lora", 0)
    assert sum(scores.summary["checkpoint_weights"]) == pytest.approx(1)
    with pytest.raises(InputError, match="no moments that fit"):
        client.score(POOL, REFERENCES, method="less", model=last, parameters="all")


def test_curate_scores_a_folder_as_score_does(client, run):
    settings = {"method": "less", "model": run[0][1]}
    summary = client.curate(POOL, REFERENCES, keep=3, train=False, **settings)
    assert summary["settings"]["scoring"]["model"] == client.score(POOL, REFERENCES, **settings).spec["model"]
