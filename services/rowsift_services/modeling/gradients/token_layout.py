"""Which row each token of a batch belongs to, and how values at the tokens are gathered by row.

Everything here is decided from counts on the host, so a GPU is never asked a question. Indices go to the device once,
and then serve every layer of the batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rowsift_services.modeling.devices import to_device
from rowsift_services.modeling.gradients import products

# On a GPU, a block takes shorter and shorter rows until padding makes it this many times as large as its rows.
_MAX_PADDED_SIZE = 1.25

# Some rows of a layout, by their numbers in it.
Rows = tuple[int, ...]


@dataclass(frozen=True)
class TokenLayout:
    """Which row each token of a factor belongs to. The rows' tokens stand one row after another."""

    # Each row's number of tokens, padding included. Padding has an output gradient of 0, and so adds nothing to G.
    counts: Sequence[int]
    device: torch.device
    # For the lines of a padded batch, which are all equally long: how many tokens of each are not padding.
    line_lengths: Sequence[int] | None = None
    _gather_indices: dict[Rows, tuple[Tensor, Tensor]] = field(default_factory=dict, compare=False, repr=False)
    _selections: dict[range, "TokenLayout"] = field(default_factory=dict, compare=False, repr=False)

    @cached_property
    def row_of_token(self) -> Tensor:
        """[tokens]: the row that each token belongs to."""
        return to_device(np.repeat(np.arange(len(self.counts)), self.counts), self.device)

    @cached_property
    def real_tokens(self) -> Tensor | slice:
        """The tokens that are not padding."""
        if self.line_lengths is None:
            return slice(None)
        columns = np.arange(sum(self.counts) // len(self.line_lengths))
        return to_device(np.flatnonzero(columns < np.array(self.line_lengths)[:, None]), self.device)

    @cached_property
    def blocks(self) -> list[Rows]:
        """The rows, in groups that each go through one batched matrix product.

        On a CPU a block is a run of equally long rows, which needs no copy. A GPU would spend its time launching so
        many products, so there rows of similar length are padded into one block.
        """
        rows = range(len(self.counts))
        if not products.is_launch_bound(self.device):
            return [tuple(run) for _, run in groupby(rows, self.counts.__getitem__)]
        blocks: list[list[int]] = []
        width = tokens = 0
        for row in sorted(rows, key=lambda row: -self.counts[row]):
            count = self.counts[row]
            if not blocks or (len(blocks[-1]) + 1) * width > _MAX_PADDED_SIZE * (tokens + count):
                blocks.append([])
                width = count
                tokens = 0
            blocks[-1].append(row)
            tokens += count
        return [tuple(sorted(block)) for block in blocks]

    def gather(self, values: Tensor, rows: Rows) -> Tensor:
        """Return [rows, tokens, ...]: the values [tokens, ...] of some ascending rows, padded with zeros."""
        first, last = rows[0], rows[-1]
        if last - first + 1 == len(rows) and len(set(self.counts[first : last + 1])) == 1:
            tokens = values[self._starts[first] : self._starts[last + 1]]
            return tokens.unflatten(0, (len(rows), self.counts[first]))
        if rows not in self._gather_indices:
            self._gather_indices[rows] = self._padded_indices(rows)
        indices, is_padding = self._gather_indices[rows]
        gathered = values.index_select(0, indices).unflatten(0, is_padding.shape)
        return gathered.masked_fill_(is_padding.view(*is_padding.shape, *[1] * (values.ndim - 1)), 0)

    def join(self, by_block: Sequence[Tensor]) -> Tensor:
        """Return [rows, ...] in the rows' own order, from consecutive parts that follow the order of `blocks`."""
        joined = by_block[0] if len(by_block) == 1 else torch.cat(list(by_block))
        return joined if self._place_of_row is None else joined.index_select(0, self._place_of_row)

    def map_blocks(self, function: Callable[..., Tensor], *values: Tensor) -> Tensor:
        """Return [rows, ...]: a function of each block of some values, which must give a result for each row."""
        return self.join([function(*(self.gather(part, rows) for part in values)) for rows in self.blocks])

    def sum_by_row(self, values: Tensor) -> Tensor:
        """Return [rows, ...]: the sum of values [tokens, ...] over each row's tokens, in at least float32."""
        dtype = torch.promote_types(values.dtype, torch.float32)
        return self.map_blocks(lambda block: block.sum(1, dtype=dtype), values)

    def select(self, rows: slice) -> tuple["TokenLayout", slice]:
        """Return the layout of some consecutive rows, and their tokens."""
        chosen = range(len(self.counts))[rows]
        tokens = slice(self._starts[chosen.start], self._starts[chosen.stop])
        if len(chosen) == len(self.counts):
            return self, tokens
        if chosen not in self._selections:
            self._selections[chosen] = TokenLayout(self.counts[rows], self.device)
        return self._selections[chosen], tokens

    def tokens_of(self, rows: Rows) -> Tensor | slice:
        """Return the tokens of some ascending rows."""
        if rows[-1] - rows[0] + 1 == len(rows):
            return slice(self._starts[rows[0]], self._starts[rows[-1] + 1])
        tokens = [np.arange(self._starts[row], self._starts[row + 1]) for row in rows]
        return to_device(np.concatenate(tokens), self.device)

    @cached_property
    def _starts(self) -> NDArray[np.int64]:
        """Each row's first token, and then the number of tokens."""
        return np.cumsum([0, *self.counts])

    @cached_property
    def _place_of_row(self) -> Tensor | None:
        """Where each row stands once the blocks are laid end to end, or None if that is its own place."""
        order = [row for rows in self.blocks for row in rows]
        return None if order == sorted(order) else to_device(np.argsort(order), self.device)

    def _padded_indices(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """Return the token at each place of a padded block, [rows * width], and which are padding, [rows, width]."""
        counts = np.array(self.counts)[list(rows), None]
        columns = np.arange(counts.max())
        is_padding = columns >= counts
        indices = np.where(is_padding, 0, self._starts[list(rows), None] + columns)
        return to_device(indices.ravel(), self.device), to_device(is_padding, self.device)
