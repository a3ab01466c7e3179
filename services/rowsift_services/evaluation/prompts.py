"""How a test item is put to a model: its mode, its letters and its worked examples."""

from collections.abc import Sequence
from dataclasses import replace
from string import ascii_uppercase
from typing import Literal

from rowsift.errors import InputError
from rowsift_services.data.rows import Question, Row, Text, Unusable
from rowsift_services.data.tables import Entry

Mode = Literal["likelihood", "letter", "generation"]

_CUE = "\nAnswer:"
_GENERATION_SHOTS = 8


class Prompter:
    def __init__(self, mode: Mode | None, examples: Sequence[Entry], shots: int | None) -> None:
        self._mode, self._shots = mode, shots
        self._examples = [(entry.group, entry.row) for entry in examples if isinstance(entry.row, Question)]
        if shots and not self._examples:
            raise InputError(
                f"--shots {shots} needs worked questions that are not test items. Give them with --examples."
            )

    def pose(self, row: Row, group: str) -> tuple[Mode, Row, int]:
        """The item's mode, the row as the model will read it, and how many examples precede it."""
        if not isinstance(row, Question):
            if isinstance(row, Text):
                raise Unusable("it is plain text, with no answer to get right")
            if self._mode not in (None, "likelihood") or self._shots:
                raise Unusable("it is not a question, so it is scored by likelihood alone, without --shots")
            return "likelihood", row, 0
        mode = self._mode or ("likelihood" if row.choices else "generation")
        if mode == "generation" and row.choices:
            raise Unusable("it has choices, so its mode is likelihood or letter")
        examples = self._examples_for(row, group, mode)
        if mode == "letter":
            row, examples = _lettered(row), [_lettered(example) for example in examples]
        opening = [(examples[0] if examples else row).preamble, *(example.text for example in examples)]
        return mode, replace(row, prompt="\n\n".join([*filter(None, opening), row.prompt])), len(examples)

    def _examples_for(self, row: Question, group: str, mode: Mode) -> list[Question]:
        """The first ones of the item's own subject, if it has any."""
        wanted = self._shots if self._shots is not None else _GENERATION_SHOTS if mode == "generation" else 0
        if not wanted:
            return []
        own = [example for subject, example in self._examples if subject == group]
        chosen: list[Question] = []
        for example in own or (example for _, example in self._examples):
            # An item must never be shown its own answer, nor a variant its original's.
            if example.question.strip() not in (row.question.strip(), (row.original or row.question).strip()):
                chosen.append(example)
            if len(chosen) == wanted:
                break
        if self._shots and len(own or self._examples) < wanted:
            subject = f" for {group}" if own and group else ""
            raise InputError(
                f"--shots is {wanted}, and there are {len(own or self._examples)} examples{subject}. Lower it."
            )
        return chosen


def _lettered(row: Question) -> Question:
    if not 0 < len(row.choices) <= len(ascii_uppercase):
        raise Unusable("it does not have from 2 to 26 choices to give letters to")
    letters = list(ascii_uppercase[: len(row.choices)])
    stem = row.prompt.removesuffix(_CUE) if row.suffix is None else row.question
    listed = "".join(f"\n{letter}. {choice}" for letter, choice in zip(letters, row.choices, strict=True))
    return replace(row, prompt=f"{stem.strip()}{listed}{_CUE}", choices=letters, suffix=None)
