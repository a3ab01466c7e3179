"""kronfluence. It has no cosine and no index."""

import tempfile
from typing import Any

from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model
from kronfluence.utils.dataset import DataLoaderKwargs
from torch import Tensor

from benchmarks.peers import tensors
from benchmarks.peers.jobs import PeerWorkload, clock

BATCHES = {"rows": [1, 2, 4, 8, 16, 32, 64, 128, 256]}


class _MeanLossTask(Task):
    """Tells kronfluence the loss, and which layers to track."""

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def compute_train_loss(self, batch: dict[str, Tensor], model: Any, sample: bool = False) -> Tensor:
        return tensors.loss(model, batch)

    compute_measurement = compute_train_loss

    def get_influence_tracked_modules(self) -> list[str]:
        return self._names

    def get_attention_mask(self, batch: dict[str, Tensor]) -> Tensor:
        return batch["attention_mask"]


def run(job: PeerWorkload, batch: int) -> list[float]:
    model, names = tensors.load_with_layers(job)
    task = _MeanLossTask(names)
    with tempfile.TemporaryDirectory() as folder, clock.running():
        pool, places = tensors.sort_by_length(job, job.pool)
        references, _ = tensors.sort_by_length(job, job.references)
        model = prepare_model(model, task)
        analyzer = Analyzer("run", model, task, cpu=tensors.DEVICE == "cpu", output_dir=folder, disable_tqdm=True)
        analyzer.set_dataloader_kwargs(DataLoaderKwargs(collate_fn=tensors.pad_batch))
        factors = FactorArguments("ekfac" if job.kind == "ekfac" else "identity", use_empirical_fisher=True)
        analyzer.fit_all_factors("factors", pool, per_device_batch_size=batch, factor_args=factors)
        # With no damping given, it takes a tenth of the mean eigenvalue.
        scoring = ScoreArguments(damping_factor=None, aggregate_query_gradients=True)
        analyzer.compute_pairwise_scores("scores", "factors", references, pool, batch, batch, score_args=scoring)
        return (analyzer.load_pairwise_scores("scores")["all_modules"][0, places] / len(references)).tolist()
