"""Records that are as large as the model: how they are stored, read, divided, and kept on the device."""

import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import torch

from rowsift.errors import InputError
from rowsift_services.plugins import Pass
from rowsift_services.runtime import device
from rowsift_services.runtime.store.store import Store
from rowsift_services.runtime.workers import worker
from rowsift_services.scoring import array_files, score_job
from rowsift_services.scoring.methods.datainf import DataInf
from rowsift_services.scoring.methods.gradient import GradSim
from rowsift_services.scoring.passes import ShardOutput, reduce_pass
from rowsift_services.scoring.score_job import ScoreHandler
from tests import support

POOL = support.pairs(40)
REFERENCES = support.pairs(5, seed=1)
ARRAYS = {
    "flags": np.array([True, False, True]),
    "count": np.array(7),
    "nothing": np.zeros((0, 3), np.float32),
    "halves": np.arange(5, dtype=np.float16),
    "transposed": np.arange(6.0).reshape(2, 3).T,
}


def test_array_files_are_safetensors_files(tmp_path):
    array_files.write(ARRAYS, tmp_path / "arrays")
    by_library = safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in ARRAYS.items()})
    for found in (safetensors.numpy.load_file(tmp_path / "arrays"), array_files.view(by_library)):
        assert found.keys() == ARRAYS.keys()
        for name, array in ARRAYS.items():
            np.testing.assert_array_equal(found[name], array, strict=True)
    with pytest.raises(InputError, match="'words' holds <U4"):
        array_files.write({"words": np.array(["late"])}, tmp_path / "words")


def test_records_are_written_read_and_added_up_without_a_copy(tmp_path):
    store = Store(tmp_path / "store")
    gradient = np.ones(10**7, np.float32)
    tracemalloc.start()
    try:
        for shard in "012":
            store.create_file(shard, ShardOutput({"weight": gradient}, [None]).write_record(tmp_path))
        outputs = (ShardOutput.from_record(store.read_mapped(shard)) for shard in "012")
        total = reduce_pass(Pass("References", print), outputs)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < gradient.nbytes / 5
    assert (total["weight"] == 3).all()
    # The sum was made in the first record's mapping, and must not have reached its file.
    assert (ShardOutput.from_record(store.read("0")).arrays["weight"] == 1).all()


@pytest.fixture
def twin(client, server, request):
    """Return a function that gives a new handler of the job behind some scores, which has not started."""
    store = Store(server._log.parent)
    return lambda scores, salt="": ScoreHandler(support.twin_job(store, client, scores, request.node.name + salt), 1)


def test_directions_go_to_the_device_once_unless_another_job_comes_between(client, model, twin, monkeypatch):
    scores = client.score(POOL + POOL, REFERENCES, method="grad-sim", model=model)
    handler = twin(scores)
    worker.run_shard(handler, 0, 0, lambda _: None)
    shape = (1, *support.load_plainly(model).get_input_embeddings().weight.shape)
    copies = []
    as_tensor = torch.as_tensor

    def count_copies(values, *args, **kwargs):
        copies.append(isinstance(values, np.ndarray) and values.shape == shape)
        return as_tensor(values, *args, **kwargs)

    monkeypatch.setattr(torch, "as_tensor", count_copies)
    for shard in range(3):
        worker.run_shard(handler, 1, shard, lambda _: None)
    assert sum(copies) == 1
    device.switch_cache({})
    assert not handler.device_cache
    np.testing.assert_allclose(support.stored_scores(support.run_here(handler)), scores.table()["score"], atol=1e-6)
    assert sum(copies) == 2


def test_the_user_is_told_of_several_passes_and_work_in_other_blocks_is_dropped(client, model, twin, monkeypatch):
    scores = client.score(POOL, REFERENCES, method="grad-sim", model=model, aggregate="max")
    assert not any("passes" in notice for notice in scores.notices)
    # Release 0.1.0 chose its own block, and did not record it.
    monkeypatch.setattr(ScoreHandler, "_columns_that_fit", lambda _: 3)
    interrupted = twin(scores)
    worker.run_shard(interrupted, 0, 0, lambda _: None)
    interrupted.store.delete(interrupted.job.key("work", "decisions", "block"))

    monkeypatch.setattr(ScoreHandler, "_columns_that_fit", lambda _: 2)
    found = support.run_here(ScoreHandler(interrupted.job, 1))
    np.testing.assert_allclose(support.stored_scores(found), scores.table()["score"], atol=1e-6)
    assert any("2 of the 5 columns" in notice and "3 passes" in notice for notice in interrupted.job.notices())


def test_references_with_large_records_come_in_few_shards(client, adapter, twin, monkeypatch):
    scores = client.score(POOL[:4], support.pairs(300, seed=2), method="grad-dot", model=adapter)
    assert len(twin(scores).stages[0].sizes) == 2
    monkeypatch.setattr(score_job, "_REFERENCE_RECORDS_BYTES", 1000)
    handler = twin(scores, "large")
    assert handler.stages[0].sizes == [300]
    np.testing.assert_allclose(support.stored_scores(support.run_here(handler)), scores.table()["score"], rtol=1e-4)


def test_a_method_says_what_it_holds():
    shapes = {"weight": (10, 20), "bias": (10,)}
    assert GradSim().held_bytes(shapes, columns=3) == 3 * 210 * 4
    assert DataInf().held_bytes(shapes, columns=3) == 2 * 3 * 210 * 4
