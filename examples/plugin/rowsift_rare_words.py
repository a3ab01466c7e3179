"""A scoring method with two passes: the first learns from the whole pool, and the second scores each row."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rowsift_services.plugins import Arrays, Method, Pass, Shard


@dataclass(frozen=True, kw_only=True)
class RareWords(Method):
    """Words shared with the references, weighted by how rare they are in the pool."""

    needs_model = False
    meaning = "The summed rarity of the references' words that the row has."

    min_length: int = 3

    def passes(self) -> list[Pass]:
        return [Pass("Counting words", self.count), Pass("Scoring rows", self.score)]

    def count(self, shard: Shard) -> Arrays:
        return {"rows": np.array(len(shard.texts)), "rows_with_word": self.matches(shard).sum(0)}

    def score(self, shard: Shard) -> NDArray[np.float64]:
        pool = shard.results["Counting words"]
        return self.matches(shard) @ np.log((1 + pool["rows"]) / (1 + pool["rows_with_word"]))

    def matches(self, shard: Shard) -> NDArray[np.bool_]:
        """Whether each row has each of the references' words."""
        wanted = sorted(self.words(" ".join(shard.reference_texts)))
        return np.array([[word in words for word in wanted] for words in map(self.words, shard.texts)])

    def words(self, text: str) -> set[str]:
        return {word for word in text.lower().split() if len(word) >= self.min_length}
