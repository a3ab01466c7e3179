"""The training loop. A step depends only on its number and the state before it, so a resumed run is the same run.

Nothing random carries over between steps: an epoch's order of rows is seeded by the epoch, and dropout by the step. So
the weights, Adam's moments and the number of steps done are all that a checkpoint needs.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Generic, NamedTuple

import numpy as np
import torch
from peft.helpers import disable_input_dtype_casting
from torch import Tensor, nn

from rowsift.errors import InputError
from rowsift_services.modeling import batching, objectives
from rowsift_services.modeling.batching import Batch
from rowsift_services.modeling.encoding.encoder import Encoded
from rowsift_services.modeling.loading.weights import Network
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.objectives import Objective, RowT
from rowsift_services.training import optimizer_state
from rowsift_services.training.log_probs import target_log_probs
from rowsift_services.training.process_group import ProcessGroup
from rowsift_services.training.settings import Settings
from rowsift_services.training.sharding import ShardedNetwork, gather_full

_BETA1 = 0.9
# The random streams of one seed: the order of the rows has the first, and each process's dropout one of those after.
_ORDER_STREAM = 0
_FIRST_DROPOUT_STREAM = 1


class StepRecord(NamedTuple):
    """The figures of one step. The names are the columns of a trained model's table of steps."""

    loss: float
    learning_rate: float
    # Before clipping.
    gradient_norm: float


def pack_into_blocks(rows: Sequence[Encoded], length: int) -> list[Encoded]:
    """Lay rows end to end, and cut them into blocks in which every token but the first is a target."""
    ids = np.concatenate([row.ids for row in rows])
    # A last block of one token would have no target.
    blocks = (ids[start : start + length] for start in range(0, len(ids) - 1, length))
    return [Encoded(block, np.arange(len(block)) > 0) for block in blocks]


