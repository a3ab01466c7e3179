"""Chooses rows, and tests the choice against controls that are trained and measured in the same way."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

from rowsift import _figures, _outputs
from rowsift._artifact import Artifact
from rowsift._places import StrPath
from rowsift._steps import Steps
from rowsift.errors import InputError
from rowsift.v1.common_pb2 import Encoding
from rowsift.workflows import _estimates, _evaluation, _findings, _scoring
from rowsift.workflows._evaluation import Benchmark
from rowsift.workflows._findings import Arm

FILES = ("selected.jsonl", "summary.json", "report.html")
# Indexing the references, as DATE-LM does, picks the longest rows. A control should be the stronger form.
_BM25 = {"index": "pool"}


@dataclass(frozen=True, kw_only=True)
class Plan:
    pool: Any
    reference: Any
    benchmarks: Sequence[Any]
    examples: Any
    model: Any
    score_model: Any
    method: str
    scoring: Mapping[str, Any]
    round_robin: bool
    options: Mapping[str, Any] | None
    budget: Mapping[str, Any]
    groups: Mapping[str, Any]
    dedupe: bool
    temperature: float | None
    keep_leaks: bool
    draws: int
    # False stops the run once the rows are chosen.
    train: bool
    dry_run: bool
    training: Mapping[str, Any]
    evaluation: Mapping[str, Any]
    metric: str | None
    precision: str
    encoding: Encoding


def run(steps: Steps, plan: Plan, output: StrPath | None) -> dict[str, Any]:
    from rowsift.reports import _curate as report

    if plan.train and (not plan.benchmarks or plan.model is None):
        missing = "--model" if plan.benchmarks else "--benchmark"
        raise InputError(f"Testing the chosen rows needs {missing}. Give it, or stop before the test with --no-train.")
    if plan.metric not in (None, *_figures.NAMES):
        raise InputError(f"--metric cannot be {plan.metric!r}. Give acc, acc_norm or loss.")
    if plan.draws < 2:
        raise InputError(f"--draws cannot be {plan.draws}: it takes two to show how much they vary. Give 2 or more.")
    inputs = (plan.pool, plan.reference, *_evaluation.files(plan.benchmarks), plan.examples)
    folder = None if output is None else _outputs.check_folder(output, FILES, inputs)
    curation = _Curation(steps, plan)
    if plan.dry_run:
        return curation.estimate()
    summary = curation.carry_out()
    if folder:
        with _outputs.staged(folder, folder) as stage:
            curation.selected.save(stage / "selected.jsonl")
            (stage / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
            (stage / "report.html").write_text(report.render(summary), encoding="utf-8", errors="backslashreplace")
    return summary


class _Curation:
    selected: Artifact

    def __init__(self, steps: Steps, plan: Plan) -> None:
        self._steps, self._plan, self._started = steps, plan, time.monotonic()
        self._pool = steps.dataset(plan.pool, "pool")
        self._references = None if plan.reference is None else steps.dataset(plan.reference, "references")
        settings = {**plan.evaluation, "mode": plan.evaluation["mode"] or ("loss" if plan.metric == "loss" else None)}
        self._benchmarks = _evaluation.read(steps, plan.benchmarks, plan.examples, settings)
        if self._benchmarks and plan.metric and self._benchmarks[0].by_loss != (plan.metric == "loss"):
            raise InputError(
                f"The benchmark's mode gives no {plan.metric}. Leave out --metric, or give another --mode."
            )
        steps.check_columns()
        self._model = None if plan.model is None else steps.model(plan.model)
        self._running = {"model": self._model, "precision": plan.precision, "encoding": plan.encoding}
        whole = plan.training.get("objective") == "pretrain"
        self._counting = {"model": self._model, "encoding": plan.encoding, "whole_rows": whole}
        self._seed = plan.training.get("seed") or 0
        running = {"precision": plan.precision, "encoding": plan.encoding}
        scorer, shared = plan.score_model or plan.model, plan.score_model is None
        wanted = _scoring.Plan(plan.method, plan.options, scorer, (), plan.scoring, running, True, shared)
        self._scoring = _scoring.Scoring(steps, wanted)

    def _prepare(self) -> tuple[Artifact, Artifact | None, list[Artifact]]:
        """Whatever can fail in seconds. It returns the screened pool and references, and the random draws."""
        plan = self._plan
        self._scoring.check(self._pool, self._references)
        if plan.round_robin and plan.scoring["aggregate"] not in ("group", "matrix"):
            raise InputError("--round-robin needs a score for each reference. Give --aggregate matrix or group.")
        self._steps.check_train(plan.training, data=self._pool, **self._running)
        pool = self._screened(self._pool, "pool")
        references = self._references and self._screened(self._references, "references")
        return pool, references, [self._select(pool, seed=self._seed + number) for number in range(1, plan.draws + 1)]

    def estimate(self) -> dict[str, Any]:
        """Each kind of step is timed once, in the order of a real run, since that decides which models are loaded."""
        steps, plan = self._steps, self._plan
        pool, references, (draw, *_) = self._prepare()
        rows, lines, prepared = draw.summary["rows"], list[dict[str, Any]](), time.monotonic() - self._started

        def sample(source: Artifact, count: int) -> Artifact:
            return steps.select(pool=source, keep=count, seed=count)

        def add(step: str, runs: int, total: int, run: Callable[[int], Artifact], warms_up: bool = True) -> Artifact:
            found = _estimates.timed(steps, total, run, warms_up=warms_up)
            figures = {"seconds": runs * found.seconds, "peak_bytes": found.peak_bytes, "sample": found.sample}
            lines.append({"step": step, "runs": runs, "rows": total, **figures})
            return found.artifact

        method, usable = plan.method, pool.summary["rows"] - pool.summary["skipped"]
        if self._scoring.can_be_sampled:
            scores = add("score", 1, usable, lambda count: self._scoring.run(sample(pool, count), references))
            method = scores.summary["method"]
        else:
            steps.notice(f"A sample cannot show how long {method} takes to score, so that is not in the estimate.")
        if plan.train:
            arms = 1 + bool(references) + plan.draws
            model = add("train", arms, rows, lambda count: self._train("a sample", sample(draw, count)), False)
            for one in self._benchmarks:
                total = min(one.items.summary["rows"], one.spec["limit"] or one.items.summary["rows"])
                add(f"evaluate on {one.name}", arms + 1, total, partial(self._evaluate_some, model, one))
        return {
            "dry_run": True,
            "method": method,
            "pool": _findings.counts(plan.pool, pool),
            "selected": {"rows": rows},
            "plan": lines,
            "seconds": prepared + sum(one["seconds"] for one in lines),
            "peak_bytes": max((one["peak_bytes"] for one in lines), default=0),
            "notices": steps.notices,
        }

    def _evaluate_some(self, model: Artifact, benchmark: Benchmark, count: int) -> Artifact:
        return self._evaluate("a sample", model, benchmark, limit=count)

    def carry_out(self) -> dict[str, Any]:
        steps, plan = self._steps, self._plan
        pool, references, draws = self._prepare()
        untrained = [self._evaluate("the untrained model", self._model, one) for one in self._benchmarks if plan.train]

        scores = self._scoring.run(self._pool, references, trainable=pool)
        method = scores.summary["method"]
        self.selected = self._select(
            pool, scores=scores, temperature=plan.temperature, round_robin=plan.round_robin, seed=42 + self._seed
        )
        arms, tests = [], []
        if plan.train:
            choices = [(method, "chosen", self.selected, 0)]
            if lexical := self._by_bm25(pool, references, scores):
                choices.append(("bm25 control" if method == "bm25" else "bm25", "bm25", lexical, 0))
            choices += [(f"random {number}", "random", rows, number) for number, rows in enumerate(draws, start=1)]
            arms = [self._arm(*choice) for choice in choices]
            arms.insert(-plan.draws, Arm("untrained", "untrained", None, None, untrained))
            tests = [self._test(arms, number) for number in range(len(self._benchmarks))]
        found = _findings.judge(method, self.selected, tests)
        for caution in _findings.cautions(found["arms"]):
            steps.notice(caution)
        first = self._benchmarks[0] if self._benchmarks else None
        return {
            "format_version": 1,
            "rowsift": version("rowsift"),
            **found,
            "method": method,
            "metric": tests[0]["metric"] if tests else plan.metric or "acc",
            "model": _findings.name_of(plan.model),
            "score_model": _findings.name_of(plan.score_model),
            "pool": _findings.counts(plan.pool, pool),
            "references": references and _findings.counts(plan.reference, references),
            "benchmark": first
            and {
                "name": first.name,
                "items": tests[0]["items"] if tests else first.items.summary["rows"],
                "artifact": first.items.id,
            },
            "leaks_kept": plan.keep_leaks,
            "selected": {"rows": self.selected.summary["rows"], "artifact": self.selected.id},
            "scores": {"meaning": scores.summary["meaning"], "artifact": scores.id},
            **_findings.extremes(pool, scores),
            "settings": {
                "scoring": scores.spec,
                "selection": self.selected.spec,
                "training": arms[0].model.spec if arms and arms[0].model else None,
                "evaluation": arms[0].results[0].spec if arms else None,
            },
            "notices": steps.notices,
        }

    def _screened(self, rows: Artifact, name: str) -> Artifact:
        plan = self._plan
        screened = self._steps.screen(
            f"Screening the {name}",
            dataset=rows,
            benchmarks=[one.items.id for one in self._benchmarks],
            keep_leaks=plan.keep_leaks,
            dedupe=plan.dedupe and name == "pool",
            **self._counting,
        )
        total, leaks, skipped = (screened.summary[key] for key in ("rows", "leaks", "skipped"))
        if leaks == total and not plan.keep_leaks:
            raise InputError(
                f"Every row of the {name} holds a test item, so a gain would prove nothing. Give {name} from outside "
                "the benchmark, or allow it with --keep-leaks."
            )
        if skipped == total:
            raise InputError(f"No row of the {name} can be used. For the first, {_findings.first_reason(screened)}.")
        if leaks:
            fate = "kept, so any gain may be memory" if plan.keep_leaks else "kept out of every arm"
            self._steps.notice(f"{leaks:,} of {total:,} rows of the {name} hold a test item, and are {fate}.")
        if repeats := screened.summary.get("duplicates"):
            self._steps.notice(f"{repeats:,} of {total:,} rows of the pool repeat an earlier one, and are left out.")
        return screened

    def _select(self, pool: Artifact, **spec: Any) -> Artifact:
        return self._steps.select(pool=pool, **self._counting, **self._plan.budget, **self._plan.groups, **spec)

    def _by_bm25(self, pool: Artifact, references: Artifact | None, scores: Artifact) -> Artifact | None:
        """None if BM25 is the chosen method as it stands, or has no words to work with."""
        try:
            lexical = self._steps.score("Scoring by BM25", _BM25, pool=self._pool, references=references, method="bm25")
            return None if lexical.id == scores.id else self._select(pool, scores=lexical)
        except InputError as error:
            self._steps.notice(f"There is no BM25 arm. {error}")
            return None

    def _arm(self, name: str, role: str, rows: Artifact, offset: int) -> Arm:
        """Each random draw also trains from its own seed, so that their spread holds both kinds of chance."""
        model = self._train(name, rows, offset)
        return Arm(name, role, rows, model, [self._evaluate(name, model, one) for one in self._benchmarks])

    def _train(self, name: str, rows: Artifact, offset: int = 0) -> Artifact:
        settings = {**self._plan.training, "seed": self._seed + offset}
        return self._steps.train(f"Training on {name}", settings, data=rows, **self._running)

    def _evaluate(self, name: str, model: Artifact | None, benchmark: Benchmark, **changes: Any) -> Artifact:
        plan, how = self._plan, Encoding()
        # A limit on the length of training rows is no reason to cut test items. An lm-eval task has its own prompts.
        if "task" not in benchmark.items.summary:
            how.CopyFrom(plan.encoding)
            how.ClearField("max_length")
        spec = {**benchmark.spec, "model": model, "precision": plan.precision, "encoding": how, **changes}
        with self._steps.about(benchmark.name if len(self._benchmarks) > 1 else None):
            return self._steps.evaluate(f"Evaluating {name}", **spec)

    def _test(self, arms: list[Arm], number: int) -> dict[str, Any]:
        """All arms on one benchmark."""
        plan, benchmark, results = self._plan, self._benchmarks[number], [arm.results[number] for arm in arms]
        metric = "loss" if benchmark.by_loss else "acc_norm" if plan.metric == "acc_norm" else "acc"
        untrained = results[-plan.draws - 1]
        comparison = self._steps.compare(results[: -plan.draws], results[-plan.draws :], metric, fixed=[untrained])
        return _findings.describe(benchmark.name, arms, results, comparison)
