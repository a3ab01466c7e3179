"""The job that says whether results differ by more than chance."""

from dataclasses import asdict
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow.parquet as pq
from pydantic import field_validator

from rowsift.errors import InputError
from rowsift_services.data.intervals import Estimate
from rowsift_services.evaluation import brittleness, statistics
from rowsift_services.evaluation.items import ITEMS
from rowsift_services.evaluation.robustness import PAIRS
from rowsift_services.evaluation.statistics import Marks
from rowsift_services.runtime.manifests import Artifact
from rowsift_services.runtime.tasks import Spec, Task


class CompareSpec(Spec):
    results: list[str]
    controls: list[str]
    metric: Literal["acc", "acc_norm", "loss", "oa", "ara", "rla", "cra"] = "acc"
    fixed: list[str] = []
    unwanted: bool = False

    @property
    def kind(self) -> str:
        """Of the artifacts that are compared."""
        return "robustness" if self.metric in brittleness.METRICS else "result"

    @field_validator("controls")
    @classmethod
    def _show_a_spread(cls, controls: list[str]) -> list[str]:
        if len(controls) < 2:
            raise InputError("One control cannot show how much runs vary by chance. Give at least two.")
        return controls


class _Run(NamedTuple):
    # What must be the same in every run.
    items: list[Any]
    marks: Marks
    estimate: Estimate


class Compare(Task[CompareSpec]):
    kind = "compare"
    spec_type = CompareSpec

    def finish(self) -> str:
        spec, first, results = self.spec, self.spec.results[0], []
        read = self._robustness if spec.kind == "robustness" else self._result
        runs = {one: read(self.input(one, spec.kind)) for one in (*spec.results, *spec.controls)}
        for one, run in runs.items():
            if run.items != runs[first].items:
                raise InputError(f"{one} covers other items than {first}. Evaluate both on the same.")
        controls = [runs[one].marks for one in spec.controls]
        chance = {one: float(one not in spec.fixed) for one in spec.results}
        for place, one in enumerate(spec.results):
            gain = self._difference(runs[one].marks, controls, controls, chance[one] + 1 / len(controls))
            lead = self._difference(runs[first].marks, [runs[one].marks], controls, chance[first] + chance[one])
            differences = {"versus_controls": gain, "first_versus_this": lead if place else None}
            results.append({"id": one, **asdict(runs[one].estimate), **differences})
        summary = {
            "metric": spec.metric,
            "items": len(runs[first].marks),
            "results": results,
            "controls": [{"id": one, **asdict(runs[one].estimate)} for one in spec.controls],
            "control_mean": float(np.mean(controls)),
        }
        return self.publish("comparison", summary)

    def _difference(self, marks: Marks, others: list[Marks], controls: list[Marks], chance: float) -> dict[str, Any]:
        metric = self.spec.metric
        found = statistics.difference(marks, others, controls, chance, share=metric != "loss")
        return statistics.judged(found, less_is_better=(metric in ("loss", "rla")) != self.spec.unwanted)

    def _result(self, result: Artifact) -> _Run:
        metric = self.spec.metric
        table = pq.read_table(result.path(ITEMS), columns=["row_hash", metric, *["tokens"] * (metric == "loss")])
        if not len(table := table.drop_null()):
            raise InputError(f"{result.id} has no {metric}. Compare by a metric that it has.")
        items, marks = table["row_hash"].to_pylist(), table[metric].to_numpy()
        if metric != "loss":
            return _Run(items, marks, statistics.accuracy(marks))
        marks = statistics.ratio_marks(marks, table["tokens"].to_numpy())
        return _Run(items, marks, statistics.loss(marks))

    def _robustness(self, measured: Artifact) -> _Run:
        metric, summary = self.spec.metric, measured.summary
        if [len(one["models"]) for one in summary["sets"]] != [1]:
            raise InputError(f"{measured.id} has several models or sets. Measure each model alone, on one set.")
        lines = pq.read_table(measured.path(PAIRS)).to_pylist()
        items = [summary["sets"][0]["dataset"], summary["metric"], *(one["row"] for one in lines)]
        marks = brittleness.marks(brittleness.Pairs.of(lines), metric)
        return _Run(items, marks, Estimate(summary["metrics"][metric], *summary["intervals"][metric]))
