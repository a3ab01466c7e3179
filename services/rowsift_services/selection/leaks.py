"""Finds test items inside other rows, whatever their case, punctuation or framing."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from rowsift_services.data.rows import Conversation, Question, Row

Gram = tuple[str, ...]

_GRAM = 8
_MIN_SHARE = 0.5
# Words that more items than this have in common are the benchmark's template.
_MAX_SHARERS = 3
# How far an answer may stand from a short question. A few words are only a question if their answer comes next.
_ANSWER_GAP, _TINY, _TINY_GAP = 60, 4, 2
# Scripts that put no space between words count each character as one.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+|[-+*/=<>^](?=\s*[0-9(])")


def _words(text: str) -> Gram:
    return tuple(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))


def _grams(words: Gram, size: int) -> Iterator[Gram]:
    return zip(*(words[start:] for start in range(size)), strict=False)


def _forms(row: Row) -> list[tuple[str, str]]:
    """The item as a question and its answer. A sentence with a blank may also turn up filled in."""
    if isinstance(row, Question):
        answer = (row.answer or "") if row.label is None else row.choices[row.label]
        return [(row.question, answer)] if row.suffix is None else [(row.question, ""), (row.text, "")]
    if isinstance(row, Conversation) and not row.passage:
        asked = [turn["content"] for turn in row.messages[:-1] if turn["role"] != "system"]
        return [("\n".join(asked), row.messages[-1]["content"])]
    return [(row.text, "")]


class LeakFinder:
    """A row leaks an item if it has half of the question's runs of eight words, and half of those that are its own.

    A question of fewer words must be there whole, with its answer after it.
    """

    def __init__(self, items: Mapping[int, Row]) -> None:
        # Items are looked for in forms, which are numbered in this list.
        self._item_of: list[int] = []
        self._long: dict[Gram, list[int]] = defaultdict(list)
        self._grams: dict[int, set[Gram]] = {}
        self._short: dict[int, dict[Gram, list[tuple[int, Gram]]]] = defaultdict(lambda: defaultdict(list))
        sharers: Counter[Gram] = Counter()
        for item, row in items.items():
            seen: set[Gram] = set()
            for question, answer in (map(_words, texts) for texts in _forms(row)):
                form = len(self._item_of)
                self._item_of.append(item)
                if len(question) >= _GRAM:
                    self._grams[form] = set(_grams(question, _GRAM))
                    seen |= self._grams[form]
                elif question:
                    self._short[len(question)][question].append((form, answer[:_GRAM]))
            sharers.update(seen)
        self._needed: dict[int, float] = {}
        for form, grams in self._grams.items():
            own = [gram for gram in grams if sharers[gram] <= _MAX_SHARERS]
            # An item that is all template leaks only where all of it stands.
            self._needed[form] = _MIN_SHARE * len(own) if own else len(grams)
            for gram in own or grams:
                self._long[gram].append(form)

    def find(self, text: str) -> list[int]:
        words = _words(text)
        grams = set(_grams(words, _GRAM))
        hits = Counter(form for gram in grams & self._long.keys() for form in self._long[gram])
        found = {
            form
            for form, count in hits.items()
            if count >= self._needed[form] and len(grams & self._grams[form]) >= _MIN_SHARE * len(self._grams[form])
        }
        for size, questions in self._short.items():
            gap = _TINY_GAP if size < _TINY else _ANSWER_GAP
            for end, gram in enumerate(_grams(words, size), start=size):
                for form, answer in questions.get(gram, ()):
                    if not answer or answer in _grams(words[end : end + gap + len(answer)], len(answer)):
                        found.add(form)
        return sorted({self._item_of[form] for form in found})
