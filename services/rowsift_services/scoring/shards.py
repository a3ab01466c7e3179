"""Runs one pass of a method on some rows. It knows nothing of jobs or the store."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rowsift.errors import InputError
from rowsift_services.data.tables import Entry
from rowsift_services.plugins import Arrays, Method, Pass

if TYPE_CHECKING:
    from rowsift_services.modeling.encoding import Encoded, Encoder
    from rowsift_services.modeling.gradients import Gradients
    from rowsift_services.modeling.model import LanguageModel

SCORES = "scores"


@dataclass
class Outcome:
    """What a pass made of a shard. `skipped` has a place for every row of the shard, and so do the scores."""

    arrays: Arrays
    skipped: list[str | None]
    cut: int = 0
    tokens: int = 0


@dataclass
class Sweep:
    """What all the shards of one scoring run share. Without an encoder there is no model."""

    method: Method
    references: Sequence[Entry]
    encoder: "Encoder | None" = None
    # The model is asked for at each use, because another job may have taken its memory in between.
    model: "Callable[[], LanguageModel] | None" = None
    parameters: str = "all"
    notice: Callable[[str], None] = lambda _: None
    results: dict[str, Arrays] = field(default_factory=dict)

    @cached_property
    def passes(self) -> list[Pass]:
        passes = list(self.method.passes())
        if not passes or passes[-1].over != "pool" or len({one.name for one in passes}) < len(passes):
            raise InputError("The method's passes need names that differ, and the last must be over the pool. Mend it.")
        return passes

    def run(self, stage: int, entries: Sequence[Entry], progress: Callable[[float], None] = lambda _: None) -> Outcome:
        shard, step = _Shard(self, entries, progress), self.passes[stage]
        last = stage == len(self.passes) - 1
        returned = step.run(shard) if shard.slots else None
        outcome = Outcome(
            {}, shard.skipped, sum(row.cut for row in shard.encoded), sum(len(row.ids) for row in shard.encoded)
        )
        if last:
            outcome.arrays = {SCORES: shard.spread([] if returned is None else returned)}
        elif shard.slots:
            outcome.arrays = _checked(returned, step, entries)
        return outcome

    def gather(self, stage: int, outcomes: Iterable[Outcome]) -> None:
        """Reduces a finished pass, for later ones to read."""
        step, reasons = self.passes[stage], []

        def usable() -> Iterable[Arrays]:
            for outcome in outcomes:
                reasons.append(outcome.skipped[0])
                if outcome.arrays:
                    yield outcome.arrays

        parts = iter(usable())
        if (first := next(parts, None)) is None:
            raise InputError(f"No row of the {step.over} can be used. For the first, {reasons[0]}.")
        self.results[step.name] = reduce(step.reduce, parts, first)

    def score(self, pool: Sequence[Entry]) -> NDArray[np.float64]:
        """Every pass at once, in memory. A row with no score has NaN."""
        for stage, step in enumerate(self.passes[:-1]):
            self.gather(stage, [self.run(stage, pool if step.over == "pool" else self.references)])
        return self.run(len(self.passes) - 1, pool).arrays[SCORES]


def _checked(returned: Any, step: Pass, entries: Sequence[Entry]) -> Arrays:
    if not isinstance(returned, Mapping) or not returned:
        raise InputError(f"The method's pass {step.name!r} is not its last, so it must return named arrays. Mend it.")
    arrays = {name: np.asarray(value, order="C") for name, value in returned.items()}
    # One bad reference would spoil every score.
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise InputError(
            f"The pass {step.name!r} gave a value that is not finite, between {entries[0].place} and "
            f"{entries[-1].place}. Try --precision float32, and check that the model's weights are finite."
        )
    return arrays


class _Shard:
    """The `plugins.Shard` that a method is given."""

    def __init__(self, sweep: Sweep, entries: Sequence[Entry], progress: Callable[[float], None]) -> None:
        self._sweep, self._progress, self._done = sweep, progress, 0
        self.results = sweep.results
        self.skipped = [entry.skipped for entry in entries]
        rows = {slot: entry.row for slot, entry in enumerate(entries) if entry.row}
        self.encoded: list[Encoded] = []
        if sweep.encoder:
            for slot, one in zip(rows, sweep.encoder.encode(list(rows.values())), strict=True):
                if isinstance(one, str):
                    self.skipped[slot] = one
                else:
                    self.encoded.append(one)
        self.slots = [slot for slot in rows if not self.skipped[slot]]
        self.positions = [entries[slot].position for slot in self.slots]
        self.texts = [rows[slot].text for slot in self.slots]

    def spread(self, returned: Any) -> NDArray[np.float64]:
        """The method's scores, each at its row's place."""
        if isinstance(returned, Mapping) or np.shape(returned) != (len(self.slots),):
            raise InputError(
                f"The method's last pass must return one score for each of {len(self.slots)} rows. Mend it."
            )
        scores = np.full(len(self.skipped), np.nan)
        scores[self.slots] = returned
        for slot, score in enumerate(scores):
            if not (self.skipped[slot] or np.isfinite(score)):
                self.skipped[slot] = "its score is not a finite number"
        return np.where([bool(reason) for reason in self.skipped], np.nan, scores)

    @property
    def reference_texts(self) -> list[str]:
        return [entry.row.text for entry in self._sweep.references if entry.row]

    @property
    def tokens(self) -> list[tuple[NDArray[np.int32], NDArray[np.bool_]]]:
        self._require_model()
        return [(row.ids, row.targets) for row in self.encoded]

    @property
    def model(self) -> Any:
        return self._model.network

    def losses(self) -> NDArray[np.float64]:
        totals = self._model.log_probabilities(self.encoded, self.advance)
        return np.array([-total / row.targets.sum() for (total, _), row in zip(totals, self.encoded, strict=True)])

    def hidden_states(self) -> NDArray[np.float64]:
        return self._model.hidden_states(self.encoded, self.advance)

    def gradient_sum(self, *, unit: bool = False) -> Arrays:
        total, _ = self._gradients.total(self.encoded, unit=unit, advance=self.advance)
        return {name: value.cpu().numpy() for name, value in total.items()}

    def gradient_dots(self, direction: Arrays, *, unit: bool = False) -> NDArray[np.float64]:
        return self._gradients.project(self.encoded, direction, unit=unit, advance=self.advance)

    def skip(self, index: int, reason: str) -> None:
        self.skipped[self.slots[index]] = reason or "the method gave it no score"

    def advance(self, rows: int) -> None:
        self._done += rows
        self._progress(min(1, self._done / len(self.slots)))

    def _require_model(self) -> "Callable[[], LanguageModel]":
        if self._sweep.model is None:
            raise InputError("The method uses the model, but its needs_model is False. Mend it.")
        return self._sweep.model

    @cached_property
    def _model(self) -> "LanguageModel":
        return self._require_model()()

    @cached_property
    def _gradients(self) -> "Gradients":
        from rowsift_services.modeling.gradients import gradients_of

        gradients = gradients_of(self._model, self._sweep.parameters)
        if slow := gradients.slow:
            self._sweep.notice(
                f"{len(slow)} parameters, such as {slow[0]}, are in layers that the fast path does not know. Their "
                "gradients are taken one row at a time, which is as exact but slower."
            )
        return gradients
