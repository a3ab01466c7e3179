"""Runs a method's passes on rows, and checks what they return. It knows nothing of jobs or the store.

Every pass but the last returns named arrays for each shard, which are reduced into the pass's result. The last returns
scores.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rowsift.errors import InputError
from rowsift_services.data.tables import DatasetRow
from rowsift_services.plugins import Arrays, Pass
from rowsift_services.scoring import array_files
from rowsift_services.scoring.context import ScoringContext
from rowsift_services.scoring.plugin_shard import PluginShard
from rowsift_services.scoring.rows import UsableRows, sample_indices

# The name of the last pass's one array.
SCORES = "scores"
# A record's other fields are stored as one more array, since a record may be as large as the model, and joining two
# parts would copy it.
_METADATA = "#notes"


@dataclass
class ShardOutput:
    """What a pass made of one shard."""

    # Empty if the shard has no usable row, except that scores have a line for every row.
    arrays: Arrays
    # For every row of the shard, the reason why it was skipped, if it was.
    skipped: list[str | None]
    # How many rows lost each part, such as their end.
    omitted: Mapping[str, int] = field(default_factory=dict)
    tokens: int = 0

    def write_record(self, folder: Path) -> Path:
        """Write the record that the store keeps for the shard into a folder, and return its file."""
        metadata = json.dumps({"skipped": self.skipped, "omitted": self.omitted, "tokens": self.tokens}).encode()
        path = folder / "record"
        array_files.write({**self.arrays, _METADATA: np.frombuffer(metadata, np.uint8)}, path)
        return path

    @classmethod
    def from_record(cls, record: bytes | memoryview) -> "ShardOutput":
        """Read what `write_record` wrote. The arrays share the record's memory, which may be a mapped file."""
        arrays = dict(array_files.view(record))
        metadata = json.loads(arrays.pop(_METADATA).tobytes())
        return cls(arrays, **metadata)


def run_pass(
    context: ScoringContext, pass_index: int, rows: UsableRows, advance: Callable[[int], None] = lambda _: None
) -> ShardOutput:
    """Run one of the method's passes on one shard. `advance` is told whenever some more windows are done."""
    method_pass = context.passes[pass_index]
    if method_pass.sample:
        # Otherwise a few very long rows would make up most of the sample, and its size would have no bound.
        rows = rows.first_windows()
    shard = PluginShard(context, method_pass, rows, advance)

    arrays: Arrays = {}
    if pass_index == len(context.passes) - 1:
        column_count = len(context.weights)
        window_scores = method_pass.run(shard) if rows.windows else np.zeros((0, column_count))
        arrays = {SCORES: _row_scores(window_scores, rows, column_count)}
    elif rows.windows or method_pass.over == "results":
        arrays = _named_arrays(method_pass.run(shard), method_pass)
        # One bad reference would spoil every score.
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise InputError(
                f"The pass {method_pass.name!r} gave a value that is not finite"
                f"{_locate_bad_value(context, method_pass, rows)}. Try --precision float32, and check that the "
                "model's weights are finite."
            )
    token_count = sum(len(window.ids) for window in rows.encoded)
    return ShardOutput(arrays, rows.skipped, rows.omitted, token_count)


def reduce_pass(method_pass: Pass, outputs: Iterable[ShardOutput]) -> Arrays:
    """Combine the outputs of a finished pass, in shard order, into the result that later passes read."""
    result: Arrays | None = None
    first_reason = None
    for output in outputs:
        if output.arrays:
            result = output.arrays if result is None else method_pass.reduce(result, output.arrays)
        elif first_reason is None:
            first_reason = output.skipped[0]
    if result is None:
        source = f"{method_pass.over}'s sample" if method_pass.sample else method_pass.over
        raise InputError(
            f"No row of the {source} can be used. For the first, {first_reason}. Mend the rows, or give others."
        )
    return result


def score_in_memory(context: ScoringContext, pool: Sequence[DatasetRow]) -> NDArray[np.float64]:
    """Run all of the method's passes here, each as one shard. Return [rows, columns], with NaN for a skipped row."""
    results: dict[str, Arrays] = {}
    context.results = results
    *early_passes, _ = context.passes
    for pass_index, method_pass in enumerate(early_passes):
        entries = {"pool": pool, "references": context.references, "results": []}[method_pass.over]
        if method_pass.sample:
            entries = [entries[index] for index in sample_indices(len(entries), method_pass.sample)]
        output = run_pass(context, pass_index, context.read(entries))
        results[method_pass.name] = reduce_pass(method_pass, [output])
        context.device_cache.clear()
    scores = run_pass(context, len(early_passes), context.read(pool)).arrays[SCORES]
    context.device_cache.clear()
    return scores


def _row_scores(window_scores: object, rows: UsableRows, column_count: int) -> NDArray[np.float64]:
    """Check what the last pass returned, and turn it into [entries, columns]. A row that is skipped has NaN."""
    window_count = len(rows.windows)
    allowed_shapes: list[tuple[int, ...]] = [(window_count, column_count)]
    if column_count == 1:
        allowed_shapes.append((window_count,))
    if isinstance(window_scores, Mapping) or np.asarray(window_scores).shape not in allowed_shapes:
        expected = "one score" if column_count == 1 else f"{column_count} scores"
        raise InputError(f"The method's last pass must return {expected} for each of {window_count} rows. Mend it.")

    scores = rows.mean_by_row(np.asarray(window_scores, np.float64).reshape(window_count, column_count))
    is_finite = np.isfinite(scores).all(1)
    rows.skip_where(np.logical_not(is_finite), "its score is not a finite number")
    is_skipped = [bool(reason) for reason in rows.skipped]
    scores[is_skipped] = np.nan
    return scores


def _named_arrays(returned: object, method_pass: Pass) -> Arrays:
    """Check what an early pass returned, and turn it into arrays that can be stored."""
    if not isinstance(returned, Mapping) or not returned:
        raise InputError(
            f"The method's pass {method_pass.name!r} is not its last, so it must return named arrays. Mend it."
        )
    return {name: np.asarray(values, order="C") for name, values in returned.items()}


def _locate_bad_value(context: ScoringContext, method_pass: Pass, rows: UsableRows) -> str:
    """Return a clause on where a value that is not finite came from: a row whose loss is not, or else the shard."""
    if rows.encoded and context.method.model_kind != "classifier":
        losses = PluginShard(context, method_pass, rows, advance=lambda _: None).losses()
        bad_windows = np.flatnonzero(~np.isfinite(losses))
        if len(bad_windows):
            entry = rows.entries[rows.windows[bad_windows[0]].entry_index]
            return f", at {entry.place}, which you could remove"
    if rows.entries:
        return f", between {rows.entries[0].place} and {rows.entries[-1].place}"
    return ""
