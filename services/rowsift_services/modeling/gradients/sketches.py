"""A short vector for each row's gradient, such that the vectors have nearly the gradients' own cosines.

The one tool is the count sketch. It shortens a vector by adding each entry, with a random sign, to one random bucket,
which leaves dot products unbiased. It is applied twice:

1. Each side of a weight's gradient, [m, n], is shortened to at most 256. That is done on the factors, so it is cheap,
   and only the small matrix is ever formed.
2. The small matrix is flattened and shortened to the sketch's length.

All parameters add into the same sketch, so those with the largest gradients get most of it.

A large stack of experts' matrices is *folded*: after the first step, its experts are added up, each with random signs.
"""

import math
import zlib
from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from rowsift_services.modeling.devices import to_device
from rowsift_services.modeling.gradients.capture import Gradients
from rowsift_services.modeling.gradients.experts import Routed
from rowsift_services.modeling.gradients.factors import Dense, Factor, FactoredGradients, Lookup, Outer
from rowsift_services.modeling.model import Advance, ignore_progress
from rowsift_services.modeling.objectives import RowT

# A stored index is searched with a new sketch. So this size, the random draws and the names that seed them are all part
# of the index's format.
_MAX_SIDE = 256
_SEARCH_ROWS_AT_ONCE = 32
# How many entries of a factor are copied to float32 at a time.
_ENTRIES_AT_ONCE = 1 << 26
_ALL_ROWS = slice(None)


