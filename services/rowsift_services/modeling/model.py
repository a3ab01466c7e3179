"""A causal language model, with its output head run only where it is needed."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from rowsift.errors import InputError
from rowsift_services.modeling import (
    batching,
    checkpointing,
    fused_attention,
    head,
    matmul,
    neighbours,
    packed_attention,
    packing,
)
from rowsift_services.modeling.batching import Batch, ModelInput, RowInputs
from rowsift_services.modeling.devices import to_device
from rowsift_services.modeling.encoding.encoder import Encoded
from rowsift_services.modeling.loading.quantization import is_quantized
from rowsift_services.modeling.loading.weights import Network, load_causal_lm
from rowsift_services.modeling.memory.plans import DEFAULT_GRADIENT_BYTES
from rowsift_services.modeling.objectives import CROSS_ENTROPY, label_log_probs
from rowsift_services.modeling.precision import upcast
from rowsift_services.modeling.settings import LoadSpec

NAN_MESSAGE = "The model gives probabilities that are not numbers. Try --precision float32, or retrain it."

# Reports progress: it is called with how many more rows are done.
Advance = Callable[[int], None]
# Is called with the indices of some rows, and their mean states, [rows, width], for the embeddings and for each layer.
StatesCallback = Callable[[list[int], Sequence[Tensor]], None]
# Is called with a batch, and the states at all of its tokens, [tokens, width], for the embeddings and for each layer.
_LayersCallback = Callable[[Batch, Sequence[Tensor]], None]


def ignore_progress(_rows: int) -> None:
    """Do nothing. This is the `Advance` of a caller that shows no progress."""


@dataclass(frozen=True)
class Likelihood:
    """What a model makes of one row's targets."""

    # The sum of their log-probabilities.
    log_probability: float
    # Whether each of them was the likeliest token.
    is_greedy: bool
    # Their mean cross-entropy.
    loss: float


