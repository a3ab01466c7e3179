"""Converts between the NumPy arrays that passes store and the torch tensors that gradients are worked on with."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from rowsift_services.plugins import Arrays, Shard
from rowsift_services.scoring.methods._common import NORM_EPSILON

if TYPE_CHECKING:
    from torch import Tensor

# The key of the number of rows that went into some sums. No parameter has this name.
ROW_COUNT = "#rows"


def gradient_norms(gradients: Mapping[str, "Tensor"]) -> NDArray[np.float64]:
    """Return the norm, plus `NORM_EPSILON`, of each of some gradients, given as [gradients, ...] by parameter name."""
    import torch

    squares_by_parameter = []
    for values in gradients.values():
        # One float32 sum over a whole layer would drift, so each line is summed apart, and the lines in float64.
        lines = values.reshape(len(values), -1, values.shape[-1] if values.ndim > 1 else 1)
        squares_by_parameter.append(torch.linalg.vector_norm(lines, dim=-1).double().square().sum(1))
    return torch.stack(squares_by_parameter).sum(0).sqrt().cpu().numpy() + NORM_EPSILON


def add_to_rows(totals: "Tensor", rows: list[int], values: "Tensor") -> None:
    """Add values to some lines of `totals`, in place. Indexing by the list itself would wait for a GPU."""
    from rowsift_services.modeling.devices import to_device

    totals[to_device(rows, totals.device)] += values


def to_arrays(tensors: dict[str, "Tensor"]) -> Arrays:
    """Return tensors as NumPy arrays."""
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def accumulate(sums: dict[str, "Tensor"], name: str, value: "Tensor") -> None:
    """Add a value to the sum of that name, in place. The first value becomes the sum, so it must not be used again."""
    if name in sums:
        sums[name].add_(value)
    else:
        sums[name] = value


def with_row_count(sums: dict[str, "Tensor"], shard: Shard) -> Arrays:
    """Return sums over a shard's rows as a pass's result, with the number of rows, so that means can be taken."""
    return {**to_arrays(sums), ROW_COUNT: np.array(len(shard.positions))}
