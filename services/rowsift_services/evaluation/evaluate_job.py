"""The job that evaluates a model whose weights Rowsift loads, on a benchmark's file or on an lm-eval task."""

from functools import cached_property, partial
from itertools import groupby
from typing import TYPE_CHECKING

from rowsift.errors import InputError
from rowsift.results import EvaluationSummary
from rowsift_services.data.tables import DatasetRow
from rowsift_services.evaluation import harness
from rowsift_services.evaluation.base_job import BaseEvaluateHandler, EvaluateSpec
from rowsift_services.evaluation.items import ItemResult
from rowsift_services.fitting import quantization
from rowsift_services.fitting.job_memory import JobMemory
from rowsift_services.modeling.memory.workloads import Inference
from rowsift_services.modeling.settings import Encoding, LoadSpec
from rowsift_services.runtime.jobs.job import ExecutionSettings
from rowsift_services.runtime.store import manifests, models
from rowsift_services.runtime.store.store import Store

if TYPE_CHECKING:
    from rowsift_services.evaluation.evaluator import Evaluator
    from rowsift_services.modeling.encoding.encoder import Vocabulary
    from rowsift_services.modeling.model import LanguageModel

# What the planner allows for when --shots and --max-new-tokens are not given.
_USUAL_SHOTS = 8
_USUAL_NEW_TOKENS = 512


class EvaluateHandler(BaseEvaluateHandler):
    """Answers the items with a local model: through Rowsift's own `Evaluator`, or through lm-eval for its tasks."""

    divisible = True
    uses_device = True
    may_never_stop = True

    def answer(self, entries: list[DatasetRow]) -> list[ItemResult]:
        """Evaluate one shard, which for an lm-eval benchmark is one task."""
        if not self._lm_eval_name:
            return self._evaluator.evaluate(self._load_model(), entries, self.report_progress)
        lm_eval_task = self._lm_eval_tasks[entries[0].group]
        tokenizer = self._vocabulary.tokenizer
        return harness.evaluate_task(
            lm_eval_task, self._load_model(), tokenizer, len(entries), self.spec.shots, self.report_progress
        )

    def complete_summary(self, summary: EvaluationSummary) -> None:
        summary["precision"] = self._precision
        model = self.input_artifact(self.spec.model or "", "model")
        if in_use := quantization.format_in_use(model, self.spec.quantization):
            summary["quantization"] = in_use
        if self._lm_eval_name:
            # lm-eval does not say what it has cut.
            summary.update({"cut": None, "cut_off": None})

    @cached_property
    def _lm_eval_name(self) -> str | None:
        """The name of the task or group that the benchmark was imported from, if it was."""
        return self.input_artifact(self.spec.benchmark, "dataset").summary.get("task")

    @cached_property
    def _shards(self) -> list[range]:
        if not self._lm_eval_name:
            return super()._shards
        # lm-eval draws a task's examples from one stream, so a task that is split would get other prompts.
        shards = []
        start = 0
        for _, rows in groupby(self.benchmark.column("group")[: self.spec.limit]):
            end = start + len(list(rows))
            shards.append(range(start, end))
            start = end
        return shards

    @cached_property
    def _lm_eval_tasks(self) -> harness.Tasks:
        spec = self.spec
        name = self._lm_eval_name or ""
        if spec.mode or spec.examples or spec.max_new_tokens or spec.grader or spec.encoding != Encoding():
            raise InputError(f"The task {name!r} sets its own prompts. Of the settings, give only --shots and --limit.")
        tasks = harness.load_tasks(name)
        if harness.fingerprint(tasks) != self.input_artifact(spec.benchmark, "dataset").summary["fingerprint"]:
            raise InputError(f"The task {name!r} has changed since it was read. Give it by name, as lm-eval:{name}.")
        return tasks

    @cached_property
    def _evaluator(self) -> "Evaluator":
        from rowsift_services.evaluation.evaluator import Evaluator

        return Evaluator(self._vocabulary, self.spec.encoding, self.prompt_builder, self.spec.max_new_tokens)

    @cached_property
    def _folders(self) -> models.Folders:
        return self.model_folders(self.spec.model or "")

    @cached_property
    def _vocabulary(self) -> "Vocabulary":
        from rowsift_services.modeling.encoding.encoder import Vocabulary

        return Vocabulary.shared(*self._folders)

    @cached_property
    def _precision(self) -> str:
        from rowsift_services.modeling.precision import native_precision

        base, _ = self._folders
        return self.resolve_precision(self.spec.precision, lambda: native_precision(base))

    def _load_model(self) -> "LanguageModel":
        from rowsift_services.modeling.model import LanguageModel

        load_spec = LoadSpec(self._precision, quantization=self.spec.quantization)
        plan = partial(evaluation_memory(self.store, self.spec, self.execution).settings, self, self._precision)
        return self.warm_model(self.spec.model or "", LanguageModel.load, load_spec, plan)


def evaluation_memory(store: Store, spec: EvaluateSpec, execution: ExecutionSettings) -> JobMemory[Inference]:
    """Describe the evaluation of a model's weights to the memory planner."""
    assert spec.model
    benchmark = manifests.load(store, spec.benchmark, "dataset").summary
    may_generate = bool(spec.grader or benchmark.get("free_answers") or "task" in benchmark)
    generates = spec.mode == "generation" or (spec.mode is None and may_generate)
    default_shots = _USUAL_SHOTS if spec.examples and generates else 0
    return JobMemory(
        job_name="Evaluation",
        model=manifests.load(store, spec.model, "model"),
        workload=Inference(precision=spec.precision, quantization=spec.quantization, generates=generates),
        execution=execution,
        # lm-eval makes its own prompts, so those are taken to have the workload's usual length.
        datasets=[] if "task" in benchmark else [spec.benchmark],
        encoding=spec.encoding,
        reads_test_items=spec.mode != "loss",
        rows_per_sequence=1 + (default_shots if spec.shots is None else spec.shots),
        added_tokens=(spec.max_new_tokens or _USUAL_NEW_TOKENS) if generates else 0,
    )
