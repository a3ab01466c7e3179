"""What every evaluation job does, whatever answers its items: it cuts shards, grades outputs and publishes a result."""

import json
import re
from functools import cached_property
from typing import Annotated, Self

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field, model_validator

from rowsift._shared.records import Record, escaped
from rowsift.errors import InputError
from rowsift.options import Mode, Precision, Quantization
from rowsift.results import EvaluationSummary
from rowsift_services.data import tables
from rowsift_services.data.dataset_job import DatasetJobHandler
from rowsift_services.data.rows import Row, Unusable
from rowsift_services.data.tables import Dataset, DatasetRow
from rowsift_services.evaluation import graders, grading, items
from rowsift_services.evaluation.items import ItemResult
from rowsift_services.evaluation.limited_grading import LimitedGrader
from rowsift_services.evaluation.prompts import PromptBuilder
from rowsift_services.evaluation.summary import describe_problems, summarize_items
from rowsift_services.later_settings import OmitWhen
from rowsift_services.modeling.settings import Encoding
from rowsift_services.runtime import registry
from rowsift_services.runtime.jobs.handler import Spec, Stage
from rowsift_services.runtime.store.ids import DatasetId, ModelId

_MIN_SHARD_ITEMS = 32
_REJECTED_COLUMN = re.compile(r"\W*(?:rejected|non.?preferred).*", re.IGNORECASE)


class EvaluateSpec(Spec):
    """A benchmark, what answers it, and how it is asked. evaluation.proto documents each field."""

    benchmark: DatasetId
    model: ModelId | None = None
    endpoint: str | None = None
    predictions: DatasetId | None = None
    mode: Mode | None = None
    limit: int | None = Field(default=None, ge=1)
    examples: DatasetId | None = None
    shots: int | None = None
    max_new_tokens: int | None = Field(default=None, ge=1)
    precision: Precision = "auto"
    quantization: Annotated[Quantization | None, OmitWhen(None)] = None
    encoding: Encoding = Encoding()
    grader: str | None = None
    grader_options: dict[str, object] = {}

    @model_validator(mode="after")
    def _check_what_answers(self) -> Self:
        if not (self.model or self.endpoint or self.predictions):
            raise InputError("Nothing answers the items. Give --model or --predictions.")
        if self.grader_options and not self.grader:
            raise InputError("--grader-option has no grader to set. Give --grader.")
        if not self.model:
            if self.mode in ("likelihood", "loss") or self.encoding.template or self.encoding.max_length:
                raise InputError(
                    "Likelihood, loss (as of plain text), --template and --max-length need a model's "
                    "weights. Give such a model, or items with answers and none of these flags."
                )
            self.mode = "generation"
            # No weights are loaded, so it must not change the job's id.
            self.quantization = None
        return self


