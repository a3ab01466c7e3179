"""The job that trains a language model.

torch is imported only inside functions, so that a finished job is found without waiting for it.
"""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Self

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field, model_validator

from rowsift._shared.wire import MOMENTS_FILE, STEPS_FILE
from rowsift.errors import InputError
from rowsift.options import Precision, Quantization
from rowsift.results import TrainedModelSummary
from rowsift_services.data import tables
from rowsift_services.data.rows import why_not_trained_on
from rowsift_services.fitting import quantization
from rowsift_services.fitting.job_memory import JobMemory
from rowsift_services.later_settings import OmitWhen
from rowsift_services.modeling.loading.names import with_text_names
from rowsift_services.modeling.memory.workloads import Training
from rowsift_services.modeling.settings import Encoding, LoadSpec
from rowsift_services.runtime.jobs.handler import Spec
from rowsift_services.runtime.jobs.job import ExecutionSettings
from rowsift_services.runtime.jobs.specs import canonical_spec
from rowsift_services.runtime.store import manifests, models
from rowsift_services.runtime.store.ids import DatasetId, ModelId
from rowsift_services.runtime.store.manifests import StoredArtifact
from rowsift_services.runtime.store.store import Store
from rowsift_services.training.base_job import TrainingJobHandler
from rowsift_services.training.checkpoints import Checkpointer
from rowsift_services.training.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

    from rowsift_services.modeling.encoding.encoder import Encoded, Encoder
    from rowsift_services.modeling.loading.weights import Network
    from rowsift_services.modeling.objectives import Objective
    from rowsift_services.training.loop import Trainer
    from rowsift_services.training.process_group import ProcessGroup


class TrainSpec(Spec):
    """What a trained model depends on."""

    data: DatasetId
    model: ModelId
    settings: Settings = Settings()
    precision: Precision = "auto"
    quantization: Annotated[Quantization | None, OmitWhen(None)] = None
    encoding: Encoding = Encoding()
    # Stop after this epoch, on the schedule of the whole run. That gives the checkpoints that LESS scores with.
    until_epoch: int | None = Field(default=None, ge=1)
    # A model that an earlier `until_epoch` of this run gave, from which to go on.
    resume: ModelId | None = None
    # Whether Adam starts from the moments that were saved with `model`.
    keep_moments: bool = False

    @model_validator(mode="after")
    def _check_until_epoch(self) -> Self:
        if self.until_epoch and self.until_epoch > self.settings.epochs:
            raise InputError(f"until_epoch is {self.until_epoch}, of {self.settings.epochs} epochs. Lower it.")
        if self.until_epoch == self.settings.epochs:
            # That is the whole run, and so must be the same job.
            self.until_epoch = None
        return self

    @model_validator(mode="after")
    def _check_quantization(self) -> Self:
        if self.quantization and self.settings.tuning == "full":
            raise InputError(
                "--quantization freezes the model's weights, and --tuning full trains them. Give one of the two."
            )
        return self

    @property
    def last_epoch(self) -> int:
        """The epoch after which this job stops, counted from 1."""
        return self.until_epoch or self.settings.epochs

    def memory(
        self, store: Store, execution: ExecutionSettings, longest_row: int | None = None, *, has_dropout: bool = False
    ) -> JobMemory[Training]:
        """Describe the run to the memory planner. Without `longest_row`, it finds the data's."""
        settings = self.settings
        if settings.objective == "pretrain":
            # The rows are packed into blocks of the greatest length.
            longest_row = longest_row or self.encoding.max_length or Training.longest_row
        workload = Training(
            longest_row=longest_row or Training.longest_row,
            precision=self.precision,
            quantization=self.quantization,
            tuning=settings.tuning,
            lora_rank=settings.lora_rank,
            lora_modules=settings.lora_modules,
            lora_dropout=settings.lora_dropout,
            batch_size=settings.batch_size,
            has_dropout=has_dropout,
            processes=execution.get("workers", 1),
        )
        return JobMemory(
            job_name="Training",
            model=manifests.load(store, self.model, "model"),
            workload=workload,
            execution=execution,
            own_process=True,
            datasets=[] if longest_row else [self.data],
            encoding=self.encoding,
        )

    def check_resumes(self, earlier: Mapping[str, object]) -> None:
        """Fail unless `earlier`, the stored spec of the model in `resume`, is this same run stopped sooner."""
        own = canonical_spec(self)
        shared_keys = (own.keys() | earlier.keys()) - {"until_epoch", "resume"}
        is_same_run = all(earlier.get(key) == own.get(key) for key in shared_keys)
        stopped_at = earlier.get("until_epoch")
        if not (is_same_run and isinstance(stopped_at, int) and stopped_at < self.last_epoch):
            raise InputError("resume is not an earlier checkpoint of this run. Give one with the same settings.")


