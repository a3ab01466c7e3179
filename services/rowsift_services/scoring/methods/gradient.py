"""Products of loss gradients. A mean of dot products is one dot product with a mean, so references cost one pass."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from rowsift_services.plugins import Arrays, Method, Pass, Shard

_REFERENCES = "Reading references"
# No parameter has this name.
_COUNT = "#"


@dataclass(frozen=True, kw_only=True)
class GradDot(Method):
    """Dot product between the loss gradients of the row and of each reference."""

    meaning = "The mean dot product over the references. Higher means that a step on the row lowers their loss more."
    unit: ClassVar[bool] = False

    def passes(self) -> list[Pass]:
        return [Pass(_REFERENCES, self._gather, over="references"), Pass("Scoring rows", self._score)]

    def _gather(self, shard: Shard) -> Arrays:
        return {**shard.gradient_sum(unit=self.unit), _COUNT: np.array(len(shard.positions))}

    def _score(self, shard: Shard) -> NDArray[np.float64]:
        references = shard.results[_REFERENCES]
        return shard.gradient_dots(references, unit=self.unit) / references[_COUNT]


@dataclass(frozen=True, kw_only=True)
class GradSim(GradDot):
    """Cosine between the loss gradients of the row and of each reference."""

    meaning = (
        "The mean cosine over the references, from -1 to 1. Higher means that a step on the row suits them better."
    )
    unit = True
