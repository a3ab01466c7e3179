"""What a scoring method imports. This is the only public module of `rowsift_services`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rowsift.errors import InputError

__all__ = ["Arrays", "InputError", "Method", "Pass", "Shard"]

Arrays = Mapping[str, NDArray[Any]]


class Shard(Protocol):
    """Some consecutive rows of the pool or the references. Rows that cannot be used are already left out.

    Every list and every returned array follows the order of `positions`.
    """

    @property
    def positions(self) -> list[int]:
        """Each row's place in its dataset, from 0."""

    @property
    def texts(self) -> list[str]:
        """Each row as plain text. It is empty for a row that came as token ids."""

    @property
    def reference_texts(self) -> list[str]:
        """Every reference as plain text."""

    @property
    def results(self) -> Mapping[str, Arrays]:
        """What each earlier pass gave, by its name, reduced over all of its shards."""

    @property
    def tokens(self) -> list[tuple[NDArray[np.int32], NDArray[np.bool_]]]:
        """Each row's token ids, and which of them are targets. Needs a model, as do the members down to `skip`."""

    @property
    def model(self) -> Any:
        """The transformers or peft model, frozen. Later jobs share it, so leave it as it was."""

    def losses(self) -> NDArray[np.float64]:
        """Each row's mean loss over its targets."""

    def hidden_states(self) -> NDArray[np.float64]:
        """The last layer's state at each row's last token: [rows, width]."""

    def gradient_sum(self, *, unit: bool = False) -> Arrays:
        """The sum of the gradients of the rows' losses, by parameter name. `unit` scales each to length 1 first."""

    def gradient_dots(self, direction: Arrays, *, unit: bool = False) -> NDArray[np.float64]:
        """Each row's gradient dotted with a direction that is laid out like `gradient_sum`'s result."""

    def skip(self, index: int, reason: str) -> None:
        """Gives the shard's row at `index` no score, whatever the last pass returns for it."""

    def advance(self, rows: int) -> None:
        """Reports that more rows are done, and stops a cancelled job. The members above call it themselves."""


def _add(first: Arrays, second: Arrays) -> Arrays:
    return {name: first[name] + second[name] for name in first}


@dataclass(frozen=True)
class Pass:
    """One sweep over the pool or the references. Each shard's result is stored, so that a killed job resumes.

    The last pass is over the pool, and its `run` returns a score for each row. Any other returns named arrays, which
    `reduce` combines in shard order; by default they are added up. With `whole`, all rows come in one shard.
    """

    name: str
    run: Callable[[Shard], Mapping[str, ArrayLike] | ArrayLike]
    over: Literal["pool", "references"] = "pool"
    reduce: Callable[[Arrays, Arrays], Arrays] = _add
    whole: bool = False


@dataclass(frozen=True, kw_only=True)
class Method:
    """A way to score rows. A subclass is a frozen dataclass: its fields are its options, its docstring its description.

    Register it under the entry-point group `rowsift.methods`.
    """

    needs_model: ClassVar[bool] = True
    needs_references: ClassVar[bool] = True
    # Whether `--parameters` can change its scores.
    needs_gradients: ClassVar[bool] = True
    # What a score is. It is stored with the scores.
    meaning: ClassVar[str] = "Higher means that training on the row makes the references more likely."
    # Stored scores are reused until this changes, or a plug-in's source does.
    version: ClassVar[str] = "1"

    def passes(self) -> Sequence[Pass]:
        raise NotImplementedError
