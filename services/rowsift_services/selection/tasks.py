"""The jobs that choose rows and screen them."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pydantic import Field, model_validator

from rowsift.errors import InputError
from rowsift_services.data import tables
from rowsift_services.data.rows import Row, Text, Tokens
from rowsift_services.data.scores import read_columns, scores_for
from rowsift_services.data.tables import Dataset, Entry
from rowsift_services.modeling.settings import Encoding
from rowsift_services.runtime import models
from rowsift_services.runtime.manifests import Artifact
from rowsift_services.runtime.tasks import Spec, Stage, Task
from rowsift_services.selection import ranking
from rowsift_services.selection.leaks import LeakFinder

if TYPE_CHECKING:
    from rowsift_services.modeling.encoding import Encoder

# Ties are worth a notice once position, and not score, has picked more than this share of the rows.
_FEW_TIES = 0.05
_LEAKS = "leaks.parquet"
_LEAK_REASON = "it holds a test item"


class _WithTokenizer(Spec):
    model: str | None = None
    encoding: Encoding = Encoding()
    whole_rows: bool = False


S = TypeVar("S", bound=_WithTokenizer)


class _TokenizingTask(Task[S]):
    @cached_property
    def _encoder(self) -> "Encoder":
        from rowsift_services.modeling.encoding import Encoder, Vocabulary

        assert self.spec.model
        return Encoder(Vocabulary(*models.folders(self.input(self.spec.model, "model"))), self.spec.encoding)

    def _lengths(self, entries: Sequence[Entry]) -> list[int | str]:
        """Each row's tokens in training, or the reason why it has none."""
        self.report()
        encoded = iter(self._encoder.encode([entry.row for entry in entries if entry.row], whole=self.spec.whole_rows))
        results = [entry.skipped or next(encoded) for entry in entries]
        return [one if isinstance(one, str) else len(one.ids) for one in results]


class SelectSpec(_WithTokenizer):
    pool: str
    scores: str | None = None
    keep: str | None = None
    drop: str | None = None
    keep_tokens: int | None = Field(default=None, gt=0)
    temperature: float = Field(default=0, ge=0)
    seed: int = 42
    round_robin: bool = False

    @model_validator(mode="after")
    def _has_budget(self) -> Self:
        if self.round_robin and (self.temperature or not self.scores):
            raise InputError("--round-robin takes rows by their scores alone. Give scores, and no --temperature.")
        if self.keep is not None:
            ranking.parse_amount("--keep", self.keep)
        elif self.drop is not None:
            ranking.parse_amount("--drop", self.drop)
        elif self.keep_tokens is None:
            raise InputError("The selection has no budget. Give one of --keep, --drop and --keep-tokens.")
        elif self.model is None:
            raise InputError("--keep-tokens counts with a model's tokenizer. Give the model with --model.")
        return self


class Select(_TokenizingTask[SelectSpec]):
    kind = "select"
    spec_type = SelectSpec

    def finish(self) -> str:
        spec, source = self.spec, self.input(self.spec.pool, "dataset")
        pool = Dataset(source.path(tables.ROWS))
        scores = self._scores(pool) if spec.scores else np.zeros(len(pool))
        unusable = np.array([bool(reason) for reason in pool.values("skipped")])
        if unscored := int(np.isnan(scores[~unusable]).sum()):
            fate = "dropped" if spec.drop else "kept"
            self.job.add_notice(f"{unscored:,} of {len(pool):,} rows have no score, and none of them is {fate}.")
        scores[unusable] = np.nan
        summary: dict[str, Any] = {"pool_rows": len(pool)}
        if spec.keep_tokens:
            found = [one for chunk in pool.chunks() for one in self._lengths(chunk)]
            lengths = np.array([0 if isinstance(one, str) else one for one in found])
            scores[lengths == 0] = np.nan
        if spec.round_robin:
            order = ranking.in_turns(self._columns(), ~np.isnan(scores))
        else:
            order = ranking.rank(scores, spec.temperature if spec.scores else 1, spec.seed)
        if not len(order):
            raise InputError("No row of the pool is both usable and scored. Check the scores, and inspect the pool.")
        if spec.keep_tokens:
            count = ranking.count_within(spec.keep_tokens, lengths[order].tolist())
            summary["tokens"] = int(lengths[order[:count]].sum())
        else:
            flag, amount = ("--keep", spec.keep) if spec.keep else ("--drop", spec.drop or "")
            count = ranking.count_rows(flag, amount, len(pool), len(order))
        chosen = np.zeros(len(pool), dtype=bool)
        chosen[order[:count]] = True
        if spec.drop and chosen.all():
            raise InputError(f"--drop {spec.drop} would leave no rows. Drop fewer than {len(pool)}.")
        if spec.scores and not (spec.temperature or spec.round_robin):
            self._note_ties(scores, order, count)
        _copy_rows(source, ~chosen if spec.drop else chosen, self)
        return self.publish("dataset", Dataset(self.scratch / tables.ROWS).summary() | summary)

    def _scores(self, pool: Dataset) -> NDArray[np.float64]:
        assert self.spec.scores
        return scores_for(pool, self.input(self.spec.scores, "scores").path(tables.SCORES))

    def _columns(self) -> NDArray[np.float64]:
        columns = read_columns(self.input(self.spec.scores or "", "scores").path(tables.SCORES))
        if columns is None:
            raise InputError("--round-robin needs a score for each reference. Score with --aggregate matrix or group.")
        return columns

    def _note_ties(self, scores: NDArray[np.float64], order: NDArray[np.int64], count: int) -> None:
        last = scores[order[count - 1]]
        tied = int((scores[order[:count]] == last).sum())
        if tied > max(1, _FEW_TIES * count) and count < len(order) and scores[order[count]] == last:
            self.job.add_notice(
                f"{tied:,} of the top {count:,} rows tie with rows below them, and won by coming first."
            )


