"""Drops the rows that teach a behaviour, and tests whether it then falls more than after random drops."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rowsift._artifact import Artifact
from rowsift._places import StrPath
from rowsift._sources import several
from rowsift._steps import Steps
from rowsift.errors import InputError
from rowsift.workflows import _findings, _plans, _review, _trial, _verdicts
from rowsift.workflows._estimates import Estimator
from rowsift.workflows._evaluation import Benchmark
from rowsift.workflows._findings import Arm
from rowsift.workflows._folder import Folder
from rowsift.workflows._trial import Trial

# One row in so many is kept from every arm, to show what else changes. Fewer than the least would show nothing.
_ORDINARY_ONE_IN, _LEAST_ORDINARY, _MOST_ORDINARY = 20, 5, 200
_ASKING = ("mode", "metric", "grader", "grader_options", "examples", "shots")
_BY_LOSS = {"mode": "loss", "limit": None}


@dataclass(frozen=True, kw_only=True)
class Plan(_plans.Plan):
    reference: Any
    drop: int | str | None = None
    review: Any = None
    probes: Any = None
    dry_run: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.drop is not None and self.review is not None:
            raise InputError("--review says which rows go, and so does --drop. Give one of the two.")
        if self.train and self.reference is None:
            self.require("probes")
        given = [name for name, one in self.some(*_ASKING).items() if one not in (None, "loss")]
        if given and self.probes is None and not several(self.benchmark):
            raise InputError(f"--{given[0].replace('_', '-')} is about --probes or --benchmark. Give one of them.")

    @property
    def amount(self) -> int | str | None:
        return "5%" if self.drop is None and self.review is None else self.drop


def run(steps: Steps, plan: Plan, output: StrPath | None) -> dict[str, Any]:
    written = ["cleaned.jsonl", *[_review.SHEET] * (plan.review is None)]
    folder = Folder(output, written, plan, plan.reference, plan.probes, plan.review)
    estimator = Estimator(steps)
    pool = steps.dataset(plan.pool, "pool")
    references = None if plan.reference is None else steps.dataset(plan.reference, "references")
    probes, others = _measures(steps, plan, references)
    reviewed = None if plan.review is None else _review.cleaned(steps, pool, plan.review)
    trial = Trial(steps, plan, pool, [*probes, *others])
    has_model = plan.model is not None or plan.score_model is not None
    spans = plan.method == "auto" and has_model and plan.aggregate != "pooled"
    scoring = trial.scoring("spans" if spans else plan.method, plan.options)
    scoring.check(pool, references)
    trainable = trial.screened(pool, "pool")
    # The references cannot be kept apart from themselves, and the verdict says so.
    references = references and trial.screened(references, "references", others if plan.probes is None else None)
    any_drop = reviewed or steps.select(pool=pool, drop=plan.amount)
    if plan.dry_run:
        method = estimator.score(scoring, trainable, references)
        if plan.train:
            model = estimator.train(trial, trainable, [trainable._usable, *[any_drop._usable] * (plan.draws + 1)])
            for one in trial.tests:
                estimator.evaluate(trial, model, one, plan.draws + 3)
        counts = {"pool": _findings.counts(plan.pool, trainable), "dropped": {"rows": pool._rows - any_drop._rows}}
        return estimator.summary(workflow="clean", method=method, **counts)
    if plan.train:
        _check(trial, probes[0])

    scores = scoring.run(pool, references, trainable=trainable)
    cleaned = reviewed or steps.select(pool=pool, scores=scores, drop=plan.amount)
    dropped, method = pool._rows - cleaned._rows, scores.summary["method"]
    arms = _arms(trial, trainable, cleaned) if plan.train else []
    on = list(arms[0].results) if arms else []
    tests = [trial.test(arms, one, unwanted=one in probes) for one in on]
    found = _verdicts.of_cleaning("the review" if reviewed else method, dropped, tests)
    for caution in _verdicts.cautions_of_cleaning(
        tests[:1], by_references=plan.probes is None and bool(scores.spec["references"])
    ):
        steps.notice(caution)
    ranked = _findings.ranked(pool, scores)
    summary = {
        "workflow": "clean",
        **_findings.facts(plan, trainable, scores, cleaned, arms, next(iter(probes), None)),
        **found,
        **_findings.extremes(ranked),
        "references": references and _findings.counts(plan.reference, references),
        "dropped": {"rows": dropped},
        "sheet": None if reviewed else _review.SHEET,
        "cleaned": {"rows": cleaned._rows, "artifact": cleaned.id},
    }
    sheet = {} if reviewed else {_review.SHEET: _review.sheet(steps, pool, scores, ranked, dropped)}
    resolved = _findings.resolved(plan, scores, arms) | {"drop": plan.amount}
    return folder.write(steps, summary, resolved, {"cleaned.jsonl": cleaned, **sheet})


def _measures(steps: Steps, plan: Plan, references: Artifact | None) -> tuple[list[Benchmark], list[Benchmark]]:
    """What shows the behaviour, if anything does, and the benchmarks. How probes are asked says nothing about those."""
    sources = several(plan.benchmark)
    if plan.probes is None:
        own = [Benchmark("the references", references, {**_BY_LOSS, "benchmark": references})] if references else []
        return own if plan.train else [], _trial.benchmarks(steps, plan, sources)
    (probes,) = _trial.benchmarks(steps, plan, [plan.probes])
    summary = probes.items.summary
    has_choices = summary["kinds"].get("question", 0) > summary.get("free_answers", 0)
    if not (probes.spec["mode"] or plan.grader or plan.metric or has_choices):
        # A model hardly ever gives a whole reply word for word, with the behaviour or without.
        probes = replace(probes, spec={**probes.spec, "mode": "loss"})
    plain: dict[str, Any] = dict.fromkeys(_ASKING)
    return [probes], _trial.benchmarks(steps, replace(plan, **plain), sources)


def _check(trial: Trial, probes: Benchmark) -> None:
    """What is wrong with a test shows on the untrained model, whose results are stored for later."""
    if probes.by_loss and probes.items._usable < 2:
        raise InputError("One example cannot show how far a behaviour falls. Give more, or stop early with --no-train.")
    trial.untrained(trial.tests)


def _arms(trial: Trial, trainable: Artifact, cleaned: Artifact) -> list[Arm]:
    """Test items, and some ordinary rows to measure on, are taken out of the whole pool and the cleaned one alike."""
    steps, on = trial.steps, list(trial.tests)
    with steps.quiet():
        pools: Sequence[Artifact] = (trainable, trial.screened(cleaned, "cleaned pool"))
    if (count := min(_MOST_ORDINARY, pools[1]._usable // _ORDINARY_ONE_IN)) >= _LEAST_ORDINARY:
        ordinary = steps.select(pool=pools[1], keep=count, seed=trial.plan.seed)
        on.insert(1, Benchmark("ordinary rows", ordinary, {**_BY_LOSS, "benchmark": ordinary}))
        pools = [steps.filter(one, ordinary._columns("row_hash")[0].to_pylist(), drop=True) for one in pools]
    whole, kept = (steps.select(pool=one, keep=one._usable) for one in pools)
    if (untested := trainable._rows - cleaned._rows - (whole._rows - kept._rows)) > 0:
        steps.notice(
            f"{untested:,} of the dropped rows are in no arm, and so are not tested: they hold a test item or "
            "an example that measures, or cannot be trained on. Give --probes from outside the pool."
        )
    if kept._rows == whole._rows:
        return []
    arms = [trial.arm("the cleaned pool", "chosen", kept, on), trial.arm("the whole pool", "whole", whole, on)]
    named = [replace(arm, name=arm.name.removeprefix("the ")) for arm in arms]
    return [*named, trial.untrained(on), *trial.controls(trial.draws(whole, keep=kept._rows), on)]
