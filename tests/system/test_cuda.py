"""What only a GPU runs, against the processor's results. The other tests also use a GPU if there is one."""

import numpy as np
import pytest
import torch

import rowsift
from rowsift_services.fitting import devices
from rowsift_services.runtime import device
from rowsift_services.runtime.store.store import Store
from rowsift_services.scoring.score_job import ScoreHandler
from tests import quantized, support

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

POOL, REFERENCES = support.pairs(700), support.pairs(3, seed=1)
QUESTIONS = [
    {"context": row["prompt"], "choices": [row["completion"].strip(), "is late", "a parcel of it"], "label": 0}
    for row in POOL[:100]
]


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        running = rowsift.serve(listen="127.0.0.1:0", store=tmp_path_factory.mktemp("cpu"), token="cpu")
    with running, rowsift.connect(running.address, token="cpu", progress=False) as connected:
        yield connected


def scores(client, **settings):
    return client.score(POOL, REFERENCES, **settings).table()["score"].to_numpy()


def assert_near(found, expected, share=1e-3):
    np.testing.assert_allclose(found, expected, atol=share * np.abs(expected).max())


@pytest.mark.parametrize("method", ["rep-sim", "rds", "grad-dot", "grad-sim", "datainf", "ekfac", "fusion"])
@pytest.mark.parametrize("adapted", [False, True])
def test_scores_equal_the_processor_s(client, on_cpu, model, adapter, method, adapted):
    settings = {"method": method, "model": adapter if adapted else model, "precision": "float32"}
    assert_near(scores(client, **settings), scores(on_cpu, **settings))


def test_likelihoods_equal_the_processor_s(client, on_cpu, model):
    found, expected = (
        connection.eval(QUESTIONS, model, precision="float32").table() for connection in (client, on_cpu)
    )
    assert_near(found["log_probabilities"].to_pylist(), expected["log_probabilities"].to_pylist(), 1e-4)


def test_a_trace_through_an_index_finds_the_processor_s_rows(client, on_cpu, model):
    found, expected = (
        connection.trace(POOL, model, **REFERENCES[0], index=connection.index(POOL, model), top=5).table()
        for connection in (client, on_cpu)
    )
    assert_near(found["score"].to_numpy(), expected["score"].to_numpy())


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_training_gives_the_processor_s_model(client, on_cpu, model, tuning, workers):
    """A GPU packs its rows. Two exchange their gradients through NCCL, and in full tuning they share the weights."""
    if workers > torch.cuda.device_count():
        pytest.skip("there is only one GPU")

    def likelihoods(connection, **settings):
        tuned = connection.train(POOL[:32], model, tuning=tuning, precision="float32", fresh=True, **settings)
        return connection.eval(QUESTIONS, tuned, precision="float32").table()["log_probabilities"].to_pylist()

    assert_near(likelihoods(client, workers=workers), likelihoods(on_cpu))


@pytest.mark.parametrize("is_saved_in_nf4", [False, True])
def test_weights_in_nf4_give_the_scores_of_their_rounded_values(client, on_cpu, model, tmp_path, is_saved_in_nf4):
    settings = {"method": "grad-sim", "precision": "float32"}
    source = quantized.save_with_bitsandbytes(tmp_path / "nf4", model) if is_saved_in_nf4 else model
    found = scores(client, model=source, quantization="nf4", **settings)
    expected = scores(on_cpu, model=quantized.save_rounded(tmp_path / "rounded", model), **settings)
    # The two devices may round a weight that lies half-way between two codes differently.
    assert_near(found, expected, 1e-2)


def test_a_cap_changes_no_score(client, model):
    settings = {"method": "grad-sim", "model": model, "precision": "float32", "fresh": True}
    assert_near(scores(client, device_memory="3GB", **settings), scores(client, **settings))


def test_bfloat16_is_used_only_if_it_keeps_the_ranking(client, model):
    from scipy.stats import spearmanr

    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("the GPU has no bfloat16")
    chosen = client.score(POOL, REFERENCES, method="grad-sim", model=model)
    assert any(f"Scoring in {chosen.summary['precision']}" in notice for notice in chosen.notices)
    exact = scores(client, method="grad-sim", model=model, precision="float32")
    assert spearmanr(chosen.table()["score"].to_numpy(), exact).statistic > 0.98


def test_the_driver_gives_the_gpu_s_size_as_torch_does():
    found = devices.for_request(None, in_workers=False)
    assert found.is_gpu
    assert found.total_bytes == torch.cuda.mem_get_info()[1]


def test_a_job_goes_on_after_the_gpu_really_runs_out(client, server, tmp_path):
    """A row keeps about 50 MB for its backward pass, so a shard's 16 do not fit in 500."""
    wide = support.save_model(tmp_path, intermediate_size=16384)
    rows = [{"text": f"{number} " + "the parcel is late " * 20} for number in range(16)]
    whole = client.score(rows, REFERENCES, method="grad-dot", model=wide, precision="float32")
    device.unload_model()
    allowed = torch.cuda.memory_reserved() + 500e6
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        again = support.run_here(
            ScoreHandler(support.twin_job(Store(server._log.parent), client, whole, "short of memory"), 1)
        )
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert any("smaller batches" in notice for notice in again.notices)
    assert_near(support.stored_scores(again), whole.table()["score"].to_numpy())
