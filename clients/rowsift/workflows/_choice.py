"""One way to keep the best rows, and the controls that it has to beat."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from rowsift._artifact import Artifact
from rowsift.errors import InputError
from rowsift.workflows import _findings
from rowsift.workflows._evaluation import Benchmark
from rowsift.workflows._findings import Arm
from rowsift.workflows._plans import Keeping
from rowsift.workflows._scoring import Scoring
from rowsift.workflows._trial import BM25, Trial


class Choice:
    """`pool` is the screened one. Making a choice costs seconds, and finds what is wrong with its settings."""

    def __init__(
        self, trial: Trial, plan: Keeping, scoring: Scoring, pool: Artifact, references: Artifact | None
    ) -> None:
        self._trial, self.plan, self.scoring, self.pool, self.references = trial, plan, scoring, pool, references
        scoring.check(trial.pool, references)
        if plan.round_robin and (plan.aggregate not in ("group", "matrix") or plan.temperature):
            raise InputError(
                "--round-robin needs a score for each reference. Give --aggregate matrix or group, and no "
                "--temperature."
            )
        if plan.temperature is not None and not plan.temperature >= 0:
            raise InputError(f"--temperature cannot be {plan.temperature}. Give 0 or more.")
        self.draws = trial.draws(pool, **plan.budget)

    @cached_property
    def scores(self) -> Artifact:
        return self.scoring.run(self._trial.pool, self.references, trainable=self.pool)

    @property
    def method(self) -> str:
        return self.scores.summary["method"]

    @cached_property
    def rows(self) -> Artifact:
        plan = self.plan
        how = plan.some("temperature", "round_robin") | {"seed": 42 + plan.seed}
        return self._trial.select(self.pool, scores=self.scores, **plan.budget, **how)

    def arms(self, untrained: Arm) -> list[Arm]:
        """Each is measured on whatever the untrained model was."""
        trial, on = self._trial, list(untrained.results)
        arms = [trial.arm(self.method, "chosen", self.rows, on)]
        if lexical := self._by_bm25():
            arms.append(trial.arm("bm25 control" if self.method == "bm25" else "bm25", "bm25", lexical, on))
        return [*arms, untrained, *trial.controls(self.draws, on)]

    def _by_bm25(self) -> Artifact | None:
        """None if BM25's choice is this one as it stands, or if it has no words to work with."""
        trial, asked = self._trial, {"pool": self._trial.pool, "references": self.references, "method": "bm25"}
        try:
            lexical = trial.steps.score("Scoring by BM25", BM25, **asked)
            return None if lexical.id == self.scores.id else trial.select(self.pool, scores=lexical, **self.plan.budget)
        except InputError as error:
            trial.steps.notice(f"There is no BM25 arm. {error}")
            return None

    def facts(self, arms: Sequence[Arm], benchmark: Benchmark | None, references: Any) -> dict[str, Any]:
        """For the summary. `references` is what the user would call them by."""
        return {
            **_findings.facts(self.plan, self.pool, self.scores, self.rows, arms, benchmark),
            **_findings.extremes(_findings.ranked(self.pool, self.scores)),
            "references": self.references and _findings.counts(references, self.references),
            "selected": {"rows": self.rows._rows, "artifact": self.rows.id},
        }

    def resolved(self, arms: Sequence[Arm]) -> dict[str, Any]:
        """The plan's arguments as they turned out, for its recipe."""
        return _findings.resolved(self.plan, self.scores, arms) | self.plan.budget
