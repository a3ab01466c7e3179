"""Where a backward pass starts: the gradient of a batch's losses at the model's output.

It is written out rather than left to autograd, which would keep several more tensors as large as the logits. The
gradient of one token's cross-entropy at its logits is softmax - one-hot, and the objective gives each token a weight.

A row's weights are split into a scale, which is their largest size, and the weights relative to that. Only the relative
weights go through the network, and the scale is applied to the results in float64. So a row with tiny weights loses
nothing to underflow, and under plain cross-entropy, whose relative weights are all 1, nothing is multiplied at all.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rowsift_services.modeling import head, objectives
from rowsift_services.modeling.batching import Batch
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.objectives import Objective, RowT
from rowsift_services.modeling.precision import upcast


@dataclass(frozen=True)
class LossGradient:
    """A finished forward pass, and the gradient with which to start its backward pass."""

    # The logits, [outputs, vocabulary], or the head's input, [outputs, width].
    output: Tensor
    # The gradient there of the sum of the rows' losses, each divided by its scale.
    gradient: Tensor
    # [rows], in float64.
    row_scales: Tensor

    def backward(self, inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """Run the backward pass, and return each input's gradient, or None if the output does not depend on it."""
        if not self.output.requires_grad:
            return [None] * len(inputs)
        return torch.autograd.grad(self.output, inputs, self.gradient, allow_unused=True)


def includes_head(model: LanguageModel, parameters: Iterable[Tensor]) -> bool:
    """Return whether any of some parameters belongs to the model's output head."""
    head_parameters = {id(parameter) for parameter in model.head.parameters()}
    return any(id(parameter) in head_parameters for parameter in parameters)


def forward(
    model: LanguageModel, batch: Batch, objective: Objective[RowT], rows: Sequence[RowT], needs_head: bool
) -> LossGradient:
    """Run a batch of `rows` in the cheapest way. With `needs_head`, the backward pass goes through the head."""
    if model.has_plain_head and not needs_head:
        start = at_states(model, batch, objective, rows)
    else:
        start = at_logits(model, batch, objective, rows, overwrite=model.has_plain_head)
    # It was computed in at least float32, and that copy should not be held through the backward pass.
    return replace(start, gradient=start.gradient.to(start.output.dtype))


def at_states(model: LanguageModel, batch: Batch, objective: Objective[RowT], rows: Sequence[RowT]) -> LossGradient:
    """Run a batch up to the head's input. This never holds all the logits, but needs a plain head and skips it."""
    states = model.states(batch)
    log_probs, gradient = head.log_probs_and_state_gradients(model.head, states.detach(), batch.host_labels)
    return _apply_weights(states, gradient, objectives.token_weights(objective, log_probs, rows), batch)


def at_logits(
    model: LanguageModel, batch: Batch, objective: Objective[RowT], rows: Sequence[RowT], *, overwrite: bool
) -> LossGradient:
    """Run a batch up to its logits.

    With `overwrite`, the gradient takes the logits' memory. That is safe only if the backward pass does not read them,
    which a plain linear head's does not.
    """
    output = model.logits(batch)
    logits = upcast(output.detach())
    if objective.is_linear:
        # Any values give the same weights.
        log_probs = logits.new_zeros(len(logits), dtype=torch.float64)
    else:
        log_probs = objectives.label_log_probs(logits, batch.labels)
    weights = objectives.token_weights(objective, log_probs, rows)
    gradient = torch.softmax(logits, -1, out=logits if overwrite else None)
    gradient[torch.arange(len(gradient), device=gradient.device), batch.labels] -= 1
    return _apply_weights(output, gradient, weights, batch)


def _apply_weights(output: Tensor, gradient: Tensor, token_weights: Tensor, batch: Batch) -> LossGradient:
    """Weight each token's cross-entropy gradient, in place, relative to the largest weight in its row."""
    counts = batch.ids.new_tensor(batch.outputs_per_row)
    row_scales = torch.segment_reduce(token_weights.abs(), "max", lengths=counts)
    # A row whose weights are all 0 has a gradient of 0 at any scale.
    row_scales = row_scales.where(row_scales > 0, 1)
    relative_weights = token_weights / row_scales.repeat_interleave(counts, output_size=len(token_weights))
    if (relative_weights != 1).any():
        gradient.mul_(relative_weights.to(gradient.dtype)[:, None])
    return LossGradient(output, gradient, row_scales)
