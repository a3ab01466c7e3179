"""The job that sketches the gradient of every row of a pool, so that `trace` need not take them all again."""

from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors.numpy
from pydantic import Field

from rowsift.results import IndexSummary
from rowsift_services.data import tables
from rowsift_services.fitting import quantization
from rowsift_services.fitting.job_memory import JobMemory
from rowsift_services.modeling.memory.workloads import Workload
from rowsift_services.runtime.jobs.handler import Stage
from rowsift_services.runtime.jobs.progress import progress_counter
from rowsift_services.runtime.workers.prefetch import ShardPrefetcher
from rowsift_services.scoring import sketch_index
from rowsift_services.scoring.base_job import GradientJobHandler, GradientSpec
from rowsift_services.scoring.memory import index_memory
from rowsift_services.scoring.passes import ShardOutput
from rowsift_services.scoring.rows import UsableRows, describe_unread

if TYPE_CHECKING:
    from rowsift_services.modeling.gradients.sketches import Sketcher


class IndexSpec(GradientSpec):
    """Which gradients to index, and how large a row's sketch is."""

    # With a row's scale and position, this is just under 8,000 bytes.
    dimensions: int = Field(default=7936, ge=64, le=1 << 17)


class IndexHandler(GradientJobHandler[IndexSpec]):
    """Makes an index, with one file of sketches for each shard of the pool."""

    kind = "index"
    spec_type = IndexSpec
    divisible = True

    @cached_property
    def stages(self) -> list[Stage]:
        return [Stage("Indexing", [len(shard) for shard in self._shards])]

    def run_shard(self, stage: int, shard: int) -> Path:
        """Sketch the rows of one shard."""
        rows = self._prefetcher.take(shard)
        advance = progress_counter(len(rows.windows), self.report_progress)
        sketches = sketch_index.sketch_rows(self._sketcher, self._load_gradients(), rows, advance)
        part = sketch_index.make_part(rows, sketches, is_folded=self._sketcher.has_folded)
        return ShardOutput(part, rows.skipped, rows.omitted).write_record(self.scratch)

    def finish(self) -> str:
        """Publish the shards' sketches, and tell the user about the rows that have none."""
        reasons: list[str | None] = []
        omitted = Counter[str]()
        total_bytes = 0
        for shard, record in enumerate(self.shard_records(0)):
            self.report_progress()
            output = ShardOutput.from_record(record)
            path = self.scratch / f"sketches-{shard:05}.safetensors"
            total_bytes += path.write_bytes(safetensors.numpy.save(dict(output.arrays)))
            reasons += output.skipped
            omitted.update(output.omitted)
        tables.check_any(self._pool.values("place"), reasons, "No row of the pool can be indexed")
        self.job.add_notice(*describe_unread(self._pool, reasons, omitted, "rows", "are not indexed"))
        skipped = sum(bool(reason) for reason in reasons)
        summary = IndexSummary(rows=len(reasons), skipped=skipped, bytes=total_bytes)
        model = self.input_artifact(self.spec.model, "model")
        if in_use := quantization.format_in_use(model, self.spec.quantization):
            summary["quantization"] = in_use
        return self.publish("index", summary)

    def _job_memory(self) -> JobMemory[Workload]:
        return index_memory(self.store, self.spec, self.execution)

    @cached_property
    def _shards(self) -> list[range]:
        return self._pool.shards()

    @cached_property
    def _prefetcher(self) -> ShardPrefetcher[UsableRows]:
        # These are looked up here, so that the reading thread uses nothing else of the job.
        pool = self._pool
        shards = self._shards
        read_rows = self._read_rows
        return ShardPrefetcher(lambda shard: read_rows(pool.entries(shards[shard])), len(shards), self.workers)

    @cached_property
    def _sketcher(self) -> "Sketcher":
        return sketch_index.make_sketcher(self.spec.dimensions)
