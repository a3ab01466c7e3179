"""The matrix products that factors are worked on with, each in the precision and by the library that suit it."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn

from rowsift_services.modeling import matmul
from rowsift_services.modeling.precision import upcast

# torch's grouped product wants each line of a matrix to be a multiple of this many bytes.
_GROUPED_ALIGNMENT = 16


def is_launch_bound(device: torch.device) -> bool:
    """Return whether a device prefers a few large operations to many small ones with less arithmetic, as a GPU does."""
    return device.type != "cpu"


def form(left: Tensor, right: Tensor) -> Tensor:
    """Return [rows, m, n], from [rows, tokens, m] and [rows, tokens, n]."""
    if len(left) == 1:
        # The faster library has no batched product.
        return matmul.linear(left[0].T, right[0].T)[None]
    return left.mT @ right


def project(values: Tensor, matrix: Tensor) -> Tensor:
    """Return values @ matrix, in at least float32.

    A GPU multiplies bfloat16 as it is, with float32 sums. That rounds as much as the values are rounded already, and a
    float32 copy of them would take longer than the product.
    """
    if not is_launch_bound(values.device):
        values = upcast(values)
    return upcast(matmul.linear(values, matrix.to(values.dtype).T))


def vecdot(first: Tensor, second: Tensor) -> Tensor:
    """Return the dot products along the last axis, in at least float32."""
    return torch.linalg.vecdot(upcast(first), upcast(second))


def matrix_dots(formed: Tensor, other: Tensor) -> Tensor:
    """Return [rows]: the dot products of matrices [rows, m, n] with one matrix, or with one for each row.

    One float32 sum over a whole layer would drift. So each of the m lines is summed alone, and then those in float64.
    """
    return vecdot(formed, other).double().sum(1)


def dots_with_each(formed: Tensor, directions: Tensor) -> Tensor:
    """Return [rows, directions], from [rows, m, n] and [directions, m, n], summed as in `matrix_dots`."""
    return torch.einsum("rmn,kmn->mrk", formed, directions.to(formed.dtype)).double().sum(0)


def multiply_groups(values: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Return [tokens, n]: each group of values [tokens, m] times its own of some matrices, [groups, m, n].

    The groups are consecutive, and `ends` is the end of each, in int32.
    """
    matrices = matrices.to(values.dtype)
    if _has_grouped_kernel(values, matrices):
        if not matrices.mT.is_contiguous():
            matrices = matrices.contiguous()
        return nn.functional.grouped_mm(values.contiguous(), matrices, offs=ends)
    results = values.new_empty(len(values), matrices.shape[2])
    for group, tokens in _groups(ends):
        results[tokens] = matmul.linear(values[tokens], matrices[group].T)
    return results


def add_group_products(totals: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
    """Add left^T right over each group of tokens to that group's total, [groups, m, n]."""
    if _has_grouped_kernel(left, totals):
        products = nn.functional.grouped_mm(left.contiguous().T, right.to(left.dtype).contiguous(), offs=ends)
        # On some GPUs, the kernel writes nothing for a group with no tokens, which leaves whatever was in that memory.
        is_empty = torch.diff(ends, prepend=ends.new_zeros(1)) == 0
        totals += products.masked_fill_(is_empty[:, None, None], 0)
        return
    for group, tokens in _groups(ends):
        totals[group].addmm_(left[tokens].T.to(totals.dtype), right[tokens].to(totals.dtype))


def _has_grouped_kernel(values: Tensor, matrices: Tensor) -> bool:
    """Return whether to leave a grouped product to torch. On a CPU that is only a loop, with the slower library."""
    is_aligned = all(side * values.element_size() % _GROUPED_ALIGNMENT == 0 for side in matrices.shape[1:])
    return is_launch_bound(values.device) and is_aligned and values.dtype != torch.float64


def _groups(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """Yield the number and the tokens of each group that has any."""
    for group, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if end > start:
            yield group, slice(start, end)
