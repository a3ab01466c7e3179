"""Chooses rows, and tests the choice against controls that are trained and measured in the same way."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from rowsift import _outputs
from rowsift._artifact import Artifact
from rowsift._places import StrPath
from rowsift._steps import Steps
from rowsift.errors import InputError
from rowsift.v1.common_pb2 import Encoding
from rowsift.workflows import _findings, _scoring
from rowsift.workflows._findings import Arm

FILES = ("selected.jsonl", "summary.json", "report.html")
# Indexing the references, as DATE-LM does, picks the longest rows. A control should be the stronger form.
_BM25 = {"index": "pool"}


@dataclass(frozen=True, kw_only=True)
class Plan:
    pool: Any
    reference: Any
    benchmark: Any
    examples: Any
    model: Any
    method: str
    scoring: Mapping[str, Any]
    round_robin: bool
    options: Mapping[str, Any] | None
    budget: Mapping[str, Any]
    temperature: float | None
    keep_leaks: bool
    draws: int
    # False stops the run once the rows are chosen.
    train: bool
    training: Mapping[str, Any]
    evaluation: Mapping[str, Any]
    metric: str
    precision: str
    encoding: Encoding


def run(steps: Steps, plan: Plan, output: StrPath | None) -> dict[str, Any]:
    from rowsift.reports import _curate as report

    if plan.train and (plan.benchmark is None or plan.model is None):
        missing = "--benchmark" if plan.benchmark is None else "--model"
        raise InputError(f"Testing the chosen rows needs {missing}. Give it, or stop before the test with --no-train.")
    if plan.metric not in ("acc", "acc_norm"):
        raise InputError(f"--metric cannot be {plan.metric!r}. Give acc or acc_norm.")
    if plan.draws < 2:
        raise InputError(f"--draws cannot be {plan.draws}: it takes two to show how much they vary. Give 2 or more.")
    inputs = (plan.pool, plan.reference, plan.benchmark, plan.examples)
    folder = None if output is None else _outputs.check_folder(output, FILES, inputs)
    curation = _Curation(steps, plan)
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
        self._steps, self._plan = steps, plan
        self._pool = steps.dataset(plan.pool, "pool")
        self._references = None if plan.reference is None else steps.dataset(plan.reference, "references")
        self._items = self._examples = None
        if plan.benchmark is not None:
            self._items, self._examples = steps.test_items(plan.benchmark, plan.examples, plan.evaluation["shots"])
        steps.check_columns()
        self._model = None if plan.model is None else steps.model(plan.model)
        self._running = {"model": self._model, "precision": plan.precision, "encoding": plan.encoding}
        whole = plan.training.get("objective") == "pretrain"
        self._counting = {"model": self._model, "encoding": plan.encoding, "whole_rows": whole}
        self._seed = plan.training.get("seed") or 0

    def carry_out(self) -> dict[str, Any]:
        """Whatever can fail in seconds comes before whatever takes hours."""
        steps, plan = self._steps, self._plan
        running = {"precision": plan.precision, "encoding": plan.encoding}
        wanted = _scoring.Plan(plan.method, plan.options, plan.model, (), plan.scoring, running, model_is_trained=True)
        scoring = _scoring.Scoring(steps, wanted)
        scoring.check(self._pool, self._references)
        if plan.round_robin and plan.scoring["aggregate"] not in ("group", "matrix"):
            raise InputError("--round-robin needs a score for each reference. Give --aggregate matrix or group.")
        steps.check_train(plan.training, data=self._pool, **self._running)
        pool = self._screened(self._pool, "pool")
        references = self._references and self._screened(self._references, "references")
        draws = [self._select(pool, seed=self._seed + number) for number in range(1, plan.draws + 1)]
        untrained = self._evaluate("the untrained model", self._model) if plan.train else None

        scores = scoring.run(self._pool, references, trainable=pool)
        method = scores.summary["method"]
        self.selected = self._select(
            pool, scores=scores, temperature=plan.temperature, round_robin=plan.round_robin, seed=42 + self._seed
        )
        arms, comparison = [], None
        if untrained:
            choices = [(method, "chosen", self.selected, 0)]
            if lexical := self._by_bm25(pool, references, scores):
                choices.append(("bm25 control" if method == "bm25" else "bm25", "bm25", lexical, 0))
            choices += [(f"random {number}", "random", rows, number) for number, rows in enumerate(draws, start=1)]
            arms = [self._arm(*choice) for choice in choices]
            arms.insert(-plan.draws, Arm("untrained", "untrained", None, None, untrained))
            results = [arm.result for arm in arms]
            comparison = steps.compare(results[: -plan.draws], results[-plan.draws :], plan.metric, fixed=[untrained])
        found = _findings.judge(method, self.selected, arms, comparison)
        for caution in _findings.cautions(found["arms"]):
            steps.notice(caution)
        return {
            "format_version": 1,
            "rowsift": version("rowsift"),
            **found,
            "method": method,
            "metric": plan.metric,
            "model": _findings.name_of(plan.model),
            "pool": _findings.counts(plan.pool, pool),
            "references": references and _findings.counts(plan.reference, references),
            "benchmark": self._items
            and {
                "name": _findings.name_of(plan.benchmark),
                "items": comparison.summary["items"] if comparison else self._items.summary["rows"],
                "artifact": self._items.id,
            },
            "leaks_kept": plan.keep_leaks,
            "selected": {"rows": self.selected.summary["rows"], "artifact": self.selected.id},
            "scores": {"meaning": scores.summary["meaning"], "artifact": scores.id},
            **_findings.extremes(pool, scores),
            "settings": {
                "scoring": scores.spec,
                "selection": self.selected.spec,
                "training": arms[0].model.spec if arms and arms[0].model else None,
                "evaluation": arms[0].result.spec if arms else None,
            },
            "notices": steps.notices,
        }

    def _screened(self, rows: Artifact, name: str) -> Artifact:
        plan = self._plan
        screened = self._steps.screen(
            f"Screening the {name}",
            dataset=rows,
            benchmark=self._items,
            keep_leaks=plan.keep_leaks,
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
        return screened

    def _select(self, pool: Artifact, **spec: Any) -> Artifact:
        return self._steps.select(pool=pool, **self._counting, **self._plan.budget, **spec)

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
        settings = {**self._plan.training, "seed": self._seed + offset}
        model = self._steps.train(f"Training on {name}", settings, data=rows, **self._running)
        return Arm(name, role, rows, model, self._evaluate(name, model))

    def _evaluate(self, name: str, model: Artifact | None) -> Artifact:
        plan = self._plan
        # A limit on the length of training rows is no reason to cut test items. An lm-eval task has its own prompts.
        asked = self._items and "task" not in self._items.summary and plan.encoding.HasField("template")
        return self._steps.evaluate(
            f"Evaluating {name}",
            benchmark=self._items,
            examples=self._examples,
            model=model,
            precision=plan.precision,
            encoding=Encoding(template=plan.encoding.template) if asked else None,
            **plan.evaluation,
        )
