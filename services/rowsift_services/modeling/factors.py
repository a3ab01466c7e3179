"""Per-row gradients of one parameter, kept as the factors that they are products of.

A linear layer with inputs a_t and output gradients d_t has the gradient G = sum_t d_t a_t^T for a row. So
<G, R> = sum_t d_t . (R a_t) and |G|^2 = sum_ts (d_t . d_s)(a_t . a_s), and G itself is never needed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, combinations

import torch
from torch import Tensor

from rowsift_services.modeling import matmul
from rowsift_services.modeling.model import widened

# Writing and reading back one entry of a gradient takes about as long as this many multiply-adds.
_MEMORY_COST = 64


@dataclass(frozen=True)
class Rows:
    """Which row each token belongs to: the rows' tokens stand one after another."""

    counts: Sequence[int]
    device: torch.device

    @cached_property
    def even(self) -> bool:
        return len(set(self.counts)) == 1

    @cached_property
    def owners(self) -> Tensor:
        return torch.repeat_interleave(torch.tensor(self.counts, device=self.device))

    @cached_property
    def spans(self) -> list[slice]:
        return [slice(end - count, end) for end, count in zip(accumulate(self.counts), self.counts, strict=True)]

    def blocks(self, values: Tensor) -> list[Tensor]:
        """Views of [rows, tokens, ...] that together hold every row, in order."""
        return (
            [values.unflatten(0, (len(self.counts), -1))] if self.even else [values[None, span] for span in self.spans]
        )

    def sum(self, values: Tensor) -> Tensor:
        return torch.cat([widened(block).sum(1) for block in self.blocks(values)])


@dataclass(frozen=True)
class Outer:
    """G = sum_t left_t right_t^T, with left [tokens, m] and right [tokens, n]."""

    left: Tensor
    right: Tensor
    rows: Rows

    def dot(self, direction: Tensor) -> Tensor:
        direction = direction.to(self.left.dtype)
        # Either order does the same arithmetic; this one writes the smaller result.
        if self.left.shape[1] < self.right.shape[1]:
            return self.rows.sum(_inner(matmul.linear(self.right, direction), self.left))
        return self.rows.sum(_inner(matmul.linear(self.left, direction.T), self.right))

    def squared_norms(self) -> Tensor:
        pairs = zip(self.rows.blocks(self.left), self.rows.blocks(self.right), strict=True)
        return torch.cat([_inner((left @ left.mT).flatten(1), (right @ right.mT).flatten(1)) for left, right in pairs])

    def cheaper_formed(self) -> bool:
        """Whether forming each G costs less than the tokens' pairwise products: with long rows, or thin layers."""
        m, n = self.left.shape[1], self.right.shape[1]
        return sum(count**2 for count in self.rows.counts) * (m + n) > _MEMORY_COST * m * n * len(self.rows.counts)

    def dots_and_squares_by_forming(self, direction: Tensor) -> tuple[Tensor, Tensor]:
        dots, squares = [], []
        # A few rows at a time, so that the gradients take no more memory than the factors do.
        step = max(1, (self.left.numel() + self.right.numel()) // direction.numel())
        for lefts, rights in zip(self.rows.blocks(self.left), self.rows.blocks(self.right), strict=True):
            for left, right in zip(lefts.split(step), rights.split(step), strict=True):
                formed = left.mT @ right if len(left) > 1 else matmul.linear(left[0].T, right[0].T)[None]
                dots.append(_inner(formed, direction).double().sum(1))
                squares.append(_inner(formed, formed).double().sum(1))
        return torch.cat(dots), torch.cat(squares)

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        total.addmm_(self.left.T.to(total.dtype), self.right * weights.to(total.dtype)[self.rows.owners, None])


@dataclass(frozen=True)
class Lookup:
    """An embedding table: an `Outer` whose left factor is the one-hot form of ids [tokens]."""

    ids: Tensor
    right: Tensor
    rows: Rows

    def dot(self, direction: Tensor) -> Tensor:
        return self.rows.sum(_inner(direction[self.ids], self.right))

    def squared_norms(self) -> Tensor:
        pairs = zip(self.rows.blocks(self.ids), self.rows.blocks(widened(self.right)), strict=True)
        return torch.cat([((ids[:, :, None] == ids[:, None]) * (right @ right.mT)).sum((1, 2)) for ids, right in pairs])

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        total.index_add_(0, self.ids, self.right * weights.to(total.dtype)[self.rows.owners, None])


@dataclass(frozen=True)
class Dense:
    """The gradients themselves, [rows, ...]: for biases and norms, which are small, and for the slow path."""

    values: Tensor

    def dot(self, direction: Tensor) -> Tensor:
        return _inner(self.values, direction).double().reshape(len(self.values), -1).sum(1)

    def squared_norms(self) -> Tensor:
        return self.dot(self.values)

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        total += torch.tensordot(weights.to(total.dtype), self.values.to(total.dtype), dims=1)


Factor = Outer | Lookup | Dense


def squared_norms(uses: Sequence[Factor]) -> Tensor:
    """A parameter that is used twice, as tied embeddings are, has the sum of both gradients: cross terms count."""
    own = torch.stack([use.squared_norms().double() for use in uses]).sum(0)
    return own + 2 * sum(_cross(one, other).double() for one, other in combinations(uses, 2))


def dots_and_squares(uses: Sequence[Factor], direction: Tensor) -> tuple[Tensor, Tensor]:
    if len(uses) == 1 and isinstance(uses[0], Outer) and uses[0].cheaper_formed():
        return uses[0].dots_and_squares_by_forming(direction)
    return dots(uses, direction), squared_norms(uses)


def dots(uses: Sequence[Factor], direction: Tensor) -> Tensor:
    return torch.stack([use.dot(direction).double() for use in uses]).sum(0)


def _inner(one: Tensor, other: Tensor) -> Tensor:
    return torch.linalg.vecdot(widened(one), widened(other))


def _cross(one: Factor, other: Factor) -> Tensor:
    if isinstance(one, Dense) or isinstance(other, Dense):
        # Only vectors are dense on the fast path, and every use of a vector is.
        assert isinstance(one, Dense) and isinstance(other, Dense)
        return one.dot(other.values)
    if isinstance(one, Lookup) and isinstance(other, Outer):
        one, other = other, one
    terms = []
    for mine, theirs in zip(one.rows.spans, other.rows.spans, strict=True):
        if isinstance(other, Outer):
            assert isinstance(one, Outer)
            lefts = one.left[mine] @ other.left[theirs].T
        elif isinstance(one, Outer):
            lefts = one.left[mine][:, other.ids[theirs]]
        else:
            lefts = one.ids[mine, None] == other.ids[theirs]
        terms.append((lefts * (widened(one.right[mine]) @ widened(other.right[theirs]).T)).sum())
    return torch.stack(terms)
