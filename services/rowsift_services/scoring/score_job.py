"""The scoring job, which runs a method's passes over a stored pool and publishes a score for each row.

The job only connects things to the store. `stage_plan` decides which shards there are, `passes` computes each one, and
`score_table` joins them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, JsonValue

from rowsift.errors import InputError
from rowsift.options import Aggregate, Precision, Quantization
from rowsift.results import ScoresSummary
from rowsift_services.data import tables
from rowsift_services.data.dataset_job import DatasetJobHandler
from rowsift_services.data.tables import Dataset, DatasetRow
from rowsift_services.fitting import quantization
from rowsift_services.fitting.job_memory import JobMemory
from rowsift_services.later_settings import OmitWhen
from rowsift_services.modeling import patterns
from rowsift_services.modeling.memory.workloads import Workload
from rowsift_services.modeling.settings import Encoding, LoadSpec
from rowsift_services.plugins import Arrays, Method, gradient_bytes
from rowsift_services.runtime.jobs.handler import Spec, Stage
from rowsift_services.runtime.jobs.progress import progress_counter
from rowsift_services.runtime.store.ids import DatasetId, ModelId
from rowsift_services.runtime.workers.prefetch import ShardPrefetcher
from rowsift_services.scoring import registry, score_table
from rowsift_services.scoring.base_job import ParameterSelector
from rowsift_services.scoring.checkpoints import StoredCheckpoint, mean_learning_rates
from rowsift_services.scoring.context import ScoringContext, checked_passes
from rowsift_services.scoring.memory import score_memory
from rowsift_services.scoring.passes import ShardOutput, reduce_pass, run_pass
from rowsift_services.scoring.precision import choose_precision, computing_in, weight_precision
from rowsift_services.scoring.references import ReferenceSet
from rowsift_services.scoring.rows import UsableRows, describe_unread
from rowsift_services.scoring.stage_plan import EARLY_SHARD_ROWS, MAX_REFERENCE_SHARDS, ScoringStage, StagePlan

if TYPE_CHECKING:
    from rowsift_services.modeling.classifier import SequenceClassifier
    from rowsift_services.modeling.encoding.encoder import Encoder
    from rowsift_services.modeling.model import LanguageModel

# Each shard of the references stores a gradient for every column. There are only as many shards as fit in this.
_REFERENCE_RECORDS_BYTES = 16 * 10**9


class ScoreSpec(Spec):
    """Everything that a pool's scores depend on. protos/rowsift/v1/scoring.proto describes each field."""

    pool: DatasetId
    references: DatasetId | None = None
    method: str = "auto"
    options: dict[str, JsonValue] = {}
    model: ModelId | None = None
    parameters: ParameterSelector = None
    precision: Precision = "auto"
    quantization: Annotated[Quantization | None, OmitWhen(None)] = None
    encoding: Encoding = Encoding()
    aggregate: Aggregate = "mean"
    checkpoints: list[ModelId] = []
    block: int | None = Field(default=None, ge=1)
    whole_rows: Annotated[bool, OmitWhen(False)] = False

    @property
    def cuts_rows(self) -> bool:
        """Whether a long row loses its end. That happens only at a length that the user has set."""
        return self.encoding.max_length is not None and not self.whole_rows


@dataclass(frozen=True)
class _OpenStage:
    """What a worker keeps from one shard of a stage to the next."""

    index: int
    context: ScoringContext
    prefetcher: ShardPrefetcher[UsableRows]


