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


def _question_and_answer(row: Row) -> tuple[str, str]:
    if isinstance(row, Question):
        return row.question, (row.answer or "") if row.label is None else row.choices[row.label]
    if isinstance(row, Conversation) and not row.passage:
        asked = [turn["content"] for turn in row.messages[:-1] if turn["role"] != "system"]
        return "\n".join(asked), row.messages[-1]["content"]
    return row.text, ""


class LeakFinder:
    """A row leaks an item if it has half of the question's runs of eight words, and half of those that are its own.

    A question of fewer words must be there whole, with its answer after it.
    """

    def __init__(self, items: Mapping[int, Row]) -> None:
        self._long: dict[Gram, list[int]] = defaultdict(list)
        self._grams: dict[int, set[Gram]] = {}
        self._short: dict[int, dict[Gram, list[tuple[int, Gram]]]] = defaultdict(lambda: defaultdict(list))
        for item, row in items.items():
            question, answer = map(_words, _question_and_answer(row))
            if len(question) >= _GRAM:
                self._grams[item] = set(_grams(question, _GRAM))
            elif question:
                self._short[len(question)][question].append((item, answer[:_GRAM]))
        sharers = Counter(gram for grams in self._grams.values() for gram in grams)
        self._needed: dict[int, float] = {}
        for item, grams in self._grams.items():
            own = [gram for gram in grams if sharers[gram] <= _MAX_SHARERS]
            # An item that is all template leaks only where all of it stands.
            self._needed[item] = _MIN_SHARE * len(own) if own else len(grams)
            for gram in own or grams:
                self._long[gram].append(item)

    def find(self, text: str) -> list[int]:
        words = _words(text)
        grams = set(_grams(words, _GRAM))
        hits = Counter(item for gram in grams & self._long.keys() for item in self._long[gram])
        found = {
            item
            for item, count in hits.items()
            if count >= self._needed[item] and len(grams & self._grams[item]) >= _MIN_SHARE * len(self._grams[item])
        }
        for size, questions in self._short.items():
            gap = _TINY_GAP if size < _TINY else _ANSWER_GAP
            for end, gram in enumerate(_grams(words, size), start=size):
                for item, answer in questions.get(gram, ()):
                    if not answer or answer in _grams(words[end : end + gap + len(answer)], len(answer)):
                        found.add(item)
        return sorted(found)
