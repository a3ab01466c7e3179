"""Every built-in method gives the same scores however its shards are divided between processes."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from rowsift_services.runtime import manifests, worker
from rowsift_services.runtime.jobs import Job
from rowsift_services.runtime.store import Store, canonical
from rowsift_services.scoring.task import Score
from tests import support

# Enough rows for every pass over the pool to have several shards.
POOL, REFERENCES = support.pairs(520, longest=3), support.pairs(3, seed=1)
METHODS = ["bm25", "dsir", "rep-sim", "rds", "grad-dot", "grad-sim", "tracin", "less", "datainf", "ekfac"]
METHODS += ["mates-probe", "classifier", "random"]

# Between them these have every kind of pass.
QUICK = ("dsir", "ekfac", "less")


@pytest.fixture(scope="module")
def scores(client, model, tmp_path_factory):
    tuned = client.train(POOL[:16], model, lora_rank=2, lora_modules="q_proj")
    encoder = support.save_encoder(tmp_path_factory.mktemp("encoder"), ["rating"])

    def score(method, **more):
        aggregate = None if method in ("classifier", "dsir", "random") else "matrix"
        settings = {"model": encoder if method == "classifier" else tuned, "aggregate": aggregate, "block": 2}
        return client.score(
            POOL[: 48 if method == "mates-probe" else None], REFERENCES, method=method, **settings, **more
        )

    return score


@pytest.mark.parametrize(
    "method", [one if one in QUICK else pytest.param(one, marks=pytest.mark.long) for one in METHODS]
)
def test_a_job_that_starts_anew_at_every_shard_gives_the_same_scores(client, server, scores, method):
    """Nothing but the store passes from one shard to the next, as after a kill or between workers."""
    whole, store = scores(method), Store(server._log.parent)
    request = next(Job(store, one["id"]) for one in client.jobs() if one["artifact"] == whole.id).request()
    job = Job.declare(store, "score", request["spec"], request["versions"], "piece by piece")
    store.create(job.key("attempts", 1), canonical({"lease": "none", "execution": {}}))
    stages = Score(job, 1).stages
    for number, stage in enumerate(stages):
        task = None
        for shard in reversed(range(len(stage.sizes))):
            # A new task loads a tokenizer, so the many shards of a last pass share a few.
            task = Score(job, 1) if task is None or shard % 8 == 0 else task
            worker.run_shard(task, number, shard, lambda _: None)
    found = pq.read_table(manifests.load(store, Score(job, 1).finish()).path("scores.parquet"))
    expected = whole.table()["score"].to_numpy()
    np.testing.assert_allclose(found["score"], expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.long
@pytest.mark.parametrize("method", METHODS)
def test_four_workers_give_the_scores_of_one(scores, method):
    one, four = (scores(method, workers=count, fresh=True).table()["score"].to_numpy() for count in (1, 4))
    np.testing.assert_allclose(four, one, atol=1e-5 * np.abs(one).max())
