"""What the influence methods share.

A row's score is its gradient dotted with a *query*. The query is a reference's gradient times the inverse of the pool's
damped Fisher matrix, taken for each parameter on its own. The methods differ in how they estimate that inverse.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rowsift_services.plugins import AGGREGATES, Arrays, InputError, Method, Pass, Shard
from rowsift_services.scoring.methods._common import REFERENCES_PASS, SCORING_PASS

# The name of the pass whose result is the queries.
QUERIES_PASS = "Inverting"
# A parameter's default damping, as a share of its Fisher's mean eigenvalue.
_RELATIVE_DAMPING = 0.1


def _sum_reference_gradients(shard: Shard) -> Arrays:
    return shard.gradient_sums(shard.weights)


def _dot_with_queries(shard: Shard) -> NDArray[np.float64]:
    return shard.gradient_dots(shard.device_results(QUERIES_PASS))


READ_REFERENCES = Pass(REFERENCES_PASS, _sum_reference_gradients, over="references")
SCORE_ROWS = Pass(SCORING_PASS, _dot_with_queries)


def default_damping(mean_eigenvalue: float) -> float:
    """Return a parameter's damping where the user has set none."""
    damping = _RELATIVE_DAMPING * mean_eigenvalue
    # A parameter that no row moves, such as a new adapter's first matrix, must count for nothing.
    return math.inf if damping == 0 else damping


@dataclass(frozen=True, kw_only=True)
class InfluenceMethod(Method):
    """A method that estimates how a reference's loss would change if training gave a row more weight."""

    aggregates = AGGREGATES
    meaning = "An influence estimate: higher means that more weight on the row lowers a reference's loss more."
    neutral_score = 0.0

    # What is added to the Fisher's diagonal. By default it is relative to each parameter's own curvature.
    damping: float | None = None

    def __post_init__(self) -> None:
        if self.damping is not None and not 0 < self.damping < math.inf:
            raise InputError(f"damping cannot be {self.damping}. Give a number above 0, or leave it out.")
