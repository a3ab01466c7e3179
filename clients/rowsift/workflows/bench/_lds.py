"""The linear datamodeling score: whether scores predict what training on a random half of the pool really does."""

from collections.abc import Sequence

from rowsift._run.artifact import Artifact
from rowsift.errors import InputError
from rowsift.options import BenchLdsOptions
from rowsift.results import GradesSummary
from rowsift.workflows._experiment import Arm, Experiment
from rowsift.workflows.bench._facts import FactsSize, FactsTask
from rowsift.workflows.bench._task import REFERENCES, MethodScores

_DEFAULT_SUBSET_COUNTS = {"small": 32, "paper": 100}


class DatamodelingTask(FactsTask):
    """Grades a method by how well the sum of a subset's scores predicts each reference's likelihood after training.

    Its rows are those of the facts task, but fewer.
    """

    name = "lds"
    own_options = BenchLdsOptions
    noise = "The interval covers the draw of the subsets and of the references, and not the seed of the training."
    size = FactsSize(false_answers=4, rows_per_entity=10, pool_rows=240)
    # Evaluation never counts end-of-text, so the scores must not either.
    eos = False

    # `prepare` sets these: the id of the references' likelihoods after training on each subset.
    _subset_result_ids: list[str]

    def check(self) -> None:
        if self._subset_count < 3:
            raise InputError(f"--subsets cannot be {self._subset_count}: a correlation needs three. Give 3 or more.")
        self.refuse_adapter()
        self.fit_arms_in_memory([self.reference_likelihood])

    def prepare(self) -> None:
        """Train on every subset. All have the training seed of the scoring model, so only their rows differ."""
        count = self._subset_count
        arms = [
            Arm(f"subset {number} of {count}", "random", self.run.select(pool=self.pool, keep="50%", seed=number))
            for number in range(1, count + 1)
        ]
        arm_results = Experiment(self.arm_setup, arms, [self.reference_likelihood]).execute(self.run)
        self._subset_result_ids = [arm.results[self.reference_likelihood].id for arm in arm_results]
        self.grade([[self.random_scores]])

    def grade(self, methods: Sequence[MethodScores]) -> Artifact[GradesSummary]:
        """Grade each method by the rank correlation of its predictions with what the subsets really taught."""
        return self.run.grade_scores(
            [scores for (scores,) in methods],
            pool=self.pool,
            references=self.references[REFERENCES],
            retraining={"results": self._subset_result_ids},
        )

    def grading_identity(self) -> Sequence[object]:
        return [self.training_identity(), self._subset_count]

    @property
    def _subset_count(self) -> int:
        given = self.options["subsets"]
        return _DEFAULT_SUBSET_COUNTS[self.options["scale"]] if given is None else given
