"""Exact sums, dot products and norms of per-row gradients, from one batched backward pass over frozen weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Generic

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from rowsift_services.modeling import batching, objectives
from rowsift_services.modeling.batching import Batch, RowInputs
from rowsift_services.modeling.devices import to_device
from rowsift_services.modeling.encoding.encoder import Encoded
from rowsift_services.modeling.gradients import layers, loss_gradient, target_parts
from rowsift_services.modeling.gradients.factors import Dense, Factor, FactoredGradients
from rowsift_services.modeling.gradients.hooks import FactorHooks
from rowsift_services.modeling.gradients.loss_gradient import LossGradient
from rowsift_services.modeling.gradients.probe import find_slow_parameters
from rowsift_services.modeling.gradients.selection import select_parameters
from rowsift_services.modeling.gradients.unfreezing import streaming_gradients
from rowsift_services.modeling.model import Advance, LanguageModel, StatesCallback, ignore_progress
from rowsift_services.modeling.objectives import CROSS_ENTROPY, Objective, RowT

# Added to a gradient's norm before dividing by it, so that a gradient of zero stays zero.
NORM_EPSILON = 1e-8

_SLOW_TARGETS_NOTICE = (
    "The model has a layer that cannot be differentiated twice, so each token's score takes a backward pass of its "
    "own. That is as exact but much slower. A smaller --top shortens it."
)

GradientsCallback = Callable[[FactoredGradients], None]


class Gradients(Generic[RowT]):
    """The gradients of rows' losses with respect to some of a frozen model's parameters.

    Most parameters take the fast path, on which one backward pass gives the factors of every row in a batch. Those in
    `slow_parameters` are differentiated one row at a time by autograd, which is exact for any layer.
    """

    def __init__(
        self,
        model: LanguageModel,
        parameters: Mapping[str, nn.Parameter],
        slow_parameters: list[str],
        objective: Objective[RowT],
    ) -> None:
        self.slow_parameters = slow_parameters
        self._model = model
        self._parameters = parameters
        self._objective = objective
        fast_parameters = {name: parameter for name, parameter in parameters.items() if name not in slow_parameters}
        self._fast_layers = layers.find_layers(model.network, fast_parameters)
        self._needs_head = loss_gradient.includes_head(model, parameters.values())

    @classmethod
    def for_model(
        cls,
        model: LanguageModel,
        selector: str,
        objective: Objective[RowT] = CROSS_ENTROPY,  # type: ignore[assignment]
    ) -> "Gradients[RowT]":
        """Return the gradients for a value of `--parameters`.

        The first call for it probes the model. That costs a backward pass, so the findings stay with the model.
        """
        parameters = select_parameters(model.network, selector)
        if selector not in model.slow_parameters:
            model.slow_parameters[selector] = find_slow_parameters(model, parameters)
        return cls(model, parameters, model.slow_parameters[selector], objective)

    def visit(
        self,
        rows: Sequence[RowT],
        visit: GradientsCallback,
        advance: Advance = ignore_progress,
        on_states: StatesCallback | None = None,
    ) -> None:
        """Call `visit` with each parameter's gradients for some rows, as soon as a backward pass has them.

        From the same passes, `on_states` is given the rows' mean hidden states.
        """
        for batch in self._batches(rows):
            with self._model.reporting_states(on_states):
                if self._fast_layers:
                    self._visit_fast(rows, batch, visit)
                elif on_states:
                    self._model.states(batch)
            for index in batch.row_indices:
                self._visit_slow(rows, index, visit)
            advance(len(batch.row_indices))

    def weighted_sums(
        self, rows: Sequence[RowT], weights: ArrayLike, *, unit: bool, advance: Advance = ignore_progress
    ) -> dict[str, Tensor]:
        """Return sums of the rows' gradients, [sums, *shape] by parameter, with `weights` [sums, rows].

        With `unit`, each row's whole gradient is first scaled to length 1.
        """
        device = self._model.device
        row_weights = np.asarray(weights, np.float64)
        totals = {}
        for name, parameter in self._parameters.items():
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            totals[name] = parameter.new_zeros(len(row_weights), *parameter.shape, dtype=dtype)

        def add(gradients: FactoredGradients, norms: Tensor | float = 1) -> None:
            # The weights stay on the host, where `add_to` can see which rows each sum takes nothing from.
            scaled = replace(gradients, scales=gradients.scales / norms)
            scaled.add_to(totals[gradients.name], torch.from_numpy(row_weights[:, gradients.rows]))

        if not unit:
            self.visit(rows, add, advance)
        elif self._can_keep_gradients:
            for batch in self._batches(rows):
                self._visit_with_norms(rows, batch, add)
                advance(len(batch.row_indices))
        else:
            norms = self._norms_of(rows, lambda _: advance(0))
            self.visit(rows, lambda gradients: add(gradients, norms[to_device(gradients.rows, device)]), advance)
        return totals

    def dots(
        self,
        rows: Sequence[RowT],
        directions: Mapping[str, ArrayLike | Tensor],
        *,
        unit: bool,
        advance: Advance = ignore_progress,
    ) -> NDArray[np.float64]:
        """Return [rows, directions]: each row's gradient dotted with `directions`, [directions, *shape] by parameter.

        With `unit`, each row's whole gradient is first scaled to length 1.
        """
        device = self._model.device
        on_device = {name: torch.as_tensor(directions[name], device=device) for name in self._parameters}
        direction_count = len(next(iter(on_device.values())))
        dots = torch.zeros(len(rows), direction_count, dtype=torch.float64, device=device)
        squared_norms = torch.zeros(len(rows), dtype=torch.float64, device=device)

        def add(gradients: FactoredGradients) -> None:
            indices = to_device(gradients.rows, device)
            if unit:
                new_dots, new_squares = gradients.dots_and_squares(on_device[gradients.name])
                squared_norms[indices] += new_squares
            else:
                new_dots = gradients.dots(on_device[gradients.name])
            dots[indices] += new_dots

        self.visit(rows, add, advance)
        if unit:
            dots /= _norms(squared_norms)[:, None]
        return dots.cpu().numpy()

    def dots_by_target(
        self,
        row: RowT,
        direction: Mapping[str, Tensor],
        advance: Advance = ignore_progress,
        add_notice: Callable[[str], None] = lambda _: None,
    ) -> NDArray[np.float64]:
        """Return each target token's part, [targets], of the row's unit gradient dotted with one direction.

        `advance` is called with 0 now and then, so that a job can be cancelled.
        """
        batch = batching.single_batch([self._inputs(row)], self._model.device)
        parts = target_parts.by_tangents(self._model, self._parameters, direction, partial(self._forward, batch, [row]))
        if parts is None:
            add_notice(_SLOW_TARGETS_NOTICE)
            parts = self._dots_of_each_target(row, batch, direction, lambda _: advance(0))
        return (parts / self._norms_of([row], lambda _: advance(0))).cpu().numpy()

    def _dots_of_each_target(
        self, row: RowT, batch: Batch, direction: Mapping[str, Tensor], advance: Advance
    ) -> Tensor:
        """Return each target's part of a row's dot product with a direction, by taking it as a row of its own."""
        with torch.no_grad():
            log_probs = objectives.label_log_probs(self._model.logits(batch), batch.labels)
        weights = objectives.token_weights(self._objective, log_probs, [row])
        target_rows = [
            Encoded(sequence.ids, np.arange(len(sequence.ids)) == position)
            for sequence in self._objective.sequences(row)
            for position in np.flatnonzero(sequence.targets)
        ]
        cross_entropy = Gradients(self._model, self._parameters, self.slow_parameters, CROSS_ENTROPY)
        directions = {name: values[None] for name, values in direction.items()}
        dots = cross_entropy.dots(target_rows, directions, unit=False, advance=advance)
        return weights * to_device(dots[:, 0], weights.device)

    def _norms_of(self, rows: Sequence[RowT], advance: Advance) -> Tensor:
        """Return [rows]: the norms of the rows' whole gradients."""
        squared_norms = torch.zeros(len(rows), dtype=torch.float64, device=self._model.device)

        def add(gradients: FactoredGradients) -> None:
            squared_norms[to_device(gradients.rows, self._model.device)] += gradients.squared_norms()

        self.visit(rows, add, advance)
        return _norms(squared_norms)

    @property
    def _can_keep_gradients(self) -> bool:
        """Whether there is room for a batch's factors and a row's slow gradients until the backward pass has ended.

        The factors are nearly as large as the activations, so keeping them would undo activation checkpointing.
        """
        slow = [self._parameters[name] for name in self.slow_parameters]
        slow_bytes = sum(parameter.numel() * parameter.dtype.itemsize for parameter in slow)
        return not self._model.checkpointing and slow_bytes <= self._model.gradient_bytes

    def _inputs(self, row: RowT) -> RowInputs:
        return batching.target_inputs(self._objective.sequences(row))

    def _batches(self, rows: Sequence[RowT]) -> Iterator[Batch]:
        return self._model.gradient_batches([self._inputs(row) for row in rows])

    def _forward(self, batch: Batch, batch_rows: Sequence[RowT]) -> LossGradient:
        return loss_gradient.forward(self._model, batch, self._objective, batch_rows, self._needs_head)

    def _visit_fast(self, rows: Sequence[RowT], batch: Batch, visit: GradientsCallback) -> None:
        """Run one batch, and visit the gradients of every parameter on the fast path."""

        def on_factors(name: str, uses: list[Factor], row_scales: Tensor) -> None:
            visit(FactoredGradients(name, self._parameters[name].shape, batch.row_indices, row_scales, uses))

        batch_rows = [rows[index] for index in batch.row_indices]
        FactorHooks(self._model, self._fast_layers, batch, on_factors).run(partial(self._forward, batch, batch_rows))

    def _visit_slow(self, rows: Sequence[RowT], index: int, visit: GradientsCallback) -> None:
        """Visit one row's gradients for the slow parameters, one at a time, from a backward pass of its own."""
        if not self.slow_parameters:
            return
        batch = batching.single_batch([self._inputs(rows[index])], self._model.device)
        waiting = {name: self._parameters[name] for name in self.slow_parameters}

        def on_gradient(name: str, gradient: Tensor) -> None:
            del waiting[name]
            visit(FactoredGradients(name, gradient.shape, [index], start.row_scales, [Dense(gradient[None])]))

        with streaming_gradients(waiting, on_gradient) as tensors, torch.enable_grad():
            start = self._forward(batch, [rows[index]])
            start.backward(tensors)
        # An expert that saw no token of the row has no gradient, which is a gradient of zero.
        for name, parameter in list(waiting.items()):
            on_gradient(name, torch.zeros_like(parameter))

    def _visit_with_norms(
        self, rows: Sequence[RowT], batch: Batch, visit: Callable[[FactoredGradients, Tensor], None]
    ) -> None:
        """Visit a batch's gradients together with the norms of its rows' whole gradients.

        A norm is known only when the backward pass has ended, so all the factors are kept until then.
        """
        fast: list[FactoredGradients] = []
        if self._fast_layers:
            self._visit_fast(rows, batch, fast.append)
        squared_norms = torch.zeros(len(batch.row_indices), dtype=torch.float64, device=self._model.device)
        for gradients in fast:
            squared_norms += gradients.squared_norms()
        for slot, index in enumerate(batch.row_indices):
            slow: list[FactoredGradients] = []
            self._visit_slow(rows, index, slow.append)
            squared_norms[slot] += sum(gradients.squared_norms()[0] for gradients in slow)
            for gradients in slow:
                visit(gradients, _norms(squared_norms[slot]))
        norms = _norms(squared_norms)
        for gradients in fast:
            visit(gradients, norms)


def _norms(squared_norms: Tensor) -> Tensor:
    # Rounding in the cross terms of a tied parameter can leave a sum just below zero.
    return squared_norms.clamp(min=0).sqrt() + NORM_EPSILON
