"""What a task grades: methods that run here, and files of scores from other tools."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from rowsift._run.artifact import Artifact
from rowsift._run.messages import running_fields
from rowsift._run.run import Run, Settings
from rowsift._shared.records import Record
from rowsift.errors import InputError
from rowsift.results import ScoresSummary
from rowsift.workflows._scoring import Scorer, ScoringConfig, make_scorer
from rowsift.workflows.bench._cost import ScoringCost, is_computed_scores, measure_cost
from rowsift.workflows.bench._task import BenchTask, MethodScores

# Where DATE-LM's form of a method is not Rowsift's default. Under its bare name, a result is always the paper's form.
_PAPER_OPTIONS: Mapping[str, Settings] = {"bm25": {"index": "references"}, "mates": {"chunks": 4}}


@dataclass(frozen=True)
class BenchEntry:
    """An entrant's scores for a task, with what a result file says about how they were made."""

    name: str
    options: Settings
    scores: MethodScores
    cost: ScoringCost


class Entrant(Protocol):
    """A source of scores for one task. Making one checks it, and takes only seconds."""

    def score(self) -> BenchEntry:
        """Return the scores, which may take hours."""


class MethodEntrant:
    """A scoring method that the server runs."""

    def __init__(self, task: BenchTask, name: str, options: Settings) -> None:
        self._task = task
        self._name = name
        self._options = options
        self._score_model = task.options["score_model"]
        method = task.run.find_method(name)
        if method is None:
            # The service resolves "auto" to a method that runs a model, and refuses any other name that it lacks.
            self._needs_model = True
            has_own_model = False
            has_task_aggregate = task.aggregate == "matrix"
        else:
            self._needs_model = method.needs_model
            has_own_model = bool(method.own_model)
            has_task_aggregate = task.aggregate in method.aggregates
        self._runs_task_model = self._needs_model and not has_own_model and self._score_model is None
        self._aggregate = task.aggregate if has_task_aggregate else "mean"

        self._takes_references_singly = False
        if method is not None and task.aggregate == "matrix" and not has_task_aggregate:
            if method.preparation == "regressor":
                raise InputError(
                    f"{name} predicts one score for all references, and {task.name} needs one for each. Leave it out."
                )
            self._takes_references_singly = method.needs_references

        # The settings are checked with the model as it came, before hours go into tuning it.
        if self._runs_task_model and task.tunes_scoring_model:
            task.fit_arms_in_memory()
        scorer = self._make_scorer(tuned=False)
        for references in task.references.values():
            scorer.check(task.run, task.pool, references)

    def score(self) -> BenchEntry:
        """Score the pool against each set of references, and measure what that cost."""
        task = self._task
        # The task's model is tuned here, before the recording starts, so that it is no part of the method's cost.
        scorer = self._make_scorer(tuned=True)
        artifacts: list[Artifact] = []
        run = task.run.recording(artifacts)
        if self._takes_references_singly:
            scores = [self._score_by_reference(run, scorer, references) for references in task.references.values()]
        else:
            scores = [scorer.score(run, task.pool, references) for references in task.references.values()]

        computed = [artifact for artifact in artifacts if is_computed_scores(artifact)]
        # A result lists an option of the whole run only if this method used it.
        options = dict(self._options)
        if task.options["parameters"] and any(artifact.spec["parameters"] for artifact in computed):
            options["parameters"] = task.options["parameters"]
        if any(artifact.spec.get("quantization") for artifact in computed):
            options["quantization"] = task.options["quantization"]
        if self._score_model is not None and self._needs_model:
            options["score_model"] = run.name_of(self._score_model)
        return BenchEntry(computed[-1].summary["method"], options, scores, measure_cost(task, artifacts))

    def _make_scorer(self, *, tuned: bool) -> Scorer:
        task = self._task
        model: object = self._score_model if self._needs_model else None
        if self._runs_task_model:
            model = task.scoring_model if tuned else task.model
        will_be_adapter = self._runs_task_model and task.tunes_scoring_model and task.trains_adapters
        config = ScoringConfig(
            method=self._name,
            options={**_PAPER_OPTIONS.get(self._name, {}), **self._options},
            model=model,
            scoring={"parameters": task.options["parameters"], "aggregate": self._aggregate},
            running=running_fields(task.options, task.encoding),
            model_is_trained=self._score_model is None or not self._needs_model,
            for_adapter=will_be_adapter and not tuned,
        )
        return make_scorer(task.run, config)

    def _score_by_reference(self, run: Run, scorer: Scorer, references: Artifact) -> Artifact[ScoresSummary]:
        """Make a score for each row and each reference, from one scoring job for each reference."""
        run.notice(f"{self._name} has no --aggregate matrix, so it scores the pool once for each reference.")
        records_by_reference = []
        for reference in references.records():
            scores = scorer.score(run, self._task.pool, run.read_dataset([reference], "reference"))
            records_by_reference.append(scores.records())
        return run.read_scores([_join_scores(records) for records in zip(*records_by_reference, strict=True)])


def _join_scores(records: Sequence[Record]) -> Record:
    """Join one row's records, one for each reference. A row that any of them skipped stays skipped."""
    for record in records:
        if record["skipped"]:
            return record
    scores = [record["score"] for record in records]
    return records[0] | {"score": sum(scores) / len(scores), "scores": scores}


class ScoreFileEntrant:
    """Scores that another tool computed, for the pool that `bench export` wrote."""

    def __init__(self, task: BenchTask, name: str, source: object) -> None:
        self._task = task
        self._name = name
        scores = task.run.read_scores(source)
        if len(scores) != len(task.pool):
            raise InputError(
                f"The scores of {name} are for {len(scores):,} rows, and the pool has {len(task.pool):,}. Score the "
                "pool that `rowsift bench export` writes with these settings."
            )
        self._scores = self._divide_by_reference_set(scores)

    def score(self) -> BenchEntry:
        return BenchEntry(self._name, {}, self._scores, ScoringCost())

    def _divide_by_reference_set(self, scores: Artifact[ScoresSummary]) -> MethodScores:
        """Return scores for each of the task's sets of references. A file with a single list serves for them all."""
        run = self._task.run
        set_names = list(self._task.references)
        table = scores.table()
        if table["row_hash"].null_count:
            run.notice(
                f"The scores of {self._name} have no row_hash, so they are taken to be in the exported pool's order."
            )
        if "scores" not in table.column_names:
            if self._task.aggregate == "matrix" or len(set_names) > 1:
                run.notice(f"{self._name} has one score for each row, which serves for all references alike.")
            return [scores] * len(set_names)
        if len(set_names) == 1:
            return [scores]

        records = table.to_pylist()
        if any(record["scores"] and len(record["scores"]) != len(set_names) for record in records):
            raise InputError(
                f"{self._name} needs one list of scores, or one for each of {', '.join(set_names)}. Mend it."
            )
        return [
            run.read_scores([_keep_one_score(record, column) for record in records]) for column in range(len(set_names))
        ]


def _keep_one_score(record: Record, column: int) -> Record:
    score = record["scores"][column] if record["scores"] else None
    return record | {"score": score, "scores": None}
