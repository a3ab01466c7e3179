"""Similarity of hidden states, which needs no backward pass."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rowsift_services.plugins import Arrays, Method, Pass, Shard

_REFERENCES = "Reading references"


@dataclass(frozen=True, kw_only=True)
class RepSim(Method):
    """Cosine between the last hidden states of the row and of each reference."""

    needs_gradients = False
    meaning = "The mean cosine over the references, from -1 to 1. Higher means more like the references."

    def passes(self) -> list[Pass]:
        return [Pass(_REFERENCES, self._gather, over="references"), Pass("Scoring rows", self._score)]

    def _gather(self, shard: Shard) -> Arrays:
        return {"sum": _unit_states(shard).sum(0), "count": np.array(len(shard.positions))}

    def _score(self, shard: Shard) -> NDArray[np.float64]:
        references = shard.results[_REFERENCES]
        return _unit_states(shard) @ references["sum"] / references["count"]


def _unit_states(shard: Shard) -> NDArray[np.float64]:
    states = shard.hidden_states()
    return states / np.linalg.norm(states, axis=1, keepdims=True)
