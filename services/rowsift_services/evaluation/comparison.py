"""The job that says whether results differ by more than chance."""

from dataclasses import asdict
from functools import partial
from typing import Literal

import numpy as np
import pyarrow.parquet as pq
from pydantic import field_validator

from rowsift.errors import InputError
from rowsift_services.evaluation import statistics
from rowsift_services.evaluation.items import ITEMS
from rowsift_services.evaluation.statistics import Marks
from rowsift_services.runtime.tasks import Spec, Task


class CompareSpec(Spec):
    results: list[str]
    controls: list[str]
    metric: Literal["acc", "acc_norm", "loss"] = "acc"
    fixed: list[str] = []

    @field_validator("controls")
    @classmethod
    def _show_a_spread(cls, controls: list[str]) -> list[str]:
        if len(controls) < 2:
            raise InputError("One control cannot show how much runs vary by chance. Give at least two.")
        return controls


class Compare(Task[CompareSpec]):
    kind = "compare"
    spec_type = CompareSpec

    def finish(self) -> str:
        marks, is_loss = self._marks(), self.spec.metric == "loss"
        estimate = statistics.loss if is_loss else statistics.accuracy
        difference = partial(statistics.difference, share=not is_loss)
        judged = partial(statistics.judged, less_is_better=is_loss)
        controls = [marks[one] for one in self.spec.controls]
        first, results = self.spec.results[0], []
        chance = {one: float(one not in self.spec.fixed) for one in self.spec.results}
        for place, one in enumerate(self.spec.results):
            gain = difference(marks[one], controls, controls, chance[one] + 1 / len(controls))
            lead = difference(marks[first], [marks[one]], controls, chance[first] + chance[one])
            differences = {"versus_controls": judged(gain), "first_versus_this": judged(lead) if place else None}
            results.append({"id": one, **asdict(estimate(marks[one])), **differences})
        summary = {
            "metric": self.spec.metric,
            "items": len(marks[first]),
            "results": results,
            "controls": [{"id": one, **asdict(estimate(marks[one]))} for one in self.spec.controls],
            "control_mean": float(np.mean(controls)),
        }
        return self.publish("comparison", summary)

    def _marks(self) -> dict[str, Marks]:
        marks, items = {}, None
        for result in (*self.spec.results, *self.spec.controls):
            columns = ["row_hash", self.spec.metric, *["tokens"] * (self.spec.metric == "loss")]
            table = pq.read_table(self.input(result, "result").path(ITEMS), columns=columns).drop_null()
            if not len(table):
                raise InputError(f"{result} has no {self.spec.metric}. Compare by a metric that it has.")
            items = items or table["row_hash"].to_pylist()
            if table["row_hash"].to_pylist() != items:
                raise InputError(f"{result} covers other items than {self.spec.results[0]}. Evaluate both on the same.")
            marks[result] = table[self.spec.metric].to_numpy()
            if self.spec.metric == "loss":
                marks[result] = statistics.loss_marks(marks[result], table["tokens"].to_numpy())
        return marks
