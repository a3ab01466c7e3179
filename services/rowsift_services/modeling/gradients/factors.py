"""Per-row gradients of one parameter, kept as the factors that they are products of.

Take a linear layer whose weight is [m, n]. At token t it has the input a_t, [n], and the loss has the gradient d_t,
[m], at its output. A row's gradient for the weight is then the sum of outer products over the row's tokens:

    G = sum_t d_t a_t^T

G has m * n entries for every row, while its factors have m + n for every token, and one backward pass over a batch
gives them for all of its rows. What scoring needs of G follows from the factors alone:

    <G, R> = sum_t d_t . (R a_t)                     its dot product with a direction R
    |G|^2  = sum_t sum_s (d_t . d_s) (a_t . a_s)     its squared norm

To "form" a gradient is to compute G itself. That is done only where it is cheaper: for the norms of long rows, or for
dot products with many directions.

Each use of a parameter in the network gives one `Factor`: `Outer` for a linear layer, `Lookup` for an embedding,
`Routed` for experts, and `Dense` for the rest. All have the same methods. `FactoredGradients` adds up a parameter's
uses.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from rowsift_services.modeling import matmul
from rowsift_services.modeling.devices import to_device
from rowsift_services.modeling.gradients import products
from rowsift_services.modeling.gradients.experts import Routed
from rowsift_services.modeling.gradients.token_layout import Rows, TokenLayout
from rowsift_services.modeling.precision import upcast

# Writing and reading back one entry of a gradient takes about as long as this many multiply-adds.
_MEMORY_COST = 64
# The same in a GPU's 16-bit multiply-adds, by an H100's rated speeds, and what reading an entry of a direction and a
# multiply-add in float32 cost in those.
_TENSOR_CORE_MEMORY_COST = 2048
_TENSOR_CORE_READING_COST = 512
_TENSOR_CORE_FLOAT32_COST = 16
# How many entries of rows' gradients are formed at once, unless one row has more.
_FORMED_ENTRIES = 1 << 23
# Where only dot products and norms are wanted, a larger gradient than this is formed a few of its lines at a time.
_MAX_FORMED_ENTRIES = 1 << 26


@dataclass(frozen=True)
class Outer:
    """The gradients of a linear layer's weight: G = sum_t left_t right_t^T."""

    # [tokens, m] and [tokens, n].
    left: Tensor
    right: Tensor
    layout: TokenLayout
    # Whether the left factor is the layer's input, as in GPT-2, and not its output's gradient.
    transposed: bool = False

    def dot(self, direction: Tensor) -> Tensor:
        """Return [rows]: each gradient's dot product with one direction of the parameter's shape."""
        direction = direction.to(self.left.dtype)
        # Either order does the same arithmetic. The one that writes the smaller result is faster.
        if self.left.shape[1] < self.right.shape[1]:
            by_token = products.vecdot(matmul.linear(self.right, direction), self.left)
        else:
            by_token = products.vecdot(matmul.linear(self.left, direction.T), self.right)
        return self.layout.sum_by_row(by_token)

    def squared_norms(self) -> Tensor:
        """Return [rows], from the dot products of every pair of a row's tokens."""

        def sum_pairs(left: Tensor, right: Tensor) -> Tensor:
            return products.vecdot((left @ left.mT).flatten(1), (right @ right.mT).flatten(1))

        return self.layout.map_blocks(sum_pairs, self.left, self.right)

    @property
    def is_on_tensor_cores(self) -> bool:
        """Whether these are 16-bit factors on a GPU, whose products are far quicker than its memory."""
        return products.is_launch_bound(self.left.device) and self.left.element_size() == 2

    def norms_are_cheaper_formed(self) -> bool:
        """Return whether forming each G costs less than its tokens' pairs do, as with long rows or thin layers."""
        m, n = self.left.shape[1], self.right.shape[1]
        cost_of_pairs = sum(count**2 for count in self.layout.counts) * (m + n)
        memory_cost = _TENSOR_CORE_MEMORY_COST if self.is_on_tensor_cores else _MEMORY_COST
        cost_of_forming = memory_cost * m * n * len(self.layout.counts)
        return cost_of_pairs > cost_of_forming

    def dots_and_squares_by_forming(self, direction: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return what `dot` and `squared_norms` do, by forming each gradient once. With no direction, dots are 0."""
        m, n = self.left.shape[1], self.right.shape[1]
        # A few rows at a time, so that the gradients take no more memory than the factors do.
        rows_at_once = max(1, min(self.left.numel() + self.right.numel(), _MAX_FORMED_ENTRIES) // (m * n))
        lines_at_once = max(1, _MAX_FORMED_ENTRIES // n)
        parts = []
        for rows in self.layout.blocks:
            left_block, right_block = self.layout.gather(self.left, rows), self.layout.gather(self.right, rows)
            for left, right in zip(left_block.split(rows_at_once), right_block.split(rows_at_once), strict=True):
                sums = left.new_zeros(len(left), 2, dtype=torch.float64)
                for start in range(0, m, lines_at_once):
                    lines = slice(start, start + lines_at_once)
                    formed = upcast(products.form(left[:, :, lines], right))
                    if direction is not None:
                        sums[:, 0].add_(products.matrix_dots(formed, direction[lines]))
                    sums[:, 1].add_(products.matrix_dots(formed, formed))
                parts.append(sums)
        dots, squares = self.layout.join(parts).unbind(1)
        return dots, squares

    def add_to(self, total: Tensor, row_weights: Tensor, rows: Rows | None = None) -> None:
        """Add the gradients, weighted by `row_weights` [rows], to a `total` of the parameter's shape.

        If only some `rows` have a weight, naming them spares the work on the others.
        """
        tokens = self.layout.tokens_of(rows) if rows else slice(None)
        token_weights = row_weights.to(total.dtype)[self.layout.row_of_token[tokens], None]
        total.addmm_(self.left[tokens].T.to(total.dtype), self.right[tokens] * token_weights)

    def form(self, rows: slice, shape: torch.Size) -> Tensor:
        """Return [rows, *shape]: the gradients of some consecutive rows, for a parameter of that shape."""
        layout, tokens = self.layout.select(rows)
        return layout.map_blocks(products.form, upcast(self.left[tokens]), upcast(self.right[tokens]))

    def project(self, left: Tensor, right: Tensor) -> "Outer":
        """Return left^T G right for each gradient G, which takes only a projection of each factor."""
        return replace(self, left=products.project(self.left, left), right=products.project(self.right, right))


@dataclass(frozen=True)
class Lookup:
    """The gradients of an embedding table: an `Outer` whose left factor is the one-hot form of the tokens' ids."""

    # [tokens] and [tokens, width].
    ids: Tensor
    right: Tensor
    layout: TokenLayout

    def dot(self, direction: Tensor) -> Tensor:
        return self.layout.sum_by_row(products.vecdot(direction[self.ids], self.right))

    def squared_norms(self) -> Tensor:
        """Return [rows], from the pairs of a row's tokens that have the same id."""

        def sum_pairs(ids: Tensor, right: Tensor) -> Tensor:
            # Two one-hot vectors have a dot product of 1 if their ids are equal, and otherwise of 0.
            is_same_token = ids[:, :, None] == ids[:, None]
            return (is_same_token * (right @ right.mT)).sum((1, 2))

        return self.layout.map_blocks(sum_pairs, self.ids, upcast(self.right))

    def add_to(self, total: Tensor, row_weights: Tensor, rows: Rows | None = None) -> None:
        weighted = self.right * row_weights.to(total.dtype)[self.layout.row_of_token, None]
        if products.is_launch_bound(total.device):
            # On a GPU, `index_add_` adds in an order that changes from run to run.
            total.index_put_((self.ids,), weighted, accumulate=True)
        else:
            total.index_add_(0, self.ids, weighted)

    def form(self, rows: slice, shape: torch.Size) -> Tensor:
        layout, tokens = self.layout.select(rows)
        right = upcast(self.right[tokens])
        tables = right.new_zeros(len(layout.counts), *shape)
        return tables.index_put_((layout.row_of_token, self.ids[tokens]), right, accumulate=True)

    def project(self, left: Tensor, right: Tensor) -> Outer:
        projected_right = products.project(self.right, right)
        return Outer(left[self.ids].to(projected_right.dtype), projected_right, self.layout)


@dataclass(frozen=True)
class Dense:
    """The gradients themselves: for biases, norms and other small parameters, and for the slow path."""

    # [rows, *shape].
    values: Tensor

    def dot(self, direction: Tensor) -> Tensor:
        if self.values.ndim == 1:
            return self.values.double() * direction
        return products.vecdot(self.values, direction).double().reshape(len(self.values), -1).sum(1)

    def squared_norms(self) -> Tensor:
        return self.dot(self.values)

    def add_to(self, total: Tensor, row_weights: Tensor, rows: Rows | None = None) -> None:
        total += torch.tensordot(row_weights.to(total.dtype), self.values.to(total.dtype), dims=1)

    def form(self, rows: slice, shape: torch.Size) -> Tensor:
        return upcast(self.values[rows])

    def project(self, left: Tensor, right: Tensor) -> "Dense":
        return Dense(products.project(products.project(self.values, right).mT, left).mT)


Factor = Outer | Lookup | Routed | Dense


def zero(parameter: Tensor, row_count: int) -> Factor:
    """Return the gradients of a parameter that the rows do not reach, such as a vision tower's."""
    nothing = torch.zeros((), dtype=parameter.dtype, device=parameter.device)
    if parameter.ndim != 2:
        return Dense(nothing.expand(row_count, *parameter.shape))
    left, right = (nothing.new_zeros(row_count, side) for side in parameter.shape)
    return Outer(left, right, TokenLayout([1] * row_count, parameter.device))


@dataclass(frozen=True)
class FactoredGradients:
    """One parameter's gradients for some rows. Plug-ins know it as `plugins.RowGradients`."""

    name: str
    shape: torch.Size
    # The rows' indices in the list whose gradients were asked for.
    rows: list[int]
    # [rows], positive. A row's gradient is its scale times the sum of its factors; `loss_gradient.py` says why.
    scales: Tensor
    # One factor for each use of the parameter. An embedding that is tied to the head has two.
    uses: Sequence[Factor]

    @property
    def device(self) -> torch.device:
        return self.scales.device

    def dots(self, directions: Tensor) -> Tensor:
        """Return [rows, directions], for directions [directions, *shape]."""
        if self._dots_are_cheaper_formed(len(directions)):
            dots = torch.cat([products.dots_with_each(formed, directions) for formed in self._form_unscaled()])
        else:
            dots = torch.stack([self._unscaled_dot(direction) for direction in directions], 1)
        return dots * self.scales[:, None]

    def squared_norms(self) -> Tensor:
        """Return [rows]."""
        outer = self._sole_outer
        if outer and outer.norms_are_cheaper_formed():
            _, squares = outer.dots_and_squares_by_forming(None)
        else:
            # |A + B|^2 = |A|^2 + |B|^2 + 2 <A, B>, for a parameter that is used more than once.
            squares = torch.stack([use.squared_norms().double() for use in self.uses]).sum(0)
            for first, second in combinations(self.uses, 2):
                squares = squares + 2 * self._cross_dots(first, second).double()
        return squares * self.scales**2

    def dots_and_squares(self, directions: Tensor) -> tuple[Tensor, Tensor]:
        """Return both `dots` and `squared_norms`, without forming any gradient twice."""
        outer = self._sole_outer
        if outer and len(directions) == 1 and outer.norms_are_cheaper_formed():
            dots, squares = outer.dots_and_squares_by_forming(directions[0])
            return (dots * self.scales)[:, None], squares * self.scales**2
        if self._dots_are_cheaper_formed(len(directions)):
            dot_parts = []
            square_parts = []
            for formed in self._form_unscaled():
                dot_parts.append(products.dots_with_each(formed, directions))
                square_parts.append(products.matrix_dots(formed, formed))
            return torch.cat(dot_parts) * self.scales[:, None], torch.cat(square_parts) * self.scales**2
        return self.dots(directions), self.squared_norms()

    def add_to(self, totals: Tensor, weights: Tensor) -> None:
        """Add the gradients, with weights [sums, rows], to totals [sums, *shape].

        If the weights are on the host, those that are 0 cost nothing. A GPU is not asked which they are.
        """
        has_weight = (weights != 0).numpy() if weights.is_cpu else np.ones(weights.shape, dtype=bool)
        if not has_weight.any():
            return
        scaled_weights = (to_device(weights, self.device) if weights.is_cpu else weights) * self.scales
        for index in np.flatnonzero(has_weight.any(1)).tolist():
            rows = tuple(np.flatnonzero(has_weight[index]).tolist())
            for use in self.uses:
                use.add_to(totals[index], scaled_weights[index], rows)

    def formed(self) -> Iterator[tuple[list[int], Tensor]]:
        """Yield the gradients themselves, a few rows at a time: the rows, and [rows, *shape]."""
        broadcast_shape = (-1, *[1] * len(self.shape))
        for rows, formed in zip(self._row_slices(), self._form_unscaled(), strict=True):
            yield self.rows[rows], formed * self.scales[rows].to(formed.dtype).view(broadcast_shape)

    def factors(self) -> tuple[Tensor, Tensor] | None:
        """Return left [tokens, m] and right [tokens, n] with no padding, or None unless this is one linear layer's.

        A row's gradient is the sum of its tokens' outer products. Its scale goes into the output's gradient, so that
        the other factor is the layer's input as it was.
        """
        outer = self._sole_outer
        if not outer:
            return None
        real_tokens = outer.layout.real_tokens
        left = upcast(outer.left[real_tokens])
        right = upcast(outer.right[real_tokens])
        token_scales = self.scales.to(left.dtype)[outer.layout.row_of_token[real_tokens], None]
        return (left, right * token_scales) if outer.transposed else (left * token_scales, right)

    def projected(self, left: Tensor, right: Tensor) -> "FactoredGradients":
        """Return left^T G right for each gradient G of a matrix, or for each matrix of a stack."""
        assert len(self.shape) >= 2, f"{self.name} is not a matrix"
        shape = torch.Size([*self.shape[:-2], left.shape[1], right.shape[1]])
        return replace(self, shape=shape, uses=[use.project(left, right) for use in self.uses])

    @property
    def _sole_outer(self) -> Outer | None:
        """The one factor of a weight that only one linear layer uses, which is by far the commonest case."""
        if len(self.uses) == 1 and isinstance(self.uses[0], Outer):
            return self.uses[0]
        return None

    def _unscaled_dot(self, direction: Tensor) -> Tensor:
        return reduce(torch.add, (use.dot(direction).double() for use in self.uses))

    def _dots_are_cheaper_formed(self, direction_count: int) -> bool:
        """Compare the two ways' costs, in units of one multiply-add for each entry of the parameter."""
        outer = self._sole_outer
        if not outer:
            return False
        tokens = len(outer.left)
        cost_from_factors = direction_count * tokens
        cost_of_forming = tokens + len(self.rows) * (direction_count + _MEMORY_COST)
        if outer.is_on_tensor_cores:
            # Forming is done in float32, and the directions are read again for each few rows.
            readings = direction_count * len(self._row_slices()) * _TENSOR_CORE_READING_COST
            cost_of_forming = tokens * _TENSOR_CORE_FLOAT32_COST + len(self.rows) * _TENSOR_CORE_MEMORY_COST + readings
        return cost_from_factors > cost_of_forming

    def _row_slices(self) -> list[slice]:
        """Divide the rows into as many as can be formed at once."""
        rows_at_once = max(1, _FORMED_ENTRIES // self.shape.numel())
        return [slice(start, start + rows_at_once) for start in range(0, len(self.rows), rows_at_once)]

    def _form_unscaled(self) -> Iterator[Tensor]:
        for rows in self._row_slices():
            yield reduce(torch.add, (use.form(rows, self.shape) for use in self.uses))

    def _cross_dots(self, first: Factor, second: Factor) -> Tensor:
        """Return [rows]: the dot product of each row's gradients from two uses of the parameter."""
        if isinstance(first, Lookup) and isinstance(second, Outer):
            return _cross_dots_by_pairs(second, first)
        if isinstance(first, Outer | Lookup) and isinstance(second, Outer | Lookup):
            return _cross_dots_by_pairs(first, second)
        slices = self._row_slices()
        return torch.cat([Dense(first.form(rows, self.shape)).dot(second.form(rows, self.shape)) for rows in slices])


def _cross_dots_by_pairs(first: Outer | Lookup, second: Outer | Lookup) -> Tensor:
    """Return [rows] by the formula for the squared norm, with t over one use's tokens and s over the other's."""
    # The blocks are those of the use with more tokens, which bound the padding of the other's.
    layout = max(first.layout, second.layout, key=lambda layout: sum(layout.counts))
    by_block = []
    for rows in layout.blocks:
        if isinstance(second, Outer):
            assert isinstance(first, Outer)
            left_dots = first.layout.gather(first.left, rows) @ second.layout.gather(second.left, rows).mT
        elif isinstance(first, Outer):
            # A dot product with a one-hot vector picks out one entry.
            tokens = first.layout.gather(torch.arange(len(first.left), device=layout.device), rows)
            left_dots = first.left[tokens[:, :, None], second.layout.gather(second.ids, rows)[:, None]]
        else:
            first_ids, second_ids = (use.layout.gather(use.ids, rows) for use in (first, second))
            left_dots = first_ids[:, :, None] == second_ids[:, None]
        first_right, second_right = (upcast(use.layout.gather(use.right, rows)) for use in (first, second))
        by_block.append((left_dots * (first_right @ second_right.mT)).sum((1, 2)))
    return layout.join(by_block)
