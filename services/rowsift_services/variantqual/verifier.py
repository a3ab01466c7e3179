"""Reads a model's probability that a candidate is valid from its next-token logits, without generating any text."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from rowsift_services.modeling.batching import ModelInput
from rowsift_services.modeling.encoding.encoder import Encoded, Vocabulary
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.precision import upcast
from rowsift_services.variants import prompts
from rowsift_services.variants.records import LABELS
from rowsift_services.variants.verdicts import Candidate, Verdict

# A model that gives Yes and No less than this together is about to say something else, and their ratio means nothing.
_MIN_YES_NO_PROBABILITY = 0.01


class _Query(NamedTuple):
    """One row for the model to read. Its targets stand where the model answers Yes or No."""

    row: Encoded
    # The label that each target answers.
    labels: Sequence[str]


class Verifier:
    """A language model that judges variants."""

    def __init__(self, model: LanguageModel, vocabulary: Vocabulary, card: prompts.ModelCard) -> None:
        self._model = model
        self._usual_batch_tokens = model.batch_tokens
        self._card = card
        self._tokenizer = vocabulary.tokenizer
        self._window = vocabulary.context or math.inf
        self._yes_no_ids = list(prompts.yes_no_token_ids(self._tokenizer))
        # A model with no usable chat template is refused now, and not at its first candidate.
        prompts.Prompt("a", "b").messages(self._tokenizer)

    def judge(
        self, candidates: Sequence[Candidate], *, explicit: bool, batch_tokens: int | None = None
    ) -> list[Verdict]:
        """Return the model's verdicts, with no structural check.

        With `explicit`, a candidate's probability is that of its least likely criterion, and otherwise that of "valid".
        """
        self._model.batch_tokens = batch_tokens or self._usual_batch_tokens
        queries_by_candidate = [self._make_queries(candidate, explicit) for candidate in candidates]
        rows = [query.row for queries in queries_by_candidate if self._fits_window(queries) for query in queries]
        answers = iter(self._yes_probabilities(rows))

        verdicts = []
        for candidate, queries in zip(candidates, queries_by_candidate, strict=True):
            if not self._fits_window(queries):
                verdicts.append(Verdict(no_verdict="it is longer than the verifier's window"))
                continue
            probabilities: dict[str, float] = {}
            for query in queries:
                probabilities.update(zip(query.labels, next(answers), strict=True))
            # The last token of each row is a placeholder.
            tokens = sum(len(query.row.ids) - 1 for query in queries)
            verdicts.append(_make_verdict(candidate, probabilities, tokens, explicit))
        return verdicts

    def _fits_window(self, queries: Sequence[_Query]) -> bool:
        return all(len(query.row.ids) <= self._window for query in queries)

    def _make_queries(self, candidate: Candidate, explicit: bool) -> list[_Query]:
        """Return one query for a verifier that was trained on the type, and otherwise one for each deciding label."""
        type_name = candidate.judged_as
        if type_name in self._card.types:
            prompt = prompts.trained_verifier_prompt(type_name, candidate.original, candidate.variant)
            ids, positions = prompts.encode_with_readouts(self._tokenizer, prompt)
            return [_Query(_with_targets_after(ids, positions), LABELS)]
        queries = []
        for label in _deciding_labels(candidate, explicit):
            prompt = prompts.untrained_verifier_prompt(type_name, candidate.original, candidate.variant, label)
            ids = prompt.tokens(self._tokenizer)
            queries.append(_Query(_with_targets_after(ids, [len(ids) - 1]), [label]))
        return queries

    def _yes_probabilities(self, rows: Sequence[Encoded]) -> list[list[float]]:
        """Return P(Yes) / (P(Yes) + P(No)) at each row's targets, or NaN where the model means neither."""
        by_row: dict[int, list[float]] = {}
        for batch in self._model.batches([ModelInput.for_targets(row) for row in rows]):
            with torch.no_grad():
                yes_no_log_probs = upcast(self._model.logits(batch)).log_softmax(-1)[:, self._yes_no_ids]
            is_answered = yes_no_log_probs.exp().sum(-1) >= _MIN_YES_NO_PROBABILITY
            yes = yes_no_log_probs.softmax(-1)[:, 0].where(is_answered, torch.nan)
            for index, values in zip(batch.row_indices, yes.split(batch.outputs_per_row), strict=True):
                by_row[index] = values.tolist()
        return [by_row[index] for index in range(len(rows))]


def _deciding_labels(candidate: Candidate, explicit: bool) -> Sequence[str]:
    return prompts.applicable_criteria(candidate.original) if explicit else ["valid"]


def _make_verdict(candidate: Candidate, probabilities: dict[str, float], tokens: int, explicit: bool) -> Verdict:
    """Make a verdict from the probability of each label that the model was asked."""
    answered = {label: probability for label, probability in probabilities.items() if not math.isnan(probability)}
    deciding_labels = _deciding_labels(candidate, explicit)
    if not all(label in answered for label in deciding_labels):
        return Verdict(no_verdict="the verifier answers neither Yes nor No", tokens=tokens)
    criteria = {name: answered[name] for name in prompts.applicable_criteria(candidate.original) if name in answered}
    return Verdict(min(answered[label] for label in deciding_labels), criteria=criteria, tokens=tokens)


def _with_targets_after(ids: list[int], positions: list[int]) -> Encoded:
    """Return a row whose targets are the tokens after some positions. It ends in a placeholder that is never read."""
    targets = np.zeros(len(ids) + 1, dtype=bool)
    targets[np.array(positions) + 1] = True
    return Encoded(np.array([*ids, 0], dtype=np.int32), targets)
