"""DataInf (Kwon et al., 2024): each layer's inverse Fisher as the mean of the inverses of the rows' own."""

import math
from dataclasses import dataclass
from typing import Any

from rowsift_services.plugins import Arrays, Pass, RowGradients, Shard
from rowsift_services.scoring.methods import _tensors
from rowsift_services.scoring.methods._influence import (
    QUERIES,
    READ_REFERENCES,
    RELATIVE_DAMPING,
    SCORE_ROWS,
    Influence,
)
from rowsift_services.scoring.methods._tensors import ROWS
from rowsift_services.scoring.methods.gradient import REFERENCES

_SIZES, _CORRECTIONS = "Measuring gradients", "Correcting for curvature"


@dataclass(frozen=True, kw_only=True)
class DataInf(Influence):
    """Influence, with a closed-form estimate of each parameter's inverse Fisher.

    By default a parameter's damping is a tenth of its gradients' mean squared entry. DATE-LM has 1e-5 for all.
    """

    def passes(self) -> list[Pass]:
        return [
            *([] if self.damping else [Pass(_SIZES, self._measure, shared=True)]),
            READ_REFERENCES,
            Pass(_CORRECTIONS, self._correct),
            Pass(QUERIES, self._invert, over="results"),
            SCORE_ROWS,
        ]

    def _measure(self, shard: Shard) -> dict[str, Any]:
        totals: dict[str, Any] = {}
        shard.visit_gradients(lambda one: _tensors.add(totals, one.name, one.squared_norms().sum() / one.shape.numel()))
        return _tensors.stored(totals, shard)

    def _correct(self, shard: Shard) -> dict[str, Any]:
        """The sum over rows of g (g . q) / (damping + |g|^2), for each reference column q."""
        references = _tensors.on_device(shard.results[REFERENCES], shard)
        totals = {name: value.new_zeros(value.shape) for name, value in references.items()}

        def visit(one: RowGradients) -> None:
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

    def _damping(self, shard: Shard, name: str) -> float:
        if self.damping:
            return self.damping
        sizes = shard.results[_SIZES]
        # A parameter that no row moves, such as a new adapter's first matrix, counts for nothing.
        return RELATIVE_DAMPING * float(sizes[name] / sizes[ROWS]) or math.inf