class Train(TrainingJobHandler[TrainSpec]):
    """Fine-tunes or further pre-trains a model, in one process or in several under torchrun."""

    kind = "train"
    spec_type = TrainSpec
    divisible = True
    collective = True

    def run_shard(self, stage: int, shard: int) -> bytes:
        from rowsift_services.training.process_group import join_process_group

        with join_process_group(f"{self.scratch}.rendezvous") as group:
            return self._train_and_store(group)

    @cached_property
    def _start_model(self) -> StoredArtifact:
        return self.input_artifact(self.spec.model, "model")

    def _train_and_store(self, group: "ProcessGroup") -> bytes:
        from rowsift_services.modeling.encoding.encoder import Encoder, Vocabulary
        from rowsift_services.modeling.objectives import CROSS_ENTROPY
        from rowsift_services.modeling.precision import native_precision
        from rowsift_services.training import dropout, loop, networks
        from rowsift_services.training.chat_tokens import ChatTokens

        settings = self.spec.settings
        base, adapter = models.local_folders(self._start_model)
        encoder = Encoder(Vocabulary(base, adapter), self.spec.encoding)
        rows, omitted = self._encode(CROSS_ENTROPY, encoder)
        chat_tokens = ChatTokens.from_rows(encoder, rows)
        row_count = len(rows)
        token_count = sum(len(row.ids) for row in rows)
        if settings.objective == "pretrain":
            rows = loop.pack_into_blocks(rows, encoder.max_length)

        precision = self.resolve_precision(self.spec.precision, lambda: native_precision(base))
        longest_row = max(len(row.ids) for row in rows)
        has_dropout = dropout.is_used(base, adapter, settings)
        job_memory = self.spec.memory(self.store, self.execution, longest_row, has_dropout=has_dropout)
        self.memory.plan_once(lambda: job_memory.settings(self, precision))
        is_sharded = loop.is_sharded(settings, group)
        # A model that is to be sharded may not fit on one device.
        load_spec = LoadSpec(precision, device="cpu" if is_sharded else None, quantization=self.spec.quantization)
        network = networks.prepare(base, adapter, settings, load_spec, chat_tokens, for_sharding=is_sharded)
        new_stops = chat_tokens.add_stop_tokens(network)
        self.job.add_notice(*chat_tokens.notices(new_stops))
        self.job.add_notice(*networks.notices(network, settings, had_adapter=adapter is not None))

        trainer = loop.LanguageModelTrainer(
            network,
            rows,
            settings,
            CROSS_ENTROPY,
            bfloat16=precision == "bfloat16",
            group=group,
            token_learning_rate=chat_tokens.learning_rate,
        )
        self.memory.apply_to(trainer.model)
        # Under FSDP the processes exchange weights within each pass, so one that ran out cannot start again alone.
        if not is_sharded:
            trainer.run_that_fits = self.memory.run
        self._run_trainer(trainer, group)

        self._save_optimizer(trainer, group)
        if is_sharded:
            self._gather_weights(trainer, network, group)
        # NCCL only queues its work, so a process that left now could take its part of those tensors with it.
        group.barrier()
        if not group.is_main:
            return b""
        self._save_network(network, has_new_stops=bool(new_stops))
        encoder.vocabulary.tokenizer.save_pretrained(self.scratch)

        summary = TrainedModelSummary(
            rows=row_count,
            skipped=len(self.dataset(self.spec.data)) - row_count,
            cut=omitted[tables.END],
            tokens=token_count,
            target_tokens=sum(row.target_count for row in rows),
            steps=len(trainer.history),
            first_loss=trainer.history[0].loss,
            last_loss=trainer.history[-1].loss,
            precision=precision,
        )
        if settings.tuning == "lora":
            quantization.record_training(self._start_model, self.spec.quantization, summary, self.scratch)
            summary["base"] = models.base_reference(self._start_model)
        return self.store_model(summary)

    def _encode(self, objective: "Objective[Encoded]", encoder: "Encoder") -> tuple[list["Encoded"], Counter[str]]:
        """Return the rows that can be trained on, and how many lost each part. The user is told of the others."""
        data = self.dataset(self.spec.data)
        rows = []
        skip_reasons: list[str | None] = []
        for entries in data.chunks():
            self.report_progress()
            # Rows for pre-training are packed into blocks afterwards, so none need be cut.
            encoded = objective.encode(entries, encoder, whole=self.spec.settings.objective == "pretrain")
            for entry, row in zip(entries, encoded, strict=True):
                row_or_reason = why_not_trained_on(entry.row) or row
                if isinstance(row_or_reason, str):
                    skip_reasons.append(row_or_reason)
                else:
                    skip_reasons.append(None)
                    rows.append(row_or_reason)
        tables.check_any(data.values("place"), skip_reasons, "No row can be trained on")
        omitted = Counter(part for row in rows for part in row.omitted)
        self.job.add_notice(*tables.describe_unread(data, skip_reasons, omitted, "rows", "are not trained on"))
        return rows, omitted

    def _run_trainer(self, trainer: "Trainer[Encoded]", group: "ProcessGroup") -> None:
        """Train to the last epoch: from this job's own checkpoint, or else from wherever the spec says."""
        with Checkpointer(self, group) as checkpointer:
            state = checkpointer.load() or self._state_to_resume()
            if state:
                trainer.restore(state)
            elif self.spec.keep_moments:
                trainer.start_from_moments(self._start_moments())
            # It is as large as the weights and both moments.
            del state
            checkpointer.train(trainer, trainer.steps_per_epoch * self.spec.last_epoch)

    def _start_moments(self) -> dict[str, "Tensor"]:
        import safetensors.torch

        if MOMENTS_FILE not in self._start_model.files:
            return {}
        return with_text_names(safetensors.torch.load_file(self._start_model.path(MOMENTS_FILE)))

    def _state_to_resume(self) -> dict[str, "Tensor"]:
        """Rebuild a trainer's state from the model in `resume`, if there is one."""
        import safetensors.torch
        import torch

        from rowsift_services.modeling.loading.weights import load_causal_lm
        from rowsift_services.training.loop import StepRecord
        from rowsift_services.training.optimizer_state import weight_entries

        if not self.spec.resume:
            return {}
        earlier = self.input_artifact(self.spec.resume, "model")
        precision = earlier.summary["precision"]
        # Even a run in bfloat16 keeps the weights that it trains in float32. peft sees to that for an adapter.
        if precision == "bfloat16" and self.spec.settings.tuning == "full":
            precision = "float32"
        load_spec = LoadSpec(precision, device="cpu", quantization=self.spec.quantization)
        network = load_causal_lm(*models.local_folders(earlier), load_spec)
        steps = pq.read_table(earlier.path(STEPS_FILE), columns=list(StepRecord._fields)).to_pylist()
        return {
            **weight_entries(dict(network.named_parameters())),
            **with_text_names(safetensors.torch.load_file(earlier.path(MOMENTS_FILE))),
            "history": torch.tensor([StepRecord(**step) for step in steps], dtype=torch.float64),
        }

    def _save_network(self, network: "Network", *, has_new_stops: bool) -> None:
        from rowsift_services.modeling.loading.adapters import GENERATION_FILE
        from rowsift_services.training import networks

        _, start_adapter = models.local_folders(self._start_model)
        networks.save(network, self.scratch, start_adapter, models.base_reference(self._start_model))
        if self.spec.settings.tuning != "lora":
            return
        had_own_stops = start_adapter is not None and (start_adapter / GENERATION_FILE).exists()
        if has_new_stops or had_own_stops:
            networks.save_stop_tokens(network, self.scratch)
        if start_adapter:
            self.job.add_notice("The model is an adapter, so it is trained further at its own rank and layers.")

    def _save_optimizer(self, trainer: "Trainer[Encoded]", group: "ProcessGroup") -> None:
        """Save Adam's moments and the figures of each step. Every process calls this, and the main one writes."""
        from rowsift_services.training import tensor_files

        path = self.scratch / MOMENTS_FILE
        path.parent.mkdir(exist_ok=True)
        tensor_files.write(trainer.moments(), path if group.is_main else None)
        if group.is_main:
            steps = [{"step": number, **record._asdict()} for number, record in enumerate(trainer.history, start=1)]
            pq.write_table(pa.Table.from_pylist(steps), self.scratch / STEPS_FILE)

    def _gather_weights(self, trainer: "Trainer[Encoded]", network: "Network", group: "ProcessGroup") -> None:
        """Make a sharded network whole in the main process. Its weights are mapped from a file, and take no memory."""
        from rowsift_services.training import sharding, tensor_files

        path = self.scratch / "gathered"
        tensor_files.write(trainer.weights(), path if group.is_main else None)
        if group.is_main:
            sharding.replace_sharded_weights(network, tensor_files.JoinedFiles([path]))
            path.unlink()
