"""Reads a file of scores that any tool wrote."""

import json
import math
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from rowsift.errors import InputError
from rowsift_services.data import tables
from rowsift_services.data.fields import is_blank
from rowsift_services.data.formats import Record, Source


def _has_score(columns: Collection[str]) -> bool:
    return any(name.strip().lower() == "score" for name in columns)


def read_scores(source: Source) -> pa.Table:
    """The scores in pool order. Records may come in any order if they say which row they are for."""
    lines, parts, shapes = _each_row_once(source), [], set()
    while chunk := list(islice(lines, tables.GROUP_ROWS)):
        shapes |= {tuple(one is None for one in line.get("scores", ())) for line in chunk if "score" in line}
        parts.append(pa.Table.from_pylist(chunk, tables.COLUMNS_SCHEMA))
    # Every scored row must have its nulls in the same places, which are the references that could not be used.
    if len(shapes) > 1:
        raise InputError(f"The 'scores' of {source.name} differ in length or in their nulls. Give all rows the same.")
    table = pa.concat_tables(parts).select((tables.COLUMNS_SCHEMA if any(shapes) else tables.SCORES_SCHEMA).names)
    return table.sort_by("row") if (np.diff(table["row"]) < 0).any() else table


def _each_row_once(source: Source) -> Iterator[dict[str, Any]]:
    """Only rows that come before their turn are remembered, so a file in order takes no memory."""
    due, early = 0, set[int]()
    for position, record in enumerate(source.records(_has_score)):
        line = _line(record, position)
        if 0 <= line["row"] < due or line["row"] in early:
            raise InputError(f"{record.place} scores row {line['row']} a second time. Give one score for each row.")
        early.add(line["row"])
        while due in early:
            early.remove(due)
            due += 1
        # A row too large for the table leaves a gap, which is reported below.
        if abs(line["row"]) <= sys.maxsize:
            yield line
    if early:
        raise InputError(f"{source.name} has no record for row {due}. Give one for each row, counted from 0.")
    if not due:
        raise InputError(f"{source.name} has no scores. Give one record for each pool row.")


def _line(record: Record, position: int) -> dict[str, Any]:
    if not _has_score(record.value):
        raise InputError(
            f"{record.place} has no 'score', only {', '.join(map(repr, record.value))}. Rename the column."
        )
    values = {name.strip().lower(): value for name, value in record.value.items()}
    reason, row_hash = (None if is_blank(values.get(name)) else str(values[name]) for name in ("skipped", "row_hash"))
    if reason and reason.lower() in ("false", "no", "0", "0.0"):
        reason = None
    row = _number(record, "row", values["row"]) if "row" in values else position
    if row != int(row):
        raise InputError(f"{record.place}: 'row' is {row}. Give a whole number, counted from 0.")
    if reason or values["score"] in (None, ""):
        return {"row": int(row), "skipped": reason or "the file gives it no score", "row_hash": row_hash}
    line: dict[str, Any] = {"row": int(row), "score": _number(record, "score", values["score"]), "row_hash": row_hash}
    columns = values.get("scores")
    with suppress(ValueError):
        columns = json.loads(columns) if isinstance(columns, str) else columns
    if isinstance(columns, list):
        # pandas turns a null among numbers into NaN.
        line["scores"] = [None if one is None or one != one else _number(record, "scores", one) for one in columns]
    return line


def _number(record: Record, name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise InputError(
            f"{record.place}: {name!r} is {str(value)[:40]!r}. Give a finite number with a decimal point, not a comma; "
            "a row with no score takes null."
        )
    return number
