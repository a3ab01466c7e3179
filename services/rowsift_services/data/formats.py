"""From a file's bytes to its records, with no value changed and no type guessed."""

import csv
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, cast

import pyarrow as pa
import pyarrow.parquet as pq

from rowsift._records import FORMATS, dumps, format_of
from rowsift.errors import InputError

csv.field_size_limit(sys.maxsize)

_MMLU_COLUMNS = ["question", "A", "B", "C", "D", "answer"]
_HEADER_SEARCH_ROWS = 20
_SPACE = re.compile(r"[ \t\r\n]*")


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

    @property
    def typed(self) -> bool:
        return format_of(self.name) in ("parquet", "arrow")

    def records(self, known: Callable[[Collection[str]], bool]) -> Iterator[Record]:
        """`known` says whether some column names are a row's, which tells a header from a title or a wrapper."""
        try:
            match format_of(self.name):
                case "jsonl":
                    yield from self._json_lines()
                case "json":
                    yield from self._json(known)
                case "csv":
                    yield from self._table(",;\t", known)
                case "tsv":
                    yield from self._table("\t,;", known)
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
            raise InputError(f"{self.name} has values nested too deeply to read. Flatten them.") from None

    def batches(self) -> Iterator[pa.RecordBatch]:
        with self._open() as file:
            try:
                if format_of(self.name) == "parquet":
                    yield from pq.ParquetFile(file).iter_batches(batch_size=1024)
                    return
                is_stream = file.read(6) != b"ARROW1"
                file.seek(0)
                yield from pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file).read_all().to_batches()
            except (pa.ArrowException, OSError) as error:
                raise InputError(
                    f"{self.name} is damaged, or not what its name says ({error}). Save it again."
                ) from None

    def _open(self) -> IO[bytes]:
        return cast(IO[bytes], gzip.open(self.path)) if self.name.lower().endswith(".gz") else self.path.open("rb")

    def _lines(self) -> Iterator[str]:
        count = 0
        with io.TextIOWrapper(self._open(), encoding="utf-8-sig", newline="") as file:
            try:
                for line in file:
                    count += 1
                    yield line
            except UnicodeDecodeError as error:
                number = count + error.object[: error.start].count(b"\n") + 1
                raise InputError(f"{self.name}, line {number} is not UTF-8. Save the file as UTF-8.") from None

    def _record(self, place: str, value: Any, text: str | None = None) -> Record:
        if not isinstance(value, dict):
            raise InputError(
                f'{self.name}, {place} is not an object. Write each row as one, such as {{"text": "..."}}.'
            )
        return Record(f"{self.name}, {place}", value, text or dumps(value))

    def _broken(self, line: int, error: ValueError) -> InputError:
        cause = (
            f"{error.msg.removesuffix(' at')} at column {error.colno}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        return InputError(f"{self.name}, line {line} is not valid JSON: {cause}. Mend or remove that line.")

    def _json_lines(self) -> Iterator[Record]:
        for number, line in enumerate(self._lines(), 1):
            if number == 1 and line.lstrip().startswith("["):
                raise InputError(f"{self.name} starts an array, and JSONL has an object on each line. Name it .json.")
            if line.strip():
                try:
                    value = json.loads(line.rstrip("\r\n"))
                except ValueError as error:
                    raise self._broken(number, error) from None
                yield self._record(f"line {number}", value, line.strip())

    def _json(self, known: Callable[[Collection[str]], bool]) -> Iterator[Record]:
        """An array of rows, rows one after another, or one object that holds the array, as BBH's files do."""
        text = "".join(self._lines())
        line, counted = 1, 0
        try:
            for value, start, end in _json_values(text):
                line, counted = line + text.count("\n", counted, start), start
                if (rows := _wrapped_rows(value)) and not known(value) and text[start:end] == text.strip():
                    yield from (self._record(f"row {number}", row) for number, row in enumerate(rows))
                else:
                    # A JSON string cannot hold a line break, so every one is layout.
                    yield self._record(f"line {line}", value, re.sub(r"[\r\n][ \t\r\n]*", " ", text[start:end]))
        except InputError:
            raise
        except ValueError as error:
            raise self._broken(getattr(error, "lineno", line), error) from None

    def _text(self) -> Iterator[Record]:
        lines = self._lines()
        head = list(islice(lines, 2))
        if len(head) == 2 and "canary GUID" in head[0] and head[1].strip() == "-----":
            yield from (self._record(f"row {n}", value) for n, value in enumerate(_worked_examples(lines)))
            return
        for number, line in enumerate(chain(head, lines), 1):
            if line.strip():
                yield self._record(f"line {number}", {"text": line.rstrip("\r\n")})

    def _cells(self, separator: str) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(self._lines(), delimiter=separator, strict=True)
        start = 1
        try:
            for cells in reader:
                # A lone pair of quotes is an empty value that somebody wrote; bare separators are an empty row.
                if cells == [""] or any(cell.strip() for cell in cells):
                    yield start, cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self.name}, line {start} is not valid CSV: {error}. Check its quotes.") from None

    def _header(self, separators: str, known: Callable[[Collection[str]], bool]) -> tuple[str, int, list[str]]:
        """The separator, the number of rows before the data, and the column names."""
        for separator in separators:
            rows: list[list[str]] = []
            try:
                rows.extend(cells for _, cells in islice(self._cells(separator), _HEADER_SEARCH_ROWS))
            except InputError:
                # Under the wrong separator, quotes stand in odd places. A real fault is met again when rows are read.
                rows = rows[:1]
            # Only rows with a single value can be titles above a header.
            first_wide = next((index for index, cells in enumerate(rows) if sum(map(bool, cells)) > 1), 0)
            if rows and known(rows[first_wide]):
                return separator, first_wide + 1, rows[first_wide]
            if rows and all(len(cells) == 6 and cells[5].strip() in tuple("ABCD") for cells in rows):
                return separator, 0, _MMLU_COLUMNS
        return separators[0], 1, next(self._cells(separators[0]), (0, []))[1]

    def _table(self, separators: str, known: Callable[[Collection[str]], bool]) -> Iterator[Record]:
        separator, skip, names = self._header(separators, known)
        for line, cells in islice(self._cells(separator), skip, None):
            if len(cells) != len(names):
                raise InputError(
                    f"{self.name}, line {line} has {len(cells)} cells, but there are {len(names)} columns. Put quotes "
                    "around any value that holds the separator."
                )
            pairs = [(name, cell) for name, cell in zip(names, cells, strict=True) if name or cell]
            value = dict(pairs)
            if len(value) < len(pairs):
                repeated = next(name for name in names if names.count(name) > 1)
                raise InputError(f"{self.name} has two columns named {repeated!r}. Rename one.")
            yield self._record(f"line {line}", value)


def _json_values(text: str) -> Iterator[tuple[Any, int, int]]:
    """The members of a top-level array, or else the top-level values, each with its span."""
    decoder = json.JSONDecoder()

    def skip(position: int) -> int:
        return cast(re.Match[str], _SPACE.match(text, position)).end()

    position = skip(0)
    in_array = text.startswith("[", position)
    if in_array:
        position = skip(position + 1)
    while not text.startswith("]", position) if in_array else position < len(text):
        value, end = decoder.raw_decode(text, position)
        yield value, position, end
        position = skip(end)
        if in_array and not text.startswith("]", position):
            if not text.startswith(",", position):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
            position = skip(position + 1)
    if in_array and skip(position + 1) < len(text):
        raise json.JSONDecodeError("Extra data", text, skip(position + 1))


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
