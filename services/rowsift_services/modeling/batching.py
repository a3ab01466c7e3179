"""Groups rows of similar length into batches under a token budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rowsift_services.modeling.encoding import Encoded

# A batch takes no row shorter than this share of its longest, once it is large enough to keep the processor busy.
_MIN_FILL = 0.85


def default_tokens(device: torch.device) -> int:
    return 1024 if device.type == "cpu" else 8192


@dataclass(frozen=True)
class Batch:
    """Rows padded on the right. Under causal attention no real token sees the padding, so there is no mask."""

    indices: list[int]
    ids: torch.Tensor
    # The positions to run the head on, counted through the flattened batch, row by row.
    positions: torch.Tensor
    # The token that follows each of those positions.
    labels: torch.Tensor
    # How many of them each row has.
    counts: list[int]


def group(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Indices by falling length, so that a batch too large for memory fails at the start."""
    current: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if current:
            width = lengths[current[0]]
            ragged = lengths[index] < _MIN_FILL * width and len(current) * width >= budget // 4
            if ragged or (len(current) + 1) * width > budget:
                yield current
                current = []
        current.append(index)
    if current:
        yield current


def for_targets(rows: Sequence[Encoded], budget: int, device: torch.device) -> Iterator[Batch]:
    """Batches that predict each row's targets. The last target and all that follows it are never read."""
    predictors = [np.flatnonzero(row.targets) - 1 for row in rows]
    return _batches(rows, predictors, budget, device, ahead=1)


def for_last_tokens(rows: Sequence[Encoded], budget: int, device: torch.device) -> Iterator[Batch]:
    return _batches(rows, [np.array([len(row.ids) - 1]) for row in rows], budget, device, ahead=0)


def _batches(
    rows: Sequence[Encoded], positions: list[np.ndarray], budget: int, device: torch.device, ahead: int
) -> Iterator[Batch]:
    lengths = [int(wanted[-1]) + 1 for wanted in positions]
    for indices in group(lengths, budget):
        width = lengths[indices[0]]
        ids = np.zeros((len(indices), width), dtype=np.int64)
        for slot, index in enumerate(indices):
            ids[slot, : lengths[index]] = rows[index].ids[: lengths[index]]
        flat = np.concatenate([positions[index] + slot * width for slot, index in enumerate(indices)])
        labels = np.concatenate([rows[index].ids[positions[index] + ahead] for index in indices])
        yield Batch(
            indices=indices,
            ids=torch.as_tensor(ids, device=device),
            positions=torch.as_tensor(flat, device=device),
            labels=torch.as_tensor(labels, dtype=torch.long, device=device),
            counts=[len(positions[index]) for index in indices],
        )
