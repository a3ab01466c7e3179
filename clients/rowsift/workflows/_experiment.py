"""Trains one model on several sets of rows, the arms, and measures them all in the same way."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self, cast

from rowsift._run.artifact import Artifact
from rowsift._run.fields import BudgetFields, CountingFields, EvaluateFields, RunningFields, SelectFields
from rowsift._run.run import Run, Settings
from rowsift.errors import NoRoomError, PreconditionError
from rowsift.results import ArmRole
from rowsift.v1.common_pb2 import Encoding
from rowsift.v1.memory_pb2 import MemoryPlan
from rowsift.workflows import _estimates
from rowsift.workflows._estimates import ExperimentEstimate, StepTiming
from rowsift.workflows._evaluation import Benchmark


@dataclass(frozen=True)
class Arm:
    """One set of rows to train on. An arm with no rows stands for the model as it came."""

    name: str
    role: ArmRole
    rows: Artifact | None
    # It is added to the experiment's training seed.
    seed_offset: int = 0
    # Where the arm is measured, if not on the experiment's benchmarks.
    benchmarks: Sequence[Benchmark] | None = None
    # What progress messages call the arm, if not by its name.
    label: str | None = None


UNTRAINED = Arm("untrained", "untrained", None, label="the untrained model")


@dataclass(frozen=True)
class ArmResult:
    """An arm, the model that was trained on its rows, and that model's result on each benchmark."""

    name: str
    role: ArmRole
    rows: Artifact | None
    model: Artifact | None
    results: Mapping[Benchmark, Artifact]


@dataclass(frozen=True, kw_only=True)
class ArmSetup:
    """How every arm is trained and evaluated."""

    # The model that every arm starts from. A workflow that only chooses rows may have none.
    model: Artifact | None
    # The training settings, apart from the seed.
    settings: Settings
    seed: int
    precision: str | None
    quantization: str | None = None
    # How training rows become tokens.
    encoding: Encoding
    # How test items become tokens, unless a benchmark's spec says so itself.
    test_encoding: Encoding | None = None
    # Whether an evaluation's notices say which benchmark they are about.
    names_benchmarks: bool = False
    # Whether training goes on from the optimiser's state that came with the model.
    keep_moments: bool | None = None

    @property
    def running(self) -> RunningFields:
        """The fields that training shares with scoring."""
        return {"precision": self.precision, "quantization": self.quantization, "encoding": self.encoding}

    @property
    def counting(self) -> CountingFields:
        """The fields with which a selection or a screening counts a row's tokens as training does."""
        is_pretraining = self.settings.get("objective") == "pretrain"
        return {"model": self.model, "encoding": self.encoding, "whole_rows": is_pretraining}

    def select_fields(self, pool: Artifact, budget: BudgetFields) -> SelectFields:
        """Return the fields of a selection of an arm's rows from a pool."""
        # Mypy cannot tell that two groups of optional keys make up a larger one.
        return cast(SelectFields, {"pool": pool, **self.counting, **budget})

    def fitted(self, run: Run, pool: Artifact | None, benchmarks: Sequence[Benchmark]) -> Self:
        """Check that arms from a pool can be trained and evaluated, and return the setup with which they all fit.

        Left to itself, each job would choose a precision that suits its own rows, and arms could then differ by that.
        With no `pool`, nothing is to be trained.
        """
        # Training needs more, so a change that makes it fit most likely serves evaluation too.
        plans = [] if pool is None else [self.check_training(run, pool)]
        plans += [self._check_evaluation(run, benchmark) for benchmark in benchmarks]
        changed = next((plan for plan in plans if plan.precision != (self.precision or "auto")), None)
        if changed is None:
            return self
        run.notice(f"Every arm is trained and evaluated in {changed.precision}, because float32 would not fit.")
        return replace(self, precision=changed.precision)

    def check_training(self, run: Run, rows: Artifact) -> MemoryPlan:
        """Raise the error that training on some rows would, and return how it would fit in memory."""
        return run.quiet().check_train(self.settings, data=rows, model=self.model, **self.running)

    def train(self, run: Run, label: str, rows: Artifact, seed_offset: int = 0) -> Artifact:
        """Train the model on some rows, which `label` names in progress messages."""
        settings = {**self.settings, "seed": self.seed + seed_offset}
        return run.train(
            f"Training on {label}",
            settings,
            data=rows,
            model=self.model,
            keep_moments=self.keep_moments,
            **self.running,
        )

    def evaluate(self, run: Run, label: str, model: Artifact | None, benchmark: Benchmark) -> Artifact:
        """Measure a trained model on a benchmark, or with None the model as it came."""
        subject = benchmark.name if self.names_benchmarks else None
        return run.about(subject).evaluate(f"Evaluating {label}", **self._evaluation_fields(model, benchmark))

    def _check_evaluation(self, run: Run, benchmark: Benchmark) -> MemoryPlan:
        """Raise the error that evaluating on a benchmark would, and return how it would fit in memory."""
        try:
            return run.quiet().check_evaluate(**self._evaluation_fields(None, benchmark))
        except PreconditionError as error:
            if "--max-length" not in str(error):
                raise
            raise PreconditionError(
                f"{error} This command's --max-length cuts no test items, so in its place, shorten those of "
                f"{benchmark.name} to that many tokens."
            ) from None

    def _evaluation_fields(self, model: Artifact | None, benchmark: Benchmark) -> EvaluateFields:
        spec = benchmark.spec | {
            "model": model or self.model,
            "precision": self.precision,
            "quantization": self.quantization,
        }
        # An lm-eval task has its own prompts.
        if "task" not in benchmark.items.summary:
            spec.setdefault("encoding", self.test_encoding)
        return spec


