"""The job that trains a verifier or a generator."""

import importlib.util
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from rowsift.errors import InputError, PreconditionError
from rowsift.options import Precision
from rowsift.results import VariantModelSummary
from rowsift_services.data import tables
from rowsift_services.fitting import devices
from rowsift_services.fitting.job_memory import JobMemory
from rowsift_services.modeling.memory.workloads import Training
from rowsift_services.modeling.settings import LoadSpec
from rowsift_services.runtime.device import limit_memory
from rowsift_services.runtime.jobs.handler import Spec
from rowsift_services.runtime.store import models
from rowsift_services.runtime.store.ids import DatasetId, ModelId
from rowsift_services.training.base_job import TrainingJobHandler
from rowsift_services.training.checkpoints import Checkpointer
from rowsift_services.training.sage import examples
from rowsift_services.training.sage.examples import GrpoPrompt, SftExample
from rowsift_services.training.sage.settings import StageSettings
from rowsift_services.training.settings import Settings
from rowsift_services.variants import records
from rowsift_services.variants.prompts import ModelCard
from rowsift_services.variants.records import Variant
from rowsift_services.variants.verdicts import RemoteVerifier, VerifierSpec

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedTokenizerBase

    from rowsift_services.modeling.encoding.encoder import Vocabulary
    from rowsift_services.training.sage.trainers import StageTrainer, StepFigures


class VariantModelSpec(Spec):
    """What a trained verifier or generator depends on."""

    # Two supervised stages, and then reinforcement learning of the generator with the verifier as its reward.
    stage: Literal["verifier", "generator", "grpo"]
    data: DatasetId
    model: ModelId
    # For GRPO only.
    verifier: VerifierSpec | None = None
    settings: StageSettings = StageSettings()
    precision: Precision = "auto"

    @property
    def role(self) -> str:
        """What the trained model is: "verifier" or "generator"."""
        return "verifier" if self.stage == "verifier" else "generator"

    def check_server(self) -> None:
        """Fail if this server lacks what the stage needs."""
        if self.stage == "grpo" and self.settings.colocate:
            import torch

            if not (torch.cuda.is_available() and importlib.util.find_spec("vllm")):
                raise PreconditionError(
                    "Colocated vLLM needs a GPU and `pip install '.[vllm]'` where training runs. Use --preset cpu, or "
                    "--option grpo.colocate=false."
                )


