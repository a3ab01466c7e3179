"""Reads one record's fields as the types that a layout needs."""

import ast
import json
import warnings
from dataclasses import dataclass, field
from typing import Any

from rowsift.errors import InputError
from rowsift_services.data.labels import Labels
from rowsift_services.data.rows import Unusable

_NO_LABEL = "it has no label; use a split that has labels"


def is_blank(value: Any) -> bool:
    return value is None or value != value or value == [] or (isinstance(value, str) and not value.strip())


def as_text(value: Any, name: str) -> str:
    if is_blank(value) and not isinstance(value, str):
        return ""
    if isinstance(value, list | dict):
        raise Unusable(f"{name!r} is not text")
    return value if isinstance(value, str) else json.dumps(value, default=str).strip('"')


def parsed(value: Any) -> Any:
    """A cell holds a list or an object as JSON, or as Python writes it, if pandas saved it. None for other text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(value.strip())))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


@dataclass(frozen=True)
class Clash:
    """Stands for two columns that differ in their values, and in their names only by case or spaces."""

    first: str
    second: str


@dataclass
class Fields:
    values: dict[str, Any]
    labels: Labels = field(default_factory=Labels)
    # What the row's owner should know about how it was read, each the end of a sentence that starts "3 rows".
    remarks: list[str] = field(default_factory=list)

    asked_for: set[str] = field(default_factory=set)

    def get(self, name: str) -> Any:
        self.asked_for.add(name)
        if isinstance(value := self.values.get(name), Clash):
            raise InputError(
                f"the columns {value.first!r} and {value.second!r} could both be its {name}. Choose one, as in "
                f"`--column {name}={value.first}`"
            )
        return value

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
        if is_blank(self.get(name)):
            raise Unusable(f"{name!r} is empty")
        if (value := parsed(self.get(name))) is None:
            raise Unusable(f"{name!r} is not a list; in a cell, write it as JSON")
        return value

    def items(self, name: str) -> list[Any]:
        value = self.nested(name)
        if not isinstance(value, list):
            raise Unusable(f"{name!r} is not a list")
        return value

    def answer(self, name: str) -> str:
        if is_blank(self.get(name)):
            raise Unusable(_NO_LABEL)
        return self.optional(name)

    def label(
        self, name: str, choices: list[str], first: int = 0, *, lettered: bool = False, numeric: bool = False
    ) -> int:
        """The right choice, given as a number counted from `first`, as a letter, or as the choice's text.

        `lettered` says that the file itself names its choices by letter, and `numeric` that it saves them as numbers.
        """
        given = self.answer(name).strip()
        if given in ("-1", "-1.0") and given not in choices:
            raise Unusable(_NO_LABEL)
        is_text = numeric or isinstance(self.get(name), str)
        return self.labels.index(name, given, choices, first, is_text=is_text, lettered=lettered)