class _LazyResults(Mapping[str, Arrays]):
    """The results of earlier passes by name. Each is read when it is first used, since some are large and unneeded."""

    def __init__(self, names: Sequence[str], load_by_index: Callable[[int], Arrays]) -> None:
        self._indices = {name: index for index, name in enumerate(names)}
        self._load = cache(load_by_index)

    def __getitem__(self, name: str) -> Arrays:
        return self._load(self._indices[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)


class ScoreHandler(DatasetJobHandler[ScoreSpec]):
    """Scores a pool with one method: all of its passes, for each checkpoint and each block of columns."""

    kind = "score"
    spec_type = ScoreSpec
    divisible = True
    _open_stage: _OpenStage | None = None

    @cached_property
    def stages(self) -> list[Stage]:
        """The plan's stages, as the runner sees them. A shard with no rows counts as one row of progress."""
        stages = []
        for stage in self._plan.stages:
            sizes = [max(1, len(positions)) for positions in self._plan.shards(stage)]
            stages.append(Stage(self._plan.label(stage), sizes))
        return stages

    @property
    def uses_device(self) -> bool:
        return self.spec.model is not None

    def preflight(self) -> None:
        super().preflight()
        patterns.check_selector_speed(self.spec.parameters)

    # Running a shard

    def run_shard(self, stage: int, shard: int) -> Path:
        """Run the stage's pass on one shard's rows."""
        scoring_stage = self._plan.stages[stage]
        if self._open_stage is None or self._open_stage.index != stage:
            # The last stage's results may be as large as the model, so they are freed first.
            self._open_stage = None
            self.device_cache.clear()
            context = self._make_context(scoring_stage)
            context.device_cache = self.device_cache
            self._open_stage = _OpenStage(stage, context, self._prefetch(scoring_stage))
        rows = self._open_stage.prefetcher.take(shard)
        # A method may go over its rows more than once, and so report more of them than there are.
        advance = progress_counter(max(1, len(rows.windows)), lambda done: self.report_progress(min(1, done)))
        with computing_in(self._precision) if self._checkpoints else nullcontext():
            output = run_pass(self._open_stage.context, scoring_stage.pass_index, rows, advance)
        return output.write_record(self.scratch)

    def _make_context(self, stage: ScoringStage, precision: str | None = None) -> ScoringContext:
        """Return what a stage's shards share. The model runs in `precision` if that is given, or else in the job's."""
        # Reading the weights now shows a mistake in them before the first pass, and not after the last.
        assert len(self._checkpoint_weights) == self._plan.checkpoint_count, "one weight for each checkpoint"
        earlier_passes = [method_pass.name for method_pass in self._plan.passes[: stage.pass_index]]
        context = ScoringContext(
            self._method,
            self._references.entries,
            encoder=self._encoder,
            parameters=self.spec.parameters or "all",
            add_notice=self.job.add_notice,
            columns=self._references.column_blocks(self._block_size)[stage.block],
            pooled=self.spec.aggregate == "pooled",
            results=_LazyResults(earlier_passes, partial(self._load_pass_result, stage)),
            cuts_rows=self.spec.cuts_rows,
        )
        if self._checkpoints:
            checkpoint = self._checkpoints[stage.checkpoint]
            context.get_model = partial(self._load_model, checkpoint, precision)
            context.get_tokenizer = lambda: checkpoint.vocabulary.tokenizer
            context.get_moments = checkpoint.load_moments
        return context

    def _prefetch(self, stage: ScoringStage) -> ShardPrefetcher[UsableRows]:
        """Return what reads and tokenizes a stage's shards, each while the model works on the one before."""
        is_over_references = self._plan.passes[stage.pass_index].over == "references"
        dataset_id = self.spec.references if is_over_references else self.spec.pool
        assert dataset_id
        # The reading thread has a handle on the file to itself, and uses nothing else of the job.
        dataset = self.dataset(dataset_id)
        shards = self._plan.shards(stage)
        read = partial(UsableRows, encoder=self._encoder, cut=self.spec.cuts_rows)
        return ShardPrefetcher(lambda shard: read(dataset.entries(shards[shard])), len(shards), self.workers)

    def _load_pass_result(self, stage: ScoringStage, pass_index: int) -> Arrays:
        """Return the reduced result of a pass that ran before a stage."""
        outputs = self._stored_outputs(self._plan.index_of_earlier_pass(stage, pass_index))
        return reduce_pass(self._plan.passes[pass_index], outputs)

    def _load_model(self, checkpoint: StoredCheckpoint, precision: str | None) -> "LanguageModel | SequenceClassifier":
        self.report_progress()
        load_spec = LoadSpec(precision or weight_precision(self._precision), quantization=self.spec.quantization)
        if self._method.model_kind == "classifier":
            return checkpoint.load_classifier(load_spec)
        return checkpoint.load_language_model(load_spec)

    def _stored_outputs(self, stage_index: int) -> Iterator[ShardOutput]:
        return map(ShardOutput.from_record, self.mapped_shard_records(stage_index))

    # Publishing the scores

    def finish(self) -> str:
        """Join the shards' scores into one table, tell the user about the rows that have none, and publish it."""
        self._open_stage = None
        columns = self._references.columns
        # Finding the usable columns takes a tokenizer, and only a table that keeps its columns needs them.
        usable_columns = self._references.usable_columns if columns.are_kept else []
        path = self.scratch / tables.SCORES
        totals = score_table.write(path, self._pool, self._combined_outputs(), columns, usable_columns)

        table = Dataset(path)
        tables.check_any(self._pool.values("place"), table.values("skipped"), "No row of the pool can be scored")
        unread = describe_unread(self._pool, table.values("skipped"), totals.omitted, "rows", "have no score")
        self.job.add_notice(*unread)
        if len(table) > 1 and score_table.has_one_value(table):
            self.job.add_notice("Every row has the same score, so the scores rank nothing. Try another method.")
        return self.publish("scores", self._summarise(table, totals))

    def _combined_outputs(self) -> Iterator[ShardOutput]:
        """Yield each shard's scores, with its blocks joined and its checkpoints summed."""
        by_stage = [self._stored_outputs(index) for index in self._plan.indices_of_last_passes()]
        for shard_outputs in zip(*by_stage, strict=True):
            self.report_progress()
            yield score_table.combine(shard_outputs, self._checkpoint_weights)

    def _summarise(self, table: Dataset, totals: score_table.ReadTotals) -> ScoresSummary:
        """Return the scores' summary, which has only the keys that apply to the method."""
        summary = ScoresSummary(
            rows=len(table),
            skipped=sum(bool(reason) for reason in table.values("skipped")),
            method=self.spec.method,
            meaning=self._method.meaning,
            neutral_score=self._method.neutral_score,
        )
        columns = self._references.columns
        if self.spec.references:
            summary["meaning"] += f" {columns.meaning}"
            summary["aggregate"] = columns.aggregate
        if columns.groups:
            summary["groups"] = columns.groups
        if self._checkpoints:
            summary["precision"] = self._precision
            model = self.input_artifact(self.spec.model or "", "model")
            if in_use := quantization.format_in_use(model, self.spec.quantization):
                summary["quantization"] = in_use
        if totals.tokens:
            summary["cut"] = totals.omitted[tables.END]
            summary["tokens"] = totals.tokens
        if self.spec.checkpoints:
            summary["checkpoint_weights"] = self._checkpoint_weights
        return summary

    # What follows from the spec. Each is worked out when it is first needed.

    @cached_property
    def _method(self) -> Method:
        method = registry.rebuild(self.spec.method, self.spec.options)
        self.check_versions(
            f"The method {self.spec.method!r}", method=registry.version(type(method)), outside=method.depends_on()
        )
        return method

    @cached_property
    def _plan(self) -> StagePlan:
        block_references = self._references.positions_by_block(self._block_size)
        plan = StagePlan(
            passes=checked_passes(self._method),
            checkpoint_count=max(1, len(self._checkpoints)),
            pool=self._pool,
            block_references=block_references,
            max_reference_shards=self._max_reference_shards(block_references),
        )
        if len(block_references) > 1 and not self.spec.block:
            self.job.add_notice(
                f"Memory has room for {self._block_size:,} of the {len(self._references.usable_columns):,} columns of "
                f"scores at a time, so the job makes {plan.count_passes_over_pool():,} passes over the pool. "
                "--aggregate mean, or fewer --parameters, would need fewer."
            )
        return plan

    def _max_reference_shards(self, block_references: Sequence[Sequence[int]]) -> int:
        """Return into how many shards a block's references may be divided, which is few if their records are large."""
        selector = self.spec.parameters
        if not (selector and self._method.in_blocks) or max(map(len, block_references)) <= EARLY_SHARD_ROWS:
            return MAX_REFERENCE_SHARDS

        def choose() -> int:
            record_bytes = gradient_bytes(self._checkpoints[-1].scored_shapes(selector)) * self._block_size
            return max(1, min(MAX_REFERENCE_SHARDS, _REFERENCE_RECORDS_BYTES // record_bytes))

        return self.decide_layout_once("reference-shards", choose)

    @cached_property
    def _pool(self) -> Dataset:
        return self.dataset(self.spec.pool)

    @cached_property
    def _references(self) -> ReferenceSet:
        dataset = self.dataset(self.spec.references) if self.spec.references else None
        return ReferenceSet(dataset, self.spec.aggregate, self._read_rows, self.job.add_notice)

    def _read_rows(self, entries: Sequence[DatasetRow]) -> UsableRows:
        return UsableRows(entries, self._encoder, cut=self.spec.cuts_rows)

    @cached_property
    def _block_size(self) -> int:
        """How many columns are scored together. A method that reads gradients holds a whole one for each column."""
        column_count = len(self._references.columns)
        if column_count == 1 or not self.spec.parameters or not self._method.in_blocks:
            return column_count
        if self.spec.block:
            return self.spec.block
        return self.decide_layout_once("block", self._columns_that_fit)

    def _columns_that_fit(self) -> int:
        return self._job_memory(block=None).block()

    def _job_memory(self, block: int | None) -> JobMemory[Workload]:
        columns = len(self._references.columns)
        return score_memory(self.store, self.spec, self._method, self.execution, columns=columns, block=block)

    @cached_property
    def _checkpoints(self) -> list[StoredCheckpoint]:
        """The models to score with, of which the spec's `model` is the last. A method that runs no model has none."""
        if self.spec.model is None:
            return []
        model_ids = (*self.spec.checkpoints, self.spec.model)
        return [StoredCheckpoint(self, model_id, lambda: self._job_memory(self._block_size)) for model_id in model_ids]

    @cached_property
    def _checkpoint_weights(self) -> list[float]:
        if not self._checkpoints:
            return [1.0]
        return list(self._method.weigh(mean_learning_rates(self._checkpoints)))

    @cached_property
    def _encoder(self) -> "Encoder | None":
        if not (self._checkpoints and self._method.reads_tokens):
            return None
        from rowsift_services.modeling.encoding.encoder import Encoder

        if self.spec.checkpoints and len({checkpoint.vocabulary.digest for checkpoint in self._checkpoints}) > 1:
            raise InputError("The checkpoints have different tokenizers. Give checkpoints of one model.")
        return Encoder(self._checkpoints[-1].vocabulary, self.spec.encoding)

    @cached_property
    def _precision(self) -> str:
        """The precision that the model runs in. "auto" is decided once for the job, by a check on the last model."""
        first_stage_of_last_model = ScoringStage(checkpoint=len(self._checkpoints) - 1, block=0, pass_index=0)
        context_in = partial(self._make_context, first_stage_of_last_model)
        choose = partial(choose_precision, self._pool, context_in, self.job.add_notice)
        return self.resolve_precision(self.spec.precision, choose)
