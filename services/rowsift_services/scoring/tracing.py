"""The job that finds the rows behind an answer, and the tokens in them that count."""

import json
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pydantic import Field

from rowsift.errors import InputError
from rowsift_services.data import tables
from rowsift_services.data.tables import Dataset
from rowsift_services.runtime.tasks import Stage, Task
from rowsift_services.scoring import indexing
from rowsift_services.scoring.checkpoints import Checkpoint
from rowsift_services.scoring.indexing import GradientSpec
from rowsift_services.scoring.shards import Rows

if TYPE_CHECKING:
    from rowsift_services.modeling.encoding import Encoded
    from rowsift_services.modeling.gradients import Gradients

_FILE = "trace.parquet"
_SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "score": pa.float64(),
        "place": pa.string(),
        "tokens": pa.list_(pa.struct({"text": pa.string(), "score": pa.float64()})),
    }
)


class TraceSpec(GradientSpec):
    question: str
    index: str | None = None
    scores: str | None = None
    top: int = Field(default=10, ge=1, le=1000)
    shortlist: int = Field(default=200, ge=1, le=100_000)


class Trace(Task[TraceSpec]):
    kind = "trace"
    spec_type = TraceSpec

    @cached_property
    def stages(self) -> list[Stage]:
        return [Stage("Tracing", [1])]

    @property
    def uses_device(self) -> bool:
        return True

    def run(self, stage: int, shard: int) -> bytes:
        import torch

        from rowsift_services.modeling.encoding import Encoder
        from rowsift_services.modeling.gradients import gradients_of

        spec = self.spec
        checkpoint = Checkpoint(self.input(spec.model, "model"), "language", self.batch_budget)
        encoder, model = Encoder(checkpoint.vocabulary, spec.encoding), checkpoint.model(spec.precision)
        asked = Rows(Dataset(self.input(spec.question, "dataset").path(tables.ROWS)).entries(), encoder)
        if len(asked.skipped) != 1 or not asked.encoded:
            raise InputError(f"The answer cannot be traced: {asked.skipped[0] or 'there are several'}. Give another.")
        gradients = gradients_of(model, spec.parameters or "all")
        direction = gradients.sums(asked.encoded, [[1.0]], unit=True)
        if not all(one.isfinite().all() for one in direction.values()):
            raise InputError("The answer's gradient is not finite. Try --precision float32, and check the model.")
        estimates = self._estimates(gradients, asked.encoded, model.device)
        wanted = max(spec.top, spec.shortlist) if spec.index else spec.top
        candidates = np.sort(np.argsort(-estimates, kind="stable")[: min(wanted, np.isfinite(estimates).sum())])
        entries = self._pool.entries(candidates.tolist())
        rows, done = Rows(entries, encoder), 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            self.report(done / (len(candidates) + 4 * spec.top))

        exact = gradients.dots(rows.encoded, direction, unit=True, advance=advance)[:, 0]
        found = []
        for number in np.argsort(-exact, kind="stable")[: min(spec.top, np.isfinite(exact).sum())]:
            row, entry = rows.encoded[number], entries[rows.slots[number]]
            shares = gradients.by_target(row, {name: torch.squeeze(one, 0) for name, one in direction.items()})
            tokens = _tokens(checkpoint.vocabulary.tokenizer, row, shares)
            found.append({"row": entry.position, "score": float(exact[number]), "place": entry.place, "tokens": tokens})
            advance(4)
        return json.dumps({"found": found, "rescored": len(exact)}).encode()

    def finish(self) -> str:
        spec, record = self.spec, json.loads(next(self.records(0)))
        inputs = {spec.model: "model", spec.question: "dataset", spec.index: "index", spec.scores: "scores"}
        for artifact, kind in inputs.items():
            if artifact:
                self.input(artifact, kind)
        pq.write_table(pa.Table.from_pylist(record["found"], _SCHEMA), self.scratch / _FILE)
        summary = {"rows": len(record["found"]), "pool_rows": len(self._pool)}
        return self.publish("trace", summary | {"shortlist": record["rescored"] if spec.index else None})

    @cached_property
    def _pool(self) -> Dataset:
        return Dataset(self.input(self.spec.pool, "dataset").path(tables.ROWS))

    def _estimates(self, gradients: "Gradients", asked: "list[Encoded]", device: Any) -> NDArray[np.float64]:
        from rowsift_services.modeling.sketches import Sketcher

        if self.spec.index:
            index = self.input(self.spec.index, "index")
            return indexing.search(index, Sketcher(index.spec["dimensions"], device).sketch(gradients, asked)[0].cpu())
        table = pq.read_table(self.input(self.spec.scores or "", "scores").path(tables.SCORES), columns=["score"])
        return table["score"].to_numpy()


def _tokens(tokenizer: Any, row: "Encoded", shares: NDArray[np.float64]) -> list[dict[str, Any]]:
    """Tokens that are parts of one character are shown as one."""
    from tokenizers.decoders import DecodeStream

    stream, left, pieces = DecodeStream(skip_special_tokens=False), iter(shares.tolist()), []
    score = None
    for token, is_target in zip(row.ids.tolist(), row.targets, strict=True):
        score = (score or 0) + next(left) if is_target else score
        if text := stream.step(tokenizer.backend_tokenizer, token):
            pieces.append({"text": text, "score": score})
            score = None
    return pieces if score is None else [*pieces, {"text": "\ufffd", "score": score}]
