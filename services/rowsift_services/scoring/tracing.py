"""Scores rows exactly against one answer, and divides each score among the row's tokens.

A row's score is the cosine between its gradient and the answer's. That is a sum over the row's target tokens, so each
token has a part of it.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypedDict

import numpy as np
from numpy.typing import NDArray

from rowsift.errors import InputError
from rowsift_services.scoring.rows import UsableRows

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedTokenizerBase

    from rowsift_services.modeling.encoding.encoder import Encoded
    from rowsift_services.modeling.gradients.capture import Gradients

# For progress: dividing a row's score among its tokens takes about as long as scoring this many windows.
TOKEN_SCORES_COST = 5


class TracedToken(TypedDict):
    """A token of a traced row, and its part of the row's score. That is None for a token that is not a target."""

    text: str
    score: float | None


class TracedRow(TypedDict):
    """A row of the pool that is behind the answer."""

    row: int
    score: float
    place: str
    tokens: list[TracedToken]


def answer_direction(gradients: "Gradients", answer: UsableRows) -> "dict[str, Tensor]":
    """Return the answer's gradient at length 1, as [1, ...] by parameter name. A long answer's is its windows' mean."""
    direction = gradients.weighted_sums(answer.encoded, answer.weights[None], unit=True)
    # A sum is finite only if all its terms are, and needs no second tensor as large as them.
    if not all(values.sum().isfinite() for values in direction.values()):
        raise InputError("The answer's gradient is not finite. Try --precision float32, and check the model.")
    return direction


def top_indices(scores: NDArray[np.float64], count: int) -> NDArray[np.intp]:
    """Return the indices of up to `count` of the highest scores, best first. NaN is never among them."""
    best_first = np.argsort(-scores, kind="stable")
    return best_first[: min(count, np.isfinite(scores).sum())]


def trace_rows(
    candidates: UsableRows,
    direction: "Mapping[str, Tensor]",
    gradients: "Gradients",
    tokenizer: "PreTrainedTokenizerBase",
    top: int,
    advance: Callable[[int], None],
    add_notice: Callable[[str], None],
) -> list[TracedRow]:
    """Score the candidates against an answer's direction, and return the best ones with their tokens' scores."""
    window_scores = gradients.dots(candidates.encoded, direction, unit=True, advance=advance)
    scores = candidates.mean_by_row(window_scores)[:, 0]
    single_direction = {name: values[0] for name, values in direction.items()}

    traced = []
    for index in top_indices(scores, top):
        target_scores = []
        for window, encoded in zip(candidates.windows, candidates.encoded, strict=True):
            if window.entry_index == index:
                parts = gradients.dots_by_target(encoded, single_direction, advance, add_notice)
                target_scores.append(window.weight * parts)
        tokens = _decode_with_scores(tokenizer, candidates.unsplit[index], np.concatenate(target_scores))
        entry = candidates.entries[index]
        traced.append(TracedRow(row=entry.position, score=float(scores[index]), place=entry.place, tokens=tokens))
        advance(TOKEN_SCORES_COST)
    return traced


def _decode_with_scores(
    tokenizer: "PreTrainedTokenizerBase", row: "Encoded", target_scores: NDArray[np.float64]
) -> list[TracedToken]:
    """Return a row's tokens as text, with their scores. Tokens that are parts of one character are shown as one."""
    from tokenizers.decoders import DecodeStream

    decoder = DecodeStream(skip_special_tokens=False)
    remaining_scores = iter(target_scores.tolist())
    tokens = []
    # The sum of the scores of the tokens that have given no text yet.
    pending_score: float | None = None
    for token_id, is_target in zip(row.ids.tolist(), row.targets, strict=True):
        if is_target:
            pending_score = (pending_score or 0) + next(remaining_scores)
        if text := decoder.step(tokenizer.backend_tokenizer, token_id):
            tokens.append(TracedToken(text=text, score=pending_score))
            pending_score = None
    if pending_score is not None:
        # The row ends inside a character.
        tokens.append(TracedToken(text="\N{REPLACEMENT CHARACTER}", score=pending_score))
    return tokens
