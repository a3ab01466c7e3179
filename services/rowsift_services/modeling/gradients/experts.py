"""Per-row gradients of experts' weights, which transformers stores as one stack of matrices, [experts, m, n].

A router sends each token to a few experts. Call each pair of a token and one of its experts a *visit*. An expert is a
linear layer over its visits, so the formulas in `factors.py` hold with two changes: a visit meets only its own
expert's part of a direction, and only two visits of one row to one expert make a pair in the squared norm.

How many visits an expert has is known only on the device. So nothing here has a shape that depends on it.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from rowsift_services.modeling.gradients import products
from rowsift_services.modeling.gradients.token_layout import Rows, TokenLayout
from rowsift_services.modeling.precision import upcast

# How many visits are paired with their neighbours in one matrix product.
_GPU_TILE = 256
_CPU_TILE = 32
# How many pairs of visits, or entries of their outer products, exist at once.
_ENTRIES_AT_ONCE = 1 << 25
# For a matrix with up to this many entries, the quickest way to form gradients is to add up outer products.
_SMALL_MATRIX = 1024


@dataclass(frozen=True)
class Routing:
    """The visits of one batch to one layer's experts, sorted by expert."""

    expert_count: int
    # [visits]: each visit's expert, and its place in the tokens' order, in which a token's visits stand together.
    experts: Tensor
    places: Tensor
    # The rows of the visits when they are in the tokens' order.
    layout: TokenLayout
    visits_per_token: int

    @classmethod
    def from_choices(
        cls, choices: Tensor, expert_count: int, layout: TokenLayout, *, stable: bool = False
    ) -> "Routing":
        """Return the routing for each token's experts, [tokens, experts per token].

        The sort must be the one that the model makes, and that of transformers does not ask to be `stable`.
        """
        experts, places = torch.sort(choices.reshape(-1), stable=stable)
        return cls(expert_count, experts, places, layout, choices.shape[-1])

    @cached_property
    def rows(self) -> Tensor:
        """[visits]: each visit's row."""
        return self.layout.row_of_token[self.places]

    @cached_property
    def expert_ends(self) -> Tensor:
        """[experts]: where each expert's visits end."""
        return _ends(self.experts, self.expert_count)

    @cached_property
    def groups(self) -> tuple[Tensor, Tensor]:
        """The visits in groups, one for each row and expert: ascending group numbers, and the visits in that order."""
        numbers, visits = torch.sort(self.rows * self.expert_count + self.experts, stable=True)
        return numbers, visits

    @cached_property
    def group_ends(self) -> Tensor:
        """[rows, experts]: where each of `groups` ends."""
        numbers, _ = self.groups
        return _ends(numbers, len(self.layout.counts) * self.expert_count).view(-1, self.expert_count)

    @cached_property
    def largest_group(self) -> int:
        """A bound on the visits in a group. A GPU is not asked: a token visits an expert once at most."""
        if products.is_launch_bound(self.layout.device):
            return max(self.layout.counts) // self.visits_per_token
        numbers, _ = self.groups
        return int(numbers.bincount().max())

    def in_token_order(self, values: Tensor) -> Tensor:
        """Return values at the visits, [visits, ...], in the order that `layout` describes."""
        return torch.empty_like(values).index_copy_(0, self.places, values)


