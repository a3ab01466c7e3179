"""Word overlap, which needs no model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from rowsift_services.plugins import InputError, Method, Pass, Shard

# From a query's words to its score against each indexed document.
Search = Callable[[list[str]], NDArray[np.float64]]


def check_references(texts: list[str], method: str) -> None:
    if not all(texts):
        raise InputError(f"{method} reads text, and some references are token ids. Give them as text, or use rep-sim.")


def skip_token_rows(shard: Shard, method: str) -> None:
    for index, text in enumerate(shard.texts):
        if not text:
            shard.skip(index, f"it is token ids, and {method} reads text")


@dataclass(frozen=True, kw_only=True)
class BM25(Method):
    """BM25 word overlap between the row and each reference."""

    needs_model = False
    aggregates = ("mean", "max", "group", "matrix")
    meaning = "BM25: higher means more words in common."

    # "lucene" is bm25s with its English stop words. "okapi" is rank_bm25 on words split at white space.
    variant: Literal["lucene", "okapi"] = "lucene"
    # DATE-LM indexes the references and queries with each row, which favours long rows. "pool" does the reverse.
    index: Literal["references", "pool"] = "references"
    k1: float = 1.5
    b: float = 0.75

    def __post_init__(self) -> None:
        if not (self.k1 >= 0 and 0 <= self.b <= 1):
            raise InputError(f"k1 cannot be {self.k1} with b {self.b}. Give k1 from 0 up, and b from 0 to 1.")

    def passes(self) -> list[Pass]:
        return [Pass("Matching words", self._score, whole=self.index == "pool")]

    def _score(self, shard: Shard) -> NDArray[np.float64]:
        texts, references = shard.texts, shard.reference_texts
        check_references(references, "bm25")
        skip_token_rows(shard, "bm25")
        if self.index == "pool":
            search = self._indexed(texts, "pool")
            scores = np.zeros((len(texts), len(shard.weights)))
            for words, weights in zip(self._words(references), shard.weights.T, strict=True):
                scores[:, weights > 0] += np.outer(search(words), weights[weights > 0])
            return scores
        search = _reference_index(self, tuple(references))
        return np.array([search(words) for words in self._words(texts)]) @ shard.weights.T

    def _words(self, texts: list[str]) -> list[list[str]]:
        import bm25s

        if self.variant == "okapi":
            return [text.split() for text in texts]
        return bm25s.tokenize(texts, stopwords="en", return_ids=False, show_progress=False)

    def _indexed(self, texts: list[str], noun: str) -> Search:
        import bm25s
        from rank_bm25 import BM25Okapi

        documents = self._words(texts)
        if not any(documents):
            raise InputError(f"bm25 finds no words but stop words in the {noun}. Use a method that runs a model.")
        if self.variant == "okapi":
            return BM25Okapi(documents, k1=self.k1, b=self.b).get_scores
        index = bm25s.BM25(k1=self.k1, b=self.b, dtype="float64")
        index.index(documents, show_progress=False)
        return lambda words: index.get_scores(words) if words else np.zeros(len(documents))


@lru_cache(maxsize=1)
def _reference_index(method: BM25, references: tuple[str, ...]) -> Search:
    return method._indexed(list(references), "references")
