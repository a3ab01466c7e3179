"""DataInf (Kwon et al., 2024): each layer's inverse Fisher as the mean of the inverses of the rows' own."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rowsift_services.plugins import AGGREGATES, Arrays, Method, Pass, Shard
from rowsift_services.scoring.methods import _tensors
from rowsift_services.scoring.methods._tensors import RELATIVE_DAMPING, ROWS
from rowsift_services.scoring.methods.gradient import REFERENCES, SCORING

if TYPE_CHECKING:
    from rowsift_services.modeling.factors import RowGradients

_SIZES, _CORRECTIONS, _QUERIES = "Measuring gradients", "Correcting for curvature", "Inverting"


@dataclass(frozen=True, kw_only=True)
class DataInf(Method):
    """Influence, with a closed-form estimate of each parameter's inverse Fisher."""

    aggregates = AGGREGATES
    meaning = "An influence estimate: higher means that more weight on the row lowers a reference's loss more."

    # Default: for each parameter, a tenth of its gradients' mean squared entry. DATE-LM has 1e-5 for all.
    damping: float | None = None

    def __post_init__(self) -> None:
        _tensors.check_damping(self.damping)

    def passes(self) -> list[Pass]:
        return [
            *([] if self.damping else [Pass(_SIZES, self._measure, shared=True)]),
            Pass(REFERENCES, lambda shard: shard.gradient_sums(shard.weights), over="references"),
            Pass(_CORRECTIONS, self._correct),
            Pass(_QUERIES, self._invert, over="results"),
            Pass(SCORING, self._score),
        ]

    def _measure(self, shard: Shard) -> dict[str, Any]:
        totals: dict[str, Any] = {}
        shard.visit_gradients(lambda one: _tensors.add(totals, one.name, one.squared_norms().sum() / one.shape.numel()))
        return _tensors.stored(totals, shard)

    def _correct(self, shard: Shard) -> dict[str, Any]:
        """The sum over rows of g (g . q) / (damping + |g|^2), for each reference column q."""
        references = _tensors.on_device(shard.results[REFERENCES], shard)
        totals = {name: value.new_zeros(value.shape) for name, value in references.items()}

        def visit(one: "RowGradients") -> None:
            dots, squares = one.dots_and_squares(references[one.name])
            one.add_to(totals[one.name], dots.T / (self._damping(shard, one.name) + squares))

        shard.visit_gradients(visit)
        return _tensors.stored(totals, shard)

    def _invert(self, shard: Shard) -> Arrays:
        corrections = shard.results[_CORRECTIONS]
        return {
            name: (value - corrections[name] / int(corrections[ROWS])) / self._damping(shard, name)
            for name, value in shard.results[REFERENCES].items()
        }

    def _score(self, shard: Shard) -> NDArray[np.float64]:
        return shard.gradient_dots(shard.results[_QUERIES])

    def _damping(self, shard: Shard, name: str) -> float:
        if self.damping:
            return self.damping
        sizes = shard.results[_SIZES]
        # A parameter that no row moves, such as a new adapter's first matrix, counts for nothing.
        return RELATIVE_DAMPING * float(sizes[name] / sizes[ROWS]) or math.inf
