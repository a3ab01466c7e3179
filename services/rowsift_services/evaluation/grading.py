"""Takes the answer out of generated text, by DATE-LM's rules for GSM8K and BBH."""

import re
import string
from dataclasses import dataclass
from decimal import Decimal

from rowsift_services.data.rows import Question

_THOUSANDS = re.compile(r"(?<=[0-9]),(?=[0-9])")
# A minus sign after a digit or a letter is a dash or a subtraction.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:[0-9]*\.[0-9]+|[0-9]+)")
_ANSWER = re.compile(r"the answer is:?(.*?)(?:\.(?![0-9])|\n|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Grade:
    correct: bool
    # None if the text has nothing in the expected form.
    answer: str | None


def grade(question: Question, text: str) -> Grade:
    expected = question.answer or ""
    if question.grader == "number":
        numbers = _NUMBER.findall(_THOUSANDS.sub("", text))
        right = bool(numbers) and Decimal(numbers[-1]) == Decimal(expected.replace(",", ""))
        return Grade(right, numbers[-1] if numbers else None)
    found = _ANSWER.search(text)
    answer = (found[1] if found else text).strip()
    correct = _comparable(answer, expected) == _comparable(expected, expected)
    return Grade(correct, answer if found or correct else None)


def _comparable(text: str, expected: str) -> str:
    """Case and punctuation are ignored, unless the answer is made of punctuation, or is a number with its sign."""
    if _NUMBER.fullmatch(expected.strip()) or not any(map(str.isalnum, expected)):
        return "".join(text.split()).rstrip(".")
    return " ".join(text.casefold().translate(str.maketrans("", "", string.punctuation)).split())
