"""`fit`: says which commands can run a model in a device's memory, from its configuration alone.

Each command's steps are checked as they are before a real run, so the plans are those that the jobs would make.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from rowsift._run.fields import ScoreFields, TraceFields
from rowsift._run.messages import encoding_message, running_fields
from rowsift._run.run import Run
from rowsift._shared.option_groups import pick_given
from rowsift._shared.sizes import GIGABYTE
from rowsift.errors import InputError, PreconditionError
from rowsift.options import FitOptions, Model, TrainingOptions
from rowsift.results import FitJob, FitStep, FitSummary
from rowsift.v1.memory_pb2 import MemoryPlan, Planning
from rowsift.workflows import _trace
from rowsift.workflows._scoring import ScoringConfig, make_scorer

# A request must name some rows. Their length plays no part, since `Planning` gives another.
_STAND_IN_ROWS = [{"prompt": "Is this row read?", "completion": " No."}]

# Asks the services about some steps, without starting any.
_Check = Callable[[Run], object]


def fit(run: Run, model: Model, options: FitOptions) -> FitSummary:
    """Plan the usual commands for a model, on a GPU of the given size or else on the server's own device."""
    run = run.without_weights()
    checker = _StepChecker(run, model, options)
    planning = Planning(gpu_bytes=run.device_memory, row_tokens=options["max_length"])

    def plan(check: _Check) -> list[MemoryPlan]:
        plans: list[MemoryPlan] = []
        check(run.planning(planning, plans))
        return plans

    def plan_if_possible(command: str, check: _Check) -> list[MemoryPlan]:
        try:
            return plan(check)
        except InputError as error:
            run.notice(f"`{command}` is left out, because it cannot run with any memory. {error}")
            return []

    training = plan(checker.train)
    if not training:
        raise PreconditionError("The server does not know the size of its workers' GPUs. Give it in --device-memory.")
    evaluation = plan(checker.evaluate)
    method = options["method"]
    scoring = plan(partial(checker.score, method=method))
    cleaning = plan(partial(checker.score, method="spans")) if method == "auto" else scoring
    if not scoring:
        run.notice(f"{method} runs no model, so there is nothing to plan for `score`.")
    full_training = [] if options["tuning"] else plan_if_possible("train --tuning full", checker.train_all_weights)
    plans_by_job = {
        "curate": scoring + training + evaluation,
        "clean": cleaning + training + evaluation,
        "score": scoring,
        "grad-sim": plan_if_possible("score --method grad-sim", partial(checker.score, method="grad-sim")),
        "trace": plan_if_possible("trace", checker.trace),
        "train": training,
        "train-full": full_training,
        "eval": evaluation,
        "eval-generation": plan(partial(checker.evaluate, mode="generation")),
    }
    estimate = training[0].estimate
    return {
        "model": run.name_of(model),
        "parameter_count": estimate.parameter_count,
        "quantization": options["quantization"] or checker.saved_quantization,
        "device": "GPU" if estimate.is_gpu else "CPU",
        "device_gb": _gigabytes(estimate.device_bytes),
        "row_tokens": estimate.row_tokens,
        "jobs": [_describe_job(name, plans) for name, plans in plans_by_job.items() if plans],
        "notices": run.notices,
    }


class _StepChecker:
    """Has each kind of step checked for one model, with the user's settings."""

    def __init__(self, run: Run, model: Model, options: FitOptions) -> None:
        self._options = options
        self._model = run.read_model(model)
        self._rows = run.read_dataset(_STAND_IN_ROWS, "stand-in row", as_is=True)
        self._running = running_fields(options, encoding_message({"max_length": options["max_length"]}))
        self._scoring = ScoringConfig(
            method=options["method"],
            options=options["options"],
            model=self._model,
            scoring=ScoreFields(parameters=options["parameters"]),
            running=self._running,
            model_is_trained=True,
        )

    @property
    def saved_quantization(self) -> str | None:
        """The format of the weights in the model's files, if they are quantised."""
        return self._model.summary.get("saved_quantization")

    def train(self, run: Run) -> None:
        run.check_train(pick_given(TrainingOptions, self._options), data=self._rows, model=self._model, **self._running)

    def train_all_weights(self, run: Run) -> None:
        settings = {"tuning": "full", "batch_size": self._options["batch_size"]}
        run.check_train(settings, data=self._rows, model=self._model, **self._running)

    def evaluate(self, run: Run, mode: str = "likelihood") -> None:
        run.check_evaluate(benchmark=self._rows, model=self._model, mode=mode, **self._running)

    def score(self, run: Run, method: str) -> None:
        """Check the steps of a method. The user's `--option` is only for the one that the user named."""
        config = self._scoring
        if method != config.method:
            config = replace(config, method=method, options=None)
        make_scorer(run, config).check(run, self._rows, self._rows)

    def trace(self, run: Run) -> None:
        """Check both steps of a trace that has no index."""
        spec: TraceFields = {
            "pool": self._rows,
            "question": self._rows,
            "model": self._model,
            "parameters": self._options["parameters"],
            "precision": self._running["precision"],
            "quantization": self._running["quantization"],
            "encoding": self._running["encoding"],
        }
        _trace.check(run, spec)


def _describe_job(name: str, plans: Sequence[MemoryPlan]) -> FitJob:
    steps = [describe_step(plan) for plan in plans]
    return {
        "name": name,
        "peak_gb": max(step["peak_gb"] for step in steps),
        "fits": all(step["fits"] for step in steps),
        "steps": steps,
    }


def describe_step(plan: MemoryPlan) -> FitStep:
    """Return a plan that has an estimate as plain values."""
    estimate = plan.estimate
    return {
        "step": estimate.job,
        "peak_gb": _gigabytes(estimate.peak_bytes),
        "parts_gb": {name: _gigabytes(size) for name, size in sorted(estimate.parts.items())},
        "fits": estimate.fits,
        "refused": estimate.is_refused,
        "row_tokens": estimate.row_tokens,
        "precision": estimate.precision,
        "parameters": plan.parameters or None,
        "batch_tokens": estimate.batch_tokens,
        "checkpointing": estimate.checkpointing,
        "changes": list(plan.notices),
        "remedies": [{"flags": remedy.flags, "peak_gb": _gigabytes(remedy.peak_bytes)} for remedy in estimate.remedies],
        "needed_gb": _gigabytes(estimate.needed_bytes) if estimate.needed_bytes else None,
    }


def _gigabytes(byte_count: int) -> float:
    return round(byte_count / GIGABYTE, 3)
