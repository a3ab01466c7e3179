"""Marks generated text: by its letter, by a grader, or by DATE-LM's rules for GSM8K and BBH."""

import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from rowsift.errors import InputError
from rowsift_services.data.rows import Conversation, Question, Row
from rowsift_services.evaluation import graders
from rowsift_services.evaluation.items import Item
from rowsift_services.evaluation.prompts import until_last_reply
from rowsift_services.plugins import Grader

_THOUSANDS = re.compile(r"(?<=[0-9]),(?=[0-9])")
# Unlike the grader `number`, GSM8K's rule drops any comma between digits, and reads no exponent.
_DECIMAL = re.compile(graders.SIGN + r"(?:[0-9]*\.[0-9]+|[0-9]+)")
_ANSWER = re.compile(r"the answer is:?(?=\s*(.*))", re.IGNORECASE)
# The surer cues come first. What follows one is only looked at, since it may hold another.
_CUES = [
    re.compile(rf"(?:{cue})(?=\s*(?:(?:option|choice) )?(.*))", re.IGNORECASE)
    for cue in (r"\banswer(?: is:?| ?:)|\\boxed\{", r"\b(?:choice|option)(?: is:?| ?:)")
]
_LISTS_CHOICES = re.compile(r"\n\s*\(?[A-Z][.):]")
_LETTER = re.compile(r"[(\[]?([A-Za-z])(?:[)\]}]*[.:]?$|[)\].:,}]+(.*)|\s+(.*))", re.DOTALL)
_GOES_ON = re.compile(r"(because|since|as|which)\b|\W")
_MARKUP = re.compile(r"[*`$]|\\text\w*\{|\\[()]")


@dataclass(frozen=True)
class Grade:
    correct: bool
    # None if the text has nothing in the expected form.
    answer: str | None


def mark(
    row: Row,
    output: str,
    grader: Grader | None,
    record: Mapping[str, Any],
    *,
    finished: bool = True,
    last: bool = False,
) -> Item:
    """Text that is not `finished` counts only if it names a choice: its last number may be a step on the way."""
    text, more = _without_reasoning(output), {}
    if isinstance(row, Question) and row.choices:
        choice = chosen(text, row.choices)
        value, answer = float(choice == row.label), None if choice is None else string.ascii_uppercase[choice]
        more = {"label": row.label, "choice": choice}
    elif not (finished and text.strip()):
        value, answer = 0.0, None
    elif isinstance(row, Question) and grader is None:
        found = grade(row, text, last=last)
        value, answer = float(found.correct), found.answer
    else:
        value, answer = _by_grader(grader or graders.Exact(), text, _expected(row), record)
    return {"acc": value, "acc_norm": value, "answer": answer, "unparsed": answer is None, **more}


def chosen(text: str, choices: Sequence[str]) -> int | None:
    """The choice that a reply names last after a cue such as "Answer:", or that is all it says."""
    text = _MARKUP.sub("", text)
    cued = [(found, True) for cue in _CUES for found in reversed(cue.findall(text))]
    plain = [" ".join(_MARKUP.sub("", one).casefold().split()).rstrip(".") for one in choices]
    for said, is_cued in cued + [(text, False)] * (not _LISTS_CHOICES.search(text.strip())):
        words = " ".join(said.casefold().split()).rstrip(".")
        letter = _LETTER.fullmatch(said.strip())
        index = string.ascii_lowercase.index(letter[1].lower()) if letter else len(choices)
        by_text = plain.index(words) if plain.count(words) == 1 else None
        if letter and index < len(choices) and (letter[1].isupper() or (by_text is None and len(words) <= 3)):
            rest = (letter[2] or letter[3] or "").strip()
            # With only a space after it, it may open a sentence, as in "B is wrong" or "Answer: A cat".
            in_sentence = letter[3] is not None and not re.match(r". *\n", said.strip())
            in_sentence &= not is_cued or (letter[1] in "AI" and not _GOES_ON.match(rest))
            own = rest.casefold().lstrip("-\u2013( ").startswith(plain[index])
            hedged = re.match(r"(?:(?:or|and) )?\(?[B-HJ-Z]\b|(?:or|and) \(?[A-Z]\b", rest)
            if not rest or own or not (by_text is not None or hedged or in_sentence):
                return index
        if by_text is not None:
            return by_text
    return None


def _without_reasoning(output: str) -> str:
    """A block that never closes is all reasoning."""
    return output.rpartition("</think>")[2].partition("<think>")[0]


def _expected(row: Row) -> str:
    if isinstance(row, Conversation):
        return _without_reasoning(until_last_reply(row).messages[-1]["content"]).strip()
    assert isinstance(row, Question)
    return row.answer or ""


def _by_grader(grader: Grader, text: str, expected: str, record: Mapping[str, Any]) -> tuple[float, str | None]:
    if (answer := grader.extract(text)) is None:
        return 0, None
    value = grader.grade(answer, expected, record)
    if not (isinstance(value, Real | np.bool_) and 0 <= float(value) <= 1):
        raise InputError(f"The grader gave {value!r:.60}. Have `grade` return True, False or a number from 0 to 1.")
    return float(value), str(answer)


def grade(question: Question, text: str, *, last: bool = False) -> Grade:
    """`last` is for a model that ends with its answer. A base model goes on after its own."""
    expected = question.answer or ""
    if question.grader == "number":
        numbers = _DECIMAL.findall(_THOUSANDS.sub("", graders.signed(text)))
        right = bool(numbers) and Decimal(numbers[-1]) == Decimal(expected.replace(",", ""))
        return Grade(right, numbers[-1] if numbers else None)
    lines = [line for line in _ANSWER.findall(text) if not last or not line.startswith(".")]
    line = lines[-1 if last else 0] if lines else text
    # An answer ends with its sentence, unless it has a full stop of its own.
    forms = [re.split(r"\.(?![0-9])", line)[0], line.strip().removesuffix(".")] if lines else [line]
    fitting = [one for one in forms if _comparable(one, expected) == _comparable(expected, expected)]
    answer = (fitting or forms)[0].strip()
    return Grade(bool(fitting), answer if fitting or (lines and answer) else None)


def _comparable(text: str, expected: str) -> str:
    """Case and punctuation are ignored, unless the answer is made of punctuation, or is a number with its sign."""
    if _DECIMAL.fullmatch(expected.strip()) or not any(map(str.isalnum, expected)):
        return "".join(text.split()).rstrip(".")
    return " ".join(text.casefold().translate(str.maketrans("", "", string.punctuation)).split())
