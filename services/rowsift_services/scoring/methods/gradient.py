"""Methods that multiply a row's loss gradient with the references' gradients.

    grad-dot = dot(gradient, reference)
    grad-sim = dot(gradient, reference) / (|gradient| * |reference|)
    tracin   = sum over checkpoints of learning rate * grad-dot

A mean of dot products is one dot product with a mean. So the references' gradients are summed first, one sum for each
column, and any number of references costs one pass over the pool.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from rowsift_services.plugins import AGGREGATES, Arrays, Method, Pass, Shard
from rowsift_services.scoring.methods._common import REFERENCES_PASS, SCORING_PASS, checkpoint_rates
from rowsift_services.scoring.methods._tensors import gradient_norms


@dataclass(frozen=True, kw_only=True)
class GradDot(Method):
    """Dot product between the loss gradients of the row and of each reference."""

    aggregates = AGGREGATES
    meaning = "A dot product of gradients: higher means that a step on the row lowers a reference's loss more."
    neutral_score = 0.0
    is_cosine: ClassVar[bool] = False

    def passes(self) -> list[Pass]:
        return [Pass(REFERENCES_PASS, self._sum_references, over="references"), Pass(SCORING_PASS, self._score)]

    def _sum_references(self, shard: Shard) -> Arrays:
        # Pooled references are scaled to length 1 only after they are summed, in `_score`.
        return shard.gradient_sums(shard.weights, unit=self.is_cosine and not shard.pooled)

    def _score(self, shard: Shard) -> NDArray[np.float64]:
        references = shard.device_results(REFERENCES_PASS)
        dots = shard.gradient_dots(references, unit=self.is_cosine)
        if self.is_cosine and shard.pooled:
            return dots / gradient_norms(references)
        return dots


@dataclass(frozen=True, kw_only=True)
class GradSim(GradDot):
    """Cosine between the loss gradients of the row and of each reference."""

    meaning = "A cosine of gradients, from -1 to 1: higher means that a step on the row suits a reference better."
    is_cosine = True


@dataclass(frozen=True, kw_only=True)
class TracIn(GradDot):
    """Gradient dot products at several checkpoints, each weighted by its learning rate."""

    reads_training = True
    meaning = "A sum of learning rates times gradient dot products: how far the row lowered a reference's loss."

    # A learning rate for each checkpoint, in place of those that training recorded.
    rates: tuple[float, ...] = ()

    def weigh(self, rates: Sequence[float | None]) -> list[float]:
        return checkpoint_rates(rates, self.rates)