class Trainer(ABC, Generic[RowT]):
    """Trains a network with AdamW. A subclass says how the rows of a step give a loss.

    With several processes, each takes some of every step's rows, and all of them make the same calls.
    """

    def __init__(
        self,
        network: nn.Module,
        rows: Sequence[RowT],
        settings: Settings,
        group: ProcessGroup,
        *,
        token_learning_rate: float = 0,
    ) -> None:
        """`token_learning_rate` is the least peak rate for the embedding rows that an adapter holds for some tokens."""
        self._rows = rows
        self._settings = settings
        self._group = group
        self.steps_per_epoch = math.ceil(len(rows) / settings.batch_size)
        self.steps = settings.epochs * self.steps_per_epoch
        self.history: list[StepRecord] = []
        # It runs the passes of a step. A job sets one that runs them again, smaller, if memory runs out.
        self.run_that_fits: Callable[[Callable[[], Tensor]], Tensor] = lambda run: run()
        self._shuffled_epoch: int | None = None
        self._shuffled_order: list[int] = []
        self._parameters = optimizer_state.trainable_parameters(network.train())
        self._optimizer = _make_optimizer(self._parameters, settings, token_learning_rate)

    def step(self) -> None:
        """Take the next optimiser step, and add it to `history`. The host waits for the device only at the end."""
        step = len(self.history)
        loss = self.run_that_fits(partial(self._compute_gradients, step))
        self._combine_gradients()
        self._group.sum_in_place(loss)
        max_norm = self._settings.clip or math.inf
        gradient_norm = gather_full(torch.nn.utils.clip_grad_norm_(self._parameters.values(), max_norm))

        learning_rate = self._settings.learning_rate_at(step, self.steps)
        for parameter_group in self._optimizer.param_groups:
            parameter_group["lr"] = learning_rate * parameter_group.get("rate_multiplier", 1)
        self._optimizer.step()
        self._optimizer.zero_grad()

        loss_value, norm_value = torch.stack([loss, gradient_norm.double()]).tolist()
        if not math.isfinite(loss_value + norm_value):
            raise InputError(
                f"Training diverged at step {step + 1} of {self.steps}: the loss or its gradient is not finite. "
                "Lower --learning-rate, or use --precision float32."
            )
        self.history.append(StepRecord(loss_value, learning_rate, norm_value))

    def moments(self) -> dict[str, Tensor]:
        """Return Adam's moments. Like the weights, they are not copies, and may be sharded."""
        return optimizer_state.moment_entries(self._optimizer, self._parameters)

    def weights(self) -> dict[str, Tensor]:
        """Return the trained weights by name."""
        return {name: parameter.detach() for name, parameter in self._parameters.items()}

    def state(self) -> dict[str, Tensor]:
        """Return all that `restore` needs. It holds only until the next step."""
        history = torch.tensor(self.history, dtype=torch.float64)
        return {**optimizer_state.weight_entries(self.weights()), **self.moments(), "history": history}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Continue from a state of this same run."""
        self.history = [StepRecord(*figures) for figures in state["history"].tolist()]
        optimizer_state.load_state(self._optimizer, self._parameters, state)

    def start_from_moments(self, moments: Mapping[str, Tensor]) -> None:
        """Start Adam from another run's moments."""
        optimizer_state.load_foreign_moments(self._optimizer, self._parameters, moments)

    @abstractmethod
    def _backward(self, rows: list[RowT]) -> Tensor:
        """Leave the gradient of this process's part of a step's loss in the parameters, and return that part.

        It is a scalar in float64, on the device.
        """

    def _combine_gradients(self) -> None:
        """Give every process the gradient of the step's whole loss."""
        self._group.sum_gradients(list(self._parameters.values()))

    def _compute_gradients(self, step: int) -> Tensor:
        """Run a step's passes, and return the loss. Nothing is left from a try that failed half-way."""
        self._optimizer.zero_grad()
        dropout_stream = [self._settings.seed, _FIRST_DROPOUT_STREAM + self._group.rank, step]
        torch.manual_seed(int(np.random.default_rng(dropout_stream).integers(2**63)))
        return self._backward(self._rows_of_step(step))

    def _rows_of_step(self, step: int) -> list[RowT]:
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        if self._shuffled_epoch != epoch:
            random = np.random.default_rng([self._settings.seed, _ORDER_STREAM, epoch])
            self._shuffled_order = random.permutation(len(self._rows)).tolist()
            self._shuffled_epoch = epoch
        start = step_in_epoch * self._settings.batch_size
        return [self._rows[index] for index in self._shuffled_order[start : start + self._settings.batch_size]]


