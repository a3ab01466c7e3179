"""The job that fills quotas of variants. It is one long shard, which stores each round of attempts as it ends."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from itertools import count
from typing import Annotated

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field

from rowsift._shared.records import dumps
from rowsift.errors import InputError, UnavailableError
from rowsift.options import Precision, Quantization
from rowsift.results import VariantsSummary
from rowsift_services.data import tables
from rowsift_services.data.dataset_job import DatasetJobHandler
from rowsift_services.fitting import quantization
from rowsift_services.fitting.job_memory import JobMemory
from rowsift_services.later_settings import OmitWhen
from rowsift_services.modeling.memory.workloads import Inference
from rowsift_services.modeling.settings import LoadSpec
from rowsift_services.plugins import Item, Plan
from rowsift_services.runtime.endpoints import Endpoint
from rowsift_services.runtime.failures import Interrupted
from rowsift_services.runtime.jobs.handler import Spec, Stage
from rowsift_services.runtime.store import models
from rowsift_services.runtime.store.ids import DatasetId, ModelId
from rowsift_services.variantgen import backends
from rowsift_services.variantgen.generation import Backend, Completion, GenerationRequest
from rowsift_services.variantgen.hosted import EndpointBackend
from rowsift_services.variantgen.quota_scheduler import Attempt, QuotaScheduler
from rowsift_services.variantgen.rounds import RoundRunner
from rowsift_services.variantgen.summary import describe_shortfalls, summarize_total, summarize_types
from rowsift_services.variants import audit, catalog, records
from rowsift_services.variants.prompts import ModelCard, Prompt, reply_schema
from rowsift_services.variants.records import Variant
from rowsift_services.variants.verdicts import RemoteVerifier, VerifierSpec, Verify

_REJECTED_FILE = "rejected.parquet"
# A round is what a kill can lose. The first are small, so that a mistake shows early; later ones fill a GPU.
_SMALLEST_ROUND = 64
_LARGEST_ROUND = 512
# If this many requests all fail, the server is at fault. After fewer, it is asked the probe to find out.
_CONCLUSIVE_FAILURES = 16
_PROBE = GenerationRequest(
    Prompt("Reply in JSON.", "Say hello."), reply_schema(Plan({"text": ""})), max_tokens=8, temperature=0, seed=0
)


class AugmentSpec(Spec):
    """Which variants to make, and with which models. variantgen.proto documents each field."""

    benchmark: DatasetId
    types: list[str] = list(catalog.SAGE_TYPES)
    quota: int | None = Field(default=None, ge=1)
    attempts: int = Field(default=5, ge=1)
    limit: int | None = Field(default=None, ge=1)
    generator: ModelId | None = None
    verifier: VerifierSpec | None = None
    threshold: float = Field(default=0.5, ge=0, le=1)
    backend: str | None = None
    temperature: float = Field(default=0.7, ge=0, le=2)
    seed: int = 0
    precision: Precision = "auto"
    quantization: Annotated[Quantization | None, OmitWhen(None)] = None


class AugmentHandler(DatasetJobHandler[AugmentSpec]):
    """Connects the quota scheduler to the generator, the verifier and the store."""

    kind = "augment"
    spec_type = AugmentSpec
    stages = (Stage("Writing variants", [1]),)

    @property
    def uses_device(self) -> bool:
        return backends.uses_device(self.spec.backend)

    def run_shard(self, stage: int, shard: int) -> bytes:
        """Run and store rounds until the scheduler plans no more. The shard's record is the number of attempts."""
        spec = self.spec
        scheduler = self._scheduler
        card = self._read_card(spec.generator, "generator")
        generated_types = [name for name, quota in scheduler.quotas.items() if quota.variant_type.needs_model]
        if generated_types:
            originals = [original.item for original in scheduler.originals.values()]
            self.job.add_notice(*card.describe_gaps("generator", generated_types, originals))

        runner = RoundRunner(self._generate, self._open_verifier(), card, spec.temperature, spec.threshold, spec.seed)
        for number in count(self._resumed_rounds):
            size = min(_LARGEST_ROUND, max(_SMALLEST_ROUND, len(scheduler.attempts) // 2))
            planned = scheduler.next_round(size)
            if not planned:
                break
            self.check_cancel()
            self.stop_if_draining()
            self._store_round(number, runner.run(planned))
            # What counts is the stored round, which a slow earlier run of this job may have written first.
            scheduler.record(self._load_round(number))
        return json.dumps(len(scheduler.attempts)).encode()

    def finish(self) -> str:
        """Publish the variants that are kept, with the failed attempts in a file beside them."""
        scheduler = self._scheduler
        if json.loads(next(self.shard_records(0))) != len(scheduler.attempts):
            self.store.delete(self.shard_key(0, 0))
            raise Interrupted("A damaged round has been dropped, so the variants are not all there.")

        kept = scheduler.kept_variants()
        rows = ((variant, {"probability": probability}) for variant, probability in kept)
        records.write(self.scratch / tables.ROWS, rows)
        rejected = [self._rejected_record(attempt) for attempt in scheduler.attempts if attempt.outcome != "accepted"]
        pq.write_table(pa.table({"record": pa.array(rejected, pa.large_string())}), self.scratch / _REJECTED_FILE)

        summary = self._summarize([variant for variant, _ in kept])
        self.job.add_notice(*describe_shortfalls(summary))
        if summary["audit"]:
            self.job.add_notice(*audit.describe_shortcuts(summary["audit"]))
        return self.publish("dataset", summary)

    def _summarize(self, variants: Sequence[Variant]) -> VariantsSummary:
        spec = self.spec
        trained = None
        if spec.verifier:
            roles = {"generator": spec.generator, "verifier": spec.verifier.model}
            trained = {role: bool(self._read_card(model_id, role).types) for role, model_id in roles.items()}
        by_type = summarize_types(self._scheduler, variants)
        return {
            **tables.Dataset(self.scratch / tables.ROWS).summary(),
            **summarize_total(self._scheduler.attempts, by_type),
            "originals": len(self._scheduler.originals),
            "types": by_type,
            "audit": audit.measure_shortcuts(variants) if variants else None,
            "backend": spec.backend,
            "trained": trained,
        }

    def _rejected_record(self, attempt: Attempt) -> str:
        """Return a failed attempt as JSON: the variant, if one was assembled, and why it was not kept."""
        original = self._scheduler.originals[attempt.row]
        record = self._scheduler.make_variant(attempt.row, attempt.type, attempt.item or original.item).record()
        if attempt.item is None:
            record.update(context=None, choices=None, label=None)
        record.update(
            probability=attempt.probability, outcome=attempt.outcome, reason=attempt.reason, reply=attempt.reply
        )
        return dumps(record)

    def _read_card(self, model_id: str | None, role: str) -> ModelCard:
        return ModelCard.read(self.input_artifact(model_id, "model"), role) if model_id else ModelCard()

    @cached_property
    def _scheduler(self) -> QuotaScheduler:
        """The scheduler, which has been told of every stored round."""
        spec = self.spec
        entries = records.read(self.dataset(spec.benchmark))[: spec.limit]
        self.job.add_notice(*records.describe_unusable(entries, "get no variants"))
        originals = records.keep_usable(entries)
        for row in originals:
            if not row.is_original:
                raise InputError(f"The row at {row.place} is already a variant. Give the original questions.")
        scheduler = QuotaScheduler(originals, spec.types, spec.quota, spec.attempts, spec.seed)
        for number in range(self._resumed_rounds):
            scheduler.record(self._load_round(number))
        return scheduler

    @cached_property
    def _resumed_rounds(self) -> int:
        """How many rounds earlier runs of this job have stored."""
        stored = set(map(int, self.store.names(self.job.key("work", "rounds"))))
        first_missing = next(number for number in count() if number not in stored)
        # A gap means that a damaged round has been dropped, and all that came after it was planned from it.
        for number in sorted(stored, reverse=True):
            if number > first_missing:
                self.store.delete(self._round_key(number))
        return first_missing

    def _store_round(self, number: int, attempts: Sequence[Attempt]) -> None:
        self.store.create(self._round_key(number), json.dumps([asdict(attempt) for attempt in attempts]).encode())

    def _load_round(self, number: int) -> list[Attempt]:
        stored = self.store.read_json(self._round_key(number))
        if stored is None:
            raise Interrupted("A round has gone: another attempt has finished, or found it damaged.")
        for values in stored:
            if item := values["item"]:
                values["item"] = Item(item["context"], tuple(item["choices"]), item["label"], item["asks"])
        return [Attempt(**values) for values in stored]

    def _round_key(self, number: int) -> str:
        return self.job.key("work", "rounds", number)

    def _open_verifier(self) -> Verify:
        if not self.spec.verifier:
            # None of the types needs one.
            return lambda candidates: []
        verifier = RemoteVerifier(self.spec.verifier, self.job.add_notice, self.check_cancel)
        verifier.check()
        return verifier

    def _generate(self, requests: Sequence[GenerationRequest]) -> list[Completion]:
        """Get a round's completions from the back end, and end the job if the back end gives none at all."""
        attempts = self._scheduler.attempts
        done_before = self._scheduler.fraction_done()
        round_share = min(1 - done_before, len(requests) * done_before / len(attempts)) if attempts else 0
        completions = self._backend.generate(
            requests, lambda done: self.report_progress(done_before + round_share * done)
        )
        if self._has_backend_failed(completions):
            first = completions[0]
            detail = f" ({self._backend.failure_detail})" if self._backend.failure_detail else ""
            accepted = sum(attempt.outcome == "accepted" for attempt in attempts)
            error_type = UnavailableError if first.transient else InputError
            raise error_type(
                f"None of {len(requests)} requests got a reply: {first.failure}{detail}. The "
                f"{accepted:,} accepted variants are kept. Mend that, and run the same command to resume."
            )
        return completions

    def _has_backend_failed(self, completions: Sequence[Completion]) -> bool:
        is_first_round = not self._scheduler.attempts
        if is_first_round:
            return all(completion.failure for completion in completions)
        if not all(completion.transient for completion in completions):
            return False
        if len(completions) >= _CONCLUSIVE_FAILURES:
            return True
        # The last rounds are small, and may hold only requests that always fail. Resuming would never get past those.
        (probe,) = self._backend.generate([_PROBE], lambda _: self.check_cancel())
        return probe.transient

    @cached_property
    def _backend(self) -> Backend:
        """The generator's back end, opened when the first text is needed."""
        spec = self.spec
        if not (spec.backend and spec.verifier):
            raise InputError("A variant type asks the generator for text, but says that it needs no model. Mend it.")
        if not spec.generator:
            endpoint = Endpoint(spec.backend)
            self.check_versions(endpoint.noun, outside=endpoint.identity)
            return EndpointBackend(endpoint, self.job.add_notice)

        from rowsift_services.modeling.precision import native_precision

        generator = self.input_artifact(spec.generator, "model")
        verifier = self.input_artifact(spec.verifier.model, "model")
        self.job.add_notice(*quantization.notices(generator, spec.quantization))
        self.job.add_notice(*quantization.notices(verifier, spec.verifier.quantization))
        precision = self.resolve_precision(spec.precision, lambda: native_precision(models.local_folders(generator)[0]))
        if spec.backend == "transformers":
            load_spec = LoadSpec(precision, quantization=spec.quantization)
            workload = Inference(quantization=spec.quantization, generates=True)
            memory = JobMemory(job_name="The generator", model=generator, workload=workload, execution=self.execution)
            return backends.open_transformers(generator, load_spec, memory.settings(self, precision))
        return backends.open_vllm(
            generator, precision, self.job.add_notice, self.check_cancel, may_lower_precision=spec.precision == "auto"
        )
