"""Builds batches with no padding, in which sequences that start alike may share those tokens.

The sequences stand one after another in a single line. With sharing, "A B C" and "A B D" become the line "A B C D":
the first sequence is the line's tokens 0, 1, 2 and the second is 0, 1, 3. So the few-shot examples and the question
that several choices have in common are read once. `packed_attention.py` runs a model on such a line.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from rowsift_services.modeling.batching import Batch, ModelInput, RowInputs, group_by_length
from rowsift_services.modeling.devices import to_device
from rowsift_services.modeling.packed_attention import AttentionGroup, PackedLayout

# A shared prefix is gathered once for each sequence, so one attention call takes at most this many budgets of keys.
_KEY_BUDGETS = 4
# A sequence that shares tokens needs the slower, masked attention. Sharing less than this part of it would not pay.
_MIN_SHARED_PART = 0.125


def packed_batches(
    rows: Sequence[RowInputs], budget: int, device: torch.device, *, share_tokens: bool = False
) -> Iterator[Batch]:
    """Yield packed batches of about `budget` tokens.

    Rows that share tokens have no gradients of their own, so `share_tokens` is for forward passes only.
    """
    if share_tokens:
        # In the order of their tokens, no earlier row starts more like a row than the one just before it. Big-endian
        # bytes sort as the ids themselves do.
        order = sorted(range(len(rows)), key=lambda index: rows[index][0].ids.astype(">u4").tobytes())
    else:
        order = sorted(range(len(rows)), key=lambda index: -_token_count(rows[index]))

    line = _Line()
    for index in order:
        row = rows[index]
        shared = line.shareable_prefix(row[0].ids) if share_tokens else 0
        new_tokens = _token_count(row) - shared
        # A new batch would have to read the shared tokens again, so this one may run over by as many.
        if line.rows and line.length + new_tokens > budget + shared:
            yield line.to_batch(budget, device)
            line = _Line()
            shared = 0
        line.add_row(index, row, shared)
    if line.rows:
        yield line.to_batch(budget, device)


@dataclass(frozen=True)
class _PlacedSequence:
    """A sequence, and where its tokens stand in the line."""

    sequence: ModelInput
    # The index in the line of each of its tokens.
    indices: NDArray[np.int64]
    # The end of `indices`: the tokens that it added to the line, after any that it shares.
    added_indices: NDArray[np.int64]


class _Line:
    """A packed batch while it is being filled."""

    def __init__(self) -> None:
        self.rows: dict[int, RowInputs] = {}
        self.length = 0
        self._tokens_per_row: list[int] = []
        self._placed: list[_PlacedSequence] = []

    def shareable_prefix(self, ids: NDArray[np.int32]) -> int:
        """Return how many first tokens a sequence should share with the last one in the line."""
        if not self._placed:
            return 0
        previous_ids = self._placed[-1].sequence.ids
        length = min(len(ids), len(previous_ids))
        differs = np.append(ids[:length] != previous_ids[:length], True)
        common = int(differs.argmax())
        return common if common >= _MIN_SHARED_PART * len(ids) else 0

    def add_row(self, index: int, row: RowInputs, shared: int) -> None:
        """Append a row, whose first `shared` tokens are those of the last sequence in the line."""
        length_before = self.length
        self._add_sequence(row[0], shared)
        for sequence in row[1:]:
            self._add_sequence(sequence, 0)
        self.rows[index] = row
        self._tokens_per_row.append(self.length - length_before)

    def to_batch(self, budget: int, device: torch.device) -> Batch:
        """Return the finished batch, with the indices that packed attention needs."""
        ids = np.zeros(self.length, dtype=np.int64)
        position_ids = np.zeros(self.length, dtype=np.int64)
        for placed in self._placed:
            ids[placed.indices] = placed.sequence.ids
            position_ids[placed.indices] = np.arange(len(placed.indices))

        groups = []
        result_indices = np.zeros(self.length, dtype=np.int64)
        results_so_far = 0
        for members in _group_for_attention(self._placed, budget):
            group = _attention_group(members, position_ids, device)
            groups.append(group)
            for placed in members:
                result_indices[placed.added_indices] = results_so_far + np.arange(len(placed.added_indices))
                # Padding has results too, which nothing reads.
                results_so_far += group.query_indices.shape[1]

        layout = PackedLayout(
            tokens_per_row=self._tokens_per_row,
            position_ids=to_device(position_ids[None], device),
            groups=groups,
            result_indices=to_device(result_indices, device),
        )
        output_positions = [placed.indices[placed.sequence.positions] for placed in self._placed]
        return Batch.from_arrays(self.rows, ids[None], output_positions, device, layout)

    def _add_sequence(self, sequence: ModelInput, shared: int) -> None:
        added_indices = np.arange(self.length, self.length + len(sequence.ids) - shared)
        indices = np.concatenate([self._placed[-1].indices[:shared], added_indices]) if shared else added_indices
        self._placed.append(_PlacedSequence(sequence, indices, added_indices))
        self.length += len(added_indices)


def _token_count(row: RowInputs) -> int:
    return sum(len(sequence.ids) for sequence in row)


def _group_for_attention(sequences: list[_PlacedSequence], budget: int) -> Iterator[list[_PlacedSequence]]:
    """Yield the sequences that attend in one call. One that shares all of its tokens needs none."""
    with_queries = [placed for placed in sequences if len(placed.added_indices)]
    query_counts = [len(placed.added_indices) for placed in with_queries]
    for numbers in group_by_length(query_counts, budget):
        similar = [with_queries[number] for number in numbers]
        most_keys = max(len(placed.indices) for placed in similar)
        per_call = max(1, _KEY_BUDGETS * budget // most_keys)
        for start in range(0, len(similar), per_call):
            yield similar[start : start + per_call]


def _attention_group(
    members: list[_PlacedSequence], position_ids: NDArray[np.int64], device: torch.device
) -> AttentionGroup:
    query_indices = _stack_padded([placed.added_indices for placed in members])
    key_indices = _stack_padded([placed.indices for placed in members])
    mask = None
    if not np.array_equal(query_indices, key_indices):
        # A sequence's nth key is its nth token, so a query sees the keys up to its own position.
        query_positions = to_device(position_ids[query_indices], device)
        key_positions = torch.arange(key_indices.shape[1], device=device)
        mask = key_positions <= query_positions[:, None, :, None]
    return AttentionGroup(to_device(query_indices, device), to_device(key_indices, device), mask)


def _stack_padded(arrays: list[NDArray[np.int64]]) -> NDArray[np.int64]:
    """Stack arrays of different lengths, padding each by repeating its last value."""
    columns = np.arange(max(map(len, arrays)))
    return np.stack([array.take(columns, mode="clip") for array in arrays])
