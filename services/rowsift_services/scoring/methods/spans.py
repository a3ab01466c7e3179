"""`spans`, which looks for a habit in a few tokens of a row. A mean over the whole row would drown it in the topic.

A target token's *vector* is its hidden states at several layers, whitened on a sample of the pool. A *span* is a run of
`length` tokens. Each reference is narrowed to its span that is most like the other references, and then:

    direction = mean over a column's references of the unit mean vector of that span
    score     = max over the row's spans of the mean of dot(vector, direction)
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from rowsift_services.plugins import Arrays, InputError, Method, Pass, Shard
from rowsift_services.scoring.methods import _tensors, _whitening
from rowsift_services.scoring.methods._common import (
    REFERENCES_PASS,
    SAMPLE_PASS,
    SCORING_PASS,
    UNPOOLED_AGGREGATES,
    WHITENING_PASS,
)

if TYPE_CHECKING:
    from torch import Tensor

_NARROWING_PASS = "Finding what they share"
_MAX_STATE_WIDTH = 768
# Times a layer's mean eigenvalue. A sample has many more tokens than rows, so this is less than fusion's.
_RELATIVE_DAMPING = 0.3
_MIN_DAMPING = 1e-6
_MIN_NORM = 1e-10


@dataclass(frozen=True, kw_only=True)
class Spans(Method):
    """The row's few tokens that are most like what the references share, by whitened hidden states."""

    needs_gradients = False
    aggregates = UNPOOLED_AGGREGATES
    meaning = "A cosine of hidden states at the row's best span, from -1 to 1: higher means more like a reference."
    neutral_score = 0.0

    # The number of target tokens in a span.
    length: int = 6
    # How many rows stand for the pool.
    sample_rows: int = 256

    def __post_init__(self) -> None:
        if min(self.length, self.sample_rows) < 1:
            raise InputError("spans needs a length and sample_rows from 1 up.")

    def passes(self) -> list[Pass]:
        """Return the passes. The references are read twice, since narrowing one needs the mean of the others."""
        return [
            Pass(SAMPLE_PASS, _sum_moments, sample=self.sample_rows),
            Pass(WHITENING_PASS, _fit_whitening, over="results"),
            Pass(REFERENCES_PASS, _sum_whole_references, over="references"),
            Pass(_NARROWING_PASS, self._sum_narrowed_references, over="references"),
            Pass(SCORING_PASS, self._score),
        ]

    def _sum_narrowed_references(self, shard: Shard) -> Arrays:
        """Return each column's direction, from each reference's span that is most like the column's other references.

        That span is what the references have in common, which leaves each one's topic out.
        """
        whole_directions = shard.results[REFERENCES_PASS]["directions"]
        weights = shard.weights
        directions = np.zeros_like(whole_directions)
        for windows, vectors in _join_windows(shard, _token_vectors(shard)):
            column = weights[:, windows[0]].argmax()
            weight = weights[column, windows].sum()
            direction = _mean_direction(vectors)
            is_alone_in_column = np.isclose(weight, 1)
            if not is_alone_in_column:
                others = vectors.new_tensor(whole_directions[column] - weight * direction)
                best_start = int(self._span_means(vectors @ others).argmax())
                direction = _mean_direction(vectors[best_start : best_start + self.length])
            directions[column] += weight * direction
        return {"directions": directions}

    def _score(self, shard: Shard) -> NDArray[np.float64]:
        directions = shard.device_results(_NARROWING_PASS)["directions"].float()
        # The dot products are taken before the windows are joined, since they take far less memory than the vectors.
        window_dots = ((index, vectors @ directions.T) for index, vectors in _token_vectors(shard))
        scores = directions.new_zeros(len(shard.positions), len(directions))
        for windows, dots in _join_windows(shard, window_dots):
            _tensors.add_to_rows(scores, windows, self._span_means(dots).amax(0))
        return scores.double().cpu().numpy()

    def _span_means(self, token_values: "Tensor") -> "Tensor":
        """Return the mean over each span of a row's tokens. A row that is shorter than a span is one span."""
        span_length = min(self.length, len(token_values))
        return token_values.unfold(0, span_length, 1).mean(-1)


