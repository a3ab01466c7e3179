"""DataInf (Kwon et al., 2024), which estimates the inverse Fisher as the mean of the inverses of the rows' own.

One row's Fisher is the outer product of its gradient, whose damped inverse has a closed form. So for each parameter:

    correction = sum over the pool's rows of gradient * dot(gradient, reference) / (damping + |gradient|^2)
    query      = (reference - correction / rows) / damping
    score      = dot(gradient, query), summed over the parameters

where `gradient` is a row's, and `reference` is the references' mean gradient.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from rowsift_services.plugins import Arrays, Pass, RowGradients, Shapes, Shard, gradient_bytes
from rowsift_services.scoring.methods import _tensors
from rowsift_services.scoring.methods._common import REFERENCES_PASS
from rowsift_services.scoring.methods._influence import (
    QUERIES_PASS,
    READ_REFERENCES,
    SCORE_ROWS,
    InfluenceMethod,
    default_damping,
)
from rowsift_services.scoring.methods._tensors import ROW_COUNT

if TYPE_CHECKING:
    from torch import Tensor

_MEAN_SQUARES_PASS = "Measuring gradients"
_CORRECTIONS_PASS = "Correcting for curvature"


@dataclass(frozen=True, kw_only=True)
class DataInf(InfluenceMethod):
    """Influence, with a closed-form estimate of each parameter's inverse Fisher.

    By default a parameter's damping is a tenth of its gradients' mean squared entry. DATE-LM has 1e-5 for all.
    """

    def passes(self) -> list[Pass]:
        """Return the passes. The first is needed only for the default damping."""
        passes = [
            READ_REFERENCES,
            Pass(_CORRECTIONS_PASS, self._sum_corrections),
            Pass(QUERIES_PASS, self._make_queries, over="results"),
            SCORE_ROWS,
        ]
        if self.damping is None:
            passes.insert(0, Pass(_MEAN_SQUARES_PASS, _sum_mean_squares, shared=True))
        return passes

    def held_bytes(self, shapes: Shapes, columns: int) -> int:
        """Return the size of each column's reference and its correction."""
        return 2 * columns * gradient_bytes(shapes)

    def _sum_corrections(self, shard: Shard) -> Arrays:
        """Return the shard's part of each parameter's correction, for each column of references."""
        references = shard.device_results(REFERENCES_PASS)
        corrections = {name: reference.new_zeros(reference.shape) for name, reference in references.items()}

        def add_corrections(gradients: RowGradients) -> None:
            dots, squared_norms = gradients.dots_and_squares(references[gradients.name])
            damping = self._damping_for(gradients.name, shard)
            gradients.add_to(corrections[gradients.name], dots.T / (damping + squared_norms))

        shard.visit_gradients(add_corrections)
        return _tensors.with_row_count(corrections, shard)

    def _make_queries(self, shard: Shard) -> Arrays:
        corrections = shard.results[_CORRECTIONS_PASS]
        rows = int(corrections[ROW_COUNT])
        queries = {}
        for name, reference in shard.results[REFERENCES_PASS].items():
            queries[name] = (reference - corrections[name] / rows) / self._damping_for(name, shard)
        return queries

    def _damping_for(self, parameter: str, shard: Shard) -> float:
        if self.damping is not None:
            return self.damping
        # The gradients' mean squared entry is the mean eigenvalue of their Fisher.
        mean_squares = shard.results[_MEAN_SQUARES_PASS]
        return default_damping(float(mean_squares[parameter] / mean_squares[ROW_COUNT]))


def _sum_mean_squares(shard: Shard) -> Arrays:
    """Return, for each parameter, the sum over the shard's rows of their gradient's mean squared entry."""
    sums: dict[str, Tensor] = {}

    def add_mean_squares(gradients: RowGradients) -> None:
        _tensors.accumulate(sums, gradients.name, gradients.squared_norms().sum() / gradients.shape.numel())

    shard.visit_gradients(add_mean_squares)
    return _tensors.with_row_count(sums, shard)