class LanguageModel:
    """Runs a transformers or peft model on batches of encoded rows. Every result comes from the model's own layers."""

    def __init__(self, network: Network) -> None:
        self.network = network
        # The transformers model inside any peft wrapper.
        self.unwrapped: PreTrainedModel = network.get_base_model() if hasattr(network, "get_base_model") else network
        self.head = network.get_output_embeddings()
        self.device: torch.device = network.device
        # The next three trade speed for memory, and change results only by rounding. A job's memory plan sets them.
        # The most tokens in a batch.
        self.batch_tokens = batching.default_tokens(self.device)
        # Whether a pass with gradients keeps only each block's input, and runs the block again when it goes back.
        self.checkpointing = False
        # The most bytes that whole gradients may take at once. A model with more is taken a few layers at a time.
        self.gradient_bytes = DEFAULT_GRADIENT_BYTES
        # Whether the logits are known to be one linear layer's output, with no scaling or capping after it.
        self.has_plain_head = False
        # What the gradient probe has found, by the value of `--parameters`.
        self.slow_parameters: dict[str, list[str]] = {}
        self._takes_position_ids = _takes_position_ids_from_zero(self.unwrapped)
        self._on_layers: _LayersCallback | None = None
        matmul.accelerate(network)
        fused_attention.install()

    @classmethod
    def load(cls, base: Path, adapter: Path | None, load_spec: LoadSpec) -> "LanguageModel":
        """Load a model with its weights frozen and its dropout off."""
        return cls._for_inference(load_causal_lm(base, adapter, load_spec))

    @classmethod
    def load_merged(cls, base: Path, adapter: Path | None, load_spec: LoadSpec) -> "LanguageModel":
        """Load a frozen model, with any adapter merged into the weights for speed.

        In bfloat16 the adapter stays apart, since merging would round much of it away. So it does on quantised weights.
        """
        network = load_causal_lm(base, adapter, load_spec)
        if adapter and load_spec.precision != "bfloat16" and not is_quantized(network):
            network = network.merge_and_unload()
        return cls._for_inference(network)

    @classmethod
    def _for_inference(cls, network: Network) -> "LanguageModel":
        model = cls(network.eval().requires_grad_(False))
        model._check_architecture()
        return model

    @cached_property
    def supports_left_padding(self) -> bool:
        """Whether prompts can be padded on the left, as they must be to generate in batches."""
        return neighbours.ignores_left_padding(self.unwrapped)

    def batches(self, inputs: Sequence[ModelInput]) -> Iterator[Batch]:
        """Yield batches for forward passes, in which rows that start alike may share those tokens."""
        rows = [(sequence,) for sequence in inputs]
        if self._can_pack(rows):
            return packing.packed_batches(rows, self.batch_tokens, self.device, share_tokens=True)
        return self.padded_batches(rows, share_tokens=True)

    def gradient_batches(self, rows: Sequence[RowInputs]) -> Iterator[Batch]:
        """Yield batches in which every row has tokens of its own, and so a gradient of its own."""
        if self._can_pack(rows):
            return packing.packed_batches(rows, self.batch_tokens, self.device)
        return self.padded_batches(rows)

    def padded_batches(self, rows: Sequence[RowInputs], *, share_tokens: bool = False) -> Iterator[Batch]:
        """Yield batches with a line for each sequence, in which no row changes another's result."""
        split_at = neighbours.rope_switch(self.unwrapped.config)
        return batching.padded_batches(
            rows, self.batch_tokens, self.device, share_tokens=share_tokens, split_at=split_at
        )

    def logits(self, batch: Batch) -> Tensor:
        """Return the logits at the batch's positions, [outputs, vocabulary]."""
        _, logits = self._forward(batch, batch.positions)
        return logits

    def states(self, batch: Batch) -> Tensor:
        """Return what the head would be given at the batch's positions, [outputs, width], without running it."""
        no_positions = batch.positions[:0]
        states, _ = self._forward(batch, no_positions)
        return states[batch.positions]

    @contextmanager
    def reporting_states(self, callback: StatesCallback | None) -> Iterator[None]:
        """Make each forward pass in the block give `callback` its rows' mean states over the batch's positions."""

        def report_means(batch: Batch, layers: Sequence[Tensor]) -> None:
            assert callback
            counts = to_device(batch.outputs_per_row, self.device)
            at_positions = (upcast(states[batch.positions]) for states in layers)
            # The check on the counts would wait for the device.
            means = [torch.segment_reduce(states, "mean", lengths=counts, unsafe=True) for states in at_positions]
            callback(batch.row_indices, means)

        with self._reporting_layers(report_means if callback else None):
            yield

    def token_states(
        self, rows: Sequence[Encoded], advance: Advance = ignore_progress
    ) -> Iterator[tuple[int, Sequence[Tensor]]]:
        """Yield each row's index, in any order, with [targets, width] for the embeddings and for each layer."""
        layers: list[Tensor] = []
        for batch in self.batches([ModelInput.at(row.ids, np.flatnonzero(row.targets)) for row in rows]):
            layers.clear()
            with torch.no_grad(), self._reporting_layers(lambda _, batch_layers: layers.extend(batch_layers)):
                self.states(batch)
            # Each row gets copies, since a view that the caller kept would keep its whole batch in memory.
            for index, positions in zip(batch.row_indices, batch.positions.split(batch.outputs_per_row), strict=True):
                yield index, [states[positions] for states in layers]
            advance(len(batch.row_indices))

    def hidden_states(
        self, rows: Sequence[Encoded], advance: Advance = ignore_progress, *, weighted: bool = False
    ) -> NDArray[np.float64]:
        """Return [rows, width]: the last layer's state at the last token.

        With `weighted`, return its mean over all tokens instead, with the nth token weighted by n.
        """
        inputs = []
        for row in rows:
            # The state at end-of-text is unlike that at any word, so cut rows would rank as a class of their own.
            ids = row.with_closing_tokens().ids
            first_position = 0 if weighted else len(ids) - 1
            inputs.append(ModelInput.at(ids, np.arange(first_position, len(ids))))

        by_row: dict[int, Tensor] = {}
        for batch in self.batches(inputs):
            with torch.no_grad():
                states = self.states(batch).double()
            counts = batch.outputs_per_row
            weights = to_device(np.concatenate([_rising_weights(count) for count in counts]), self.device)
            lengths = to_device(counts, self.device)
            means = torch.segment_reduce(states * weights[:, None], "sum", lengths=lengths, unsafe=True)
            by_row.update(zip(batch.row_indices, means, strict=True))
            advance(len(batch.row_indices))
        return torch.stack([by_row[index] for index in range(len(rows))]).cpu().numpy()

    def next_token_logits(
        self, prompts: Sequence[Sequence[int]], advance: Advance = ignore_progress
    ) -> Iterator[tuple[int, NDArray[np.float64]]]:
        """Yield each prompt's index, in any order, with the logits for the token after it."""
        inputs = [ModelInput.at(np.array(ids, np.int32), np.array([len(ids) - 1])) for ids in prompts]
        for batch in self.batches(inputs):
            with torch.no_grad():
                logits = self.logits(batch).double().cpu().numpy()
            yield from zip(batch.row_indices, logits, strict=True)
            advance(len(batch.row_indices))

    def likelihoods(self, rows: Sequence[Encoded], advance: Advance = ignore_progress) -> list[Likelihood]:
        """Return how likely the model finds each row's targets."""
        if not rows:
            return []
        order: list[int] = []
        by_batch = []
        for batch in self.batches([ModelInput.for_targets(row) for row in rows]):
            with torch.no_grad():
                by_batch.append(self._log_probs_and_greedy(batch))
            order += batch.row_indices
            advance(len(batch.row_indices))

        # The results are read only now, so that a GPU never waits for its next batch.
        log_probs, is_greedy = (torch.cat(parts).cpu() for parts in zip(*by_batch, strict=True))
        ordered_rows = [rows[index] for index in order]
        row_starts = np.cumsum([0, *(row.target_count for row in ordered_rows[:-1])])
        totals = np.add.reduceat(log_probs.numpy(), row_starts).tolist()
        all_greedy = np.logical_and.reduceat(is_greedy.numpy(), row_starts).tolist()
        losses = CROSS_ENTROPY.row_losses(log_probs, ordered_rows).tolist()
        by_row = dict(zip(order, map(Likelihood, totals, all_greedy, losses), strict=True))
        return [by_row[index] for index in range(len(rows))]

    def _can_pack(self, rows: Sequence[RowInputs]) -> bool:
        longest = max((len(sequence.ids) for row in rows for sequence in row), default=0)
        return packed_attention.supports(self.unwrapped.config, longest)

    @contextmanager
    def _reporting_layers(self, callback: _LayersCallback | None) -> Iterator[None]:
        self._on_layers = callback
        try:
            yield
        finally:
            self._on_layers = None

    def _log_probs_and_greedy(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each label's log-probability, and whether it is the likeliest token. Both are [outputs]."""
        # A question's choices all start from one position, at which the head need run only once.
        positions, inverse = np.unique(batch.host_positions, return_inverse=True)
        distinct = replace(batch, positions=to_device(positions, self.device), host_positions=positions)
        position_of_label = to_device(inverse, self.device)
        if self.has_plain_head:
            return head.log_probs_and_greedy(self.head, self.states(distinct), position_of_label, batch.host_labels)
        logits = self.logits(distinct)
        is_greedy = logits.argmax(-1)[position_of_label] == batch.labels
        return label_log_probs(logits, batch.labels, position_of_label), is_greedy

    def _forward(self, batch: Batch, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the head's input at every token, [tokens, width], and the logits at some, [positions, vocabulary].

        A hook narrows the head's input to those positions. The model's own code does the rest, so any scaling or
        capping after the head still acts.
        """
        head_inputs: list[Tensor] = []

        def narrow_head_input(_head: object, inputs: tuple[Tensor, ...]) -> Tensor:
            head_inputs.append(inputs[0].flatten(0, 1))
            return head_inputs[0][positions][None]

        arguments: dict[str, object] = {"input_ids": batch.ids, "use_cache": False}
        if self._takes_position_ids:
            # They are given for every line, so that a table of position embeddings has a gradient for every row.
            arguments["position_ids"] = torch.arange(batch.ids.shape[1], device=self.device).expand_as(batch.ids)
        if self._on_layers:
            arguments["output_hidden_states"] = True
        attention = partial(packed_attention.enabled, self.unwrapped.config, batch.packing)
        should_checkpoint = self.checkpointing and torch.is_grad_enabled()
        with (
            self.head.register_forward_pre_hook(narrow_head_input),
            attention() as packed_arguments,
            checkpointing.enabled(self.unwrapped, attention) if should_checkpoint else nullcontext(),
        ):
            output = self.network(**arguments | packed_arguments)
        if not head_inputs or output.logits.shape[:2] != (1, len(positions)):
            raise InputError("The model computes its logits without its output layer. Give another model.")
        if self._on_layers:
            self._on_layers(batch, _flatten_lines(output.hidden_states, batch))
        return head_inputs[0], output.logits.squeeze(0)

    def _check_architecture(self) -> None:
        """Refuse a model that is not causal, and find out whether its head is plain, from two short rows."""
        # The rows differ only in their third token. Each has an output before that token, and one at it.
        rows = [[ModelInput.at(np.array([5, 6, third], np.int32), np.array([0, 2]))] for third in (8, 9)]
        batch = batching.single_batch(rows, self.device)
        with torch.no_grad():
            states, logits = self._forward(batch, batch.positions)
            head_output = self.head(states[batch.positions][None])[0].float()
        logits = logits.float()
        change_before = (logits[0] - logits[2]).abs().max()
        change_after = (logits[1] - logits[3]).abs().max()
        # transformers loads some encoders as causal models. They would read their answers, and the padding.
        if change_after > 0 and change_before > 0.05 * change_after:
            raise InputError("The model is not causal: its tokens see later ones. Give a causal language model.")
        self.has_plain_head = type(self.head) is torch.nn.Linear and torch.equal(logits, head_output)


def _takes_position_ids_from_zero(network: PreTrainedModel) -> bool:
    """Return whether a model accepts `position_ids` that count from 0.

    RoBERTa and its kin count from after their padding's row in the table, and must be left to number their own.
    """
    tables = (module for name, module in network.named_modules() if name.endswith("position_embeddings"))
    if any(getattr(table, "padding_idx", None) is not None for table in tables):
        return False
    return "position_ids" in inspect.signature(network.forward).parameters


def _flatten_lines(layers: Sequence[Tensor] | None, batch: Batch) -> list[Tensor]:
    """Return each layer's states as [tokens, width], which a batch's positions index."""
    if not layers or any(states.ndim != 3 or states.shape[:2] != batch.ids.shape for states in layers):
        raise InputError("The model does not give its layers' hidden states. Use another method, such as grad-sim.")
    return [states.detach().flatten(0, 1) for states in layers]


def _rising_weights(count: int) -> NDArray[np.float64]:
    """Return weights in proportion to 1, 2, ..., count, which add up to 1."""
    return np.arange(1, count + 1) / (count * (count + 1) / 2)
