"""`fusion`, the default method, which combines three signals from one pass over the model.

A row has a *similarity* to a reference in each signal: the whitened cosine of their gradients, the whitened cosine of
their hidden states, and BM25 over their tokens. A random sample of the pool shows what similarity is usual:

    standard score = (similarity - the sample's mean) / the sample's standard deviation
    score          = sum over the signals of share * standard score

A signal's share grows with how far it lifts the references, scored against each other, above the sample. This module
reads the rows' features from the model, and `_fusion_math` does the arithmetic.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from rowsift_services.plugins import Arrays, InputError, Method, Pass, RowGradients, Shapes, Shard
from rowsift_services.scoring.methods import _fusion_math, _tensors, _whitening
from rowsift_services.scoring.methods._common import (
    REFERENCES_PASS,
    SAMPLE_PASS,
    SCORING_PASS,
    UNPOOLED_AGGREGATES,
    WHITENING_PASS,
    generator_for,
)
from rowsift_services.scoring.methods._fusion_math import GRADIENTS, LENGTHS, STATES, TOKENS

if TYPE_CHECKING:
    from torch import Size, Tensor

_SAMPLE_POSITIONS = "sample/positions"
_SAMPLE_SCORES = "sample/scores"
_MAX_STATE_WIDTH = 512
# A covariance has side ** 4 entries for each weight matrix.
_MAX_SIDE = 64
# A shard of short rows may have thousands, whose features would not fit on a device together.
_MAX_ROWS_AT_ONCE = 512
_MIN_RELIABLE_SAMPLE = 50


@dataclass(frozen=True, kw_only=True)
class Fusion(Method):
    """Whitened gradients, whitened hidden states and BM25, weighted by how well each finds the references."""

    default_parameters = "all-linear"
    in_blocks = False
    aggregates = UNPOOLED_AGGREGATES
    meaning = "A mean of standard scores: above 0 means more like a reference than the pool's rows are on average."
    neutral_score = 0.0

    # How many rows stand for the pool.
    sample_rows: int = 1024
    # A weight matrix's gradient is projected to a square of this side.
    side: int = 16
    seed: int = 0

    def __post_init__(self) -> None:
        if self.sample_rows < 2 or not 1 <= self.side <= _MAX_SIDE or self.seed < 0:
            raise InputError(f"fusion needs sample_rows from 2 up, side from 1 to {_MAX_SIDE} and seed from 0 up.")

    def passes(self) -> list[Pass]:
        """Return the passes. The first two keep every row's features, where most passes keep a sum."""
        return [
            Pass(REFERENCES_PASS, self._read_features, over="references", reduce=_concatenate),
            Pass(SAMPLE_PASS, self._read_sample, reduce=_concatenate, sample=self.sample_rows),
            Pass(WHITENING_PASS, self._fit, over="results"),
            Pass(SCORING_PASS, self._score),
        ]

    def held_bytes(self, shapes: Shapes, columns: int) -> int:
        """Return the bytes of the projections, and of the features of the rows that are read at once."""
        projections = sum(shape[-2] + shape[-1] for shape in shapes.values() if _holds_matrices(shape)) * self.side
        return 4 * (projections + _MAX_ROWS_AT_ONCE * self._feature_count(shapes))

    def host_bytes(self, shapes: Shapes, rows: int | None) -> int:
        """Return what the fit takes, which is about four copies of the sample's features in float32."""
        return 4 * 4 * min(rows or self.sample_rows, self.sample_rows) * self._feature_count(shapes)

    def _feature_count(self, shapes: Shapes) -> int:
        matrix_count = sum(map(_holds_matrices, shapes.values()))
        return matrix_count * self.side**2 + _whitening.LAYERS_READ * _MAX_STATE_WIDTH

    def draw_expert_signs(self, parameter: str, shape: Sequence[int]) -> NDArray[np.int8]:
        """Return the random signs with which a layer's experts' squares, [experts, side, side], are added into one.

        The sum is a random projection of all of them together. In its dot products, what two rows do to different
        experts cancels on average. It is as small as a dense layer's square, however many experts there are.
        """
        return 2 * generator_for(self.seed, f"{parameter} experts").integers(2, size=shape, dtype=np.int8) - 1

    def _read_sample(self, shard: Shard) -> Arrays:
        return {**self._read_features(shard), _SAMPLE_POSITIONS: np.array(shard.positions)}

    def _fit(self, shard: Shard) -> Arrays:
        """Return what scoring needs, with the scores of the sample's own rows."""
        sample = shard.results[SAMPLE_PASS]
        sample_size = len(sample[_SAMPLE_POSITIONS])
        if sample_size < _MIN_RELIABLE_SAMPLE:
            shard.notice(
                f"fusion has only {sample_size} usable rows to learn what is usual from, so its scores are rough."
            )
        fitted, sample_scores, shares = _fusion_math.fit(sample, shard.results[REFERENCES_PASS], shard.weights)
        listed_shares = ", ".join(f"{signal} by {share:.2f}" for signal, share in shares.items())
        shard.notice(f"fusion weighs {listed_shares}.")
        return {**fitted, _SAMPLE_POSITIONS: sample[_SAMPLE_POSITIONS], _SAMPLE_SCORES: sample_scores}

    def _score(self, shard: Shard) -> NDArray[np.float64]:
        """Score the rows. Those of the sample were scored in the fit, so no row goes through the model twice."""
        fitted = shard.results[WHITENING_PASS]
        positions = np.array(shard.positions)
        scores = np.zeros((len(positions), len(shard.weights)))

        # The sample has only the first window of a long row, so later windows are still to be scored.
        is_first_window = np.diff(positions, prepend=-1) > 0
        is_sampled = is_first_window & np.isin(positions, fitted[_SAMPLE_POSITIONS])
        places_in_sample = np.searchsorted(fitted[_SAMPLE_POSITIONS], positions[is_sampled])
        scores[is_sampled] = fitted[_SAMPLE_SCORES][places_in_sample]
        shard.advance(int(is_sampled.sum()))

        unscored = np.flatnonzero(~is_sampled).tolist()
        for start in range(0, len(unscored), _MAX_ROWS_AT_ONCE):
            indices = unscored[start : start + _MAX_ROWS_AT_ONCE]
            scores[indices] = _fusion_math.score(self._read_together(shard.only(*indices)), fitted)
        return scores

    def _read_features(self, shard: Shard) -> Arrays:
        """Return the rows' projected gradients, projected hidden states and tokens, laid out for `_fusion_math`."""
        indices = range(len(shard.positions))
        if len(indices) > _MAX_ROWS_AT_ONCE:
            starts = indices[::_MAX_ROWS_AT_ONCE]
            parts = (shard.only(*indices[start : start + _MAX_ROWS_AT_ONCE]) for start in starts)
            return reduce(_concatenate, map(self._read_features, parts))
        return self._read_together(shard)

    def _read_together(self, shard: Shard) -> Arrays:
        """Return the features of so few rows that they fit on the device together."""
        from rowsift_services.modeling.devices import to_device

        if not any(_holds_matrices(parameter.shape) for parameter in shard.parameters.values()):
            raise InputError("fusion reads the gradients of matrices, and --parameters chooses none. Give all-linear.")
        blocks: dict[str, Tensor] = {}
        projection = _whitening.projections_on_device(shard, self.seed)

        @cache
        def on_device(rows: tuple[int, ...]) -> "Tensor":
            return to_device(rows, shard.model.device)

        @cache
        def expert_signs(name: str, shape: "Size") -> "Tensor":
            return to_device(self.draw_expert_signs(name, shape), shard.model.device)

        def store(block: str, rows: list[int], values: "Tensor") -> None:
            if block not in blocks:
                blocks[block] = values.new_zeros(len(shard.positions), values.shape[1])
            blocks[block][on_device(tuple(rows))] = values

        def store_gradients(gradients: RowGradients) -> None:
            """Project a weight's gradients to a square. Biases and norms are left out."""
            if not _holds_matrices(gradients.shape):
                return
            left = projection(f"{gradients.name} 0", gradients.shape[-2], self.side)
            right = projection(f"{gradients.name} 1", gradients.shape[-1], self.side)
            for rows, squares in gradients.projected(left, right).formed():
                if len(gradients.shape) == 3:
                    squares = (squares * expert_signs(gradients.name, squares.shape[1:])).sum(1)
                store(f"{GRADIENTS}/{gradients.name}", rows, squares.flatten(1))

        def store_states(rows: list[int], layers: Sequence["Tensor"]) -> None:
            for layer in _whitening.spaced_layers(len(layers)):
                states = layers[layer]
                basis = projection(STATES, states.shape[1], _MAX_STATE_WIDTH)
                store(f"{STATES}/{layer}", rows, states @ basis.to(states.dtype))

        shard.visit_gradients(store_gradients, store_states)
        token_ids = [ids for ids, _ in shard.tokens]
        return {
            **_tensors.to_arrays(blocks),
            TOKENS: np.concatenate(token_ids),
            LENGTHS: np.array([len(ids) for ids in token_ids]),
        }


def _holds_matrices(shape: Sequence[int]) -> bool:
    """Return whether a parameter is a matrix or a stack of experts. A convolution's [channels, 1, n] is not."""
    return len(shape) == 2 or (len(shape) == 3 and min(shape[1:]) > 1)


def _concatenate(first: Arrays, second: Arrays) -> Arrays:
    return {name: np.concatenate([first[name], second[name]]) for name in first}