class BaseEvaluateHandler(DatasetJobHandler[EvaluateSpec]):
    """Evaluates a benchmark. Subclasses get the answers from a model's weights, an endpoint or saved predictions."""

    kind = "evaluate"
    spec_type = EvaluateSpec
    # True where a base model may answer. It never stops by itself, so the limit of tokens ends most of its answers.
    may_never_stop = False

    def answer(self, entries: list[DatasetRow]) -> list[ItemResult]:
        """Return a result for each row: its scores, or an `output` that is still to be graded."""
        raise NotImplementedError

    def complete_summary(self, summary: EvaluationSummary) -> None:
        """Add to the summary what is particular to this source of answers."""
        raise NotImplementedError

    @cached_property
    def stages(self) -> list[Stage]:
        return [Stage("Evaluating", [len(shard) for shard in self._shards])]

    def run_shard(self, stage: int, shard: int) -> bytes:
        """Answer and grade a shard's items, and return their results as JSON."""
        positions = self._shards[shard]
        entries = self.benchmark.entries(positions)
        results = self.answer(entries)
        for item, entry, record in zip(results, entries, self.benchmark.records(positions), strict=True):
            if entry.row is None or item.get("skipped"):
                continue
            try:
                self._check_preference_pair(item, record)
                if "output" in item and "acc" not in item:
                    self._grade(item, entry.row, record)
            except Unusable as error:
                item.update({"skipped": str(error), "acc": None, "acc_norm": None})
        return json.dumps(results).encode()

    def finish(self) -> str:
        """Join the shards, and publish the items with their summary."""
        results: list[ItemResult] = [item for record in self.shard_records(0) for item in json.loads(record)]
        row_hashes = self.benchmark.column("row_hash")
        groups = self.benchmark.column("group")
        for row, item in enumerate(results):
            item.update({"row": row, "row_hash": row_hashes[row], "group": groups[row]})

        places = self.benchmark.column("place")
        skip_reasons = [item.get("skipped") for item in results]
        tables.check_any(places, skip_reasons, "No test item can be marked", "Give questions with answers")
        evaluated = [item for item in results if not item.get("skipped")]
        notices = tables.describe_skipped(places, skip_reasons, "items", "are left out")
        notices += self._describe_problems(evaluated)
        reached_subjects = len(set(groups[: len(results)]))
        all_subjects = len(set(groups))
        if reached_subjects < all_subjects:
            notices.append(f"--limit takes the first items, which cover {reached_subjects} of {all_subjects} subjects.")
        self.job.add_notice(*notices)

        pq.write_table(pa.Table.from_pylist(results, items.SCHEMA), self.scratch / items.ITEMS_FILE)
        summary = summarize_items(evaluated, skipped=len(results) - len(evaluated))
        self.complete_summary(summary)
        return self.publish("result", summary)

    @cached_property
    def benchmark(self) -> Dataset:
        return self.dataset(self.spec.benchmark)

    @cached_property
    def prompt_builder(self) -> PromptBuilder:
        spec = self.spec
        examples = self.dataset(spec.examples).entries() if spec.examples else []
        return PromptBuilder(spec.mode, examples, spec.shots, has_grader=bool(spec.grader))

    @cached_property
    def _shards(self) -> list[range]:
        return self.benchmark.shards(self.spec.limit, _MIN_SHARD_ITEMS)

    @cached_property
    def _grader(self) -> LimitedGrader | None:
        if not self.spec.grader:
            return None
        grader = graders.rebuild(self.spec.grader, self.spec.grader_options)
        version = registry.version(type(grader))
        self.check_versions(f"The grader {self.spec.grader!r}", grader=version)
        return LimitedGrader(self.spec.grader, self.spec.grader_options, version, grader.seconds, self.store.root)

    def _grade(self, item: ItemResult, row: Row, record: Record) -> None:
        """Add the scores of an item's output to it."""
        item["output"] = escaped(item["output"])
        scores = grading.grade_output(
            row, item["output"], self._grader, record, cut_off=bool(item["cut_off"]), may_never_stop=self.may_never_stop
        )
        item.update(scores)
        # Grading may be slow, and a job that is cancelled finds out when it reports.
        self.report_progress(1)

    @cached_property
    def _has_preference_pairs(self) -> bool:
        return "preference" in self.input_artifact(self.spec.benchmark, "dataset").summary.get("layouts", ())

    def _check_preference_pair(self, item: ItemResult, record: Record) -> None:
        """Refuse an accuracy for a preference pair whose row has no rejected reply to compare the chosen one with."""
        should_be_pair = self._has_preference_pairs and any(_REJECTED_COLUMN.fullmatch(column) for column in record)
        if should_be_pair and item["mode"] != "loss" and not item.get("is_pair"):
            raise Unusable(
                "it is a preference pair whose rejected reply is empty, or was not kept when an earlier Rowsift read "
                "the file; give the file itself"
            )

    def _describe_problems(self, evaluated: list[ItemResult]) -> list[str]:
        has_grader = bool(self.spec.grader)
        notices = describe_problems(
            evaluated, keeps_start=self.spec.mode == "loss", grades_unfinished=self.may_never_stop and has_grader
        )
        has_free_answers = any("output" in item and "label" not in item for item in evaluated)
        if has_grader and not has_free_answers:
            notices.append("--grader is for free answers that are generated, and this benchmark has none.")
        return notices
