"""dattri-llm, with the hooks that skip weight gradients."""

import tempfile
from functools import partialmethod
from unittest.mock import patch

import torch
from dattri_llm import AttributionArguments, AttributionTask, EKFACAttributor, HookManagerConfig, TracInAttributor
from dattri_llm.gradient.streaming import GradientStreamer
from torch import Tensor

from benchmarks.peers import tensors
from benchmarks.peers.jobs import PeerWorkload, clock

BATCHES = {"rows": [1, 2, 4, 8, 16, 32, 64, 128, 256]}


def run(job: PeerWorkload, batch: int) -> list[float]:
    model, names = tensors.load_with_layers(job)
    sketch = {"style": "logra", "proj_dim": 16, "proj_max_batch_size": 32}
    projection = {"__default__": sketch} if job.kind == "index" else None
    hooks = HookManagerConfig(
        dict.fromkeys(names, "invasive_linear_io"), capture_style="auto", projection_kwargs=projection
    )
    # Its attributors take no collator, and would need every row padded to the longest of all.
    collating = partialmethod(GradientStreamer.__init__, collate_fn=tensors.pad_batch)
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(GradientStreamer, "__init__", collating),
        clock.running(),
    ):
        pool, places = tensors.sort_by_length(job, job.pool)
        settings = AttributionArguments(folder, per_device_train_batch_size=batch, use_cpu=tensors.DEVICE == "cpu")
        attributor_type = EKFACAttributor if job.kind == "ekfac" else TracInAttributor
        attributor = attributor_type(settings, task=AttributionTask(tensors.loss, model))
        if job.kind == "index":
            attributor.cache(pool, pool[-1:], hook_config=hooks)
            return []
        query = [_join_rows(tensors.sort_by_length(job, job.references)[0])]
        ekfac = {"damping": 0.1, "relative_damping": True}
        options = ekfac if job.kind == "ekfac" else {"normalized_grad": job.kind == "cosine"}
        return attributor.attribute(pool, query, hook_config=hooks, **options).scores[places, 0].tolist()


def _join_rows(rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Join rows into one sequence, since dattri-llm has no mean of references. Their positions keep them apart."""
    joined = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
    positions = torch.cat([torch.arange(len(row["weights"])) for row in rows])
    return joined | {"weights": joined["weights"] / len(rows), "position_ids": positions}
