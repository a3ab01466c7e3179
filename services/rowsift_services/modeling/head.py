"""A linear output head, run on one chunk of the vocabulary at a time, so that all the logits never exist at once.

It gives what `objectives.label_log_probs` and its gradient would, in far less memory. The softmax is computed online:
its sum is kept relative to the highest logit so far, and is rescaled whenever a later chunk has a higher one.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rowsift_services.modeling import matmul
from rowsift_services.modeling.devices import to_device
from rowsift_services.modeling.precision import upcast

# How many logits exist at a time. On a CPU, that is about what its cache holds.
_CPU_ENTRIES = 1 << 21
_GPU_ENTRIES = 1 << 27
_CHUNK_MULTIPLE = 256


class _VocabularyChunk(NamedTuple):
    """The head's output for a range of the vocabulary."""

    # [states, chunk].
    logits: Tensor
    # [chunk, width]: the part of the head's weight that gave them.
    weight: Tensor
    # Which of the labels lie in this chunk, and the column of each.
    label_indices: Tensor
    label_columns: Tensor


def log_probs_and_greedy(
    head: nn.Linear, states: Tensor, state_indices: Tensor, labels: NDArray[np.int32]
) -> tuple[Tensor, Tensor]:
    """Return each label's log-probability, and whether argmax would choose it. Both are [labels].

    `states` is [states, width], and `state_indices` says after which of them each label comes. Several may share one.
    """
    max_logits, exp_sums = _start_softmax(states)
    label_logits = max_logits.new_zeros(len(labels))
    was_best_so_far = torch.zeros_like(label_logits, dtype=torch.bool)
    for logits, _, label_indices, label_columns in _vocabulary_chunks(head, states, labels):
        own_states = state_indices[label_indices]
        own_logits = logits[own_states]
        label_logits[label_indices] = own_logits.gather(1, label_columns[:, None])[:, 0]
        # Of tokens that tie, argmax chooses the first. So a label must beat the earlier chunks, and equal the later.
        beats_earlier_chunks = label_logits[label_indices] > max_logits[own_states]
        was_best_so_far[label_indices] = (own_logits.argmax(1) == label_columns) & beats_earlier_chunks
        rescale = _exponentiate_in_place(logits, max_logits)
        exp_sums = exp_sums * rescale + logits.sum(1)
    log_probs = _log_softmax(label_logits, max_logits[state_indices], exp_sums[state_indices])
    return log_probs, was_best_so_far & (label_logits == max_logits[state_indices])


def log_probs_and_state_gradients(head: nn.Linear, states: Tensor, labels: NDArray[np.int32]) -> tuple[Tensor, Tensor]:
    """Return each label's log-probability, [labels], and its cross-entropy's gradient at its state, [labels, width].

    With probabilities p and the head's rows w, that gradient is sum_v p_v w_v - w_label. If the label is nearly
    certain, the two terms cancel and leave only rounding. So it is computed as sum_v p_v (w_v - w_label) over the other
    tokens v alone. The result is in at least float32.
    """
    max_logits, other_exp_sums = _start_softmax(states)
    label_logits = torch.zeros_like(max_logits)
    weighted_other_rows = torch.zeros_like(upcast(states))
    for logits, weight, label_indices, label_columns in _vocabulary_chunks(head, states, labels):
        label_logits[label_indices] = logits[label_indices, label_columns]
        rescale = _exponentiate_in_place(logits, max_logits)
        logits[label_indices, label_columns] = logits.new_zeros(())
        other_exp_sums = other_exp_sums * rescale + logits.sum(1)
        weighted_other_rows.mul_(rescale[:, None]).add_(matmul.linear(logits.to(weight.dtype), weight.T))
    exp_sums = other_exp_sums + (label_logits - max_logits).exp()
    label_rows = head.weight[to_device(labels, states.device, torch.long)]
    gradients = (weighted_other_rows - other_exp_sums[:, None] * label_rows) / exp_sums[:, None]
    return _log_softmax(label_logits, max_logits, exp_sums), gradients


def _start_softmax(states: Tensor) -> tuple[Tensor, Tensor]:
    """Return each state's highest logit and its sum of exponentials, as they are before the first chunk."""
    exp_sums = upcast(states.new_zeros(len(states)))
    return torch.full_like(exp_sums, torch.finfo(exp_sums.dtype).min), exp_sums


def _vocabulary_chunks(head: nn.Linear, states: Tensor, labels: NDArray[np.int32]) -> Iterator[_VocabularyChunk]:
    """Yield the head's output chunk by chunk. The labels are on the host, so sorting them never waits for a GPU."""
    entries = _CPU_ENTRIES if states.is_cpu else _GPU_ENTRIES
    size = max(1, entries // len(states) // _CHUNK_MULTIPLE) * _CHUNK_MULTIPLE
    for start in range(0, head.out_features, size):
        end = start + size
        weight = head.weight[start:end]
        bias = None if head.bias is None else head.bias[start:end]
        in_chunk = np.flatnonzero((labels >= start) & (labels < end))
        label_indices, label_columns = to_device(np.stack([in_chunk, labels[in_chunk] - start]), states.device)
        yield _VocabularyChunk(upcast(matmul.linear(states, weight, bias)), weight, label_indices, label_columns)


def _exponentiate_in_place(logits: Tensor, max_logits: Tensor) -> Tensor:
    """Raise `max_logits` to cover a chunk, and turn its logits into exp(logit - max). Both change in place.

    Return the factor that puts sums over the earlier chunks on the new scale.
    """
    earlier_max = max_logits.clone()
    torch.maximum(max_logits, logits.amax(1), out=max_logits)
    logits.sub_(max_logits[:, None]).exp_()
    return (earlier_max - max_logits).exp()


def _log_softmax(label_logits: Tensor, max_logits: Tensor, exp_sums: Tensor) -> Tensor:
    return (label_logits - max_logits).double() - exp_sums.double().log()
