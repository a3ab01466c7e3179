"""A short vector for each row's gradient, such that the vectors have nearly the gradients' own cosines.

The one tool is the count sketch. It shortens a vector by adding each entry, with a random sign, to one random bucket,
which leaves dot products unbiased. It is applied twice:

1. Each side of a weight's gradient, [m, n], is shortened to at most 256. That is done on the factors, so it is cheap,
   and only the small matrix is ever formed.
2. The small matrix is flattened and shortened to the sketch's length.

All parameters add into the same sketch, so those with the largest gradients get most of it.
"""

import zlib
from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from rowsift_services.modeling.gradients.capture import Gradients
from rowsift_services.modeling.gradients.experts import Routed
from rowsift_services.modeling.gradients.factors import Dense, Factor, FactoredGradients, Lookup, Outer
from rowsift_services.modeling.model import Advance, ignore_progress
from rowsift_services.modeling.objectives import RowT

# A stored index is searched with a new sketch. So this size, the random draws and the names that seed them are all part
# of the index's format.
_MAX_SIDE = 256
_SEARCH_ROWS_AT_ONCE = 32
_ALL_ROWS = slice(None)


class Sketcher:
    """Sketches gradients, with the same random buckets and signs in every process."""

    def __init__(self, dimensions: int, device: torch.device) -> None:
        self._dimensions = dimensions
        self._device = device
        self._hashes: dict[str, tuple[Tensor, Tensor]] = {}

    def sketch(self, gradients: Gradients[RowT], rows: Sequence[RowT], advance: Advance = ignore_progress) -> Tensor:
        """Return [rows, dimensions], with each row of length 1."""
        sketches = torch.zeros(len(rows), self._dimensions, device=self._device)

        def add(parameter: FactoredGradients) -> None:
            # A row's scale is the same for every parameter, and normalising would undo it, so it is left out.
            small = reduce(torch.add, (self._shrink(use, parameter).flatten(1) for use in parameter.uses))
            sketches[parameter.rows] += self._count_sketch(small, f"{parameter.name} whole", self._dimensions)

        gradients.visit(rows, add, advance)
        return torch.nn.functional.normalize(sketches, dim=1)

    def _shrink(self, use: Factor, parameter: FactoredGradients) -> Tensor:
        """Return one use's gradients, [rows, ...], with both sides shortened if the parameter is a matrix."""
        if len(parameter.shape) != 2 or isinstance(use, Routed):
            return use.form(_ALL_ROWS, parameter.shape).float()
        if isinstance(use, Dense):
            narrow = self._shrink_side(use.values, parameter, 1)
            return self._shrink_side(narrow.mT, parameter, 0).mT

        small_shape = torch.Size([min(_MAX_SIDE, size) for size in parameter.shape])
        right = self._shrink_side(use.right, parameter, 1)
        if isinstance(use, Lookup):
            # The count sketch of a one-hot vector is its bucket's one-hot vector, times its sign.
            buckets, signs = self._hash(f"{parameter.name} 0", parameter.shape[0], small_shape[0])
            return Lookup(buckets[use.ids], right * signs[use.ids, None], use.layout).form(_ALL_ROWS, small_shape)
        left = self._shrink_side(use.left, parameter, 0)
        return Outer(left, right, use.layout).form(_ALL_ROWS, small_shape)

    def _shrink_side(self, values: Tensor, parameter: FactoredGradients, side: int) -> Tensor:
        """Shorten the last axis of `values`, which runs along one side of the parameter: 0 or 1."""
        return self._count_sketch(values, f"{parameter.name} {side}", min(_MAX_SIDE, parameter.shape[side]))

    def _count_sketch(self, values: Tensor, seed_name: str, size: int) -> Tensor:
        """Shorten the last axis of `values` to `size`."""
        buckets, signs = self._hash(seed_name, values.shape[-1], size)
        signed = values.float() * signs
        return signed.new_zeros(*values.shape[:-1], size).scatter_add_(-1, buckets.expand_as(signed), signed)

    def _hash(self, seed_name: str, length: int, size: int) -> tuple[Tensor, Tensor]:
        """Return a bucket below `size` and a sign for each of `length` entries.

        NumPy draws them, so that every device has the same. The buckets are filled as evenly as they can be.
        """
        if seed_name not in self._hashes:
            random = np.random.default_rng(zlib.crc32(seed_name.encode()))
            buckets = random.permutation(max(length, size))[:length] % size
            signs = 2 * random.integers(2, size=length, dtype=np.int8) - 1
            self._hashes[seed_name] = (
                torch.as_tensor(buckets, device=self._device),
                torch.as_tensor(signs, device=self._device),
            )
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
