"""The control that every other method has to beat."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rowsift_services.plugins import InputError, Method, Pass, Shard


@dataclass(frozen=True, kw_only=True)
class Random(Method):
    """A uniform random number for each row."""

    needs_model = False
    needs_references = False
    meaning = "Scores are uniform in [0, 1) and say nothing about the rows."

    seed: int = 42

    def __post_init__(self) -> None:
        if self.seed < 0:
            raise InputError(f"seed cannot be {self.seed}. Give a whole number from 0 up.")

    def passes(self) -> list[Pass]:
        return [Pass("Drawing", self._draw)]

    def _draw(self, shard: Shard) -> NDArray[np.float64]:
        """Row n gets the generator's nth number, however the pool is sharded."""
        offsets = np.array(shard.positions) - shard.positions[0]
        stream = np.random.Generator(np.random.PCG64(self.seed).advance(shard.positions[0]))
        return stream.random(offsets[-1] + 1)[offsets]