@dataclass(frozen=True)
class Routed:
    """The gradients of a stack of experts: G[e] = sum_v left_v right_v^T, over a row's visits v to expert e."""

    # [visits, m] and [visits, n].
    left: Tensor
    right: Tensor
    routing: Routing

    def dot(self, direction: Tensor) -> Tensor:
        """Return [rows]: each gradient's dot product with one direction, [experts, m, n]."""
        ends = self.routing.expert_ends
        if self.left.shape[1] < self.right.shape[1]:
            by_visit = products.vecdot(products.multiply_groups(self.right, direction.mT, ends), self.left)
        else:
            by_visit = products.vecdot(products.multiply_groups(self.left, direction, ends), self.right)
        return self.routing.layout.sum_by_row(self.routing.in_token_order(by_visit))

    def squared_norms(self) -> Tensor:
        """Return [rows], from the pairs of visits in each group.

        With the visits sorted by group, those pairs lie in a band about the diagonal. It is covered by tiles of
        visits, each of which is paired with a window of itself and the visits after it.
        """
        numbers, visits = self.routing.groups
        tile = _GPU_TILE if products.is_launch_bound(visits.device) else _CPU_TILE
        window = tile * (1 + _ceiling(self.routing.largest_group - 1, tile))
        tile_count = _ceiling(len(visits), tile)
        padding = (0, (tile_count - 1) * tile + window - len(visits))
        padded_numbers = nn.functional.pad(numbers, padding, value=-1)
        padded_visits = nn.functional.pad(visits, padding)

        widest = max(window, self.left.shape[1], self.right.shape[1])
        step = tile * max(1, _ENTRIES_AT_ONCE // (tile * widest))
        by_visit = []
        for start in range(0, len(visits), step):
            reach = slice(start, start + step - tile + window)
            by_visit.append(self._sum_pairs(padded_numbers[reach], padded_visits[reach], tile, window))
        return self.routing.layout.sum_by_row(torch.cat(by_visit)[: len(visits)])

    def add_to(self, total: Tensor, row_weights: Tensor, rows: Rows | None = None) -> None:
        """Add the weighted gradients to `total`. It takes as long for a few `rows` as for all."""
        visit_weights = row_weights.to(total.dtype)[self.routing.rows, None]
        products.add_group_products(total, self.left, self.right * visit_weights, self.routing.expert_ends)

    def form(self, rows: slice, shape: torch.Size) -> Tensor:
        """Return [rows, experts, m, n]: the gradients of some consecutive rows."""
        chosen = range(len(self.routing.layout.counts))[rows]
        _, places = self.routing.layout.select(rows)
        visit_count = places.stop - places.start
        entries = self.left.shape[1] * self.right.shape[1]
        if entries <= _SMALL_MATRIX and visit_count * entries <= 4 * _ENTRIES_AT_ONCE:
            left, right, ends = self._groups_of(rows)
            outer_products = (upcast(left)[:, :, None] * upcast(right)[:, None]).flatten(1)
            offsets = nn.functional.pad(ends, (1, 0))
            return torch.segment_reduce(outer_products, "sum", offsets=offsets, unsafe=True).view(-1, *shape)
        formed = upcast(self.left[:0]).new_zeros(len(chosen), *shape)
        for row, gradient in zip(chosen, formed, strict=True):
            products.add_group_products(gradient, *self._groups_of(slice(row, row + 1)))
        return formed

    def project(self, left: Tensor, right: Tensor) -> "Routed":
        """Return left^T G[e] right for each expert."""
        return replace(self, left=products.project(self.left, left), right=products.project(self.right, right))

    def _groups_of(self, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Return both factors of some consecutive rows, sorted by group, and where each group ends among them."""
        _, places = self.routing.layout.select(rows)
        _, visits = self.routing.groups
        ends = self.routing.group_ends[rows].flatten() - int(places.start)
        return self.left[visits[places]], self.right[visits[places]], ends

    def _sum_pairs(self, numbers: Tensor, visits: Tensor, tile: int, window: int) -> Tensor:
        """Return each visit's part of its row's squared norm, for the tiles whose windows lie within some visits."""
        number_windows = numbers.unfold(0, window, tile)
        is_other_group = number_windows[:, :tile, None] != number_windows[:, None]
        # Each is [tiles, width, window].
        left = self.left[visits].unfold(0, window, tile)
        right = self.right[visits].unfold(0, window, tile)
        pairs = upcast(left[..., :tile].mT @ left).mul_(right[..., :tile].mT @ right).masked_fill_(is_other_group, 0)
        # A pair that crosses the tile's end is met only from its first visit, so it counts twice.
        return (pairs[..., :tile].sum(-1) + 2 * pairs[..., tile:].sum(-1)).flatten()


def _ends(ascending: Tensor, count: int) -> Tensor:
    """Return, for each number below `count`, where its run ends in some ascending numbers."""
    numbers = torch.arange(count, device=ascending.device)
    return torch.searchsorted(ascending, numbers, right=True, out_int32=True)


def _ceiling(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
