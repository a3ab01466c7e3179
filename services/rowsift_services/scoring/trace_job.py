"""The job that finds the rows behind an answer, and the tokens in them that count."""

import json
from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pydantic import Field

from rowsift.errors import InputError
from rowsift.results import TraceSummary
from rowsift_services.data import tables
from rowsift_services.data.tables import Dataset
from rowsift_services.fitting import quantization
from rowsift_services.runtime.jobs.handler import Stage
from rowsift_services.runtime.jobs.progress import progress_counter
from rowsift_services.runtime.store.ids import DatasetId, IndexId, ScoresId
from rowsift_services.scoring import sketch_index, tracing
from rowsift_services.scoring.base_job import GradientJobHandler, GradientSpec
from rowsift_services.scoring.rows import UsableRows

if TYPE_CHECKING:
    from rowsift_services.modeling.gradients.capture import Gradients

_TRACE_FILE = "trace.parquet"
_TRACE_SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "score": pa.float64(),
        "place": pa.string(),
        "tokens": pa.list_(pa.struct({"text": pa.string(), "score": pa.float64()})),
        "row_hash": pa.string(),
    }
)


class TraceSpec(GradientSpec):
    """The answer to trace, as a dataset of one row, and where the candidates come from: an index or stored scores."""

    question: DatasetId
    index: IndexId | None = None
    scores: ScoresId | None = None
    top: int = Field(default=10, ge=1, le=1000)
    # How many of an index's best rows are scored exactly.
    shortlist: int = Field(default=200, ge=1, le=100_000)


class TraceHandler(GradientJobHandler[TraceSpec]):
    """Takes candidates from an index or from stored scores, scores them exactly, and keeps the best."""

    kind = "trace"
    spec_type = TraceSpec
    stages = (Stage("Tracing", [1]),)

    def run_shard(self, stage: int, shard: int) -> bytes:
        """Do the whole trace, which is the job's one shard."""
        spec = self.spec
        answer = self._read_answer()
        gradients = self._load_gradients()
        direction = tracing.answer_direction(gradients, answer)

        # Stored scores are exact already, whereas an index's estimates may put a top row a little lower.
        candidate_count = max(spec.top, spec.shortlist) if spec.index else spec.top
        positions = tracing.top_indices(self._estimate_scores(gradients, answer), candidate_count)
        candidates = self._read_rows(self._pool.entries(sorted(positions.tolist())))

        total_work = len(candidates.windows) + tracing.TOKEN_SCORES_COST * spec.top
        advance = progress_counter(total_work, self.report_progress)
        tokenizer = self._encoder.vocabulary.tokenizer
        traced = tracing.trace_rows(candidates, direction, gradients, tokenizer, spec.top, advance, self.job.add_notice)
        return json.dumps({"found": traced, "rescored": len(candidates.unsplit)}).encode()

    def finish(self) -> str:
        """Publish the traced rows, best first."""
        record = json.loads(next(self.shard_records(0)))
        traced: list[tracing.TracedRow] = record["found"]
        row_hashes = self._row_hashes({row["row"] for row in traced})
        lines = [{**row, "row_hash": row_hashes[row["row"]]} for row in traced]
        pq.write_table(pa.Table.from_pylist(lines, _TRACE_SCHEMA), self.scratch / _TRACE_FILE)
        shortlist = record["rescored"] if self.spec.index else None
        summary = TraceSummary(rows=len(traced), pool_rows=len(self._pool), shortlist=shortlist)
        model = self.input_artifact(self.spec.model, "model")
        if in_use := quantization.format_in_use(model, self.spec.quantization):
            summary["quantization"] = in_use
        return self.publish("trace", summary)

    def _read_answer(self) -> UsableRows:
        answer = self._read_rows(self.dataset(self.spec.question).entries())
        if len(answer.entries) != 1 or not answer.encoded:
            raise InputError(f"The answer cannot be traced: {answer.skipped[0] or 'there are several'}. Give another.")
        return answer

    def _estimate_scores(self, gradients: "Gradients", answer: UsableRows) -> NDArray[np.float64]:
        """Return a first score for every row of the pool, from the index or from the stored scores."""
        if self.spec.index:
            index = self.input_artifact(self.spec.index, "index")
            return sketch_index.search(map(index.path, index.files), len(self._pool), gradients, answer)
        assert self.spec.scores
        scores_file = self.input_artifact(self.spec.scores, "scores").path(tables.SCORES)
        return Dataset(scores_file).numbers("score")

    def _row_hashes(self, positions: Collection[int]) -> dict[int, str]:
        """Return the hashes of some of the pool's rows, by which `select` can tell that a trace is of its pool."""
        all_hashes = enumerate(self._pool.values("row_hash"))
        return {position: row_hash for position, row_hash in all_hashes if position in positions}
