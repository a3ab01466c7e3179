"""What the two selection tasks share: choose rows, train on them, and compare the result with that of random rows."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

from rowsift._run.artifact import Artifact
from rowsift.results import GradesSummary
from rowsift.workflows._evaluation import Benchmark
from rowsift.workflows._experiment import Arm, Experiment, RandomControls
from rowsift.workflows.bench._task import BenchTask, MethodScores, TaskRows, digest_rows


class SelectionTask(BenchTask):
    """A task that grades a method by the benchmark results of a model which is trained on its best rows."""

    noise = "The interval covers the draw of the test items, and the spread between runs on random rows."
    # The metric that counts on each benchmark, by the benchmark's name.
    metrics: ClassVar[Mapping[str, str]]
    # The share of the pool that is trained on, at each scale.
    percent_kept_by_scale: ClassVar[Mapping[str, int]]

    # `check` sets these, in the order of `metrics`.
    _benchmarks: list[Benchmark]
    # `prepare` sets these: each random control's result on each benchmark.
    _control_results: list[list[Artifact]]

    @abstractmethod
    def read_benchmark(self, name: str) -> Benchmark:
        """Return one of the benchmarks that `metrics` names."""

    @property
    def trainable_pool(self) -> TaskRows:
        """The pool, with any rows that cannot be trained on marked."""
        return self.pool

    def select_rows(self, scores: Artifact) -> Artifact:
        """Return the rows that a method's scores choose."""
        return self.run.select(pool=self.trainable_pool, scores=scores, keep=self.keep_count)

    @property
    def keep_count(self) -> int:
        """How many rows are kept. As in the paper, the share is of the whole pool, and not only of its usable rows."""
        return max(1, len(self.pool) * self._percent_kept // 100)

    @property
    def _percent_kept(self) -> int:
        return self.percent_kept_by_scale[self.options["scale"]]

    def check(self) -> None:
        self.refuse_adapter()
        self._benchmarks = [self.read_benchmark(name) for name in self.metrics]
        self.fit_arms_in_memory(self._benchmarks)

    def prepare(self) -> None:
        controls = RandomControls({"pool": self.trainable_pool, "keep": self.keep_count}, self.seed, [self.draw_count])
        arms = Experiment(self.arm_setup, [], self._benchmarks, controls).execute(self.run)
        self._control_results = [list(arm.results.values()) for arm in arms]

    def grade(self, methods: Sequence[MethodScores]) -> Artifact[GradesSummary]:
        method_results = [self._train_on_choice(scores) for scores in methods]
        return self.run.compare_runs(self.metrics, method_results, self._control_results)

    def _train_on_choice(self, method_scores: MethodScores) -> list[Artifact]:
        """Train on the rows that a method chooses, and return the result on each benchmark.

        If each benchmark has its own references, it also gets its own rows and its own model.
        """
        selections = [self.select_rows(scores) for scores in method_scores]
        if len(selections) == 1:
            arms = [Arm("the chosen rows", "chosen", selections[0])]
        else:
            arms = [
                Arm(f"the rows chosen for {benchmark.name}", "chosen", rows, benchmarks=[benchmark])
                for rows, benchmark in zip(selections, self._benchmarks, strict=True)
            ]
        arm_results = Experiment(self.arm_setup, arms, self._benchmarks).execute(self.run)
        return [result for arm in arm_results for result in arm.results.values()]

    def grading_identity(self) -> Sequence[object]:
        items = {benchmark.name: digest_rows(benchmark.items) for benchmark in self._benchmarks}
        return [self.training_identity(), items, f"{self._percent_kept}%", self.draw_count]

    def note_smaller_pool(self, row_count: int, paper_row_count: int) -> None:
        """Give up the claim to be at the paper's scale, if the data folder had too few rows for it."""
        if self.is_paper_scale and row_count < paper_row_count:
            self.scale = "own"
            self.run.notice(
                f"The pool has {row_count:,} rows and the paper's {paper_row_count:,}, so the scale is 'own'."
            )
