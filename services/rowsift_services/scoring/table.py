"""From the outcomes of a method's last pass to the table of scores."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from rowsift_services.data import tables
from rowsift_services.scoring.columns import Columns
from rowsift_services.scoring.shards import SCORES, Outcome

_GROUP_BYTES = 4 * 10**6


def combined(outcomes: Sequence[Outcome], weights: Sequence[float]) -> Outcome:
    """One shard's blocks side by side, summed over the checkpoints. Each checkpoint's blocks come together."""
    count = len(outcomes) // len(weights)
    parts = [weight * one.arrays[SCORES] for weight, one in zip(np.repeat(weights, count), outcomes, strict=True)]
    scores = np.hstack([sum(parts[block::count]) for block in range(count)])
    skipped = [next(filter(None, reasons), None) for reasons in zip(*(one.skipped for one in outcomes), strict=True)]
    scores[[bool(reason) for reason in skipped]] = np.nan
    return Outcome({SCORES: scores}, skipped, outcomes[0].omitted, outcomes[0].tokens)


def write(
    path: Path, pool: tables.Dataset, outcomes: Iterable[Outcome], columns: Columns, live: Sequence[int]
) -> tuple[Counter[str], int]:
    """Returns how many rows lost each part, and how many tokens were read."""
    schema = tables.COLUMNS_SCHEMA if columns.are_kept else tables.SCORES_SCHEMA
    hashes, start, omitted, tokens = pool.values("row_hash"), 0, Counter[str](), 0
    waiting: list[pa.Table] = []
    with pq.ParquetWriter(path, schema) as writer:
        for outcome in outcomes:
            found, count = outcome.arrays[SCORES], len(outcome.skipped)
            cells = [range(start, start + count), pa.array(columns.reduce(found), from_pandas=True)]
            cells += [outcome.skipped, list(islice(hashes, count))]
            if columns.are_kept:
                cells.append(_as_lists(found, live, len(columns.members)))
            waiting.append(pa.table(cells, schema=schema))
            start, tokens = start + count, tokens + outcome.tokens
            omitted.update(outcome.omitted)
            if start == len(pool) or sum(one.nbytes for one in waiting) > _GROUP_BYTES:
                writer.write_table(pa.concat_tables(waiting))
                waiting.clear()
    return omitted, tokens


def _as_lists(found: NDArray[np.float64], live: Sequence[int], width: int) -> pa.Array:
    """With a null for each column that has no usable reference, and for each row that has no score."""
    scored = ~np.isnan(found[:, 0])
    whole = np.full((scored.sum(), width), np.nan)
    whole[:, live] = found[scored]
    offsets = pa.array(np.cumsum([0, *scored]) * width, pa.int32())
    return pa.ListArray.from_arrays(offsets, pa.array(whole.ravel(), from_pandas=True), mask=pa.array(~scored))
