"""A dry run: how long each step would take, from timed runs on samples of its rows, and how much memory."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from rowsift._run.artifact import Artifact
from rowsift._run.run import Run
from rowsift.results import DryRunSummary, MoreDrawsEstimate, ScreenedRowsSummary, StepEstimate
from rowsift.v1.memory_pb2 import MemoryPlan, Planning
from rowsift.workflows._evaluation import Benchmark
from rowsift.workflows._fit import describe_step
from rowsift.workflows._scoring import Scorer

if TYPE_CHECKING:
    from rowsift.workflows._experiment import ArmSetup

_FIRST_SAMPLE_ROWS = 8
# A sample grows until its rows take this long, and this share of the step's overhead, whose own time varies.
_ENOUGH_SECONDS = 4
_ENOUGH_SHARE_OF_OVERHEAD = 0.5
# Each sample is this many times as large as the one before.
_LEAST_GROWTH = 2
_MOST_GROWTH = 6


@dataclass(frozen=True)
class StepTiming:
    """How long one run of a step would take on all its rows, and the last sample that shows it."""

    rows: int
    seconds: float
    sample_rows: int
    # What the step made of that sample.
    artifact: Artifact

    def seconds_for(self, runs: int, at_once: int = 1) -> float:
        """Return how long several runs would take, if so many of them go side by side."""
        return math.ceil(runs / at_once) * self.seconds

    def as_step(self, name: str, runs: int, at_once: int = 1) -> StepEstimate:
        """Return the step's line in a dry run's plan."""
        return {
            "step": name,
            "runs": runs,
            "rows": self.rows,
            "seconds": self.seconds_for(runs, at_once),
            "peak_bytes": self.artifact._peak_bytes,
            "sample": self.sample_rows,
        }


@dataclass(frozen=True)
class ExperimentEstimate:
    """An experiment's steps with the fewest random controls, and what an open verdict would add."""

    steps: Sequence[StepEstimate]
    more_draws: MoreDrawsEstimate | None


class DryRun:
    """Gathers the estimates of a workflow's steps.

    Make it when the inputs are read and checked, since the time until then counts as it is. Time the steps in the
    order of a real run, since that decides which models are already loaded.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._preparation_seconds = time.monotonic() - run.started
        self._steps: list[StepEstimate] = []
        self._more_draws: MoreDrawsEstimate | None = None
        # They are made last, because planning loads libraries, which the first timed step must pay for.
        self._checks: list[Callable[[Run], object]] = []

    def add_scoring(self, scorer: Scorer, pool: Artifact, references: Artifact | None) -> str:
        """Plan and time the scoring of a pool, and return the name of the method that would be used."""
        self._checks.append(lambda run: scorer.check(run, pool, references))
        if not scorer.can_be_sampled:
            self._run.notice(
                f"A sample cannot show how long {scorer.name} takes to score, so that is not in the estimate."
            )
            return scorer.name

        def score_sample(run: Run, count: int) -> Artifact:
            return scorer.score(run, draw_sample(run, pool, count), references)

        timing = time_step(self._run, pool._usable, score_sample)
        self._steps.append(timing.as_step("score", runs=1))
        return timing.artifact.summary["method"]

    def plan_arms(self, setup: "ArmSetup", pool: Artifact, benchmarks: Sequence[Benchmark]) -> None:
        """Add the memory that arms from a pool would need to train, and to be evaluated."""
        self._checks.append(lambda run: setup.fitted(run, pool, benchmarks))

    def add_experiment(self, estimate: ExperimentEstimate) -> None:
        """Add the training and the evaluation of an experiment's arms."""
        self._steps += estimate.steps
        self._more_draws = estimate.more_draws

    def summarize(self, workflow: Literal["curate", "clean"], method: str, pool: ScreenedRowsSummary) -> DryRunSummary:
        """Return the dry run's result, without the count of rows that the workflow would select or drop."""
        plans: list[MemoryPlan] = []
        for check in self._checks:
            check(self._run.quiet().planning(Planning(), plans))
        return {
            "dry_run": True,
            "workflow": workflow,
            "method": method,
            "pool": pool,
            "plan": self._steps,
            "seconds": self._preparation_seconds + sum(step["seconds"] for step in self._steps),
            "more_draws": self._more_draws,
            "peak_bytes": max((step["peak_bytes"] for step in self._steps), default=0),
            "memory": [describe_step(plan) for plan in plans],
            "notices": self._run.notices,
        }


def draw_sample(run: Run, rows: Artifact, count: int) -> Artifact:
    """Return so many random rows to time a step on."""
    return run.select(pool=rows, keep=count, seed=count)


def time_step(
    run: Run, total_rows: int, step: Callable[[Run, int], Artifact], *, keeps_model_loaded: bool = True
) -> StepTiming:
    """Time a step on growing samples, and extrapolate to all its rows. `step` does the work on so many rows.

    The time has two parts. One is paid once, whatever the size, and is read from the first sample. The other grows
    with the rows, and is read from how much longer the last sample takes. With `keeps_model_loaded`, only the first
    run of the step loads its model, so a second run on as few rows shows what the later ones start from.
    """

    def time_sample(rows: int) -> tuple[float, Artifact]:
        started = time.monotonic()
        artifact = step(run.quiet().uncached(), rows)
        return time.monotonic() - started, artifact

    first_rows = min(total_rows, _FIRST_SAMPLE_ROWS)
    first_seconds, artifact = time_sample(first_rows)
    if first_rows == total_rows:
        return StepTiming(total_rows, first_seconds, first_rows, artifact)

    overhead_seconds = time_sample(first_rows)[0] if keeps_model_loaded else first_seconds
    enough_seconds = max(_ENOUGH_SECONDS, _ENOUGH_SHARE_OF_OVERHEAD * overhead_seconds)
    sample_rows = first_rows
    extra_seconds = 0.0
    while extra_seconds < enough_seconds and sample_rows < total_rows:
        # It aims a little high, so that this sample is likely to be the last.
        wanted_growth = 1.2 * enough_seconds / max(extra_seconds, 1e-3)
        growth = min(_MOST_GROWTH, max(_LEAST_GROWTH, wanted_growth))
        sample_rows = min(total_rows, round(sample_rows * growth))
        seconds, artifact = time_sample(sample_rows)
        extra_seconds = max(0, seconds - overhead_seconds)

    seconds_per_row = extra_seconds / (sample_rows - first_rows)
    return StepTiming(total_rows, first_seconds + seconds_per_row * (total_rows - first_rows), sample_rows, artifact)
