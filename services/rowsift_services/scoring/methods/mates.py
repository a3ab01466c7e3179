"""MATES (Yu et al., 2024), which measures what a step on some rows does to the references, and predicts the rest.

    mates-probe = the references' loss - their loss after one Adam step on the row's clipped gradient
    mates       = the output of a regressor that was fitted to `mates-probe` on a part of the pool

The client runs the probes and fits the regressor, so what `mates` does here is to run that regressor as a classifier.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from rowsift_services.plugins import Arrays, InputError, Method, Pass, RowGradients, Shapes, Shard, gradient_bytes
from rowsift_services.scoring.methods import _tensors
from rowsift_services.scoring.methods._common import (
    ADAM_BETA1,
    ADAM_BETA2,
    ADAM_EPSILON,
    REFERENCES_PASS,
    UNPOOLED_AGGREGATES,
)
from rowsift_services.scoring.methods.classifier import Classifier

if TYPE_CHECKING:
    from torch import Tensor, nn

_MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True, kw_only=True)
class Probe(Method):
    """How far one Adam step on the row lowers each reference's loss. It reads all references for every row."""

    reads_training = True
    allows_bfloat16 = False
    aggregates = UNPOOLED_AGGREGATES
    meaning = "A reference's loss before a step on the row, less its loss after it: higher is better."
    neutral_score = 0.0

    learning_rate: float = 1e-5

    def __post_init__(self) -> None:
        if not 0 < self.learning_rate < 1:
            raise InputError(f"learning_rate cannot be {self.learning_rate}. Give a number between 0 and 1.")

    def passes(self) -> list[Pass]:
        return [Pass(REFERENCES_PASS, self._measure_references, over="results"), Pass("Probing rows", self._score)]

    def held_bytes(self, shapes: Shapes, columns: int) -> int:
        """Return the size of a row's gradient, whose place the stepped weights take, and Adam's two moments."""
        return 3 * gradient_bytes(shapes)

    def _measure_references(self, shard: Shard) -> Arrays:
        return {"losses": _column_losses(shard)}

    def _score(self, shard: Shard) -> NDArray[np.float64]:
        """Step on each row in turn, and measure the references again."""
        import torch

        losses_before = shard.results[REFERENCES_PASS]["losses"]
        scores = np.zeros((len(shard.positions), len(shard.weights)))
        for index in range(len(scores)):
            if shard.model.dtype == torch.bfloat16:
                shard.skip(index, "one step is lost in bfloat16's rounding; use --precision float32")
                continue
            with _replacing_parameters(shard.model, self._step_on_row(shard, index)):
                scores[index] = losses_before - _column_losses(shard)
        return scores

    def _step_on_row(self, shard: Shard, index: int) -> dict[str, "Tensor"]:
        """Return the parameters, by name, as they would be after one Adam step on a row's clipped gradient."""
        gradients = _row_gradient(shard, index)
        (norm,) = _tensors.gradient_norms(gradients)
        clipping = min(1, _MAX_GRADIENT_NORM / float(norm))
        stepped = {}
        for name, parameter in shard.parameters.items():
            step = _adam_step(shard, name, clipping * gradients.pop(name)[0])
            stepped[name] = parameter.sub(step, alpha=self.learning_rate).to(parameter.dtype)
        return stepped


@contextmanager
def _replacing_parameters(network: "nn.Module", values: Mapping[str, "Tensor"]) -> Iterator[None]:
    """Give a network other values for some parameters, within the block. Quantised ones could not be overwritten."""
    from torch import nn

    replacements = {
        id(network.get_parameter(name)): nn.Parameter(value, requires_grad=False) for name, value in values.items()
    }
    # A tied parameter is in several modules.
    places = [
        (module, role, parameter)
        for module in network.modules()
        for role, parameter in module.named_parameters(recurse=False)
        if id(parameter) in replacements
    ]
    try:
        for module, role, parameter in places:
            setattr(module, role, replacements[id(parameter)])
        yield
    finally:
        for module, role, parameter in places:
            setattr(module, role, parameter)


def _row_gradient(shard: Shard, index: int) -> dict[str, "Tensor"]:
    """Return one row's gradient, [1, ...] by parameter name. It stays on the device, which `gradient_sums` leaves."""
    import torch

    totals = {name: torch.zeros_like(parameter)[None] for name, parameter in shard.parameters.items()}
    weights = torch.ones(1, 1, dtype=torch.float64, device=shard.model.device)

    def add(gradients: RowGradients) -> None:
        gradients.add_to(totals[gradients.name], weights)

    shard.only(index).visit_gradients(add)
    return totals


def _column_losses(shard: Shard) -> NDArray[np.float64]:
    """Return the mean loss of each column's references, under the model's present weights."""
    return shard.weights @ shard.reference_losses()


def _adam_step(shard: Shard, parameter: str, gradient: "Tensor") -> "Tensor":
    """Return Adam's bias-corrected step for a gradient, from the model's own optimiser state or else from a new one."""
    first_moment, second_moment, steps_taken = shard.moments(parameter) or (0, 0, 0)
    step_number = steps_taken + 1
    mean = (ADAM_BETA1 * first_moment + (1 - ADAM_BETA1) * gradient) / (1 - ADAM_BETA1**step_number)
    variance = (ADAM_BETA2 * second_moment + (1 - ADAM_BETA2) * gradient.square()) / (1 - ADAM_BETA2**step_number)
    return mean / (variance.sqrt() + ADAM_EPSILON)


@dataclass(frozen=True, kw_only=True)
class MATES(Classifier):
    """A regressor's prediction of `mates-probe`, after it is fitted to that on some of the rows."""

    preparation = "regressor"
    reads_training = True
    meaning = "The predicted fall in the references' loss after a step on the row, in standard deviations."

    # The client reads these to run the probes and to fit the regressor.
    probe_rows: int | str = "10%"
    probe_learning_rate: float = 1e-5
    regressor: str = "google-bert/bert-base-uncased"
    regressor_epochs: int = 5
    regressor_learning_rate: float = 5e-5
    seed: int = 0
