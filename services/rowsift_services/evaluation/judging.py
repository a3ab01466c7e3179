"""Puts test items to a model and marks them. It knows nothing of jobs or the store."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from rowsift.errors import InputError
from rowsift_services.data.rows import Question, Row, Unusable
from rowsift_services.data.tables import Entry
from rowsift_services.evaluation import grading
from rowsift_services.evaluation.items import Item
from rowsift_services.evaluation.prompts import Prompter
from rowsift_services.modeling.encoding import Encoded, Encoder, Vocabulary
from rowsift_services.modeling.generation import generate
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.settings import Encoding

_NEW_TOKENS = 512
# A base model goes on to invent the next question.
_STOPS = ("\nQuestion:", "\nQ:")


class Judge:
    def __init__(self, vocabulary: Vocabulary, encoding: Encoding, prompter: Prompter, new_tokens: int | None) -> None:
        self._vocabulary, self._prompter = vocabulary, prompter
        self._encoder = Encoder(vocabulary, replace(encoding, eos=False), keep_end=True)
        self._new_tokens = new_tokens or min(_NEW_TOKENS, self._encoder.max_length // 2)
        if self._new_tokens >= self._encoder.max_length:
            raise InputError(f"--max-new-tokens leaves no room for a prompt in {self._encoder.max_length}. Lower it.")

    def mark(
        self, model: LanguageModel, entries: Sequence[Entry], progress: Callable[[float], None] = lambda _: None
    ) -> list[Item]:
        items: list[Item] = [{"skipped": entry.skipped} for entry in entries]
        scored: list[tuple[Item, Row, list[Encoded]]] = []
        written: list[tuple[Item, Question, Encoded]] = []
        for item, entry in zip(items, entries, strict=True):
            if entry.row is None:
                continue
            try:
                mode, row, shots = self._prompter.pose(entry.row, entry.group)
                if mode == "generation" and isinstance(row, Question):
                    # The answer is a stand-in, which shows where the prompt ends under any template.
                    written.append((item, row, self._encode([replace(row, solution="x")])[0]))
                else:
                    scored.append((item, row, self._encode(_candidates(row))))
                item |= {"mode": mode, "shots": shots}
            except Unusable as error:
                item["skipped"] = str(error)
        total, done = len(written) + sum(len(candidates) for *_, candidates in scored), 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            progress(done / total)

        results = iter(model.log_probabilities([one for *_, candidates in scored for one in candidates], advance))
        for item, row, candidates in scored:
            item |= _by_likelihood(row, [next(results) for _ in candidates]) | {
                "cut": any(one.cut for one in candidates)
            }
        if written:
            self._by_generation(model, written, advance)
        return items

    def _encode(self, rows: Sequence[Row]) -> list[Encoded]:
        encoded = self._encoder.encode(rows)
        for one in encoded:
            if isinstance(one, str):
                raise Unusable(one)
        return [one for one in encoded if not isinstance(one, str)]

    def _by_generation(
        self, model: LanguageModel, written: list[tuple[Item, Question, Encoded]], advance: Callable[[int], None]
    ) -> None:
        room = self._encoder.max_length - self._new_tokens
        prompts = [encoded.ids[: encoded.targets.argmax()] for *_, encoded in written]
        outputs = generate(
            model, self._vocabulary.tokenizer, [one[-room:] for one in prompts], self._new_tokens, _STOPS, advance
        )
        for (item, question, _), prompt, output in zip(written, prompts, outputs, strict=True):
            grade = grading.grade(question, output.text)
            item |= {
                "acc": float(grade.correct),
                "acc_norm": float(grade.correct),
                "output": output.text,
                "answer": grade.answer,
                "unparsed": grade.answer is None,
                "cut_off": output.cut_off,
                "cut": len(prompt) > room,
            }


def _candidates(row: Row) -> list[Row]:
    if isinstance(row, Question) and row.choices:
        return [replace(row, label=index) for index in range(len(row.choices))]
    return [replace(row, solution=None) if isinstance(row, Question) else row]


def _by_likelihood(row: Row, results: list[tuple[float, bool]]) -> Item:
    values = np.array([value for value, _ in results])
    if np.isnan(values).any():
        raise InputError("The model gives probabilities that are not numbers. Try --precision float32, or retrain it.")
    if not (isinstance(row, Question) and row.choices):
        greedy = float(results[0][1])
        return {"acc": greedy, "acc_norm": greedy, "log_probabilities": values.tolist()}
    # As in lm-eval, length is in characters. Where all choices are judged on one suffix, there is nothing to even out.
    lengths = [len(choice) if row.suffix is None else 1 for choice in row.choices]
    return {
        "acc": float(values.argmax() == row.label),
        "acc_norm": float((values / lengths).argmax() == row.label),
        "label": row.label,
        "choice": int(values.argmax()),
        "log_probabilities": values.tolist(),
    }
