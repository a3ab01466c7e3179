"""EK-FAC (George et al., 2018), which takes each layer's Fisher to be diagonal in a well-chosen basis.

For a linear layer's weight, `left` and `right` are the eigenvectors of the covariances of the layer's two factors: its
output gradients and its inputs. Then, with entrywise squares and division:

    eigenvalues = mean over the pool's rows of (left.T @ gradient @ right)^2
    query       = left @ ((left.T @ reference @ right) / (eigenvalues + damping)) @ right.T
    score       = dot(gradient, query), summed over the parameters

where `gradient` is a row's, and `reference` is the references' mean gradient. Any other parameter keeps its own basis,
and so gets a diagonal Fisher.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from rowsift_services.plugins import Arrays, Pass, RowGradients, Shapes, Shard, gradient_bytes
from rowsift_services.scoring.methods import _tensors
from rowsift_services.scoring.methods._common import REFERENCES_PASS
from rowsift_services.scoring.methods._influence import (
    QUERIES_PASS,
    READ_REFERENCES,
    SCORE_ROWS,
    InfluenceMethod,
    default_damping,
)
from rowsift_services.scoring.methods._tensors import ROW_COUNT

if TYPE_CHECKING:
    from torch import Tensor

_COVARIANCES_PASS = "Fitting covariances"
_BASES_PASS = "Finding bases"
_EIGENVALUES_PASS = "Fitting variances"
# An output head is wider than this, and its covariance would not fit in memory.
_MAX_WIDTH = 20_000
# Finding a basis takes the covariance, and in float64 its copy, its eigenvectors and twice as much room to work in.
_BYTES_PER_ENTRY_TO_FIND_BASIS = 4 + 4 * 8

MatrixT = TypeVar("MatrixT")


@dataclass(frozen=True, kw_only=True)
class EKFAC(InfluenceMethod):
    """Influence, with the eigenvalue-corrected Kronecker estimate of the pool's Fisher.

    By default a parameter's damping is a tenth of its mean eigenvalue. DATE-LM has 1e-7 for all.
    """

    def passes(self) -> list[Pass]:
        """Return the passes. The first three fit the Fisher, which does not depend on the references."""
        return [
            Pass(_COVARIANCES_PASS, _sum_covariances, shared=True),
            # Eigenvectors are not unique, so they are found once, and every worker reads the same.
            Pass(_BASES_PASS, _find_bases, over="results", shared=True),
            Pass(_EIGENVALUES_PASS, _sum_rotated_squares, shared=True),
            READ_REFERENCES,
            Pass(QUERIES_PASS, self._make_queries, over="results"),
            SCORE_ROWS,
        ]

    def held_bytes(self, shapes: Shapes, columns: int) -> int:
        """Return the size of whichever is largest: the Fisher, the work of finding one basis, or the queries."""
        sides = [side for shape in shapes.values() if len(shape) == 2 and max(shape) <= _MAX_WIDTH for side in shape]
        bases_bytes = sum(4 * side**2 for side in sides)
        finding_bytes = _BYTES_PER_ENTRY_TO_FIND_BASIS * max(sides, default=0) ** 2
        return max(bases_bytes + gradient_bytes(shapes), finding_bytes, columns * gradient_bytes(shapes))

    def _make_queries(self, shard: Shard) -> Arrays:
        bases = shard.results[_BASES_PASS]
        rotated_squares = shard.results[_EIGENVALUES_PASS]
        queries = {}
        for name, reference in shard.results[REFERENCES_PASS].items():
            eigenvalues = rotated_squares[name] / int(rotated_squares[ROW_COUNT])
            eigenvalues += self.damping or default_damping(float(eigenvalues.mean()))
            if sides := _bases_of(name, bases):
                left, right = sides
                queries[name] = left @ (left.T @ reference @ right / eigenvalues) @ right.T
            else:
                queries[name] = reference / eigenvalues
            shard.advance(0)
        return queries


def _sum_covariances(shard: Shard) -> Arrays:
    """Return the uncentred covariances of each linear layer's two factors, summed over the shard's tokens."""
    sums: dict[str, Tensor] = {}

    def add_covariances(gradients: RowGradients) -> None:
        if max(gradients.shape) <= _MAX_WIDTH and (factors := gradients.factors()):
            left_factor, right_factor = factors
            _tensors.accumulate(sums, f"left/{gradients.name}", left_factor.T @ left_factor)
            _tensors.accumulate(sums, f"right/{gradients.name}", right_factor.T @ right_factor)
        elif len(gradients.shape) == 3 and min(gradients.shape) > 1:
            shard.notice("ekfac takes the Fisher of the experts' weights to be diagonal, as it does that of norms.")

    shard.visit_gradients(add_covariances)
    return _tensors.with_row_count(sums, shard)


def _find_bases(shard: Shard) -> Arrays:
    """Return the eigenvectors of each covariance."""
    import torch

    bases = {}
    for name, array in shard.results[_COVARIANCES_PASS].items():
        if name != ROW_COUNT:
            covariance = torch.as_tensor(array, device=shard.model.device)
            eigenvectors = torch.linalg.eigh(covariance.double()).eigenvectors
            bases[name] = eigenvectors.to(covariance.dtype).cpu()
            shard.advance(0)
    # The count keeps the result from being empty where no parameter is a linear layer's weight.
    return _tensors.with_row_count(bases, shard)


def _sum_rotated_squares(shard: Shard) -> Arrays:
    """Return the entrywise squares of the rows' gradients in each parameter's bases, summed over the shard."""
    bases = shard.device_results(_BASES_PASS)
    sums: dict[str, Tensor] = {}

    def add_squares(gradients: RowGradients) -> None:
        if sides := _bases_of(gradients.name, bases):
            gradients = gradients.projected(*sides)
        for _, rotated in gradients.formed():
            _tensors.accumulate(sums, gradients.name, rotated.square_().sum(0))

    shard.visit_gradients(add_squares)
    return _tensors.with_row_count(sums, shard)


def _bases_of(parameter: str, bases: Mapping[str, MatrixT]) -> tuple[MatrixT, MatrixT] | None:
    """Return a parameter's left and right eigenvectors, or None if it keeps its own basis."""
    if f"left/{parameter}" not in bases:
        return None
    return bases[f"left/{parameter}"], bases[f"right/{parameter}"]
