"""The records of JSON and JSON Lines."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rowsift.errors import InputError
from rowsift_services.data import jsontext
from rowsift_services.data.files import Record, Source
from rowsift_services.data.sheets import Known

# An object with more names, or a list with more values that are not rows, is a row and not a wrapper.
_OTHER_MEMBERS = 1024


def read_lines(source: Source, known: Known) -> Iterator[Record]:
    first = next(filter(str.strip, source.pieces()), "").strip()
    if first.startswith("[") or first == "{":
        yield from read(source, known)
        return
    for number, line in enumerate(source.lines(), 1):
        if line.strip():
            try:
                value = json.loads(line.rstrip("\r\n"))
            except ValueError as error:
                raise _broken(source, number, error) from None
            yield source.record(f"line {number}", value, line.strip())


def read(source: Source, known: Known) -> Iterator[Record]:
    """An array of rows, rows one after another, or one object that holds the array, as BBH's files do."""
    cursor = jsontext.Cursor(source.pieces(), source.row_limit)
    try:
        if cursor.take("["):
            yield from (_next_value(source, cursor) for _ in cursor.members("]"))
        else:
            yield from _first_value(source, cursor, known)
            while cursor.peek():
                yield _next_value(source, cursor)
        if cursor.peek():
            raise cursor.error("Extra data")
    except jsontext.TooLarge:
        raise source.too_large(f"line {cursor.line}") from None
    except InputError:
        raise
    except ValueError as error:
        raise _broken(source, getattr(error, "lineno", cursor.line), error) from None


def _next_value(source: Source, cursor: jsontext.Cursor) -> Record:
    cursor.peek()
    return _laid_out(source, f"line {cursor.line}", *cursor.value())


def _laid_out(source: Source, place: str, value: Any, text: str) -> Record:
    # A JSON string cannot hold a line break, so every one is layout.
    return source.record(place, value, re.sub(r"[\r\n][ \t\r\n]*", " ", text))


def _first_value(source: Source, cursor: jsontext.Cursor, known: Known) -> Iterator[Record]:
    """A row; or the rows that it wraps, if it is all that the file holds."""
    if not cursor.peek():
        return
    place = f"line {cursor.line}"
    try:
        value, text = cursor.value()
    except jsontext.TooLarge:
        yield from _large_wrapper(source, cursor, known, place)
        return
    if (rows := _wrapped_rows(value)) and not known(value) and not cursor.peek():
        yield from (source.record(f"row {number}", row) for number, row in enumerate(rows))
    else:
        yield _laid_out(source, place, value, text)


def _large_wrapper(source: Source, cursor: jsontext.Cursor, known: Known, place: str) -> Iterator[Record]:
    """The same rule for an object that is too large to be a row, or to be parsed at once."""
    names, lists = [], 0
    for _ in cursor.members("}") if cursor.take("{") else ():
        names.append(str(cursor.value()[0]))
        if not cursor.take(":"):
            raise cursor.error("Expecting ':' delimiter")
        if known(names) or len(names) > _OTHER_MEMBERS:
            raise source.too_large(place)
        if not cursor.take("["):
            cursor.value()
            continue
        holds_rows = cursor.peek() == "{"
        lists += holds_rows
        for number, _ in enumerate(cursor.members("]")):
            value, _text = cursor.value()
            if lists > 1 or not (holds_rows or number < _OTHER_MEMBERS):
                raise source.too_large(place)
            if holds_rows:
                yield source.record(f"row {number}", value)
    if not lists or cursor.peek():
        raise source.too_large(place)


def _broken(source: Source, line: int, error: ValueError) -> InputError:
    cause = (
        f"{error.msg.removesuffix(' at')} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    )
    return InputError(f"{source.name}, line {line} is not valid JSON: {cause}. Mend or remove that line.")


def _wrapped_rows(value: Any) -> list[Any] | None:
    members = value.values() if isinstance(value, dict) else ()
    lists = [member for member in members if isinstance(member, list) and member and isinstance(member[0], dict)]
    return lists[0] if len(lists) == 1 else None
