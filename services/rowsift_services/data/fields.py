"""Reads one record's fields as the types that a layout needs."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from rowsift_services.data.rows import Unusable

_NO_LABEL = "it has no label; use a split that has labels"


class StrayLabel(Exception):
    """A label is none of the choices. `beyond` says whether it is just before the first or just after the last."""

    def __init__(self, reason: str, beyond: Literal["first", "last", None]) -> None:
        super().__init__(reason)
        self.beyond = beyond


def is_blank(value: Any) -> bool:
    return value is None or value != value or value == [] or (isinstance(value, str) and not value.strip())


def as_text(value: Any, name: str) -> str:
    if is_blank(value) and not isinstance(value, str):
        return ""
    if isinstance(value, list | dict):
        raise Unusable(f"{name!r} is not text")
    return value if isinstance(value, str) else json.dumps(value, default=str).strip('"')


@dataclass(frozen=True)
class Fields:
    values: dict[str, Any]

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def optional(self, name: str) -> str:
        return as_text(self.get(name), name)

    def text(self, name: str) -> str:
        if is_blank(self.get(name)):
            raise Unusable(f"{name!r} is empty")
        return self.optional(name)

    def passage(self) -> str:
        """The text that a row's question is about, with a line break after it; or nothing."""
        texts = (self.optional(name).strip() for name in ("context", "passage", "article"))
        return "".join(f"{text}\n" for text in texts if text)

    def nested(self, name: str) -> Any:
        """A list or an object, which a CSV cell holds as JSON."""
        value = self.get(name)
        if is_blank(value):
            raise Unusable(f"{name!r} is empty")
        try:
            return json.loads(value) if isinstance(value, str) else value
        except ValueError:
            raise Unusable(f"{name!r} is not a list; in a CSV file, write it as JSON") from None

    def items(self, name: str) -> list[Any]:
        value = self.nested(name)
        if not isinstance(value, list):
            raise Unusable(f"{name!r} is not a list")
        return value

    def answer(self, name: str) -> str:
        if is_blank(self.get(name)):
            raise Unusable(_NO_LABEL)
        return self.optional(name)

    def label(self, name: str, choices: list[str], first: int = 0, *, lettered: bool = False) -> int:
        """The right choice, given as a number counted from `first`, as a letter, or as the choice's text.

        `lettered` says that the file itself names its choices by letter.
        """
        given = self.answer(name).strip()
        if given in ("-1", "-1.0") and given not in choices:
            raise Unusable(_NO_LABEL)
        by_text = choices.index(given) if given in choices and isinstance(self.get(name), str) else None
        if re.fullmatch(r"[0-9]{1,9}(\.0)?", given):
            index = int(float(given)) - first
            could_be_text = name == "answer"
        elif re.fullmatch(r"\(?[A-Za-z]\)?", given):
            index = ord(given.strip("()").upper()) - ord("A")
            could_be_text = not lettered
        else:
            index, could_be_text = -1, True
        if 0 <= index < len(choices):
            if could_be_text and by_text not in (None, index):
                raise Unusable(f"{name!r} could be a position or a choice's text; give a number in a column 'label'")
            return index
        if by_text is not None:
            return by_text
        number = given.removesuffix(".0")
        raise StrayLabel(
            f"{name!r} is {given[:40]!r}, which is none of the {len(choices)} choices. Give a number counted from "
            f"{first}, a letter or the choice's text",
            "first" if number == str(first - 1) else "last" if number == str(first + len(choices)) else None,
        )