def _sum_moments(shard: Shard) -> Arrays:
    """Return the number of target tokens, and each layer's sums of their states and of the states' outer products."""
    sums: dict[str, Tensor] = {}
    for _, states in _projected_states(shard):
        _tensors.accumulate(sums, "tokens", states.new_full([1], states.shape[1]).double())
        _tensors.accumulate(sums, "sums", states.sum(1).double())
        _tensors.accumulate(sums, "products", (states.mT @ states).double())
    return _tensors.with_row_count(sums, shard)


def _fit_whitening(shard: Shard) -> Arrays:
    """Return each layer's mean state, as [layers, 1, width], and its whitening matrix."""
    moments = shard.results[SAMPLE_PASS]
    means = moments["sums"][:, None] / moments["tokens"]
    covariances = moments["products"] / moments["tokens"] - means.mT * means
    whiteners = _whitening.whitening_matrix(covariances, _RELATIVE_DAMPING, _MIN_DAMPING)
    return {"means": means.astype(np.float32), "whiteners": whiteners.astype(np.float32)}


def _sum_whole_references(shard: Shard) -> Arrays:
    """Return each column's direction from all the tokens of its references."""
    by_window: dict[int, NDArray[np.float64]] = {}
    for windows, vectors in _join_windows(shard, _token_vectors(shard)):
        by_window |= dict.fromkeys(windows, _mean_direction(vectors))
    directions = np.stack([by_window[index] for index in sorted(by_window)])
    return {"directions": shard.weights @ directions}


def _projected_states(shard: Shard) -> Iterator[tuple[int, "Tensor"]]:
    """Yield each window's index, with its states as [layers, target tokens, width], each of length 1."""
    import torch

    projection = _whitening.projections_on_device(shard, seed=0)
    for index, layers in shard.token_states():
        chosen = [layers[layer].float() for layer in _whitening.spaced_layers(len(layers))]
        projected = [states @ projection("spans", states.shape[1], _MAX_STATE_WIDTH) for states in chosen]
        # A model's last layer may be narrower than the others, as in OPT-350M.
        width = max(states.shape[1] for states in projected)
        padded = [torch.nn.functional.pad(states, (0, width - states.shape[1])) for states in projected]
        yield index, _normalise(torch.stack(padded))


def _token_vectors(shard: Shard) -> Iterator[tuple[int, "Tensor"]]:
    """Yield each window's index, with its target tokens' vectors: the whitened layers side by side, at length 1."""
    fitted = shard.device_results(WHITENING_PASS)
    for index, states in _projected_states(shard):
        whitened = _normalise((states - fitted["means"]) @ fitted["whiteners"])
        side_by_side = whitened.transpose(0, 1).flatten(1)
        yield index, _normalise(side_by_side)


def _join_windows(shard: Shard, by_window: Iterable[tuple[int, "Tensor"]]) -> Iterator[tuple[list[int], "Tensor"]]:
    """Take the windows' per-token values in any order, and yield each row's window indices with its values joined.

    Joining them finds a span that crosses from one window of a long row into the next.
    """
    import torch

    windows_by_position = defaultdict(list)
    for index, position in enumerate(shard.positions):
        windows_by_position[position].append(index)
    pending = {}
    for index, values in by_window:
        pending[index] = values
        windows = windows_by_position[shard.positions[index]]
        if all(window in pending for window in windows):
            yield windows, torch.cat([pending.pop(window) for window in windows])


def _mean_direction(vectors: "Tensor") -> NDArray[np.float64]:
    return _normalise(vectors.mean(0)).double().cpu().numpy()


def _normalise(vectors: "Tensor") -> "Tensor":
    return vectors / vectors.norm(dim=-1, keepdim=True).clamp(min=_MIN_NORM)
