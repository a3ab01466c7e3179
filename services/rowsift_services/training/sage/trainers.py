"""Runs TRL's trainers so that they can resume. TRL's own checkpoints are pickles, which no server may load."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from datasets import Dataset
from peft import PeftModel
from torch import Tensor
from transformers import (
    GenerationConfig,
    PreTrainedTokenizerBase,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from rowsift.errors import InputError
from rowsift_services.modeling import batching, matmul, objectives
from rowsift_services.modeling.batching import ModelInput
from rowsift_services.modeling.encoding.encoder import Encoded
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.objectives import CROSS_ENTROPY
from rowsift_services.training import optimizer_state
from rowsift_services.training.log_probs import target_log_probs
from rowsift_services.training.sage import reward
from rowsift_services.training.sage.examples import IGNORED_LABEL, GrpoPrompt, SftExample
from rowsift_services.training.sage.settings import StageSettings
from rowsift_services.training.settings import Settings
from rowsift_services.variants import prompts
from rowsift_services.variants.verdicts import Verify

# What TRL logs for a step, by name. A figure that is not finite is None.
StepFigures = dict[str, float | None]
ExampleT = TypeVar("ExampleT", SftExample, GrpoPrompt)

_KEPT_FIGURES = ("loss", "learning_rate", "grad_norm", "reward", "frac_reward_zero_std", "kl")
# A step's seed is the stage's times this, plus the step's number.
_SEED_STRIDE = 1_000_003
# transformers 5.23 renamed this argument. Earlier versions refuse the new name, and later ones warn of the old.
_CHECKPOINTING_ARGUMENT = (
    "activation_checkpointing" if hasattr(TrainingArguments, "activation_checkpointing") else "gradient_checkpointing"
)
# TRL makes the tokens of GRPO's prompts itself. vLLM is given room for this many more, in case they differ.
_SPARE_PROMPT_TOKENS = 16


class _CpuSftTrainer(SFTTrainer):  # type: ignore[misc]
    """TRL's trainer with Rowsift's loss, which runs the head only at positions that have a label.

    On a CPU, TRL runs it at every position, and those with no label are a quarter of the work.
    """

    def compute_loss(
        self, model: PeftModel, inputs: dict[str, Tensor], num_items_in_batch: Tensor, **_: object
    ) -> Tensor:
        rows = []
        model_inputs = []
        for ids, labels in zip(inputs["input_ids"].int().numpy(), inputs["labels"].int().numpy(), strict=True):
            is_target = labels != IGNORED_LABEL
            rows.append(Encoded(ids, is_target))
            # A verifier's labels are not among its ids, so they are given apart.
            model_inputs.append([ModelInput(ids[:-1], np.flatnonzero(is_target) - 1, labels[is_target])])
        batch = batching.single_batch(model_inputs, model.device)
        log_probs = target_log_probs(LanguageModel(model), batch)
        return (objectives.summed_loss(CROSS_ENTROPY, log_probs, rows, "tokens") / num_items_in_batch).float()


class StageTrainer(TrainerCallback):  # type: ignore[misc]
    """Trains one stage. It owns the optimiser, so a resumed stage is a new TRL trainer over the rows that are left."""

    def __init__(
        self,
        network: PeftModel,
        tokenizer: PreTrainedTokenizerBase,
        settings: StageSettings,
        folder: Path,
    ) -> None:
        self.history: list[StepFigures] = []
        self.steps = 0
        # To resume, set this to an earlier `state()` before training.
        self.saved_state: Mapping[str, Tensor] = {}
        self.after_step: Callable[[], None] = lambda: None
        # A job's memory plan sets these two, as it does a `LanguageModel`'s.
        self.batch_tokens = batching.default_tokens(network.device)
        self.checkpointing = False
        # Whether no micro-batch may pass `batch_tokens`. On a CPU with no cap, that size is only the quickest mean.
        self.is_memory_limited = network.device.type != "cpu"
        # The share of the GPU that colocated vLLM takes.
        self.vllm_share = 0.0
        self._network = network
        self._tokenizer = tokenizer
        self._settings = settings
        self._folder = folder
        self._on_cpu = network.device.type == "cpu"
        self._bfloat16 = network.get_input_embeddings().weight.dtype == torch.bfloat16
        self._parameters = optimizer_state.trainable_parameters(network)
        self._optimizer = torch.optim.AdamW(self._parameters.values(), lr=settings.learning_rate, weight_decay=0)
        matmul.accelerate(network)
        if self._on_cpu and self._bfloat16:
            # torch's fused kernel is slow in bfloat16 on a CPU, and these rows are short enough to do without it.
            network.set_attn_implementation("eager")

    def train_sft(self, examples: Sequence[SftExample]) -> None:
        """Fine-tune on examples, in their given order."""
        remaining = self._skip_finished_steps(examples)
        if not remaining:
            return
        lengths = [len(example.ids) for example in examples]
        length = max(lengths) if self.is_memory_limited else sum(lengths) / len(lengths)
        config = SFTConfig(
            **self._training_arguments(self._settings.batch_size, length),
            max_length=None,
            train_sampling_strategy="sequential",
            dataset_kwargs={"skip_prepare_dataset": True},
        )
        rows = Dataset.from_list([{"input_ids": example.ids, "labels": example.labels} for example in remaining])
        self._run_trl(_CpuSftTrainer if self._on_cpu else SFTTrainer, args=config, train_dataset=rows)

    def train_grpo(self, grpo_prompts: Sequence[GrpoPrompt], card: prompts.ModelCard, verify: Verify) -> None:
        """Train a generator by GRPO on prompts, in their given order, with a verifier's verdicts as the reward."""
        remaining = self._skip_finished_steps(grpo_prompts)
        if not remaining:
            return
        settings = self._settings

        def verifier(completions: list[list[dict[str, str]]], index: list[int], **_: object) -> list[float | None]:
            """TRL passes each column of the dataset under its own name, with a value for every completion."""
            replies = [turns[0]["content"] for turns in completions]
            return reward.rewards([remaining[number] for number in index], replies, verify)

        # A model's own sampling settings fill in whatever TRL leaves unset, and the loss would know nothing of them.
        unwrapped = self._network.get_base_model()
        unwrapped.generation_config = GenerationConfig(eos_token_id=unwrapped.generation_config.eos_token_id)
        token_limits = [prompts.token_limit(prompt.original, prompt.plan) for prompt in grpo_prompts]
        longest = self.longest_grpo_sequence(grpo_prompts, card)
        length = longest if self.is_memory_limited else sum(token_limits) / len(token_limits)
        config = GRPOConfig(
            **self._training_arguments(settings.batch_size * settings.samples, length),
            num_generations=settings.samples,
            max_completion_length=max(token_limits),
            temperature=settings.temperature,
            beta=settings.kl,
            loss_type="grpo",
            shuffle_dataset=False,
            chat_template_kwargs={"enable_thinking": False},
            use_vllm=settings.colocate,
            vllm_mode="colocate",
            vllm_max_model_length=longest,
            vllm_gpu_memory_utilization=self.vllm_share,
        )
        rows = [
            {"prompt": _chat_prompt(prompt, card).messages(self._tokenizer), "index": index}
            for index, prompt in enumerate(remaining)
        ]
        self._run_trl(GRPOTrainer, args=config, train_dataset=Dataset.from_list(rows), reward_funcs=verifier)

    def longest_grpo_sequence(self, grpo_prompts: Sequence[GrpoPrompt], card: prompts.ModelCard) -> int:
        """Return the most tokens in a prompt with its reply. Every reply may be as long as the longest limit."""
        chats = {_chat_prompt(prompt, card) for prompt in grpo_prompts}
        longest_prompt = max(len(chat.tokens(self._tokenizer)) for chat in chats)
        longest_reply = max(prompts.token_limit(prompt.original, prompt.plan) for prompt in grpo_prompts)
        longest = longest_prompt + _SPARE_PROMPT_TOKENS + longest_reply
        # vLLM refuses a length beyond the model's window.
        return min(longest, getattr(self._network.config, "max_position_embeddings", longest))

    def state(self) -> dict[str, Tensor]:
        """Return all that resuming needs. The history is JSON, kept as a tensor of bytes."""
        return {
            **optimizer_state.weight_entries(self._parameters),
            **optimizer_state.moment_entries(self._optimizer, self._parameters),
            "history": torch.tensor(list(json.dumps(self.history).encode()), dtype=torch.uint8),
        }

    def on_step_begin(self, *_: object, **__: object) -> None:
        """Seed each step by its number, so that a resumed stage draws the same samples. TRL calls this."""
        torch.manual_seed(self._settings.seed * _SEED_STRIDE + len(self.history))

    def on_log(self, *_: object, logs: Mapping[str, float | str], **__: object) -> None:
        """Record a finished step. TRL calls this after each, and once more at the end with no loss."""
        if "loss" not in logs:
            return
        figures = {name: float(logs[name]) for name in _KEPT_FIGURES if logs.get(name) is not None}
        if not math.isfinite(figures["loss"] + figures["grad_norm"]):
            raise InputError(
                f"Training diverged at step {len(self.history) + 1} of {self.steps}. Lower its learning_rate, or use "
                "--precision float32."
            )
        self.history.append({name: value if math.isfinite(value) else None for name, value in figures.items()})
        self.after_step()

    def _skip_finished_steps(self, rows: Sequence[ExampleT]) -> Sequence[ExampleT]:
        """Take up the saved history, and return the rows that are left. If none are, take up the saved weights too."""
        self.steps = math.ceil(len(rows) / self._settings.batch_size)
        if self.saved_state:
            self.history = json.loads(bytes(self.saved_state["history"].tolist()))
        remaining = rows[len(self.history) * self._settings.batch_size :]
        if not remaining:
            self._restore_weights()
        return remaining

    def _training_arguments(self, step_sequences: int, length: float) -> dict[str, object]:
        """Return the arguments that both trainers share, for steps of so many sequences of about this length."""
        # TRL needs micro-batches of equal size, so this takes the largest that divides a step and fits the budget.
        divisors = (size for size in range(1, step_sequences + 1) if step_sequences % size == 0)
        micro_batch = max((size for size in divisors if size * length <= self.batch_tokens), default=1)
        return {
            "output_dir": str(self._folder),
            "per_device_train_batch_size": micro_batch,
            "gradient_accumulation_steps": step_sequences // micro_batch,
            "num_train_epochs": 1,
            "seed": self._settings.seed,
            "use_cpu": self._on_cpu,
            "bf16": self._bfloat16,
            _CHECKPOINTING_ARGUMENT: self.checkpointing,
            "dataloader_pin_memory": False,
            "logging_steps": 1,
            "logging_nan_inf_filter": False,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }

    def _run_trl(self, trainer_class: type[Trainer], **arguments: object) -> None:
        # With a peak of 1, the default schedule gives the factor that LambdaLR wants.
        default_schedule = Settings(learning_rate=1)
        steps_done = len(self.history)

        def rate_factor(step: int) -> float:
            return default_schedule.learning_rate_at(min(steps_done + step, self.steps - 1), self.steps)

        trainer = trainer_class(
            model=self._network,
            processing_class=self._tokenizer,
            optimizers=(self._optimizer, torch.optim.lr_scheduler.LambdaLR(self._optimizer, rate_factor)),
            callbacks=[self],
            **arguments,
        )
        trainer.remove_callback(PrinterCallback)
        # Only now: GRPO has copied the adapter as its KL reference, which must be the one that the stage began with.
        self._restore_weights()
        trainer.train()
        if "ref" in self._network.peft_config:
            self._network.delete_adapter("ref")

    def _restore_weights(self) -> None:
        if self.saved_state:
            optimizer_state.load_state(self._optimizer, self._parameters, self.saved_state)


def _chat_prompt(prompt: GrpoPrompt, card: prompts.ModelCard) -> prompts.Prompt:
    return prompts.generator_prompt(prompt.type, prompt.original, prompt.plan, card)
