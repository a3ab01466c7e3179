"""What a model is given in one forward pass, and how rows of similar length are padded into such batches.

A row is usually one sequence of tokens. It may be several, such as the two sides of a preference pair, and then they
stay together, in order, in one batch.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rowsift_services.modeling.devices import to_device
from rowsift_services.modeling.encoding.encoder import Encoded
from rowsift_services.modeling.packed_attention import PackedLayout

# A batch takes no row shorter than this share of its longest, once it is large enough to keep the processor busy.
_MIN_FILL = 0.85


def default_tokens(device: torch.device) -> int:
    """Return the tokens in a batch when nothing is known of the model or the free memory."""
    return 1024 if device.type == "cpu" else 8192


@dataclass(frozen=True)
class ModelInput:
    """One sequence for the model to read, and the positions at which its output is wanted."""

    ids: NDArray[np.int32]
    # [outputs], ascending.
    positions: NDArray[np.int64]
    # [outputs]: the token that the model should predict at each of those positions, or 0 at the sequence's end.
    labels: NDArray[np.int32]

    @classmethod
    def at(cls, ids: NDArray[np.int32], positions: NDArray[np.int64]) -> "ModelInput":
        """Return the input that gives outputs at some positions. Later tokens cannot affect those, and are dropped."""
        labels = np.append(ids, np.int32(0))[positions + 1]
        return cls(ids[: positions[-1] + 1], positions, labels)

    @classmethod
    def for_targets(cls, sequence: Encoded) -> "ModelInput":
        """Return the input that predicts a sequence's targets, each from the position before it."""
        return cls.at(sequence.ids, np.flatnonzero(sequence.targets) - 1)


# The sequences of one row.
RowInputs = Sequence[ModelInput]


@dataclass(frozen=True)
class Batch:
    """Sequences padded on the right, or packed into one line. Under causal attention no real token sees any padding."""

    # Each row's index in the list that was batched, and its sequences.
    row_indices: list[int]
    inputs: list[RowInputs]
    # [lines, width].
    ids: Tensor
    # [outputs]: the positions to run the head on, row after row, as indices into `ids.flatten()`.
    positions: Tensor
    # [outputs]: the token to predict at each of those positions.
    labels: Tensor
    # The same two on the host, where decisions can be made without waiting for a GPU.
    host_positions: NDArray[np.int64]
    host_labels: NDArray[np.int32]
    # None for a padded batch.
    packing: PackedLayout | None = None

    @classmethod
    def from_arrays(
        cls,
        rows: Mapping[int, RowInputs],
        ids: NDArray[np.int64],
        positions: Sequence[NDArray[np.int64]],
        device: torch.device,
        packing: PackedLayout | None = None,
    ) -> "Batch":
        """Put a batch on a device. `rows` is keyed by index, and `positions` has an array for each sequence."""
        host_positions = np.concatenate(positions)
        host_labels = np.concatenate([sequence.labels for row in rows.values() for sequence in row])
        return cls(
            row_indices=list(rows),
            inputs=list(rows.values()),
            ids=to_device(ids, device, torch.long),
            positions=to_device(host_positions, device, torch.long),
            labels=to_device(host_labels, device, torch.long),
            host_positions=host_positions,
            host_labels=host_labels,
            packing=packing,
        )

    @property
    def outputs_per_row(self) -> list[int]:
        """How many of `positions` each row has."""
        return [sum(len(sequence.positions) for sequence in row) for row in self.inputs]


def target_inputs(sequences: Sequence[Encoded]) -> RowInputs:
    """Return the inputs that predict the targets of a row's sequences."""
    return [ModelInput.for_targets(sequence) for sequence in sequences]


def group_by_length(
    lengths: Sequence[int], budget: int, line_counts: Sequence[int] | None = None, split_at: int | None = None
) -> Iterator[list[int]]:
    """Yield the indices of rows of similar length, so many that they fit in `budget` tokens once they are padded.

    A row takes one line, unless `line_counts` says otherwise. A row that is over the budget comes alone. The longest
    come first, so that a batch that is too large for memory fails at the start. Rows of more than `split_at` tokens
    are kept apart from the others.
    """
    group: list[int] = []
    lines = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        new_lines = line_counts[index] if line_counts else 1
        if group:
            width = lengths[group[0]]
            is_full = (lines + new_lines) * width > budget
            wastes_padding = lengths[index] < _MIN_FILL * width and lines * width >= budget // 4
            is_across_split = split_at is not None and lengths[index] <= split_at < width
            if is_full or wastes_padding or is_across_split:
                yield group
                group = []
                lines = 0
        group.append(index)
        lines += new_lines
    if group:
        yield group


def padded_batches(
    rows: Sequence[RowInputs],
    budget: int,
    device: torch.device,
    *,
    share_tokens: bool = False,
    split_at: int | None = None,
) -> Iterator[Batch]:
    """Yield padded batches of at most `budget` tokens, with a line for each sequence.

    With `share_tokens`, rows that read the same tokens, as the lettered choices of a question do, share their lines.
    Such rows have no gradients of their own, so that is for forward passes only.
    """
    by_tokens: dict[tuple[bytes, ...] | int, dict[int, RowInputs]] = {}
    for index, row in enumerate(rows):
        key = tuple(sequence.ids.tobytes() for sequence in row) if share_tokens else index
        by_tokens.setdefault(key, {})[index] = row
    sharing_sets = list(by_tokens.values())
    first_rows = [next(iter(sharing.values())) for sharing in sharing_sets]
    lengths = [max(len(sequence.ids) for sequence in row) for row in first_rows]
    line_counts = [len(row) for row in first_rows]

    for group in group_by_length(lengths, budget, line_counts, split_at):
        shape = (sum(line_counts[number] for number in group), lengths[group[0]])
        yield _pad([sharing_sets[number] for number in group], shape, device)


def single_batch(rows: Sequence[RowInputs], device: torch.device) -> Batch:
    """Return one padded batch of all the rows, in their given order."""
    lengths = [len(sequence.ids) for row in rows for sequence in row]
    return _pad([{index: row} for index, row in enumerate(rows)], (len(lengths), max(lengths)), device)


def _pad(sharing_sets: Sequence[Mapping[int, RowInputs]], shape: tuple[int, int], device: torch.device) -> Batch:
    """Build a batch of [lines, width]. The rows of each set, which is keyed by index, stand on the same lines."""
    ids = np.zeros(shape, dtype=np.int64)
    width = shape[1]
    rows: dict[int, RowInputs] = {}
    positions = []
    first_line = 0
    for sharing in sharing_sets:
        for row in sharing.values():
            for line, sequence in enumerate(row, start=first_line):
                ids[line, : len(sequence.ids)] = sequence.ids
                positions.append(line * width + sequence.positions)
        rows.update(sharing)
        first_line += len(next(iter(sharing.values())))
    return Batch.from_arrays(rows, ids, positions, device)
