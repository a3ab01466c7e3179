"""The jobs that measure a model, and that fetch an lm-eval task."""

import json
from collections import defaultdict
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field

from rowsift.errors import InputError
from rowsift_services.data import tables
from rowsift_services.data.tables import Dataset
from rowsift_services.evaluation import harness, items, statistics
from rowsift_services.evaluation.items import Item
from rowsift_services.evaluation.prompts import Mode, Prompter
from rowsift_services.modeling.settings import Encoding, Precision
from rowsift_services.runtime import device, models
from rowsift_services.runtime.tasks import Spec, Stage, Task

if TYPE_CHECKING:
    from rowsift_services.evaluation.judging import Judge
    from rowsift_services.modeling.encoding import Vocabulary
    from rowsift_services.modeling.model import LanguageModel

_MIN_SHARD_ITEMS = 32
_FLAGS = {
    "cut": "items are longer than the model's window, and lost their start",
    "cut_off": "answers were still going at the limit (--max-new-tokens), and are marked as they stood",
    "unparsed": "outputs have no answer in the expected form, and count as wrong",
}


class TaskSpec(Spec):
    name: str


class ImportTask(Task[TaskSpec]):
    kind = "import-task"
    spec_type = TaskSpec

    def finish(self) -> str:
        tasks = harness.load(self.spec.name)
        tables.write(self.scratch / tables.ROWS, harness.lines(tasks))
        summary = Dataset(self.scratch / tables.ROWS).summary()
        return self.publish("dataset", summary | {"task": self.spec.name, "fingerprint": harness.fingerprint(tasks)})


class EvaluateSpec(Spec):
    benchmark: str
    model: str
    mode: Mode | None = None
    limit: int | None = Field(default=None, ge=1)
    examples: str | None = None
    shots: int | None = None
    max_new_tokens: int | None = Field(default=None, ge=1)
    precision: Precision = "auto"
    encoding: Encoding = Encoding()


class Evaluate(Task[EvaluateSpec]):
    kind = "evaluate"
    spec_type = EvaluateSpec
    divisible = True

    @cached_property
    def stages(self) -> list[Stage]:
        return [Stage("Evaluating", [len(shard) for shard in self._shards])]

    @property
    def uses_device(self) -> bool:
        return True

    def run(self, stage: int, shard: int) -> bytes:
        entries = self._benchmark.entries(self._shards[shard])
        if self._task_name:
            task, tokenizer = self._harness_tasks[entries[0].group], self._vocabulary.tokenizer
            marked = harness.mark(task, self._model(), tokenizer, len(entries), self.spec.shots, self.report)
        else:
            marked = self._judge.mark(self._model(), entries, self.report)
        return json.dumps(marked).encode()

    def finish(self) -> str:
        self.input(self.spec.model, "model")
        if self.spec.examples:
            self.input(self.spec.examples, "dataset")
        marked: list[Item] = [item for record in self.records(0) for item in json.loads(record)]
        hashes, groups, places = (self._benchmark.column(name) for name in ("row_hash", "group", "place"))
        for row, item in enumerate(marked):
            item |= {"row": row, "row_hash": hashes[row], "group": groups[row]}
        reasons = [item.get("skipped") for item in marked]
        if all(reasons):
            raise InputError(f"No test item can be marked. At {places[0]}, {reasons[0]}. Give questions with answers.")
        for sentence in tables.describe_skipped(places, reasons, "items", "are left out"):
            self.job.add_notice(sentence)
        if len(reached := set(groups[: len(marked)])) < len(set(groups)):
            self.job.add_notice(
                f"--limit takes the first items, which cover {len(reached)} of {len(set(groups))} subjects."
            )
        pq.write_table(pa.Table.from_pylist(marked, items.SCHEMA), self.scratch / items.ITEMS)
        usable = [item for item in marked if not item.get("skipped")]
        flagged = {flag: sum(bool(item.get(flag)) for item in usable) for flag in _FLAGS}
        for flag, count in flagged.items():
            if count:
                self.job.add_notice(f"{count:,} of {len(usable):,} {_FLAGS[flag]}.")
        unmeasured = dict.fromkeys(("cut", "cut_off") if self._task_name else ())
        summary = {"items": len(usable), "skipped": len(marked) - len(usable), "precision": self._precision, **flagged}
        return self.publish("result", summary | unmeasured | _measures(usable))

    @cached_property
    def _benchmark(self) -> Dataset:
        return Dataset(self.input(self.spec.benchmark, "dataset").path(tables.ROWS))

    @cached_property
    def _task_name(self) -> str | None:
        return self.input(self.spec.benchmark, "dataset").summary.get("task")

    @cached_property
    def _shards(self) -> list[range]:
        if not self._task_name:
            return self._benchmark.shards(self.spec.limit, _MIN_SHARD_ITEMS)
        # lm-eval draws a task's examples from one stream, so a task that is split would get other prompts.
        groups = self._benchmark.column("group")[: self.spec.limit]
        runs = [list(rows) for _, rows in groupby(range(len(groups)), groups.__getitem__)]
        return [range(rows[0], rows[-1] + 1) for rows in runs]

    @cached_property
    def _harness_tasks(self) -> dict[str, Any]:
        spec, name = self.spec, self._task_name or ""
        if spec.mode or spec.examples or spec.max_new_tokens or spec.encoding != Encoding():
            raise InputError(f"The task {name!r} sets its own prompts. Of the settings, give only --shots and --limit.")
        tasks = harness.load(name)
        if harness.fingerprint(tasks) != self.input(spec.benchmark, "dataset").summary["fingerprint"]:
            raise InputError(f"The task {name!r} has changed since it was read. Give it by name, as lm-eval:{name}.")
        return tasks

    @cached_property
    def _judge(self) -> "Judge":
        from rowsift_services.evaluation.judging import Judge

        spec = self.spec
        examples = Dataset(self.input(spec.examples, "dataset").path(tables.ROWS)).entries() if spec.examples else []
        return Judge(self._vocabulary, spec.encoding, Prompter(spec.mode, examples, spec.shots), spec.max_new_tokens)

    @cached_property
    def _folders(self) -> models.Folders:
        return models.folders(self.input(self.spec.model, "model"))

    @cached_property
    def _vocabulary(self) -> "Vocabulary":
        from rowsift_services.modeling.encoding import Vocabulary

        return Vocabulary.shared(*self._folders)

    @cached_property
    def _precision(self) -> str:
        from rowsift_services.modeling.model import native_precision

        if self.spec.precision != "auto":
            return self.spec.precision
        return self.decide("precision", lambda: native_precision(self._folders[0]))

    def _model(self) -> "LanguageModel":
        from rowsift_services.modeling.model import LanguageModel

        precision = self._precision
        model = device.warm((self.spec.model, precision), lambda: LanguageModel.frozen(*self._folders, precision))
        model.batch_tokens = self.batch_budget(model.default_batch_tokens)
        return model


def _measures(marked: list[Item]) -> dict[str, Any]:
    estimates = {name: statistics.accuracy(np.array([item[name] for item in marked])) for name in items.METRICS}
    by_group = defaultdict(list)
    for item in marked:
        by_group[item["group"]].append(item["acc"])
    if len(by_group) > 1:
        estimates["acc_macro"] = statistics.mean_of_groups([np.array(marks) for marks in by_group.values()])
    return {
        "metrics": {name: one.value for name, one in estimates.items()},
        "intervals": {name: [one.low, one.high] for name, one in estimates.items()},
        "modes": sorted({item["mode"] for item in marked}),
        "shots": max(item["shots"] for item in marked),
    }
