"""Reads files into a dataset."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rowsift._records import escaped
from rowsift.errors import InputError
from rowsift_services.data import formats, profiles, splits, tables
from rowsift_services.data.fields import is_blank
from rowsift_services.data.files import Source
from rowsift_services.data.labels import Labels
from rowsift_services.data.layouts import Layout, Reader
from rowsift_services.data.questions import SHEET
from rowsift_services.data.rows import Prediction, Question, Row, Unusable

_SUMMARY_COLUMNS, _SUMMARY_FILES, _SAMPLE_ROWS = 100, 20, 3
# Columns that were most likely meant for the model to read.
_MEANT = frozenset(
    ("system", "history", "tools", "instruction", "input", "context", "response", "completion", "output")
)


class Importer:
    def __init__(self, reader: Reader, notice: Callable[[str], None], tick: Callable[[], None]) -> None:
        self._reader, self._notice, self._tick = reader, notice, tick
        self._columns: dict[str, None] = {}
        self._unknown: InputError | None = None
        # By file and layout.
        self._labels: dict[tuple[str, Layout], Labels] = defaultdict(Labels)

    def run(self, sources: Sequence[Source], folder: Path) -> dict[str, Any]:
        """Writes the dataset's files into a folder, and returns its summary."""
        sources = self._without_copies(sources)
        tables.write(folder / tables.ROWS, self._lines(sources))
        changed = [labels.settle(file) for (file, _), labels in self._labels.items()]
        notices = [text for (file, _), labels in self._labels.items() for text in labels.notices(file)]
        if any(changed):
            tables.write(folder / tables.ROWS, self._lines(sources))
        dataset = tables.Dataset(folder / tables.ROWS)
        if not len(dataset):
            raise InputError(f"{sources[0].name} has no rows. Give a file with at least one.")
        if self._unknown and all(dataset.values("skipped")):
            raise self._unknown
        tables.check_any(dataset.values("place"), dataset.values("skipped"), "No row can be used")
        notices += tables.describe_skipped(dataset.values("place"), dataset.values("skipped"), "rows", "cannot be used")
        notices += [f"{count:,} of {len(dataset):,} rows {remark}." for remark, count in self._remarks.items()]
        for text in chain(notices, *(source.notices for source in sources)):
            self._notice(text)
        if all(source.typed for source in sources):
            _keep_types(sources, folder / tables.TYPED)
        return {
            **dataset.summary(),
            **profiles.of_characters(dataset),
            "layouts": dict(self._layouts),
            "columns": [escaped(name[:200]) for name in self._columns][:_SUMMARY_COLUMNS],
            "mapped": sorted(self._reader.mapped),
            "files": len(sources),
            "reading": [{"file": source.name, **source.reading} for source in sources[:_SUMMARY_FILES]],
            "free_answers": self._free_answers,
            "sample": list(islice(filter(None, dataset.values("preview")), _SAMPLE_ROWS)),
        }

    def _without_copies(self, sources: Sequence[Source]) -> list[Source]:
        """A folder often holds one table in two formats. Reading both would count every row twice."""
        first: dict[str, Source] = {}
        kept = []
        for source in sources:
            twin = first.setdefault(source.name.lower().removesuffix(".gz").rpartition(".")[0], source)
            pairs = zip_longest(formats.records(twin, self._reader.knows), formats.records(source, self._reader.knows))
            if twin is not source and all(one and other and one.value == other.value for one, other in pairs):
                self._notice(f"{source.name} holds the same rows as {twin.name}, so they are read once.")
            else:
                kept.append(source)
        return kept

    def _lines(self, sources: Sequence[Source]) -> Iterator[dict[str, Any]]:
        self._layouts, self._remarks, self._free_answers, position = Counter[str](), Counter[str](), 0, 0
        for source in sources:
            group = splits.group_of(source.name)
            tidy = _with_plain_breaks if source.has_cells else _without_nulls if source.typed else None
            for record in formats.records(source, self._reader.knows):
                self._tick()
                if len(self._columns) < _SUMMARY_COLUMNS:
                    self._columns.update(dict.fromkeys(record.value))
                value = {name: tidy(one) for name, one in record.value.items()} if tidy else record.value
                row, subject = self._row(source.name, record.place, value)
                self._free_answers += isinstance(row, Question) and not row.choices
                yield tables.line(position, record.place, subject or group, record.value, record.text, row)
                position += 1

    def _row(self, file: str, place: str, record: Mapping[str, Any]) -> tuple[Row | str, str]:
        try:
            found = self._reader.read(record)
            if found is None:
                self._unknown = self._unknown or self._reader.unknown_layout(place, record)
                return "its columns match no known layout", ""
            layout, fields = found
            self._layouts[layout.name] += 1
            fields.labels = self._labels[file, layout]
            # Variants count from 0 by definition.
            fields.labels.certain |= "original_id" in fields.values or SHEET in fields.values
            row, subject = layout.build(fields, *layout.columns), fields.get("subject")
        except Unusable as error:
            return str(error), ""
        except InputError as error:
            raise InputError(f"{place}: {error}.") from None
        for name in _MEANT.intersection(fields.values) - fields.asked_for:
            value = fields.values[name]
            if not (isinstance(row, Prediction) or is_blank(value) or str(value).strip() in row.text):
                fields.remarks.append(f"have a column {name!r} that their layout, {layout.name}, does not read")
        if fields.remarks:
            self._remarks.update(fields.remarks)
        return row, escaped(subject) if isinstance(subject, str) else ""


def _with_plain_breaks(cell: str) -> str:
    """Saving a table on Windows also changes the line breaks within its cells."""
    return cell.replace("\r\n", "\n")


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others, which a tool call would then be trained to write."""
    if isinstance(value, dict):
        return {key: _without_nulls(one) for key, one in value.items() if one is not None}
    is_nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
    return [_without_nulls(one) for one in value] if is_nested else value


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
