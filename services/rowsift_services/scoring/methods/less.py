"""LESS (Xia et al., 2024), which compares the step that Adam would take on a row with a reference's gradient.

At each checkpoint, from Adam's two moments there and the row's gradient:

    step  = (0.9 * first_moment + 0.1 * gradient) / sqrt(0.999 * second_moment + 0.001 * gradient^2 + 1e-8)
    score = cosine(step, reference)

The checkpoints' scores are averaged, weighted by their learning rates. With `projection`, the cosine is taken between
*sketches*: random projections of the step and of the reference.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from rowsift_services.plugins import (
    AGGREGATES,
    Arrays,
    InputError,
    Method,
    Pass,
    RowGradients,
    Shapes,
    Shard,
    gradient_bytes,
)
from rowsift_services.scoring.methods import _tensors
from rowsift_services.scoring.methods._common import (
    ADAM_BETA1,
    ADAM_BETA2,
    ADAM_EPSILON,
    NORM_EPSILON,
    REFERENCES_PASS,
    SCORING_PASS,
    checkpoint_rates,
    generator_for,
    normalise_rows,
)

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class LESS(Method):
    """Cosine between Adam's step on the row and each reference's gradient, at the checkpoints of a warm-up."""

    preparation = "warm-up"
    reads_training = True
    aggregates = AGGREGATES
    meaning = "A cosine, from -1 to 1: higher means that Adam's step on the row suits a reference better."
    neutral_score = 0.0

    # Compares random projections of this many dimensions; the paper has 8,192. With 0 the cosine is exact.
    projection: int = 0
    seed: int = 0
    # A learning rate for each checkpoint, in place of those that training recorded.
    rates: tuple[float, ...] = ()
    # The client reads these to warm up a model that has no optimiser state.
    warmup_rows: int | str = "5%"
    warmup_epochs: int = 4
    warmup_learning_rate: float = 2e-4
    warmup_lora_rank: int = 16

    def __post_init__(self) -> None:
        if min(self.projection, self.seed) < 0:
            raise InputError("projection and seed cannot be below 0. Give whole numbers from 0 up.")

    def passes(self) -> list[Pass]:
        return [Pass(REFERENCES_PASS, self._sum_references, over="references"), Pass(SCORING_PASS, self._score)]

    def weigh(self, rates: Sequence[float | None]) -> list[float]:
        known_rates = checkpoint_rates(rates, self.rates)
        return [rate / sum(known_rates) for rate in known_rates]

    def held_bytes(self, shapes: Shapes, columns: int) -> int:
        """Return the size of Adam's two moments, and of the references or of the projection."""
        size = gradient_bytes(shapes)
        # The projection has five bytes for each entry, where a gradient has four.
        return 2 * size + (size * 5 // 4 if self.projection else columns * size)

    def draw_projection(self, parameter: str, size: int) -> tuple[NDArray[np.int32], NDArray[np.int8]]:
        """Return the dimension of the sketch that each of a parameter's entries goes to, and its sign there."""
        generator = generator_for(self.seed, parameter)
        dimensions = generator.integers(self.projection, size=size, dtype=np.int32)
        signs = 2 * generator.integers(2, size=size, dtype=np.int8) - 1
        return dimensions, signs

    def _sum_references(self, shard: Shard) -> Arrays:
        # Pooled references are scaled to length 1 only after they are summed, in `_score`.
        if not self.projection:
            return shard.gradient_sums(shard.weights, unit=not shard.pooled)
        sketches = self._sketch(shard, as_adam_steps=False)
        if not shard.pooled:
            sketches = normalise_rows(sketches, NORM_EPSILON)
        return {"sketches": shard.weights @ sketches}

    def _score(self, shard: Shard) -> NDArray[np.float64]:
        references = shard.device_results(REFERENCES_PASS)
        if self.projection:
            steps = normalise_rows(self._sketch(shard, as_adam_steps=True), NORM_EPSILON)
            scores = steps @ shard.results[REFERENCES_PASS]["sketches"].T
        else:
            scores = _dot_unit_steps(shard, references)
        return scores / _tensors.gradient_norms(references) if shard.pooled else scores

    def _sketch(self, shard: Shard, *, as_adam_steps: bool) -> NDArray[np.float64]:
        """Return [rows, projection]: a sketch of each row's gradient, or of Adam's step on it.

        Each entry goes, with a random sign, to one random dimension. That is as accurate as a dense projection.
        """
        import torch

        device = shard.model.device
        sketches = torch.zeros(len(shard.positions), self.projection, dtype=torch.float64, device=device)

        @cache
        def projection_on_device(parameter: str, size: int) -> "tuple[Tensor, Tensor]":
            dimensions, signs = self.draw_projection(parameter, size)
            return torch.as_tensor(dimensions, device=device), torch.as_tensor(signs, device=device)

        def add_to_sketches(gradients: RowGradients) -> None:
            dimensions, signs = projection_on_device(gradients.name, gradients.shape.numel())
            formed = _adam_steps(shard, gradients) if as_adam_steps else gradients.formed()
            for rows, values in formed:
                projected = values.new_zeros(len(rows), self.projection)
                _tensors.add_to_rows(sketches, rows, projected.index_add_(1, dimensions, values.flatten(1) * signs))

        shard.visit_gradients(add_to_sketches)
        return sketches.cpu().numpy()


def _dot_unit_steps(shard: Shard, references: Mapping[str, "Tensor"]) -> NDArray[np.float64]:
    """Return [rows, columns]: Adam's step on each row, scaled to length 1, dotted with each column's reference."""
    import torch

    dots = torch.zeros(len(shard.positions), len(shard.weights), dtype=torch.float64, device=shard.model.device)
    squared_norms = dots.new_zeros(len(shard.positions))

    def add_products(gradients: RowGradients) -> None:
        for rows, steps in _adam_steps(shard, gradients):
            flat_steps = steps.flatten(1)
            _tensors.add_to_rows(dots, rows, flat_steps @ references[gradients.name].flatten(1).T)
            _tensors.add_to_rows(squared_norms, rows, flat_steps.square().sum(1))

    shard.visit_gradients(add_products)
    norms = squared_norms.sqrt() + NORM_EPSILON
    return (dots / norms[:, None]).cpu().numpy()


def _adam_steps(shard: Shard, gradients: RowGradients) -> Iterator[tuple[list[int], "Tensor"]]:
    """Yield a few rows at a time, with Adam's step on each. As in the paper's code, there is no bias correction."""
    moments = shard.moments(gradients.name)
    if moments is None:
        raise InputError("A checkpoint has no optimiser state. Give models that `rowsift train` wrote.")
    first_moment, second_moment, _ = moments
    for rows, gradient in gradients.formed():
        # The paper's code also adds epsilon under the root, and not after it.
        variance = ADAM_BETA2 * second_moment + (1 - ADAM_BETA2) * gradient.square() + ADAM_EPSILON
        yield rows, (ADAM_BETA1 * first_moment + (1 - ADAM_BETA1) * gradient) * variance.rsqrt()
