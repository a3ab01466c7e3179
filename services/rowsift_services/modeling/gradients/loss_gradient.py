"""Where a backward pass starts: the gradient of a batch's losses at the model's output.

It is written out rather than left to autograd, which would keep several more tensors as large as the logits. The
gradient of one token's cross-entropy at its logits is softmax - one-hot, and the objective gives each token a weight.

A row's weights are split into a scale, which is their largest size, and the weights relative to that. Only the relative
weights go through the network, and the scale is applied to the results in float64. So a row with tiny weights loses
nothing to underflow, and under plain cross-entropy, whose relative weights are all 1, a CPU multiplies nothing at all.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from rowsift_services.modeling import head, objectives
from rowsift_services.modeling.batching import Batch
from rowsift_services.modeling.devices import to_device
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.objectives import Objective, RowT
from rowsift_services.modeling.precision import upcast

# How many logits are held in float32 at a time.
_CHUNK_ENTRIES = 1 << 26


@dataclass(frozen=True)
class LossGradient:
    """A finished forward pass, and the gradient with which to start its backward pass."""

    # The logits, [outputs, vocabulary], or the head's input, [outputs, width].
    output: Tensor
    # The gradient there of the sum of the rows' losses, each divided by its scale. It has the output's dtype.
    gradient: Tensor
    # [rows], in float64.
    row_scales: Tensor

    def backward(self, inputs: Sequence[Tensor] | Sequence[GradientEdge]) -> None:
        """Run as much of the backward pass as leads to some inputs."""
        if self.output.requires_grad:
            torch.autograd.backward(self.output, self.gradient, inputs=inputs)


def includes_head(model: LanguageModel, parameters: Iterable[Tensor]) -> bool:
    """Return whether any of some parameters belongs to the model's output head."""
    head_parameters = {id(parameter) for parameter in model.head.parameters()}
    return any(id(parameter) in head_parameters for parameter in parameters)


def forward(
    model: LanguageModel, batch: Batch, objective: Objective[RowT], rows: Sequence[RowT], needs_head: bool
) -> LossGradient:
    """Run a batch of `rows` in the cheapest way. With `needs_head`, the backward pass goes through the head."""
    if model.has_plain_head and not needs_head:
        return _at_states(model, batch, objective, rows)
    return _at_logits(model, batch, objective, rows)


def _at_states(model: LanguageModel, batch: Batch, objective: Objective[RowT], rows: Sequence[RowT]) -> LossGradient:
    """Run a batch up to the head's input. This never holds all the logits, but needs a plain head and skips it."""
    states = model.states(batch)
    log_probs, gradient = head.log_probs_and_state_gradients(model.head, states.detach(), batch.host_labels)
    row_scales, weights = _split_weights(objectives.token_weights(objective, log_probs, rows), batch)
    _weigh_in_place(gradient, weights)
    return LossGradient(states, gradient.to(states.dtype), row_scales)


def _at_logits(model: LanguageModel, batch: Batch, objective: Objective[RowT], rows: Sequence[RowT]) -> LossGradient:
    """Run a batch up to its logits."""
    output = model.logits(batch)
    # The gradient may take the logits' memory only if the backward pass does not read them, as a plain head's does not.
    gradient = output.detach() if model.has_plain_head else output.detach().clone()
    chunk_size = max(1, _CHUNK_ENTRIES // output.shape[1])
    chunks = list(zip(gradient.split(chunk_size), batch.labels.split(chunk_size), strict=True))
    if objective.is_linear:
        # Any values give the same weights.
        log_probs = gradient.new_zeros(len(gradient), dtype=torch.float64)
    else:
        log_probs = torch.cat([objectives.label_log_probs(logits, labels) for logits, labels in chunks])
    row_scales, weights = _split_weights(objectives.token_weights(objective, log_probs, rows), batch)
    for (logits, labels), chunk_weights in zip(chunks, weights.split(chunk_size), strict=True):
        _replace_with_gradient(logits, labels, chunk_weights)
    return LossGradient(output, gradient, row_scales)


def _replace_with_gradient(logits: Tensor, labels: Tensor, weights: Tensor) -> None:
    """Overwrite some tokens' logits with the gradients there of their weighted cross-entropies."""
    gradient = upcast(logits)
    torch.softmax(gradient, -1, out=gradient)
    gradient[torch.arange(len(gradient), device=gradient.device), labels] -= 1
    _weigh_in_place(gradient, weights)
    logits.copy_(gradient)


def _split_weights(token_weights: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return each row's scale, [rows], and each token's weight relative to its row's scale, [outputs]."""
    counts = to_device(batch.outputs_per_row, token_weights.device)
    # The check on the counts would wait for the device.
    row_scales = torch.segment_reduce(token_weights.abs(), "max", lengths=counts, unsafe=True)
    # A row whose weights are all 0 has a gradient of 0 at any scale.
    row_scales = row_scales.where(row_scales > 0, 1)
    return row_scales, token_weights / row_scales.repeat_interleave(counts, output_size=len(token_weights))


def _weigh_in_place(gradient: Tensor, weights: Tensor) -> None:
    # To learn whether all the weights are 1 would cost a GPU more than to multiply by them.
    if not weights.is_cpu or (weights != 1).any():
        gradient.mul_(weights.to(gradient.dtype)[:, None])