class Sketcher:
    """Sketches gradients, with the same random buckets and signs in every process."""

    def __init__(self, dimensions: int, device: torch.device, *, folds_stacks: bool = True) -> None:
        """Without `folds_stacks`, every entry of a stack has a bucket of its own, as in the indexes of Rowsift 0.1."""
        # Whether any sketch so far had a stack to fold.
        self.has_folded = False
        self._folds_stacks = folds_stacks
        self._dimensions = dimensions
        self._device = device
        self._hashes: dict[str, tuple[Tensor, Tensor]] = {}

    def sketch(self, gradients: Gradients[RowT], rows: Sequence[RowT], advance: Advance = ignore_progress) -> Tensor:
        """Return [rows, dimensions], with each row of length 1."""
        sketches = torch.zeros(len(rows), self._dimensions, device=self._device)

        def add(parameter: FactoredGradients) -> None:
            # A row's scale is the same for every parameter, and normalising would undo it, so it is left out.
            small = reduce(torch.add, (self._shrink(use, parameter).flatten(1) for use in parameter.uses))
            rows = to_device(parameter.rows, self._device)
            sketches[rows] += self._count_sketch(small, f"{parameter.name} whole", self._dimensions)

        gradients.visit(rows, add, advance)
        return torch.nn.functional.normalize(sketches, dim=1)

    def _shrink(self, use: Factor, parameter: FactoredGradients) -> Tensor:
        """Return one use's gradients, [rows, ...], with both sides shortened if the parameter is a matrix."""
        if self._folds_stacks and len(parameter.shape) == 3 and math.prod(parameter.shape[1:]) > _MAX_SIDE**2:
            return self._fold(use, parameter)
        if len(parameter.shape) != 2 or isinstance(use, Routed):
            return use.form(_ALL_ROWS, parameter.shape).float()
        if isinstance(use, Dense):
            return self._shrink_both_sides(use.values, parameter)

        small_shape = torch.Size([min(_MAX_SIDE, size) for size in parameter.shape])
        right = self._shrink_side(use.right, parameter, 1)
        if isinstance(use, Lookup):
            # The count sketch of a one-hot vector is its bucket's one-hot vector, times its sign.
            buckets, signs = self._hash(f"{parameter.name} 0", parameter.shape[0], small_shape[0])
            return Lookup(buckets[use.ids], right * signs[use.ids, None], use.layout).form(_ALL_ROWS, small_shape)
        left = self._shrink_side(use.left, parameter, 0)
        return Outer(left, right, use.layout).form(_ALL_ROWS, small_shape)

    def _fold(self, use: Factor, parameter: FactoredGradients) -> Tensor:
        """Return [rows, m, n] at the shortened size, from the gradients of a stack of matrices."""
        self.has_folded = True
        left_signs, right_signs = (self._expert_signs(parameter, side) for side in (0, 1))
        if not isinstance(use, Routed):
            small = self._shrink_both_sides(use.form(_ALL_ROWS, parameter.shape), parameter)
            return (small * left_signs[:, :, None] * right_signs[:, None]).sum(1)
        routing = use.routing
        left = self._shrink_side(use.left, parameter, 0) * left_signs[routing.experts]
        right = self._shrink_side(use.right, parameter, 1) * right_signs[routing.experts]
        folded = Outer(routing.in_token_order(left), routing.in_token_order(right), routing.layout)
        return folded.form(_ALL_ROWS, torch.Size([left.shape[1], right.shape[1]]))

    def _expert_signs(self, parameter: FactoredGradients, side: int) -> Tensor:
        """Return [experts, shortened side] of random signs, which keep one expert's entries apart from another's."""
        shape = (parameter.shape[0], min(_MAX_SIDE, parameter.shape[1 + side]))
        _, signs = self._hash(f"{parameter.name} experts {side}", shape[0] * shape[1], 1)
        return signs.view(shape)

    def _shrink_both_sides(self, matrices: Tensor, parameter: FactoredGradients) -> Tensor:
        narrow = self._shrink_side(matrices, parameter, 1)
        return self._shrink_side(narrow.mT, parameter, 0).mT

    def _shrink_side(self, values: Tensor, parameter: FactoredGradients, side: int) -> Tensor:
        """Shorten the last axis of `values`, which runs along one side of the parameter's matrices: 0 or 1."""
        return self._count_sketch(values, f"{parameter.name} {side}", min(_MAX_SIDE, values.shape[-1]))

    def _count_sketch(self, values: Tensor, seed_name: str, size: int) -> Tensor:
        """Shorten the last axis of `values` to `size`."""
        buckets, signs = self._hash(seed_name, values.shape[-1], size)
        shortened = values.new_zeros(*values.shape[:-1], size, dtype=torch.float32)
        step = max(1, _ENTRIES_AT_ONCE // values.shape[1:].numel())
        for part, sums in zip(values.split(step), shortened.split(step), strict=True):
            signed = part.float() * signs
            sums.scatter_add_(-1, buckets.expand_as(signed), signed)
        return shortened

    def _hash(self, seed_name: str, length: int, size: int) -> tuple[Tensor, Tensor]:
        """Return a bucket below `size` and a sign for each of `length` entries.

        NumPy draws them, so that every device has the same. The buckets are filled as evenly as they can be.
        """
        if seed_name not in self._hashes:
            random = np.random.default_rng(zlib.crc32(seed_name.encode()))
            buckets = random.permutation(max(length, size))[:length] % size
            signs = 2 * random.integers(2, size=length, dtype=np.int8) - 1
            self._hashes[seed_name] = to_device(buckets, self._device), to_device(signs, self._device)
        return self._hashes[seed_name]


def quantise(sketches: Tensor) -> tuple[Tensor, Tensor]:
    """Return sketches as one byte for each dimension, [rows, dimensions], and what to multiply each row by, [rows]."""
    scales = sketches.abs().amax(1).clamp(min=1e-12) / 127
    return (sketches / scales[:, None]).round().to(torch.int8), scales


def cosines(stored: Tensor, scales: Tensor, query: Tensor) -> Tensor:
    """Return [rows]: the cosine of each quantised sketch with a query's sketch."""
    # A few rows at a time are turned into floats, in one buffer that stays in the processor's cache.
    buffer = query.new_empty(_SEARCH_ROWS_AT_ONCE, len(query))
    dots = [buffer[: len(rows)].copy_(rows) @ query for rows in stored.split(_SEARCH_ROWS_AT_ONCE)]
    return torch.cat(dots) * scales
