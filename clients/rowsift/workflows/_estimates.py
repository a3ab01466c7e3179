"""How long a step would take, from timed runs on samples of its rows."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from rowsift._artifact import Artifact
from rowsift._steps import Steps

_FEWEST_ROWS = 8
# A sample grows until its rows cost this long, and this share of the step's start, whose own time varies.
_SECONDS, _OF_START = 4, 0.5


@dataclass(frozen=True)
class Estimate:
    seconds: float
    peak_bytes: int
    sample: int
    # What the step made of the last sample.
    artifact: Artifact


def timed(steps: Steps, total: int, run: Callable[[int], Artifact], *, warms_up: bool = True) -> Estimate:
    """`run` does the step on so many rows. `warms_up` says that only its first run loads the model."""

    def once(rows: int) -> tuple[float, Artifact]:
        with steps.quiet(), steps.anew():
            started = time.monotonic()
            artifact = run(rows)
            return time.monotonic() - started, artifact

    rows = fewest = min(total, _FEWEST_ROWS)
    first, artifact = once(rows)
    start = once(rows)[0] if warms_up and rows < total else first
    more, wanted = 0.0, max(_SECONDS, _OF_START * start)
    while more < wanted and rows < total:
        rows = min(total, round(rows * min(6, max(2, 1.2 * wanted / max(more, 1e-3)))))
        seconds, artifact = once(rows)
        more = max(0, seconds - start)
    return Estimate(first + more * (total - fewest) / max(1, rows - fewest), artifact._peak_bytes, rows, artifact)
