"""Trains a model on several choices of rows, the arms, and measures them all in the same way."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rowsift._artifact import Artifact
from rowsift._messages import encoding
from rowsift._steps import Steps
from rowsift.errors import InputError
from rowsift.workflows import _evaluation, _findings, _scoring
from rowsift.workflows._evaluation import Benchmark
from rowsift.workflows._findings import Arm, Test
from rowsift.workflows._plans import Plan

# Indexing the references, as DATE-LM does, picks the longest rows. Where Rowsift chooses, it takes the stronger form.
BM25: dict[str, Any] = {"index": "pool"}


def benchmarks(steps: Steps, plan: Plan, sources: Sequence[Any]) -> list[Benchmark]:
    settings = plan.some("limit", "shots", "max_new_tokens") | steps.grading(plan.grader, plan.grader_options)
    settings["mode"] = plan.mode or ("loss" if plan.metric == "loss" else None)
    found = _evaluation.read(steps, sources, plan.examples, settings)
    if found and plan.metric and found[0].by_loss != (plan.metric == "loss"):
        raise InputError(f"The benchmark's mode gives no {plan.metric}. Leave out --metric, or give another --mode.")
    return found


class Trial:
    """Made once every file of rows is read. `tests` hold the items that no arm may be trained on."""

    def __init__(self, steps: Steps, plan: Plan, pool: Artifact, tests: Sequence[Benchmark]) -> None:
        steps.check_columns()
        self.steps, self.plan, self.pool, self.tests = steps, plan, pool, tests
        self.model = None if plan.model is None else steps.model(plan.model)
        self._encoding = encoding(plan.template, plan.max_length, plan.eos, plan.system)
        self._running = {"precision": plan.precision, "encoding": self._encoding}
        whole = plan.training.get("objective") == "pretrain"
        self._counting = {"model": self.model, "encoding": self._encoding, "whole_rows": whole}
        steps.check_train(plan.training, data=pool, model=self.model, **self._running)

    def scoring(self, method: str, options: Mapping[str, Any] | None) -> _scoring.Scoring:
        plan, is_trained = self.plan, self.plan.score_model is None
        scorer, how = plan.model if is_trained else plan.score_model, plan.some("parameters", "aggregate", "block")
        if method == "auto" and scorer is None:
            options = BM25 | dict(options or {})
        return _scoring.Scoring(
            self.steps, _scoring.Plan(method, options, scorer, (), how, self._running, True, is_trained)
        )

    def screened(
        self, rows: Artifact, name: str, against: Sequence[Benchmark] | None = None, *, dedupe: bool = False
    ) -> Artifact:
        keep_leaks, items = self.plan.keep_leaks, [one.items for one in (self.tests if against is None else against)]
        screened = self.steps.screen(
            f"Screening the {name}",
            dataset=rows,
            benchmarks=items,
            keep_leaks=keep_leaks,
            dedupe=dedupe,
            **self._counting,
        )
        total, leaks, skipped = (screened.summary[key] for key in ("rows", "leaks", "skipped"))
        if leaks == total and not keep_leaks:
            raise InputError(
                f"Every row of the {name} holds a test item, so a gain would prove nothing. Give test items that "
                "differ from those rows, or allow it with --keep-leaks."
            )
        if skipped == total:
            first = screened._columns("place", "skipped")[:1].to_pylist()[0]
            raise InputError(
                f"No row of the {name} can be used. At {first['place']}, {first['skipped']}. Mend the rows."
            )
        if leaks:
            fate = "kept, so any gain may be memory" if keep_leaks else "kept out of every arm"
            self.steps.notice(f"{leaks:,} of {total:,} rows of the {name} hold a test item, and are {fate}.")
        if repeats := screened.summary.get("duplicates"):
            self.steps.notice(f"{repeats:,} of {total:,} rows of the {name} repeat an earlier one, and are left out.")
        return screened

    def select(self, pool: Artifact, **spec: Any) -> Artifact:
        return self.steps.select(pool=pool, **self._counting, **spec)

    def draws(self, pool: Artifact, **budget: Any) -> list[Artifact]:
        return [self.select(pool, seed=self.plan.seed + number, **budget) for number in range(1, self.plan.draws + 1)]

    def train(self, name: str, rows: Artifact, offset: int = 0) -> Artifact:
        settings = {**self.plan.training, "seed": self.plan.seed + offset}
        return self.steps.train(f"Training on {name}", settings, data=rows, model=self.model, **self._running)

    def evaluate(self, name: str, model: Artifact | None, benchmark: Benchmark, **changes: Any) -> Artifact:
        # A limit on the length of training rows is no reason to cut test items. An lm-eval task has its own prompts.
        how = type(self._encoding)()
        if "task" not in benchmark.items.summary:
            how.CopyFrom(self._encoding)
            how.ClearField("max_length")
        spec = {**benchmark.spec, "model": model, "precision": self.plan.precision, "encoding": how, **changes}
        with self.steps.about(benchmark.name if len(self.tests) > 1 else None):
            return self.steps.evaluate(f"Evaluating {name}", **spec)

    def arm(self, name: str, role: str, rows: Artifact | None, on: Sequence[Benchmark], offset: int = 0) -> Arm:
        """With no rows, the model as it came."""
        model = rows and self.train(name, rows, offset)
        return Arm(name, role, rows, model, {one: self.evaluate(name, model or self.model, one) for one in on})

    def untrained(self, on: Sequence[Benchmark]) -> Arm:
        return replace(self.arm("the untrained model", "untrained", None, on), name="untrained")

    def controls(self, draws: Sequence[Artifact], on: Sequence[Benchmark]) -> list[Arm]:
        """Each also trains from its own seed, so that their spread holds both kinds of chance."""
        return [self.arm(f"random {number}", "random", rows, on, number) for number, rows in enumerate(draws, start=1)]

    def metric(self, benchmark: Benchmark) -> str:
        return "loss" if benchmark.by_loss else "acc_norm" if self.plan.metric == "acc_norm" else "acc"

    def test(self, arms: Sequence[Arm], benchmark: Benchmark, *, unwanted: bool = False) -> Test:
        results = [arm.results[benchmark] for arm in arms]
        return self._compared(benchmark.name, arms, results, metric=self.metric(benchmark), unwanted=unwanted)

    def robustness(self, arm: Arm, originals: Benchmark, variants: Benchmark) -> Artifact:
        results = {"name": arm.name, "originals": arm.results[originals].id, "variants": [arm.results[variants].id]}
        return self.steps.robustness(models=[results], metric=self.metric(originals))

    def test_variants(self, arms: Sequence[Arm], originals: Benchmark, variants: Benchmark) -> dict[str, Any]:
        measured = [self.robustness(arm, originals, variants) for arm in arms]
        counts = measured[0].summary["sets"][0]["models"][0]
        return {
            "name": variants.name,
            **{key: counts[key] for key in ("originals", "variants")},
            **{one: self._compared(variants.name, arms, measured, metric=one) for one in ("oa", "ara", "rla", "cra")},
        }

    def _compared(self, name: str | None, arms: Sequence[Arm], results: Sequence[Artifact], **spec: Any) -> Test:
        """The random arms come last."""
        fixed, draws = [one for arm, one in zip(arms, results, strict=True) if arm.role == "untrained"], self.plan.draws
        comparison = self.steps.compare(results=results[:-draws], controls=results[-draws:], fixed=fixed, **spec)
        return _findings.describe(name, arms, results, comparison)
