"""Trains a model to predict a number from a text, by its squared error."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import Tensor
from transformers import PreTrainedModel

from rowsift_services.modeling import batching, checkpointing, chunks
from rowsift_services.modeling.classifier import SequenceClassifier
from rowsift_services.modeling.devices import to_device
from rowsift_services.modeling.loading import weights
from rowsift_services.modeling.settings import LoadSpec
from rowsift_services.training.loop import Trainer
from rowsift_services.training.process_group import ProcessGroup
from rowsift_services.training.settings import Settings

_BEST_PREFIX = "best/"
# A row's loss needs all of its chunks at once. One that fills more batches than this is run with checkpointing.
_MOST_BATCHES_KEPT = 4


@dataclass(frozen=True)
class RegressionExample:
    """A text, as chunks of token ids that each fit the model's window, and the number to predict for it."""

    chunks: list[list[int]]
    target: float


def load_with_new_head(base: Path, seed: int) -> PreTrainedModel:
    """Load a model with a head that has one output, which `seed` initialises."""
    torch.manual_seed(seed)
    return weights.load_regressor(base, LoadSpec("float32"))


class RegressorTrainer(Trainer[RegressionExample]):
    """Fits a regressor, and keeps the weights of the epoch whose predictions rank the held-out rows best."""

    def __init__(
        self,
        network: PreTrainedModel,
        rows: Sequence[RegressionExample],
        held_out: Sequence[RegressionExample],
        settings: Settings,
    ) -> None:
        super().__init__(network, rows, settings, ProcessGroup())
        self.model = SequenceClassifier(network)
        self._held_out = held_out
        # Spearman's correlation on the held-out rows after each epoch.
        self.correlations: list[float] = []
        self.best_weights: dict[str, Tensor] = {}

    def step(self) -> None:
        super().step()
        if len(self.history) % self.steps_per_epoch == 0:
            correlation = self._held_out_correlation()
            if not self.correlations or correlation > max(self.correlations):
                self.best_weights = {name: weight.to("cpu", copy=True) for name, weight in self.weights().items()}
            self.correlations.append(correlation)

    def state(self) -> dict[str, Tensor]:
        best = {_BEST_PREFIX + name: weight for name, weight in self.best_weights.items()}
        return {**super().state(), **best, "correlations": torch.tensor(self.correlations, dtype=torch.float64)}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        super().restore(state)
        self.correlations = state["correlations"].tolist()
        best_keys = (key for key in state if key.startswith(_BEST_PREFIX))
        self.best_weights = {key.removeprefix(_BEST_PREFIX): state[key].clone() for key in best_keys}

    def _backward(self, rows: list[RegressionExample]) -> Tensor:
        device = self.model.network.device
        total = torch.zeros((), dtype=torch.float64, device=device)
        for batch_rows, predictions in self._predict(rows):
            targets = to_device([row.target for row in batch_rows], device, predictions.dtype)
            loss = (predictions - targets).square().sum() / len(rows)
            loss.backward()
            total += loss.detach()
        return total

    def _held_out_correlation(self) -> float:
        predicted: list[float] = []
        targets: list[float] = []
        self.model.network.eval()
        with torch.no_grad():
            for batch_rows, predictions in self._predict(self._held_out):
                predicted += predictions.tolist()
                targets += [row.target for row in batch_rows]
        self.model.network.train()
        # Predictions that are all equal have no correlation.
        return float(np.nan_to_num(spearmanr(predicted, targets).statistic))

    def _predict(self, rows: Sequence[RegressionExample]) -> Iterator[tuple[list[RegressionExample], Tensor]]:
        """Yield some rows at a time with their predictions, [rows]. Each is the mean over the row's chunks."""
        network = self.model.network
        lengths = [sum(map(len, row.chunks)) for row in rows]
        for indices in batching.group_by_length(lengths, self.model.batch_tokens):
            batch_rows = [rows[index] for index in indices]
            all_chunks = [chunk for row in batch_rows for chunk in row.chunks]
            by_chunk: dict[int, Tensor] = {}
            is_long = lengths[indices[0]] > _MOST_BATCHES_KEPT * self.model.batch_tokens
            should_checkpoint = torch.is_grad_enabled() and (self.model.checkpointing or is_long)
            with checkpointing.enabled(network, nullcontext) if should_checkpoint else nullcontext():
                for chunk_indices, logits in chunks.classify(network, all_chunks, self.model.batch_tokens):
                    by_chunk.update(zip(chunk_indices, logits[:, 0], strict=True))
            outputs = torch.stack([by_chunk[index] for index in range(len(all_chunks))])
            by_row = outputs.split([len(row.chunks) for row in batch_rows])
            yield batch_rows, torch.stack([row_outputs.mean() for row_outputs in by_row])
