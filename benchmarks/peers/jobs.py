"""What every tool is asked to do, and the clock that it is timed by."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Literal

# With a `prompt` and a `completion`.
Pairs = list[dict[str, str]]


@dataclass(frozen=True)
class PeerWorkload:
    """One job that every tool is timed on.

    Scores are against the mean of the references' gradients, and a row's loss is the mean over its targets.
    """

    kind: Literal["dot", "cosine", "ekfac", "index", "eval"]
    model: str
    pool: Pairs = field(default_factory=list)
    references: Pairs = field(default_factory=list)
    # A pattern for the linear layers whose weights count, or None for every parameter of the model.
    layers: str | None = None
    # For "eval": a task of `data.TASKS`, and how many of its items.
    task: str = ""
    items: int = 0

    @property
    def weights(self) -> str | None:
        """The layers, as a pattern for their parameters."""
        return rf"{self.layers}.*\.weight" if self.layers else None


class Clock:
    """A stopwatch that a tool runs around its work, so that loading a model is not counted."""

    def __init__(self) -> None:
        self.seconds = 0.0

    @contextmanager
    def running(self, sign: int = 1) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds += sign * (time.perf_counter() - started)

    def paused(self) -> AbstractContextManager[None]:
        """Take the time inside this block off again."""
        return self.running(-1)


clock = Clock()