class LanguageModelTrainer(Trainer[RowT]):
    """Trains a causal language model on an objective.

    A step's rows go through the model in micro-batches of at most `model.batch_tokens` tokens, whose gradients add up.
    So that size changes the memory that is needed, and the result only by rounding, unless the model has dropout.
    """

    def __init__(
        self,
        network: Network,
        rows: Sequence[RowT],
        settings: Settings,
        objective: Objective[RowT],
        *,
        bfloat16: bool = False,
        group: ProcessGroup | None = None,
        token_learning_rate: float = 0,
    ) -> None:
        """With `bfloat16`, forward passes compute in it, whatever the precision of the weights."""
        group = group or ProcessGroup()
        self._sharded = ShardedNetwork(network, group.size, bfloat16=bfloat16) if is_sharded(settings, group) else None
        self.model = LanguageModel(network)
        # Whether rows stand end to end, where the model allows it. A CPU's micro-batches are small, and pad little.
        self.packs_rows = self.model.device.type != "cpu"
        self._objective = objective
        self._bfloat16 = bfloat16
        # Only now, since sharding replaces the parameters.
        super().__init__(network, rows, settings, group, token_learning_rate=token_learning_rate)

    def _backward(self, rows: list[RowT]) -> Tensor:
        average = self._settings.average
        divisor = sum(objectives.shares_of_step(self._objective, rows, average))
        # FSDP takes the mean of the processes' gradients, and these parts are to be summed.
        gradient_scale = self._group.size if self._sharded else 1
        own_loss = torch.zeros((), dtype=torch.float64, device=self.model.device)
        # peft casts each adapted layer's input to float32, and autocast casts it back. Autograd would keep all those
        # copies, where several layers can share the one original.
        with disable_input_dtype_casting(self.model.network) if self._bfloat16 else nullcontext():
            for batch, batch_rows, weight in self._micro_batches(rows):
                loss = objectives.summed_loss(self._objective, self._log_probs(batch), batch_rows, average) / divisor
                (loss * (weight * gradient_scale)).backward()
                own_loss += weight * loss.detach()
        return own_loss

    def _combine_gradients(self) -> None:
        # FSDP has done so in each backward pass.
        if not self._sharded:
            super()._combine_gradients()

    def _log_probs(self, batch: Batch) -> Tensor:
        run_network = partial(target_log_probs, self.model, batch)
        # Autocast's cache would keep a copy of every trained weight, even under checkpointing.
        autocast = partial(torch.autocast, self.model.device.type, torch.bfloat16, cache_enabled=False)
        with autocast() if self._bfloat16 else nullcontext():
            return self._sharded(run_network) if self._sharded else run_network()

    def _micro_batches(self, rows: list[RowT]) -> list[tuple[Batch, list[RowT], int]]:
        """Return this process's batches of a step, each with its rows and its weight, which is 1 or 0."""
        group = self._group
        longest_first = sorted(rows, key=lambda row: -self._token_count(row))
        # Dealing the rows out by length gives each process about the same work.
        own_rows = rows if group.size == 1 else longest_first[group.rank :: group.size]
        micro_batches = self._batch(own_rows, weight=1)
        if not self._sharded:
            return micro_batches
        # Every process must make the same number of passes. One that has too few repeats the shortest row, unweighted.
        missing = int(group.all_reduce_max(len(micro_batches))) - len(micro_batches)
        if missing:
            micro_batches += self._batch(longest_first[-1:], weight=0) * missing
        return micro_batches

    def _batch(self, rows: list[RowT], weight: int) -> list[tuple[Batch, list[RowT], int]]:
        inputs = [batching.target_inputs(self._objective.sequences(row)) for row in rows]
        batches = self.model.gradient_batches(inputs) if self.packs_rows else self.model.padded_batches(inputs)
        return [(batch, [rows[index] for index in batch.row_indices], weight) for batch in batches]

    def _token_count(self, row: RowT) -> int:
        return sum(len(sequence.ids) for sequence in self._objective.sequences(row))


def is_sharded(settings: Settings, group: ProcessGroup) -> bool:
    """Return whether the processes divide the model between them (FSDP), rather than each holding it whole."""
    return group.size > 1 and settings.tuning == "full"


def _make_optimizer(
    parameters: Mapping[str, nn.Parameter], settings: Settings, token_learning_rate: float
) -> torch.optim.AdamW:
    """Return AdamW with weight decay on matrices only, and with a higher rate for the rows of single tokens."""
    matrices = []
    vectors = []
    token_rows = []
    for name, parameter in parameters.items():
        if token_learning_rate and "trainable_tokens" in name:
            token_rows.append(parameter)
        elif parameter.ndim > 1:
            matrices.append(parameter)
        else:
            vectors.append(parameter)
    token_multiplier = max(1, token_learning_rate / settings.learning_rate)
    groups = [
        {"params": matrices, "weight_decay": settings.weight_decay},
        {"params": vectors, "weight_decay": 0.0},
        {"params": token_rows, "weight_decay": 0.0, "rate_multiplier": token_multiplier},
    ]
    return torch.optim.AdamW(groups, betas=(_BETA1, settings.beta2), fused=True)
