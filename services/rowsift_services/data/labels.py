"""Which choice a label names. One label may be readable in several ways, and the others in its file then decide."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from rowsift.errors import InputError
from rowsift_services.data.rows import Unusable

# A number counted as the layout counts, a letter, the choice's text, or a number counted the other way.
Way = Literal["number", "letter", "text", "shifted"]

_NUMBER = re.compile(r"([0-9]{1,9})(?:\.0*)?")
_LETTER = re.compile(r"(?:(?:option|choice|answer:?) )?\(?([a-z])[.):]{0,2}(?: (.+))?", re.DOTALL)
# With fewer labels, that none is the first choice says nothing.
_TELLING = 3


def _plain(text: str) -> str:
    """Without case, spacing, or the zeros that end a decimal."""
    return re.sub(r"^(-?[0-9]+)(?:\.0*|(\.[0-9]*?[1-9])0*)$", r"\1\2", " ".join(text.casefold().split()))


def _readings(given: str, choices: Sequence[str], first: int, may_be_text: bool) -> dict[Way, int]:
    found: dict[Way, int] = {}
    plain, plain_choices = _plain(given), [_plain(choice) for choice in choices]
    if number := _NUMBER.fullmatch(given):
        found |= {"number": int(number[1]) - first, "shifted": int(number[1]) - (1 - first)}
    elif letter := _LETTER.fullmatch(plain):
        index = ord(letter[1]) - ord("a")
        if not letter[2] or plain_choices[index : index + 1] == [letter[2]]:
            found["letter"] = index
    if may_be_text and given in choices:
        found["text"] = choices.index(given)
    elif may_be_text and plain_choices.count(plain) == 1:
        found["text"] = plain_choices.index(plain)
    return {way: index for way, index in found.items() if 0 <= index < len(choices)}


@dataclass
class Labels:
    """Those of one layout in one file. They are read once to find their `way`, and again if that changes any."""

    way: Way | None = None
    certain: bool = False
    _first: int = 0
    _count: int = 0
    # How many labels each way can read, how many only it can, and how many it would read otherwise than they were.
    _fits: Counter[Way] = field(default_factory=Counter)
    _alone: Counter[Way] = field(default_factory=Counter)
    _changes: Counter[Way] = field(default_factory=Counter)

    def index(self, name: str, given: str, choices: Sequence[str], first: int, *, is_text: bool, lettered: bool) -> int:
        """`is_text` says that the label was saved as text, and `lettered` that the file names its choices by letter."""
        found = _readings(given, choices, first, is_text)
        position: Way = "letter" if "letter" in found else "number"
        clash = position in found and found.get("text", found[position]) != found[position]
        is_position = lettered if position == "letter" else name != "answer"
        if self.way in found:
            index = found[self.way]
        elif (clash and not is_position) or (self.way == "text" and position == "number"):
            index = None
        else:
            index = found.get(position, found.get("text"))
        self._first, self._count = first, self._count + bool(found)
        self._fits.update(found.keys())
        self._alone.update(found.keys() if len(found) == 1 else ())
        self._changes.update(way for way, one in found.items() if one != index)
        if index is not None:
            return index
        if clash:
            raise Unusable(f"{name!r} could be a position or a choice's text; give a number in a column 'label'")
        raise Unusable(
            f"{name!r} is {given[:40]!r}, which is none of the {len(choices)} choices. Give a number counted from "
            f"{first}, a letter or the choice's text"
        )

    def settle(self, file: str) -> bool:
        """Once all are read. Returns whether they must be read again."""
        whole = [way for way, count in self._fits.items() if count == self._count]
        positional = [way for way in whole if way in ("number", "letter")]
        if "text" in whole:
            self.way = None if positional else "text"
        elif positional:
            self.way = positional[0]
        elif self._alone["text"] > self._count / 2:
            self.way = "text"
            return True
        elif self._alone["shifted"] > self._alone["number"] and self._fits["shifted"] > max(1, self._fits["text"]):
            if self._alone["number"]:
                raise InputError(
                    f"{file} has labels that count from 0 and labels that count from 1. Count them all from "
                    f"{self._first}, or give letters."
                )
            self.way = "shifted"
        return self.way is not None and self._changes[self.way] > 0

    def notices(self, file: str) -> list[str]:
        if self.way == "shifted":
            return [f"The labels of {file} count from {1 - self._first}, since only that fits all of them."]
        if self.certain:
            return []
        if self._fits["shifted"] == self._fits["number"] >= _TELLING and self.way != "text" and not self._first:
            return [
                f"No label of {file} is 0, yet they are read as counted from 0. If they count from 1, give letters."
            ]
        return []