@dataclass(frozen=True)
class RandomControls:
    """Arms of rows drawn at random, which show how much of a difference chance alone makes.

    Each has its own rows and its own training seed, so that their spread holds both kinds of chance.
    """

    # The pool to draw from, and how much to keep or drop.
    selection: SelectFields
    # Control number n is drawn with this seed plus n.
    seed: int
    # The experiment starts with the first number of controls, and goes on to the next while its verdict is open.
    counts: Sequence[int]

    def draw_rows(self, run: Run, number: int) -> Artifact:
        """Return the rows of one control. They are numbered from 1."""
        return run.select(**self.selection | {"seed": self.seed + number})

    def draw_arms(self, run: Run, first: int, last: int) -> list[Arm]:
        """Return the controls from one number to another, both included."""
        return [
            Arm(f"random {number}", "random", self.draw_rows(run, number), seed_offset=number)
            for number in range(first, last + 1)
        ]


@dataclass(frozen=True)
class Experiment:
    """Some arms and their random controls, with the benchmarks that they are measured on."""

    setup: ArmSetup
    arms: Sequence[Arm]
    benchmarks: Sequence[Benchmark]
    controls: RandomControls | None = None

    def execute(self, run: Run, is_open: Callable[[Sequence[ArmResult]], bool] | None = None) -> list[ArmResult]:
        """Train and measure every arm, and return the results in order, with those of the random controls last.

        `is_open` says whether the verdict on some results is still open. While it is, more controls are added.
        """
        results = self._train_and_evaluate(run, self._first_arms(run))
        if self.controls is None or is_open is None:
            return results

        first_count = self.controls.counts[0]
        for count, next_count in pairwise(self.controls.counts):
            if not is_open(results):
                break
            results += self._train_and_evaluate(run, self.controls.draw_arms(run, count + 1, next_count))
        final_count = len(results) - len(self.arms)
        if final_count > first_count:
            run.notice(
                f"The verdict was open after {first_count} random draws, so {final_count} were trained. The "
                "intervals allow for that."
            )
        return results

    def estimate(self, run: Run) -> ExperimentEstimate:
        """Return how long `execute` would take, from timed runs on samples. Only the sizes of the arms matter."""
        arms = self._first_arms(run)
        row_sets = [arm.rows for arm in arms if arm.rows is not None]
        at_once = run.threads_for(len(row_sets)) if self._fit_side_by_side(run, row_sets) else 1
        try:
            training = self._time_training(run.sharing(at_once), row_sets)
        except NoRoomError:
            if at_once == 1:
                raise
            at_once = 1
            training = self._time_training(run, row_sets)
        steps = [training.as_step("train", len(row_sets), at_once)]

        evaluations: dict[Benchmark, StepTiming] = {}
        measured_on = [benchmark for arm in arms for benchmark in self._benchmarks_of(arm)]
        for benchmark in dict.fromkeys(measured_on):
            evaluations[benchmark] = self._time_evaluation(run, training.artifact, benchmark)
            steps.append(evaluations[benchmark].as_step(f"evaluate on {benchmark.name}", measured_on.count(benchmark)))

        counts = self.controls.counts if self.controls else ()
        rounds = [next_count - count for count, next_count in pairwise(counts)]
        if not rounds:
            return ExperimentEstimate(steps, more_draws=None)
        seconds = sum(training.seconds_for(added, at_once) for added in rounds)
        seconds += sum(evaluations[benchmark].seconds_for(sum(rounds)) for benchmark in self.benchmarks)
        return ExperimentEstimate(steps, more_draws={"draws": sum(rounds), "seconds": seconds})

    def _first_arms(self, run: Run) -> list[Arm]:
        """Return the arms that run whatever the verdict is: the experiment's own, and the fewest controls."""
        if self.controls is None:
            return list(self.arms)
        return [*self.arms, *self.controls.draw_arms(run, 1, self.controls.counts[0])]

    def _benchmarks_of(self, arm: Arm) -> Sequence[Benchmark]:
        return self.benchmarks if arm.benchmarks is None else arm.benchmarks

    def _train_and_evaluate(self, run: Run, arms: Sequence[Arm]) -> list[ArmResult]:
        """Train the arms side by side. Then evaluate them in turn, because a server keeps only one model loaded."""
        models = iter(self._train(run, [arm for arm in arms if arm.rows is not None]))
        results = []
        for arm in arms:
            model = None if arm.rows is None else next(models)
            evaluations = {
                benchmark: self.setup.evaluate(run, arm.label or arm.name, model, benchmark)
                for benchmark in self._benchmarks_of(arm)
            }
            results.append(ArmResult(arm.name, arm.role, arm.rows, model, evaluations))
        return results

    def _train(self, run: Run, arms: Sequence[Arm]) -> list[Artifact]:
        """Return a model for each arm, trained side by side on shares of the workers.

        Full tuning divides a model between a job's workers, so a large one may need them all. If the plan says so,
        or once an arm has run out of memory on its share, the arms that are left train in turn.
        """
        if not self._fit_side_by_side(run, [arm.rows for arm in arms if arm.rows is not None]):
            return [self._train_arm(run, arm) for arm in arms]
        is_too_large = threading.Event()

        def train_on_share(share: Run, arm: Arm) -> Artifact | None:
            if is_too_large.is_set():
                return None
            try:
                return self._train_arm(share, arm)
            except NoRoomError:
                if share.workers == run.workers:
                    raise
                is_too_large.set()
                return None

        models = run.side_by_side(train_on_share, arms)
        return [model or self._train_arm(run, arm) for arm, model in zip(arms, models, strict=True)]

    def _fit_side_by_side(self, run: Run, row_sets: Sequence[Artifact]) -> bool:
        """Say whether training on each set of rows fits on its share of the workers, in the setup's own precision."""
        at_once = run.threads_for(len(row_sets))
        if at_once <= 1:
            return True
        try:
            plans = [self.setup.check_training(run.sharing(at_once), rows) for rows in row_sets]
        except PreconditionError:
            return False
        return all(plan.precision == (self.setup.precision or "auto") for plan in plans)

    def _train_arm(self, run: Run, arm: Arm) -> Artifact:
        assert arm.rows is not None
        return self.setup.train(run, arm.label or arm.name, arm.rows, arm.seed_offset)

    def _time_training(self, run: Run, row_sets: Sequence[Artifact]) -> StepTiming:
        """Time the training of an arm of the mean size."""
        biggest = max(row_sets, key=lambda rows: rows._usable)
        mean_size = round(sum(rows._usable for rows in row_sets) / len(row_sets))

        def train_sample(run: Run, count: int) -> Artifact:
            return self.setup.train(run, "a sample", _estimates.draw_sample(run, biggest, count))

        # Every training job loads the model again.
        return _estimates.time_step(run, mean_size, train_sample, keeps_model_loaded=False)

    def _time_evaluation(self, run: Run, model: Artifact, benchmark: Benchmark) -> StepTiming:
        """Time one model's evaluation on a benchmark."""

        def evaluate_sample(run: Run, count: int) -> Artifact:
            return self.setup.evaluate(run, "a sample", model, benchmark.with_spec({"limit": count}))

        return _estimates.time_step(run, benchmark.item_count, evaluate_sample)
