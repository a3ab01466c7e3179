"""Records as a file, in the format that its name asks for."""

import csv
import gzip
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import pyarrow as pa
import pyarrow.parquet as pq

from rowsift._records import dumps, format_of
from rowsift._terminal import log
from rowsift.errors import InputError

_FORMULA = re.compile(r"\s*[=@]|\s*[-+](?![\d.]*([eE][-+]?\d+)?$)")


@dataclass(frozen=True)
class Records:
    """Each record as a line of JSON; and the same as a Parquet file, if their Arrow types are known."""

    lines: Callable[[], Iterator[str]]
    typed: Callable[[], AbstractContextManager[pq.ParquetFile]] | None = None

    def table(self) -> pa.Table:
        if self.typed:
            with self.typed() as file:
                return file.read()
        records = [json.loads(line) for line in self.lines()]
        return pa.table({name: _column(name, records) for name in _names(records)})

    def write(self, path: Path) -> None:
        kind = format_of(path.name)
        with ExitStack() as files:
            file: IO[bytes] = files.enter_context(path.open("wb"))
            if path.name.lower().endswith(".gz"):
                file = cast(IO[bytes], files.enter_context(gzip.GzipFile("", "wb", fileobj=file, mtime=0)))
            if kind == "parquet" and self.typed:
                source = files.enter_context(self.typed())
                writer = files.enter_context(pq.ParquetWriter(file, source.schema_arrow))
                for group in range(source.num_row_groups):
                    writer.write_table(source.read_row_group(group, use_threads=False))
            elif kind == "parquet":
                pq.write_table(self.table(), file)
            elif kind == "arrow":
                table = self.table()
                files.enter_context(pa.ipc.new_file(file, table.schema)).write_table(table)
            else:
                text = files.enter_context(io.TextIOWrapper(file, "utf-8", "backslashreplace", newline=""))
                if kind == "jsonl":
                    text.writelines(f"{line}\n" for line in self.lines())
                elif kind == "json":
                    text.writelines(f"{',' if number else '['}\n{line}" for number, line in enumerate(self.lines()))
                    text.write("\n]\n" if next(self.lines(), None) else "[]\n")
                else:
                    self._write_cells(text, "\t" if kind == "tsv" else ",", path.name)

    def _write_cells(self, file: IO[str], separator: str, name: str) -> None:
        writer = csv.DictWriter(file, _names(map(json.loads, self.lines())), delimiter=separator)
        writer.writeheader()
        formulas = 0
        for record in map(json.loads, self.lines()):
            formulas += sum(isinstance(value, str) and bool(_FORMULA.match(value)) for value in record.values())
            writer.writerow({key: one if isinstance(one, str | None) else dumps(one) for key, one in record.items()})
        # A quote in front would protect the cell, and would then be trained on.
        if formulas:
            log.warning(
                f"{formulas:,} cells of {name} start with =, +, - or @, and are written unchanged. A spreadsheet would "
                "run them as formulas: import the file as text instead of opening it."
            )


def _names(records: Iterable[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record))


def _column(name: str, records: list[dict[str, Any]]) -> pa.Array:
    values = [record.get(name) for record in records]
    with suppress(pa.ArrowException, OverflowError, UnicodeError):
        column = pa.array(values)
        # Parquet cannot hold every Arrow type, and Arrow gives each object the keys of all the others.
        pq.write_table(pa.table([column[:0]], [name]), io.BytesIO())
        if all(ours == theirs or ours != ours for ours, theirs in zip(values, column.to_pylist(), strict=True)):
            return column
    raise InputError(f"The values of {name!r} do not fit one column of a table unchanged. Save the rows as .jsonl.")
