"""EK-FAC (George et al., 2018): each layer's Fisher as a diagonal in the eigenbases of its inputs and its outputs."""

import math
from dataclasses import dataclass
from typing import Any

from rowsift_services.plugins import Arrays, Pass, RowGradients, Shard
from rowsift_services.scoring.methods import _tensors
from rowsift_services.scoring.methods._influence import (
    QUERIES,
    READ_REFERENCES,
    RELATIVE_DAMPING,
    SCORE_ROWS,
    Influence,
)
from rowsift_services.scoring.methods._tensors import ROWS
from rowsift_services.scoring.methods.gradient import REFERENCES

_COVARIANCES, _BASES, _VARIANCES = "Fitting covariances", "Finding bases", "Fitting variances"
_SIDES = ("left", "right")
# An output head is wider than this, and its covariance would not fit.
_MAX_WIDTH = 20_000


@dataclass(frozen=True, kw_only=True)
class EKFAC(Influence):
    """Influence, with the eigenvalue-corrected Kronecker estimate of the pool's Fisher.

    By default a parameter's damping is a tenth of its mean eigenvalue. DATE-LM has 1e-7 for all.
    """

    def passes(self) -> list[Pass]:
        return [
            Pass(_COVARIANCES, self._covary, shared=True),
            # Eigenvectors are not unique, so they are found once for every worker.
            Pass(_BASES, self._decompose, over="results", shared=True),
            Pass(_VARIANCES, self._vary, shared=True),
            READ_REFERENCES,
            Pass(QUERIES, self._invert, over="results"),
            SCORE_ROWS,
        ]

    def _covary(self, shard: Shard) -> dict[str, Any]:
        """Any parameter but a linear layer's weight keeps its own basis, and so gets a diagonal Fisher."""
        totals: dict[str, Any] = {}

        def visit(one: RowGradients) -> None:
            if max(one.shape) <= _MAX_WIDTH and (factors := one.factors()):
                for side, factor in zip(_SIDES, factors, strict=True):
                    _tensors.add(totals, f"{side}/{one.name}", factor.T @ factor)

        shard.visit_gradients(visit)
        return _tensors.stored(totals, shard)

    def _decompose(self, shard: Shard) -> dict[str, Any]:
        import torch

        bases = {}
        for key, covariance in shard.results[_COVARIANCES].items():
            if key != ROWS:
                tensor = torch.as_tensor(covariance, device=shard.model.device)
                bases[key] = torch.linalg.eigh(tensor.double()).eigenvectors.to(tensor.dtype).cpu()
                shard.advance(0)
        return _tensors.stored(bases, shard)

    def _vary(self, shard: Shard) -> dict[str, Any]:
        bases = _tensors.on_device(shard.results[_BASES], shard)
        totals: dict[str, Any] = {}

        def visit(one: RowGradients) -> None:
            if f"left/{one.name}" in bases:
                one = one.projected(*(bases[f"{side}/{one.name}"] for side in _SIDES))
            for _, formed in one.formed():
                _tensors.add(totals, one.name, formed.square_().sum(0))

        shard.visit_gradients(visit)
        return _tensors.stored(totals, shard)

    def _invert(self, shard: Shard) -> Arrays:
        bases, variances, queries = shard.results[_BASES], shard.results[_VARIANCES], {}
        for name, gradients in shard.results[REFERENCES].items():
            eigenvalues = variances[name] / int(variances[ROWS])
            # A parameter that no row moves counts for nothing.
            eigenvalues += self.damping or RELATIVE_DAMPING * float(eigenvalues.mean()) or math.inf
            if f"left/{name}" in bases:
                left, right = (bases[f"{side}/{name}"] for side in _SIDES)
                queries[name] = left @ (left.T @ gradients @ right / eigenvalues) @ right.T
            else:
                queries[name] = gradients / eigenvalues
            shard.advance(0)
        return queries
