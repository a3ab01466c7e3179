"""The loss, written once for training, scoring and evaluation.

Every loss is computed in two steps:

1. The model gives each target token a log-probability. That step is the same for every objective.
2. An `Objective` turns those log-probabilities into one loss for each row.

Training runs autograd through both steps. Scoring runs it through the second only. That gives each token a weight
(`token_weights`), and by the chain rule the row's gradient is the weighted sum of its tokens' cross-entropy gradients,
which is what the fast path computes. So a new loss is one new class, and needs no gradient code of its own.
"""

from collections.abc import Sequence
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor
from typing_extensions import TypeVar

from rowsift_services.data.tables import DatasetRow
from rowsift_services.modeling.devices import to_device
from rowsift_services.modeling.encoding.encoder import Encoded, Encoder
from rowsift_services.modeling.precision import upcast

# An objective's own form of an encoded row: its sequences, and anything else that its loss needs, such as weights.
RowT = TypeVar("RowT", default=Encoded)
# What counts equally in the loss of a training step: each target token, or each row.
Average = Literal["tokens", "rows"]


class Objective(Protocol[RowT]):
    """A loss for each row, as a function of the log-probabilities of that row's target tokens."""

    @property
    def is_linear(self) -> bool:
        """Whether the loss is a fixed weighted sum of the log-probabilities. False is always safe.

        If it is, the tokens' weights are known without the log-probabilities, which saves a pass over the logits.
        """

    def encode(self, entries: Sequence[DatasetRow], encoder: Encoder, *, whole: bool = False) -> list[RowT | str]:
        """Return each entry's encoded row, or the reason why it has none. With `whole`, no row is cut."""

    def sequences(self, row: RowT) -> Sequence[Encoded]:
        """Return the sequences that the model reads for a row, such as the two sides of a preference pair.

        None of them sees another. They always go through the model in one batch, and give one gradient.
        """

    def row_losses(self, token_log_probs: Tensor, rows: Sequence[RowT]) -> Tensor:
        """Return the loss of each row, [rows], in operations that autograd can differentiate.

        `token_log_probs` is [targets], in float64: row after row, and within a row, sequence after sequence. A row's
        loss must depend on its own tokens only.
        """


class CrossEntropy:
    """The usual loss of fine-tuning and pre-training: the mean negative log-probability of a row's targets."""

    is_linear = True

    def encode(self, entries: Sequence[DatasetRow], encoder: Encoder, *, whole: bool = False) -> list[Encoded | str]:
        return encoder.encode_entries(entries, whole=whole)

    def sequences(self, row: Encoded) -> Sequence[Encoded]:
        return (row,)

    def row_losses(self, token_log_probs: Tensor, rows: Sequence[Encoded]) -> Tensor:
        counts = [row.target_count for row in rows]
        return -segment_sums(token_log_probs, counts) / to_device(counts, token_log_probs.device)


CROSS_ENTROPY: Objective[Encoded] = CrossEntropy()


def label_log_probs(logits: Tensor, labels: Tensor, positions: Tensor | None = None) -> Tensor:
    """Return each label's log-probability, [targets] in float64, from logits [positions, vocabulary].

    The nth label is predicted at the nth position, unless `positions` gives one for each.
    """
    log_probs = upcast(logits).log_softmax(-1)
    if positions is None:
        return -torch.nn.functional.nll_loss(log_probs, labels, reduction="none").double()
    return log_probs[positions, labels].double()


def token_weights(objective: Objective[RowT], token_log_probs: Tensor, rows: Sequence[RowT]) -> Tensor:
    """Return how much each token's cross-entropy counts in its row's gradient, [targets].

    That is minus the derivative of the row's loss by the token's log-probability. For `CrossEntropy` it is one over
    the row's number of targets.
    """
    log_probs = token_log_probs.detach().requires_grad_()
    with torch.enable_grad():
        # Rows do not depend on each other, so one derivative of their sum serves them all.
        (derivatives,) = torch.autograd.grad(objective.row_losses(log_probs, rows).sum(), log_probs)
    return -derivatives


def shares_of_step(objective: Objective[RowT], rows: Sequence[RowT], average: Average) -> list[int]:
    """Return how many times each row's loss counts in the mean loss of a training step."""
    if average == "rows":
        return [1] * len(rows)
    return [sum(sequence.target_count for sequence in objective.sequences(row)) for row in rows]


def summed_loss(objective: Objective[RowT], token_log_probs: Tensor, rows: Sequence[RowT], average: Average) -> Tensor:
    """Return a batch's part of a training step's loss, before it is divided by the sum of the step's shares."""
    shares = to_device(shares_of_step(objective, rows, average), token_log_probs.device)
    return (objective.row_losses(token_log_probs, rows) * shares).sum()


def segment_sums(values: Tensor, counts: Sequence[int]) -> Tensor:
    """Return the sums of consecutive runs of `values`, whose lengths are `counts`.

    Unlike `index_add`, it adds in the same order on every run of a GPU, and unlike `segment_reduce` it can be
    differentiated twice.
    """
    width = max(counts)
    # Each run gets a line of a table, whose other cells stay 0.
    cells = to_device(np.flatnonzero(np.arange(width) < np.array(counts)[:, None]), values.device)
    return values.new_zeros(len(counts) * width).index_copy(0, cells, values).view(len(counts), width).sum(1)
