"""Rowsift, as its users run it: through the client, gRPC and the store, at its default batch size."""

import tempfile
from functools import cache

import rowsift
from benchmarks import data
from benchmarks.peers.jobs import PeerWorkload, clock

BATCHES = {"tokens": [None]}
_METHODS = {"dot": "grad-dot", "cosine": "grad-sim", "ekfac": "ekfac"}
_store = tempfile.TemporaryDirectory()


@cache
def _client() -> rowsift.Client:
    return rowsift.connect(store=_store.name, progress=False)


def run(job: PeerWorkload, batch: None) -> list[float]:
    client = _client()
    settings = {"model": job.model, "precision": "float32", "fresh": True}
    with clock.running():
        if job.kind == "eval":
            records = client.eval(data.path(data.TASKS[job.task]), limit=job.items, **settings).records()
            return [record[metric] for record in records for metric in ("acc", "acc_norm")]
        if job.kind == "index":
            client.index(job.pool, parameters=job.weights, **settings)
            return []
        settings |= {"method": _METHODS[job.kind], "parameters": job.weights, "aggregate": "pooled"}
        return [record["score"] for record in client.score(job.pool, job.references, **settings).records()]
