"""One way to keep the best rows of a pool, and the experiment that tests it. `curate` and `harden` share it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Unpack

from rowsift._run.artifact import Artifact
from rowsift._run.fields import RankingFields
from rowsift._run.run import Run
from rowsift.errors import InputError
from rowsift.results import (
    ArmComparisonSummary,
    CandidatesSummary,
    ScreenedRowsSummary,
    SelectionFields,
    VariantComparisonSummary,
)
from rowsift.workflows import _evidence, _findings, _verdicts
from rowsift.workflows._configs import SelectionConfig
from rowsift.workflows._evaluation import Benchmark
from rowsift.workflows._experiment import UNTRAINED, Arm, ArmResult, ArmSetup, Experiment, RandomControls
from rowsift.workflows._findings import Ranking
from rowsift.workflows._scoring import Scorer

SELECTED_FILE = "selected.jsonl"
# The default seed of `rowsift select`, so that by default both draw the same rows at a temperature.
_TEMPERATURE_SEED = 42


class Selection:
    """The rows that one method and one budget keep.

    Making a selection takes seconds, and finds what is wrong with its settings. The pool is scored only when `scores`
    or `rows` is first read.
    """

    def __init__(
        self,
        run: Run,
        config: SelectionConfig,
        setup: ArmSetup,
        scorer: Scorer,
        *,
        pool: Artifact,
        screened_pool: Artifact,
        references: Artifact | None,
    ) -> None:
        """The whole `pool` is scored, so that its scores serve any benchmark. Rows come from `screened_pool`."""
        self._run = run
        self._setup = setup
        self._pool = pool
        self.config = config
        self.scorer = scorer
        self.screened_pool = screened_pool
        self.references = references
        scorer.check(run, pool, references)
        _check_sampling(config)
        self._budget = setup.select_fields(screened_pool, config.budget)
        self._controls = RandomControls(self._budget, config.seed, config.draw_counts)
        # The first control's rows. Drawing them checks the budget, and shows about how many rows it allows.
        self.random_rows = self._controls.draw_rows(run, 1)

    @cached_property
    def scores(self) -> Artifact:
        return self.scorer.score(self._run, self._pool, self.references, trainable=self.screened_pool)

    @property
    def method(self) -> str:
        """The name of the method that scored the pool, which is never "auto"."""
        return self.scores.summary["method"]

    @property
    def keeps_all(self) -> bool:
        """Whether the budget covers all that screening leaves. A random draw would then be the very same rows."""
        return len(self.random_rows) == self.screened_pool._usable

    @cached_property
    def rows(self) -> Artifact:
        """The rows that are kept."""
        if self.keeps_all:
            return self.random_rows
        _refuse_equal_scores(self.method, self._ranking)
        return self._select(
            scores=self.scores,
            temperature=self.config.options["temperature"],
            round_robin=self.config.options["round_robin"],
            seed=_TEMPERATURE_SEED + self.config.seed,
        )

    def design_experiment(self, benchmarks: Sequence[Benchmark]) -> Experiment:
        """Return the experiment that sets the kept rows against BM25's choice, no training and random rows."""
        return self._design(self.method, self.rows, self._select_by_bm25(), benchmarks)

    def design_dry_run(self, method: str, benchmarks: Sequence[Benchmark]) -> Experiment:
        """Return an experiment like that one without scoring the pool. Random rows stand in for the chosen ones."""
        options = self.config.options
        is_plain_bm25 = method == "bm25" and not options["options"] and options["aggregate"] is None
        has_bm25_arm = self.references is not None and not is_plain_bm25
        return self._design(method, self.random_rows, self.random_rows if has_bm25_arm else None, benchmarks)

    def summarize(
        self,
        *,
        references: ScreenedRowsSummary | None,
        benchmark: Benchmark | None,
        arms: Sequence[ArmResult],
        comparisons: Sequence[ArmComparisonSummary],
        robustness: VariantComparisonSummary | None,
        candidates: CandidatesSummary | None = None,
    ) -> SelectionFields:
        """Return the summary, and give the notices that go with its verdict. The first comparison decides."""
        tied_rows = self._count_tied_rows()
        if self.keeps_all:
            verdict = _verdicts.judge_keeping_all(len(self.rows), candidates)
        else:
            verdict = _verdicts.judge_selection(
                self.method, len(self.rows), comparisons, robustness, candidates, tied_rows=tied_rows
            )
        if comparisons:
            for caution in _verdicts.find_selection_cautions(comparisons[0]):
                self._run.notice(caution)
        setup = _findings.describe_setup(
            self._run,
            self.config,
            pool=self.screened_pool,
            references=references,
            ranking=self._ranking,
            output_rows=self.rows,
            benchmark=benchmark,
            arms=arms,
        )
        return {
            **_findings.describe_run(self._run),
            **verdict,
            **setup,
            "selected": {"rows": len(self.rows), "tied": tied_rows, "artifact": self.rows.id},
            "robustness": robustness,
            "compared": candidates,
        }

    def resolve_arguments(self, arms: Sequence[ArmResult]) -> dict[str, object]:
        """Return the config's arguments as they turned out, for a recipe."""
        return {**_findings.resolve_arguments(self.config, self.scores, arms), **self.config.budget}

    @cached_property
    def _ranking(self) -> Ranking:
        return Ranking(self.screened_pool, self.scores)

    def _select(self, **ranking: Unpack[RankingFields]) -> Artifact:
        return self._run.select(**self._budget | ranking)

    def _design(
        self, method: str, chosen_rows: Artifact, bm25_rows: Artifact | None, benchmarks: Sequence[Benchmark]
    ) -> Experiment:
        arms = [Arm(method, "chosen", chosen_rows)]
        if bm25_rows:
            arms.append(Arm("bm25 control" if method == "bm25" else "bm25", "bm25", bm25_rows))
        return Experiment(self._setup, [*arms, UNTRAINED], benchmarks, self._controls)

    def _select_by_bm25(self) -> Artifact | None:
        """Return the rows that BM25 would keep, or None if its scores are this selection's or cannot be used."""
        try:
            # If the arm is left out, its notices would read as if the user's method had failed.
            scores = self._run.quiet().score(
                "Scoring by BM25", None, pool=self._pool, references=self.references, method="bm25"
            )
            if scores.id == self.scores.id:
                return None
            if _evidence.are_all_tied(Ranking(self.screened_pool, scores).sorted_scores):
                self._run.notice("There is no BM25 arm, because BM25 gives every row the same score.")
                return None
            for notice in scores.notices:
                self._run.notice(notice)
            return self._select(scores=scores)
        except InputError as error:
            self._run.notice(f"There is no BM25 arm. {error}")
            return None

    def _count_tied_rows(self) -> int:
        """Return how many kept rows have the same score as a row that is left out, and so won by their position."""
        options = self.config.options
        is_plain_top_k = not (options["temperature"] or options["round_robin"] or options["group_by"])
        if not is_plain_top_k:
            return 0
        tie = _evidence.find_tie_at_cut(self._ranking.sorted_scores, len(self.rows))
        return len(self.rows) - tie.start if tie else 0


def _check_sampling(config: SelectionConfig) -> None:
    """Refuse now what the selection service would refuse only after the pool is scored."""
    options = config.options
    temperature = options["temperature"]
    if options["round_robin"] and (options["aggregate"] not in ("group", "matrix") or temperature):
        raise InputError(
            "--round-robin needs a score for each reference. Give --aggregate matrix or group, and no --temperature."
        )
    # This also refuses NaN.
    if temperature is not None and not temperature >= 0:
        raise InputError(f"--temperature cannot be {temperature}. Give 0 or more.")


def _refuse_equal_scores(method: str, ranking: Ranking) -> None:
    scores = ranking.sorted_scores
    if _evidence.are_all_tied(scores):
        raise InputError(
            f"{method} gives every row the score {scores[0]:.4g}, so it cannot choose between them. Give references "
            "that are more like the rows that you want, or try another --method."
        )
