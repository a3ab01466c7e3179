"""The scoring job: a method's passes over stored datasets, shard by shard."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
from pydantic import field_validator

from rowsift.errors import InputError, PreconditionError
from rowsift_services.data import tables
from rowsift_services.data.tables import Dataset, Entry
from rowsift_services.modeling.settings import Encoding, Precision
from rowsift_services.runtime import device, models
from rowsift_services.runtime.tasks import Spec, Stage, Task
from rowsift_services.scoring import precision, registry
from rowsift_services.scoring.shards import SCORES, Outcome, Sweep

if TYPE_CHECKING:
    from rowsift_services.modeling.encoding import Encoder
    from rowsift_services.modeling.model import LanguageModel

# A shard of an early pass may store an array as large as the model, so there are few of them.
_EARLY_SHARD_ROWS = 256


class ScoreSpec(Spec):
    pool: str
    references: str | None = None
    method: str = "auto"
    options: dict[str, Any] = {}
    model: str | None = None
    parameters: str | None = None
    precision: Precision = "auto"
    encoding: Encoding = Encoding()

    @field_validator("parameters")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"it should be all, lora or a regular expression ({error})") from None
        return pattern


class Score(Task[ScoreSpec]):
    kind = "score"
    spec_type = ScoreSpec
    divisible = True

    @cached_property
    def stages(self) -> list[Stage]:
        return [
            Stage(step.name, [len(shard) for shard in shards])
            for step, shards in zip(self._sweep.passes, self._shards, strict=True)
        ]

    @property
    def uses_device(self) -> bool:
        return self.spec.model is not None

    def run(self, stage: int, shard: int) -> bytes:
        sweep = self._sweep
        for earlier, step in enumerate(sweep.passes[:stage]):
            if step.name not in sweep.results:
                sweep.gather(earlier, self._outcomes(earlier))
                if step.over == "references":
                    self._account(self._data(step.over), list(self._outcomes(earlier, arrays=False)), "references")
        entries = self._data(sweep.passes[stage].over).entries(self._shards[stage][shard])
        outcome = sweep.run(stage, entries, self.report)
        notes = json.dumps({"skipped": outcome.skipped, "cut": outcome.cut, "tokens": outcome.tokens}).encode()
        return len(notes).to_bytes(8) + notes + safetensors.numpy.save(dict(outcome.arrays))

    def finish(self) -> str:
        outcomes = list(self._outcomes(len(self.stages) - 1))
        skipped = self._account(self._pool, outcomes, "rows")
        if all(skipped):
            raise InputError(f"No row of the pool can be scored. For the first, {skipped[0]}.")
        scores = np.concatenate([outcome.arrays[SCORES] for outcome in outcomes])
        if len(scores) > 1 and np.nanmin(scores) == np.nanmax(scores):
            self.job.add_notice("Every row has the same score, so the scores rank nothing. Try another method.")
        columns = [range(len(scores)), pa.array(scores, from_pandas=True), skipped, self._pool.column("row_hash")]
        pq.write_table(pa.table(columns, schema=tables.SCORES_SCHEMA), self.scratch / tables.SCORES)
        summary = {
            "rows": len(scores),
            "skipped": sum(map(bool, skipped)),
            "method": self.spec.method,
            "meaning": self._sweep.method.meaning,
        }
        if self.spec.model:
            self.input(self.spec.model, "model")
            summary["cut"] = sum(outcome.cut for outcome in outcomes)
            summary["tokens"] = sum(outcome.tokens for outcome in outcomes)
            summary["precision"] = self._precision
        return self.publish("scores", summary)

    def _account(self, data: Dataset, outcomes: list[Outcome], noun: str) -> list[str | None]:
        """Tells the user what was skipped and what was cut, and returns each row's reason."""
        skipped = [reason for outcome in outcomes for reason in outcome.skipped]
        verb = "have no score" if noun == "rows" else "are left out"
        for sentence in tables.describe_skipped(data.column("place"), skipped, noun, verb):
            self.job.add_notice(sentence)
        if cut := sum(outcome.cut for outcome in outcomes):
            self.job.add_notice(f"{cut:,} of {len(data):,} {noun} lost their end to the length limit (--max-length).")
        return skipped

    def _outcomes(self, stage: int, *, arrays: bool = True) -> Iterator[Outcome]:
        for record in self.records(stage):
            end = 8 + int.from_bytes(record[:8])
            yield Outcome(safetensors.numpy.load(record[end:]) if arrays else {}, **json.loads(record[8:end]))

    @cached_property
    def _pool(self) -> Dataset:
        return Dataset(self.input(self.spec.pool, "dataset").path(tables.ROWS))

    def _data(self, over: str) -> Dataset:
        if over == "pool":
            return self._pool
        if self.spec.references is None:
            raise InputError("The method has a pass over the references, but its needs_references is False. Mend it.")
        return Dataset(self.input(self.spec.references, "dataset").path(tables.ROWS))

    @cached_property
    def _shards(self) -> list[list[range]]:
        plan = []
        for step in self._sweep.passes:
            data = self._data(step.over)
            shards = data.shards(min_rows=_EARLY_SHARD_ROWS) if step.over == "references" else data.shards()
            plan.append([range(len(data))] if step.whole else shards)
        return plan

    @cached_property
    def _references(self) -> list[Entry]:
        return self._data("references").entries() if self.spec.references else []

    @cached_property
    def _sweep(self) -> Sweep:
        return self._sweep_in(None)

    def _sweep_in(self, trial: str | None) -> Sweep:
        """With `trial`, in that precision rather than the job's."""
        method = registry.build(self.spec.method, self.spec.options)
        if registry.version(type(method)) != self.job.request()["versions"]["method"]:
            raise PreconditionError(f"The code of {self.spec.method} has changed since the server started. Restart it.")
        sweep = Sweep(method, self._references, notice=self.job.add_notice)
        if self.spec.model:
            sweep.encoder, sweep.parameters = self._encoder, self.spec.parameters or "all"
            sweep.model = lambda: self._model(trial or self._precision)
        return sweep

    @cached_property
    def _encoder(self) -> "Encoder":
        from rowsift_services.modeling.encoding import Encoder, Vocabulary

        return Encoder(Vocabulary(*self._folders()), self.spec.encoding)

    @cached_property
    def _precision(self) -> str:
        if self.spec.precision != "auto":
            return self.spec.precision
        return self.decide("precision", lambda: precision.choose(self._pool, self._sweep_in, self.job.add_notice))

    def _folders(self) -> models.Folders:
        assert self.spec.model
        return models.folders(self.input(self.spec.model, "model"))

    def _model(self, precision_name: str) -> "LanguageModel":
        from rowsift_services.modeling.model import LanguageModel

        self.report()
        model = device.warm(
            (self.spec.model, precision_name), lambda: LanguageModel.frozen(*self._folders(), precision_name)
        )
        model.batch_tokens = self.batch_tokens or model.default_batch_tokens
        return model