def _copy_rows(source: Artifact, wanted: NDArray[np.bool_], task: Task[Any]) -> None:
    for name in {tables.ROWS, tables.TYPED} & source.files.keys():
        # With pre_buffer, it would read the whole file ahead.
        file, start = pq.ParquetFile(source.path(name), pre_buffer=False), 0
        with pq.ParquetWriter(task.scratch / name, file.schema_arrow, compression="zstd") as writer:
            for batch in file.iter_batches(tables.GROUP_ROWS, use_threads=False):
                task.report()
                if (here := wanted[start : start + len(batch)]).any():
                    writer.write_batch(batch.filter(here))
                start += len(batch)


class ScreenSpec(_WithTokenizer):
    dataset: str
    benchmark: str | None = None
    keep_leaks: bool = False


class Screen(_TokenizingTask[ScreenSpec]):
    kind = "screen"
    spec_type = ScreenSpec

    @cached_property
    def stages(self) -> list[Stage]:
        return [Stage("Screening rows", [len(shard) for shard in self._shards])]

    def run(self, stage: int, shard: int) -> bytes:
        entries = self._data.entries(self._shards[shard])
        lengths = self._lengths(entries) if self.spec.model else [0] * len(entries)
        findings = [
            (self._finder.find(self._text(entry.row)) if entry.row and self.spec.benchmark else [], length)
            for entry, length in zip(entries, lengths, strict=True)
        ]
        self.report(1)
        return json.dumps(findings).encode()

    def finish(self) -> str:
        for artifact, kind in ((self.spec.benchmark, "dataset"), (self.spec.model, "model")):
            if artifact:
                self.input(artifact, kind)
        findings = [finding for record in self.records(0) for finding in json.loads(record)]
        pairs = [{"row": row, "item": item} for row, (items, _) in enumerate(findings) for item in items]
        schema = pa.schema({"row": pa.int64(), "item": pa.int64()})
        pq.write_table(pa.Table.from_pylist(pairs, schema), self.scratch / _LEAKS)
        tables.write(self.scratch / tables.ROWS, self._marked(findings))
        source = self.input(self.spec.dataset, "dataset")
        typed = {name: digest for name, digest in source.files.items() if name == tables.TYPED}
        summary = Dataset(self.scratch / tables.ROWS).summary() | {
            "leaks": len({pair["row"] for pair in pairs}),
            "leaked_items": len({pair["item"] for pair in pairs}),
        }
        if self.spec.model:
            summary["tokens"] = sum(length for _, length in findings if isinstance(length, int))
        return self.publish("dataset", summary, self.store_scratch() | typed)

    def _marked(self, findings: list[tuple[list[int], int | str]]) -> Iterator[dict[str, Any]]:
        for line, (items, length) in zip(self._data.lines(), findings, strict=True):
            leak = _LEAK_REASON if items and not self.spec.keep_leaks else None
            yield line | {"skipped": line["skipped"] or leak or (length if isinstance(length, str) else None)}

    def _text(self, row: Row) -> str:
        if not isinstance(row, Tokens):
            return row.text
        if self.spec.model is None:
            raise InputError("Rows of token ids cannot be searched for test items without a model. Give --model.")
        vocabulary = self._encoder.vocabulary
        return vocabulary.tokenizer.decode([one for one in row.ids if one < vocabulary.size])

    @cached_property
    def _data(self) -> Dataset:
        return Dataset(self.input(self.spec.dataset, "dataset").path(tables.ROWS))

    @cached_property
    def _shards(self) -> list[range]:
        return self._data.shards(min_rows=tables.GROUP_ROWS)

    @cached_property
    def _finder(self) -> LeakFinder:
        assert self.spec.benchmark
        items = Dataset(self.input(self.spec.benchmark, "dataset").path(tables.ROWS)).entries()
        rows = {entry.position: entry.row for entry in items if entry.row}
        return LeakFinder(
            {n: Text(text=self._text(row)) if isinstance(row, Tokens) else row for n, row in rows.items()}
        )
