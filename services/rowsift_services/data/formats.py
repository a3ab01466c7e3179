"""From a file's bytes to its records, with no value changed and no type guessed."""

import csv
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, cast

import pyarrow as pa
import pyarrow.parquet as pq

from rowsift._records import FORMATS, dumps, format_of
from rowsift.errors import InputError
from rowsift_services.data import jsontext, sheets
from rowsift_services.data.sheets import Cells, Header, Known
from rowsift_services.data.workbooks import Workbook
from rowsift_services.runtime import settings

csv.field_size_limit(sys.maxsize)

_NO_SEPARATOR = "\ufdd0"
_SAVE_AS_UTF8 = 'Save the file as UTF-8, which Excel calls "CSV UTF-8".'
_CHUNK, _BATCH_BYTES, _BATCH_ROWS = 1 << 20, 8 << 20, 1024


@dataclass(frozen=True)
class Record:
    place: str
    value: dict[str, Any]
    # The record as one line of JSON: the user's own text, where the file was JSON.
    text: str


@dataclass(frozen=True)
class Source:
    """A file, and the name that gives its format and stands for it in messages."""

    name: str
    path: Path
    # Once it is read: what was decided about it, and what its owner should know.
    reading: dict[str, Any] = field(default_factory=dict, compare=False)
    notices: list[str] = field(default_factory=list, compare=False)

    @property
    def has_cells(self) -> bool:
        return format_of(self.name) in ("csv", "tsv", "excel")

    @property
    def typed(self) -> bool:
        return format_of(self.name) in ("parquet", "arrow")

    def records(self, known: Known) -> Iterator[Record]:
        self.reading["format"] = format_of(self.name)
        try:
            match format_of(self.name):
                case "jsonl":
                    yield from self._json_lines(known)
                case "json":
                    yield from self._json(known)
                case "csv":
                    yield from self._table(",;\t|", known)
                case "tsv":
                    yield from self._table("\t,;|", known)
                case "excel":
                    yield from self._workbook(known)
                case "text":
                    yield from self._text()
                case "parquet" | "arrow":
                    values = (value for batch in self.batches() for value in batch.to_pylist())
                    yield from (self._record(f"row {number}", value) for number, value in enumerate(values))
                case _:
                    raise InputError(f"Cannot read {self.name}. Save it as one of {', '.join(FORMATS)}, or .gz of one.")
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{self.name} is not a whole gzip file ({error}). Copy or compress it again.") from None
        except RecursionError:
            raise self._too_deep("a row") from None

    def batches(self) -> Iterator[pa.RecordBatch]:
        with self._open() as file:
            try:
                if format_of(self.name) == "parquet":
                    table = pq.ParquetFile(file, buffer_size=_CHUNK, pre_buffer=False)
                    for number in range(table.num_row_groups):
                        group = table.metadata.row_group(number)
                        rows = _rows_in_batch(group.num_rows, group.total_byte_size)
                        yield from map(_valid, table.iter_batches(rows, [number], use_threads=False))
                    return
                is_stream = file.read(6) != b"ARROW1"
                file.seek(0)
                options = pa.ipc.IpcReadOptions(use_threads=False)
                reader = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(file, options=options)
                for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
                    rows = _rows_in_batch(len(batch), _valid(batch).nbytes)
                    yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))
            except MemoryError:
                raise
            except (pa.ArrowException, OSError) as error:
                raise InputError(
                    f"{self.name} is damaged, or not what its name says ({error}). Save it again."
                ) from None

    def _open(self) -> IO[bytes]:
        return cast(IO[bytes], gzip.open(self.path)) if self.name.lower().endswith(".gz") else self.path.open("rb")

    @cached_property
    def _row_limit(self) -> int:
        return int(settings.ROW_BYTES())

    @cached_property
    def _nesting_limit(self) -> float:
        return settings.NESTING()

    def _pieces(self, read: Callable[[IO[str]], str]) -> Iterator[str]:
        breaks = 0
        with io.TextIOWrapper(self._open(), encoding="utf-8-sig", newline="") as file:
            try:
                for piece in iter(partial(read, file), ""):
                    # UTF-16 with no byte-order mark is valid UTF-8, with a NUL beside each letter.
                    if not breaks and "\0" in piece[:2]:
                        raise InputError(f"{self.name} is not UTF-8. {_SAVE_AS_UTF8}")
                    breaks += piece.count("\n")
                    yield piece
            except UnicodeDecodeError as error:
                number = breaks + error.object[: error.start].count(b"\n") + 1
                raise InputError(f"{self.name}, line {number} is not UTF-8. {_SAVE_AS_UTF8}") from None

    def _lines(self) -> Iterator[str]:
        for number, line in enumerate(self._pieces(lambda file: file.readline(self._row_limit + 1)), 1):
            if len(line) > self._row_limit:
                raise self._too_large(f"line {number}")
            yield line

    def _record(self, place: str, value: Any, text: str | None = None) -> Record:
        if not isinstance(value, dict):
            raise InputError(
                f'{self.name}, {place} is not an object. Write each row as one, such as {{"text": "..."}}.'
            )
        text = text or dumps(value)
        if len(text) > self._row_limit:
            raise self._too_large(place)
        if text.count("[") + text.count("{") > self._nesting_limit and _depth(value) > self._nesting_limit:
            raise self._too_deep(place)
        return Record(f"{self.name}, {place}", value, text)

    def _too_large(self, place: str) -> InputError:
        return InputError(
            f"{self.name}, {place} is larger than a row may be ({settings.ROW_BYTES}). Split or remove it, or raise "
            "that limit where the services run."
        )

    def _too_deep(self, place: str) -> InputError:
        return InputError(f"{self.name}, {place} has values nested too deeply ({settings.NESTING}). Flatten them.")

    def _broken(self, line: int, error: ValueError) -> InputError:
        cause = (
            f"{error.msg.removesuffix(' at')} at column {error.colno}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        return InputError(f"{self.name}, line {line} is not valid JSON: {cause}. Mend or remove that line.")

    def _json_lines(self, known: Known) -> Iterator[Record]:
        first = next(filter(str.strip, self._pieces(lambda file: file.readline(_CHUNK))), "").strip()
        if first.startswith("[") or first == "{":
            yield from self._json(known)
            return
        for number, line in enumerate(self._lines(), 1):
            if line.strip():
                try:
                    value = json.loads(line.rstrip("\r\n"))
                except ValueError as error:
                    raise self._broken(number, error) from None
                yield self._record(f"line {number}", value, line.strip())

    def _json(self, known: Known) -> Iterator[Record]:
        """An array of rows, rows one after another, or one object that holds the array, as BBH's files do."""
        cursor = jsontext.Cursor(self._pieces(lambda file: file.readline(_CHUNK)), self._row_limit)
        try:
            if cursor.take("["):
                yield from (self._next_value(cursor) for _ in cursor.members("]"))
            else:
                yield from self._first_value(cursor, known)
                while cursor.peek():
                    yield self._next_value(cursor)
            if cursor.peek():
                raise cursor.error("Extra data")
        except jsontext.TooLarge:
            raise self._too_large(f"line {cursor.line}") from None
        except InputError:
            raise
        except ValueError as error:
            raise self._broken(getattr(error, "lineno", cursor.line), error) from None

    def _next_value(self, cursor: jsontext.Cursor) -> Record:
        cursor.peek()
        return self._laid_out(f"line {cursor.line}", *cursor.value())

    def _laid_out(self, place: str, value: Any, text: str) -> Record:
        # A JSON string cannot hold a line break, so every one is layout.
        return self._record(place, value, re.sub(r"[\r\n][ \t\r\n]*", " ", text))

    def _first_value(self, cursor: jsontext.Cursor, known: Known) -> Iterator[Record]:
        """A row; or the rows that it wraps, if it is all that the file holds."""
        if not cursor.peek():
            return
        place = f"line {cursor.line}"
        try:
            value, text = cursor.value()
        except jsontext.TooLarge:
            yield from self._large_wrapper(cursor, known, place)
            return
        if (rows := _wrapped_rows(value)) and not known(value) and not cursor.peek():
            yield from (self._record(f"row {number}", row) for number, row in enumerate(rows))
        else:
            yield self._laid_out(place, value, text)

    def _large_wrapper(self, cursor: jsontext.Cursor, known: Known, place: str) -> Iterator[Record]:
        """The same rule for an object that is too large to be a row, or to be parsed at once."""
        names, lists = [], 0
        for _ in cursor.members("}") if cursor.take("{") else ():
            names.append(str(cursor.value()[0]))
            if not cursor.take(":"):
                raise cursor.error("Expecting ':' delimiter")
            if known(names) or len(names) > _BATCH_ROWS:
                raise self._too_large(place)
            if not cursor.take("["):
                cursor.value()
                continue
            holds_rows = cursor.peek() == "{"
            lists += holds_rows
            for number, _ in enumerate(cursor.members("]")):
                value, _text = cursor.value()
                if lists > 1 or not (holds_rows or number < _BATCH_ROWS):
                    raise self._too_large(place)
                if holds_rows:
                    yield self._record(f"row {number}", value)
        if not lists or cursor.peek():
            raise self._too_large(place)

    def _text(self) -> Iterator[Record]:
        lines = self._lines()
        head = list(islice(lines, 2))
        if len(head) == 2 and "canary GUID" in head[0] and head[1].strip() == "-----":
            if self.path.stat().st_size > self._row_limit:
                raise self._too_large("a file of worked examples,")
            yield from (self._record(f"row {n}", value) for n, value in enumerate(_worked_examples(lines)))
            return
        for number, line in enumerate(chain(head, lines), 1):
            if line.strip():
                yield self._record(f"line {number}", {"text": line.rstrip("\r\n")})

    def _cells(self, separator: str, *, spaced: bool = False) -> Iterator[Cells]:
        start, size = 1, 0

        def lines() -> Iterator[str]:
            nonlocal size
            for line in self._lines():
                if (size := size + len(line)) > self._row_limit:
                    raise self._too_large(f"line {start}, which may have an unclosed quote,")
                yield line

        reader = csv.reader(lines(), delimiter=separator, skipinitialspace=spaced, strict=True)
        try:
            for cells in reader:
                # A lone pair of quotes is an empty value that somebody wrote; bare separators are an empty row.
                if cells == [""] or sheets.has_values(cells):
                    yield start, cells
                start, size = reader.line_num + 1, 0
        except csv.Error as error:
            raise InputError(f"{self.name}, line {start} is not valid CSV: {error}. Check its quotes.") from None

    def _header(self, separators: str, known: Known) -> tuple[str, Header]:
        heads: dict[str, list[Cells]] = {separator: [] for separator in separators}
        for separator, rows in heads.items():
            # Under the wrong separator, quotes stand in odd places. A real fault is met again when rows are read.
            with suppress(InputError):
                rows.extend(islice(self._cells(separator), sheets.SEARCH_ROWS))
        found = {one: header for one, rows in heads.items() if (header := sheets.find_header(rows, known))}
        if not found:
            found = {separator: sheets.likely_header(rows) for separator, rows in heads.items()}
        separator, header = max(found.items(), key=lambda pair: len(pair[1].names))
        # Nothing shows the separator of a single column, so it may be one that leaves commas unquoted.
        return _NO_SEPARATOR if len(header.names) == 1 else separator, header

    def _table(self, separators: str, known: Known) -> Iterator[Record]:
        separator, header = self._header(separators, known)
        self.reading["separator"] = None if separator == _NO_SEPARATOR else separator
        self.reading["header"] = header.number
        # A file that was typed as "a, b" has that space in its header and its rows alike.
        head = islice(self._cells(separator), max(0, header.skip - 1), header.skip + 1)
        later = [*header.names[1:] * bool(header.number), *(cell for _, cells in head for cell in cells[1:2])]
        spaced = bool(later) and all(cell.startswith(" ") for cell in later) and not header.names[-1].endswith(" ")
        if spaced:
            header = replace(header, names=[name.lstrip(" ") for name in header.names])
        rows = islice(self._cells(separator, spaced=spaced), header.skip, None)
        for number, value in sheets.records(self.name, header, rows, padded=False):
            yield self._record(f"line {number}", value)

    def _workbook(self, known: Known) -> Iterator[Record]:
        with self._open() as file:
            book = Workbook(self.name, file)
            title, header = book.choose(known)
            self.reading.update(sheet=title, header=header.number)
            rows = islice(book.rows(title), header.skip, None)
            for number, value in sheets.records(self.name, header, rows, padded=True):
                yield self._record(f"row {number}", value)
            self.notices[:] = book.notices(title)


def _valid(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Arrow trusts a file's offsets, and would read whatever memory they point to."""
    batch.validate(full=True)
    return batch


def _rows_in_batch(rows: int, size: int) -> int:
    return max(1, min(_BATCH_ROWS, rows * _BATCH_BYTES // max(1, size)))


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [one for one in level if isinstance(one, dict | list | tuple)]:
        depth += 1
        level = [item for one in level for item in (one.values() if isinstance(one, dict) else one)]
    return depth


def _wrapped_rows(value: Any) -> list[Any] | None:
    members = value.values() if isinstance(value, dict) else ()
    lists = [member for member in members if isinstance(member, list) and member and isinstance(member[0], dict)]
    return lists[0] if len(lists) == 1 else None


def _worked_examples(lines: Iterable[str]) -> Iterator[dict[str, str]]:
    """BBH's chain-of-thought prompts: a description, then blocks of "Q:" and "A:"."""
    description, *blocks = "".join(lines).replace("\r\n", "\n").split("\n\nQ: ")
    for block in blocks:
        question, _, solution = block.rpartition("\nA: ")
        target = solution.rpartition("the answer is")[2].strip().removesuffix(".")
        yield {"description": description.strip(), "input": question, "target": target, "solution": solution.strip()}
