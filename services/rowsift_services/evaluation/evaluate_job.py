"""The job that evaluates a model whose weights Rowsift loads, on a benchmark's file or on an lm-eval task."""

from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING

from rowsift.errors import InputError
from rowsift.results import EvaluationSummary
from rowsift_services.data.tables import DatasetRow
from rowsift_services.evaluation import harness
from rowsift_services.evaluation.base_job import BaseEvaluateHandler
from rowsift_services.evaluation.items import ItemResult
from rowsift_services.modeling.settings import Encoding, LoadSpec
from rowsift_services.runtime.store import models

if TYPE_CHECKING:
    from rowsift_services.evaluation.evaluator import Evaluator
    from rowsift_services.modeling.encoding.encoder import Vocabulary
    from rowsift_services.modeling.model import LanguageModel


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
        if self.spec.quantization:
            summary["quantization"] = self.spec.quantization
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
        return self.warm_model(self.spec.model or "", LanguageModel.load, load_spec)
