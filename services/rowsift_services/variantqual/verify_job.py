"""The job that judges every variant of a dataset."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property

import pyarrow.parquet as pq
from pydantic import Field

from rowsift_services.data import tables
from rowsift_services.data.dataset_job import DatasetJobHandler
from rowsift_services.fitting import quantization
from rowsift_services.fitting.job_memory import JobMemory
from rowsift_services.modeling.memory.workloads import Inference
from rowsift_services.runtime.jobs.handler import Spec, Stage
from rowsift_services.runtime.jobs.job import ExecutionSettings
from rowsift_services.runtime.store import manifests
from rowsift_services.runtime.store.ids import DatasetId
from rowsift_services.runtime.store.store import Store
from rowsift_services.variantqual import judging, verdict_table
from rowsift_services.variantqual.verdict_table import JudgedVariant
from rowsift_services.variants import checks, records
from rowsift_services.variants.records import UnusableRow, Variant
from rowsift_services.variants.verdicts import Candidate, Verdict, VerifierSpec

_VERDICTS_FILE = "verdicts.parquet"
# Between two of these, other callers can use the verifier, and a cancelled job stops.
_CANDIDATES_PER_CALL = 64
# What the planner allows for a prompt with an original and its variant.
_PROMPT_TOKENS = 1024


class VerifySpec(Spec):
    """The variants, their verifier, and the probability from which a variant is accepted."""

    dataset: DatasetId
    verifier: VerifierSpec
    threshold: float = Field(default=0.5, ge=0, le=1)
    limit: int | None = Field(default=None, ge=1)

    def memory(self, store: Store, execution: ExecutionSettings) -> JobMemory[Inference]:
        """Describe the job to the memory planner."""
        verifier = self.verifier
        workload = Inference(
            longest_row=_PROMPT_TOKENS, precision=verifier.precision, quantization=verifier.quantization
        )
        model = manifests.load(store, verifier.model, "model")
        return JobMemory(job_name="The verifier", model=model, workload=workload, execution=execution)


class VerifyHandler(DatasetJobHandler[VerifySpec]):
    """Judges a dataset shard by shard, and publishes one verdict for each row."""

    kind = "verify"
    spec_type = VerifySpec

    @cached_property
    def stages(self) -> list[Stage]:
        return [Stage("Verifying", [len(shard) for shard in self._shards])]

    def run_shard(self, stage: int, shard: int) -> bytes:
        """Return the structural fault and the model's verdict for each usable row of a shard, as JSON."""
        variants = records.keep_usable(self._entries[position] for position in self._shards[shard])
        verdicts = {}
        for variant in variants:
            fault = checks.find_fault(variant.type, variant.original, variant.item)
            verdicts[variant.position] = Verdict(fault=fault or "")

        # A labelled row goes to the model in any case, so that the model can be measured apart from the checks.
        to_ask = [variant for variant in variants if "valid" in variant.labels or not verdicts[variant.position].fault]
        for start in range(0, len(to_ask), _CANDIDATES_PER_CALL):
            batch = to_ask[start : start + _CANDIDATES_PER_CALL]
            candidates = _as_candidates(batch)
            model_verdicts = judging.judge_by_model(self.store, self.spec.verifier, candidates, self._batch_tokens)
            for variant, verdict in zip(batch, model_verdicts, strict=True):
                verdicts[variant.position] = replace(verdict, fault=verdicts[variant.position].fault)
            self.report_progress((start + len(batch)) / len(to_ask))
        return json.dumps([asdict(verdict) for verdict in verdicts.values()]).encode()

    def finish(self) -> str:
        """Join the shards' verdicts, apply the threshold, and publish the table."""
        variants = records.keep_usable(self._entries)
        unusable = [entry for entry in self._entries if isinstance(entry, UnusableRow)]
        verdicts = [Verdict(**values) for record in self.shard_records(0) for values in json.loads(record)]
        judged = [JudgedVariant(variant, verdict) for variant, verdict in zip(variants, verdicts, strict=True)]

        table = verdict_table.make_table(judged, unusable, self._dataset.column("row_hash"), self.spec.threshold)
        pq.write_table(table, self.scratch / _VERDICTS_FILE)
        self._add_notices(variants, [row.verdict for row in judged])
        return self.publish("verdicts", verdict_table.summarize(judged, len(unusable), self.spec.threshold))

    def _add_notices(self, variants: Sequence[Variant], verdicts: Sequence[Verdict]) -> None:
        places = [variant.place for variant in variants]
        no_verdict = [verdict.no_verdict for verdict in verdicts]
        no_original = [
            None if variant.is_original or variant.original else "it does not hold its original" for variant in variants
        ]
        verifier = self.input_artifact(self.spec.verifier.model, "model")
        self.job.add_notice(
            *quantization.notices(verifier, self.spec.verifier.quantization),
            *judging.describe_training_gaps(self.store, self.spec.verifier, _as_candidates(variants)),
            *tables.describe_skipped(places, no_verdict, "rows", "have no verdict"),
            *tables.describe_skipped(places, no_original, "rows", "are not checked against their type"),
        )

    @cached_property
    def _batch_tokens(self) -> int | None:
        """The size of the batches that fit in the user's limit, if there is one."""
        if self.device_memory is None:
            return None
        precision = judging.precision_of(self.store, self.spec.verifier)
        return self.spec.memory(self.store, self.execution).settings(self, precision).batch_tokens

    @cached_property
    def _dataset(self) -> tables.Dataset:
        return self.dataset(self.spec.dataset)

    @cached_property
    def _shards(self) -> list[range]:
        return self._dataset.shards(self.spec.limit)

    @cached_property
    def _entries(self) -> list[Variant | UnusableRow]:
        entries = records.read(self._dataset)[: self.spec.limit]
        self.job.add_notice(*records.describe_unusable(entries, "are not judged"))
        return entries


def _as_candidates(variants: Sequence[Variant]) -> list[Candidate]:
    return [Candidate(variant.type, variant.original, variant.item) for variant in variants]
