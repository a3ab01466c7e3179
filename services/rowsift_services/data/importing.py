"""Reads files into a dataset."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rowsift._records import escaped
from rowsift.errors import InputError
from rowsift_services.data import splits, tables
from rowsift_services.data.fields import StrayLabel
from rowsift_services.data.formats import Record, Source
from rowsift_services.data.layouts import Reader
from rowsift_services.data.rows import Question, Row, Unusable

_SUMMARY_COLUMNS, _SAMPLE_ROWS = 100, 3


class Importer:
    def __init__(self, columns: Mapping[str, str], notice: Callable[[str], None], tick: Callable[[], None]) -> None:
        self._reader, self._notice, self._tick = Reader(columns), notice, tick
        self._layouts: Counter[str] = Counter()
        self._columns: dict[str, None] = {}
        self._free_answers = 0
        self._unknown: InputError | None = None
        # In the current file: the first label that lies just beyond each end of the choices.
        self._strays: dict[str | None, str] = {}

    def run(self, sources: Sequence[Source], folder: Path) -> dict[str, Any]:
        """Writes the dataset's files into a folder, and returns its summary."""
        sources = self._without_copies(sources)
        tables.write(folder / tables.ROWS, self._lines(sources))
        dataset = tables.Dataset(folder / tables.ROWS)
        if not len(dataset):
            raise InputError(f"{sources[0].name} has no rows. Give a file with at least one.")
        places, reasons = dataset.values("place"), dataset.values("skipped")
        if all(dataset.values("skipped")):
            raise self._unknown or InputError(f"No row can be used. At {next(places)}, {next(reasons)}.")
        for sentence in tables.describe_skipped(places, reasons, "rows", "cannot be used"):
            self._notice(sentence)
        if all(source.typed for source in sources):
            _keep_types(sources, folder / tables.TYPED)
        return dataset.summary() | {
            "layouts": dict(self._layouts),
            "columns": [escaped(name) for name in self._columns][:_SUMMARY_COLUMNS],
            "mapped": sorted(self._reader.mapped),
            "files": len(sources),
            "free_answers": self._free_answers,
            "sample": list(islice(filter(None, dataset.values("preview")), _SAMPLE_ROWS)),
        }

    def _without_copies(self, sources: Sequence[Source]) -> list[Source]:
        """A folder often holds one table in two formats. Reading both would count every row twice."""
        first: dict[str, Source] = {}
        kept = []
        for source in sources:
            twin = first.setdefault(source.name.lower().removesuffix(".gz").rpartition(".")[0], source)
            pairs = zip_longest(twin.records(self._reader.knows), source.records(self._reader.knows))
            if twin is not source and all(one and other and one.value == other.value for one, other in pairs):
                self._notice(f"{source.name} holds the same rows as {twin.name}, so they are read once.")
            else:
                kept.append(source)
        return kept

    def _lines(self, sources: Sequence[Source]) -> Iterator[dict[str, Any]]:
        position = 0
        for source in sources:
            group, ends = splits.group_of(source.name), set[str]()
            self._strays.clear()
            for record in source.records(self._reader.knows):
                self._tick()
                if len(self._columns) < _SUMMARY_COLUMNS:
                    self._columns.update(dict.fromkeys(record.value))
                row, subject = self._row(record)
                self._free_answers += isinstance(row, Question) and not row.choices
                yield tables.line(position, record.place, subject or group, record.value, record.text, row)
                position += 1
                if isinstance(row, Question) and row.label in (0, len(row.choices) - 1):
                    ends.add("last" if row.label else "first")
            # A label past one end, with none at the other, means that all are counted another way and being misread.
            for beyond, other in (("last", "first"), ("first", "last")):
                if beyond in self._strays and other not in ends:
                    raise InputError(self._strays[beyond])

    def _row(self, record: Record) -> tuple[Row | str, str]:
        found = self._reader.read(record.value)
        if found is None:
            self._unknown = self._unknown or self._reader.unknown_layout(record.place, record.value)
            return "its columns match no known layout", ""
        layout, fields = found
        self._layouts[layout.name] += 1
        subject = fields.get("subject")
        try:
            return layout.build(fields, *layout.columns), escaped(subject) if isinstance(subject, str) else ""
        except Unusable as error:
            return str(error), ""
        except StrayLabel as error:
            self._strays.setdefault(error.beyond, f"{record.place}: {error}.")
            return str(error), ""
        except InputError as error:
            raise InputError(f"{record.place}: {error}.") from None


def _keep_types(sources: Sequence[Source], path: Path) -> None:
    """Copies the sources into one table, if they share a schema that Parquet can hold."""
    batches = (batch for source in sources for batch in source.batches())
    first = next(batches)
    try:
        with pq.ParquetWriter(path, first.schema, compression="zstd") as writer:
            writer.write_batch(first)
            for batch in batches:
                writer.write_batch(batch)
    except (ValueError, pa.ArrowNotImplementedError):
        path.unlink(missing_ok=True)
