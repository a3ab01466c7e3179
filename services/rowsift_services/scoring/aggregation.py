"""How a row's scores against many references become one score, or a few."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from rowsift_services.data.tables import Entry

Aggregate = Literal["mean", "max", "pooled", "group", "matrix"]

_MEANINGS = {
    "mean": "A row's score is the mean over the references.",
    "max": "A row's score is the highest over the references.",
    "pooled": "The references are averaged first, and the row is scored against that.",
    "group": "`scores` has the mean over each group of references, and `score` is the highest of them.",
    "matrix": "`scores` has one for each reference, and `score` is their mean.",
}


@dataclass(frozen=True)
class Aggregation:
    """A method computes columns, each the mean over some references. They are then reduced to the row's score."""

    name: Aggregate
    # The positions of each column's references.
    columns: list[list[int]]
    groups: list[str]

    @classmethod
    def of(cls, name: Aggregate, references: Sequence[Entry]) -> "Aggregation":
        if name in ("max", "matrix"):
            return cls(name, [[one.position] for one in references], [])
        members: dict[str, list[int]] = {}
        for one in references:
            members.setdefault(one.group if name == "group" else "", []).append(one.position)
        return cls(name, list(members.values()) or [[]], list(members) if name == "group" else [])

    @property
    def meaning(self) -> str:
        return _MEANINGS[self.name]

    @property
    def keeps_columns(self) -> bool:
        return self.name in ("group", "matrix")

    def live(self, usable: Collection[int]) -> list[int]:
        """The columns that have a usable reference. The others have no scores."""
        return [number for number, column in enumerate(self.columns) if any(one in usable for one in column)]

    def reduce(self, scores: NDArray[np.float64]) -> NDArray[np.float64]:
        """From [rows, live columns]."""
        return scores.max(1) if self.name in ("max", "group") else scores.mean(1)
