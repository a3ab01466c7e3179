"""Decides what `--precision auto` means for a scoring job: the fastest arithmetic that ranks the pool rightly."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rowsift_services.data.tables import Dataset, DatasetRow
from rowsift_services.scoring.context import ScoringContext
from rowsift_services.scoring.passes import score_in_memory
from rowsift_services.scoring.rows import sample_indices

_SAMPLE_ROWS = 64
_SAMPLE_REFERENCES = 16
# The check scores its sample twice, which a smaller pool would not pay back.
_MIN_POOL_ROWS = 10 * _SAMPLE_ROWS
_MIN_CORRELATION = 0.99
# Float32 weights, multiplied on a GPU's tensor cores. Only `auto` chooses it, and only after the check.
_TF32 = "tf32"


def weight_precision(precision: str) -> str:
    """Return the type of the model's weights, for a precision that `choose_precision` returned or the user gave."""
    return "float32" if precision == _TF32 else precision


def computing_in(precision: str) -> AbstractContextManager[None]:
    """Return the context in which to run a model in such a precision."""
    from rowsift_services.modeling import matmul

    return matmul.tf32(allowed=precision == _TF32)


def choose_precision(
    pool: Dataset, context_in: Callable[[str], ScoringContext], add_notice: Callable[[str], None]
) -> str:
    """Return the first of "bfloat16" and "tf32" that is faster here and ranks a sample as float32 does, or "float32".

    `context_in` returns the job's context with the model in a given precision.
    """
    from scipy.stats import spearmanr

    from rowsift_services.modeling.devices import default_device
    from rowsift_services.modeling.matmul import bfloat16_is_faster, has_tf32

    if len(pool) < _MIN_POOL_ROWS or not bfloat16_is_faster(default_device()):
        return "float32"
    sample = pool.entries(sample_indices(len(pool), _SAMPLE_ROWS))
    if not context_in("bfloat16").read(sample).windows:
        return "float32"

    def score_in(precision: str) -> NDArray[np.float64]:
        with computing_in(precision):
            return _score_sample(context_in(weight_precision(precision)), sample)

    bfloat16_scores = score_in("bfloat16")
    exact_scores = score_in("float32")
    is_scored = np.isfinite(exact_scores)
    # With few different scores, a high correlation would show little.
    if len(np.unique(exact_scores[is_scored])) < _SAMPLE_ROWS // 2:
        return "float32"

    def correlate(scores: NDArray[np.float64]) -> float:
        # The correlation is NaN if any row failed, and that counts as 0.
        return float(np.nan_to_num(spearmanr(scores[is_scored], exact_scores[is_scored]).statistic))

    correlation = correlate(bfloat16_scores)
    precision = "bfloat16" if correlation >= _MIN_CORRELATION else "float32"
    finding = (
        f"on {is_scored.sum()} rows, bfloat16's ranking has a Spearman correlation of {correlation:.3f} with "
        f"float32's, and needs {_MIN_CORRELATION}."
    )
    if precision == "float32" and has_tf32(default_device()):
        correlation = correlate(score_in(_TF32))
        precision = _TF32 if correlation >= _MIN_CORRELATION else "float32"
        finding += f" That of tf32, which is float32 with rounded products, has {correlation:.3f}."
    add_notice(f"Scoring in {precision}: {finding}")
    return precision


def _score_sample(context: ScoringContext, sample: Sequence[DatasetRow]) -> NDArray[np.float64]:
    """Return each row's mean score against a few of the references."""
    usable_positions = set(context.usable_references.positions)
    usable = [reference for reference in context.references if reference.position in usable_positions]
    references = [usable[index] for index in sample_indices(len(usable), _SAMPLE_REFERENCES)]
    # What a method has to say about so few rows may not hold for the job, so its notices are dropped.
    small_context = replace(context, references=references, columns=None, add_notice=lambda _: None)
    return score_in_memory(small_context, sample)[:, 0]