class TrainVariantModel(TrainingJobHandler[VariantModelSpec]):
    """Trains a LoRA adapter for one stage of `sage train`."""

    kind = "train-variant-model"
    spec_type = VariantModelSpec

    def run_shard(self, stage: int, shard: int) -> bytes:
        from rowsift_services.modeling.encoding.encoder import Vocabulary
        from rowsift_services.modeling.precision import native_precision
        from rowsift_services.training import networks
        from rowsift_services.training.process_group import ProcessGroup
        from rowsift_services.training.sage.trainers import StageTrainer

        spec = self.spec
        start_model = self.input_artifact(spec.model, "model")
        base, adapter = models.local_folders(start_model)
        card = ModelCard.read(start_model, spec.role)
        vocabulary = Vocabulary(base, adapter)
        tokenizer = vocabulary.tokenizer
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        precision = self.resolve_precision(spec.precision, lambda: native_precision(base))
        lora_settings = Settings(lora_rank=spec.settings.lora_rank, seed=spec.settings.seed)
        network = networks.prepare(base, adapter, lora_settings, LoadSpec(precision))

        trainer = StageTrainer(network, tokenizer, spec.settings, self.scratch)
        with Checkpointer(self, ProcessGroup()) as checkpointer:
            trainer.saved_state = checkpointer.load() or {}
            trainer.after_step = lambda: checkpointer.after_step(len(trainer.history), trainer.steps, trainer.state)
            if spec.stage == "grpo":
                assert spec.verifier
                grpo_prompts = self._grpo_prompts(tokenizer)
                verifier = RemoteVerifier(spec.verifier, self.job.add_notice, self.check_cancel)
                verifier.check()
                self._plan_memory(trainer, network, precision, trainer.longest_grpo_sequence(grpo_prompts, card))
                trainer.train_grpo(grpo_prompts, card, verifier)
                type_counts = Counter(prompt.type for prompt in grpo_prompts)
            else:
                sft_examples = self._sft_examples(vocabulary)
                self._plan_memory(trainer, network, precision, max(len(example.ids) for example in sft_examples))
                trainer.train_sft(sft_examples)
                type_counts = Counter(example.type for example in sft_examples)
                # GRPO keeps each type's prompt as it found it, so only supervised stages add to the card.
                card = card.with_training(set(type_counts), [example.original for example in sft_examples])

        base_reference = models.base_reference(start_model)
        networks.save(network, self.scratch, adapter, base_reference)
        tokenizer.save_pretrained(self.scratch)
        card.write(self.scratch, spec.role)
        steps = [{"step": number, **figures} for number, figures in enumerate(trainer.history, start=1)]
        pq.write_table(pa.Table.from_pylist(steps), self.scratch / "steps.parquet")

        summary = VariantModelSummary(
            base=base_reference,
            role=spec.role,
            rows=type_counts.total(),
            types=type_counts,
            precision=precision,
            steps=len(trainer.history),
        )
        if spec.stage == "grpo":
            summary["first_reward"], summary["last_reward"] = _first_and_last_means(trainer.history, "reward")
            if all(figures.get("frac_reward_zero_std") in (1, None) for figures in trainer.history):
                self.job.add_notice(
                    "The samples of every prompt earned the same reward, or none, so GRPO learnt nothing."
                )
        else:
            summary["first_loss"], summary["last_loss"] = _first_and_last_means(trainer.history, "loss")
        return self.store_model(summary)

    def _plan_memory(self, trainer: "StageTrainer", network: "PeftModel", precision: str, longest_row: int) -> None:
        """Set a trainer's micro-batches and checkpointing. If it still runs out, the stage resumes with less."""
        from rowsift_services.training.sage import colocation

        settings = self.spec.settings
        is_grpo = self.spec.stage == "grpo"
        sequences = settings.batch_size * settings.samples if is_grpo else settings.batch_size
        job_memory = JobMemory(
            job_name=f"Training the {self.spec.role}",
            model=self.input_artifact(self.spec.model, "model"),
            workload=Training(
                longest_row=longest_row, precision=precision, lora_rank=settings.lora_rank, batch_size=sequences
            ),
            execution=self.execution,
            own_process=True,
        )
        trainer.is_memory_limited |= self.device_memory is not None
        if not (is_grpo and settings.colocate):
            self.memory.plan_once(lambda: job_memory.settings(self, precision))
            self.memory.apply_to(trainer)
            return

        device = devices.for_running_job(self.device_memory)
        free_bytes = device.total_bytes - device.taken_bytes
        vllm_bytes = colocation.vllm_bytes(network, sequences, longest_row, free_bytes)
        trainer.vllm_share = vllm_bytes / devices.for_running_job(None).total_bytes
        job_memory = replace(job_memory, execution={**self.execution, "device_memory": free_bytes - vllm_bytes})
        # vLLM cannot start twice in one process, so this stage is never tried again.
        job_memory.settings(self, precision).apply_to(trainer)
        # Planning has capped the process at the trainer's part, and vLLM takes its own from the same allocator.
        limit_memory(self.device_memory)

    @cached_property
    def _variants(self) -> list[Variant]:
        all_rows = records.read(self.dataset(self.spec.data))
        self.job.add_notice(*records.describe_unusable(all_rows, "are not trained on"))
        return records.keep_usable(all_rows)

    def _sft_examples(self, vocabulary: "Vocabulary") -> list[SftExample]:
        """Return a supervised stage's examples in order, and tell the user of the variants that give none."""
        role = self.spec.role
        make_example = examples.make_verifier_example if role == "verifier" else examples.make_generator_example
        groups: list[list[SftExample]] = []
        skip_reasons: list[str | None] = []
        for variant in self._variants:
            self.report_progress()
            example = make_example(variant, vocabulary.tokenizer)
            if isinstance(example, str):
                skip_reasons.append(example)
                continue
            if vocabulary.context and len(example.ids) > vocabulary.context:
                skip_reasons.append("it is longer than the model's window")
                continue
            skip_reasons.append(None)
            # A reject follows the variant that it was made from.
            if variant.reject and groups and len(groups[-1]) == 1:
                groups[-1].append(example)
            else:
                groups.append([example])

        places = [variant.place for variant in self._variants]
        tables.check_any(places, skip_reasons, f"No row can teach the {role}")
        validities = {variant.labels["valid"] for variant in self._variants if "valid" in variant.labels}
        if role == "verifier" and len(validities) < 2:
            raise InputError("A verifier needs both valid and invalid variants to learn from. Label some of each.")
        self.job.add_notice(*tables.describe_skipped(places, skip_reasons, "rows", f"do not teach the {role}"))
        return examples.order_sft_examples(groups, self.spec.settings)

    def _grpo_prompts(self, tokenizer: "PreTrainedTokenizerBase") -> list[GrpoPrompt]:
        """Return GRPO's prompts in order, and tell the user of the variants that give none."""
        from rowsift_services.modeling.encoding.templates import mentions_control_token

        usable = []
        skip_reasons: list[str | None] = []
        for variant in self._variants:
            original = variant.original
            # TRL makes the tokens of GRPO's prompts itself, and would take a mention for the real thing.
            if original and mentions_control_token(tokenizer, original.context + original.answer):
                skip_reasons.append("their original mentions a control token")
            else:
                skip_reasons.append(None)
                usable.append(variant)
        places = [variant.place for variant in self._variants]
        self.job.add_notice(*tables.describe_skipped(places, skip_reasons, "rows", "give GRPO no prompt"))
        grpo_prompts = examples.make_grpo_prompts(usable, self.spec.settings)
        if not grpo_prompts:
            raise InputError("GRPO has fewer prompts than one batch. Give more originals, or lower grpo.batch_size.")
        return grpo_prompts


def _first_and_last_means(history: Sequence["StepFigures"], name: str) -> tuple[float | None, float | None]:
    """Return a figure's means over the first and the last fifth of the steps, since single steps are noisy."""

    def mean(steps: Sequence["StepFigures"]) -> float | None:
        values = [value for figures in steps if (value := figures.get(name)) is not None]
        return sum(values) / len(values) if values else None

    count = max(1, len(history) // 5)
    return mean(history[:count]), mean(history[-count:])
