"""The client's methods that take one step each, from reading a file to measuring a model."""

from collections.abc import Mapping, Sequence
from typing import TypeVar, Unpack, overload

from rowsift._client.base import ClientBase
from rowsift._io import in_memory, outputs
from rowsift._io.sources import as_path, endpoint_name, model_inputs, several
from rowsift._run import fields
from rowsift._run.artifact import Artifact, check_model_folder
from rowsift._run.messages import encoding_message, running_fields
from rowsift._run.run import Run
from rowsift._shared.option_groups import pick, pick_given, resolve
from rowsift._shared.places import expanded
from rowsift._shared.wire import from_struct
from rowsift.errors import InputError
from rowsift.options import (
    EncodingOptions,
    EvalOptions,
    FitOptions,
    IndexOptions,
    InspectOptions,
    Model,
    PlainEvalOptions,
    RobustnessOptions,
    Rows,
    RowScores,
    RunningOptions,
    ScoreOptions,
    SelectionOptions,
    SelectOptions,
    StrPath,
    TraceOptions,
    TrainingOptions,
    TrainOptions,
)
from rowsift.results import (
    DatasetSummary,
    EvaluationSummary,
    FitSummary,
    IndexSummary,
    MethodInfo,
    RobustnessSummary,
    ScoresSummary,
    SelectionSummary,
    TraceSummary,
    TrainedModelSummary,
)
from rowsift.workflows import _evaluation, _fit, _robustness, _scoring, _trace

AnyArtifact = TypeVar("AnyArtifact", bound=Artifact[Mapping[str, object]])
# What `inspect` reports about rows in a model's tokens.
_ENCODED_FIGURES = ("skipped", "tokens", "lengths", "max_length", "cut", "first_cut", "unread", "example")


class PipelineMethods(ClientBase):
    """The steps that the workflows are made of."""

    def inspect(
        self, file: Rows, *, model: Model | None = None, **options: Unpack[InspectOptions]
    ) -> Artifact[DatasetSummary]:
        """Read rows into a dataset, whose summary has their `kind`, their number in `rows`, and a `sample`.

        The summary also says how each file was read, how long the rows are and how many are duplicates, and it shows
        an `example` with its targets. With `model`, `encoded` says the same in that model's tokens, and how many rows
        would be cut.
        """
        options = resolve(InspectOptions, options)
        run = self._start_run(options)
        dataset = run.read_dataset(file, "rows")
        run.check_columns()
        if model is not None:
            encoding = encoding_message(options)
            encoded = run.screen("Encoding the rows", dataset=dataset, model=run.read_model(model), encoding=encoding)
            dataset._summary["encoded"] = {name: encoded.summary.get(name) for name in _ENCODED_FIGURES}
        elif options["base_model"] or pick_given(EncodingOptions, options):
            raise InputError(
                "--template, --system, --max-length and the like are about a model's tokens. Give --model."
            )
        return dataset

    def score(
        self,
        pool: Rows,
        reference: Rows | None = None,
        model: Model | None = None,
        *,
        output: StrPath | None = None,
        **options: Unpack[ScoreOptions],
    ) -> Artifact[ScoresSummary]:
        """Score every row of a pool against the references, which are a few examples of what you want.

        The records have `row`, `score`, `skipped` and `row_hash`. With the aggregate "group" or "matrix", they also
        have `scores`, with one for each group or reference.
        """
        options = resolve(ScoreOptions, options)
        checkpoints = several(options["checkpoints"])
        _check_outputs(options, [pool, reference], [model, *checkpoints], output)
        run = self._start_run(options)
        _refuse_method_as_model(run, model)
        rows = run.read_dataset(pool, "pool")
        references = None if reference is None else run.read_dataset(reference, "references")
        run.check_columns()
        config = _scoring.ScoringConfig(
            method=options["method"],
            options=options["options"],
            model=model,
            checkpoints=checkpoints,
            scoring=_scoring.scoring_fields(options),
            running=running_fields(options, encoding_message(options)),
            is_only_step=True,
        )
        return _save(_scoring.make_scorer(run, config).score(run, rows, references), output)

    def index(self, pool: Rows, model: Model, **options: Unpack[IndexOptions]) -> Artifact[IndexSummary]:
        """Store a small sketch of every row's gradient, so that `trace` need not score them all.

        `trace` finds an index of the default size by itself.
        """
        options = resolve(IndexOptions, options)
        run = self._start_run(options)
        return run.index(dimensions=options["dimensions"], **_read_gradient_fields(run, pool, model, options))

    def trace(
        self,
        pool: Rows,
        model: Model,
        prompt: str,
        completion: str,
        *,
        output: StrPath | None = None,
        **options: Unpack[TraceOptions],
    ) -> Artifact[TraceSummary]:
        """Find the rows whose gradients are most like that of one answer.

        The records have `row`, `score`, `place` and `tokens`. With an index, only a shortlist of its best rows is
        scored exactly. `index=False` scores every row even if there is an index.
        """
        options = resolve(TraceOptions, options)
        report = options["report"]
        _check_outputs(options, [pool], [model], output, report)
        run = self._start_run(options)
        question = {"prompt": prompt, "completion": completion}
        gradient_fields = _read_gradient_fields(run, pool, model, options)
        traced = _trace.trace(run, gradient_fields, question, options)
        if report is not None:
            _trace.write_report(traced, question, report)
        return _save(traced, output)

    def select(
        self,
        pool: Rows,
        scores: RowScores | None = None,
        *,
        output: StrPath | None = None,
        **options: Unpack[SelectOptions],
    ) -> Artifact[SelectionSummary]:
        """Keep or drop the highest-scoring rows of a pool. The rows that are left stay in the pool's order.

        `scores` may be a file, an artifact, or records or numbers in memory. Without them, `by` names a column of the
        pool itself.
        """
        options = resolve(SelectOptions, options)
        in_memory.check_same_order(pool, scores)
        model = options["model"]
        _check_outputs(options, [pool, scores], [model], output)
        run = self._start_run(options)
        rows = run.read_dataset(pool, "pool")
        run.check_columns()
        counts_tokens = model is not None and options["keep_tokens"]
        selected = run.select(
            pool=rows,
            scores=run.read_scores(scores, rows, by=options["by"], lowest=options["lowest"]),
            drop=options["drop"],
            seed=options["seed"],
            model=run.read_model(model) if counts_tokens else None,
            encoding=encoding_message(options),
            **pick(SelectionOptions, options),
        )
        return _save(selected, output)

    def train(
        self, data: Rows, model: Model, *, output: StrPath | None = None, **options: Unpack[TrainOptions]
    ) -> Artifact[TrainedModelSummary]:
        """Train a LoRA adapter on some rows, or all of the model's weights with `tuning="full"`."""
        options = resolve(TrainOptions, options)
        if output is not None:
            check_model_folder(output, (data, *model_inputs(model, options["base_model"])))
        run = self._start_run(options)
        rows = run.read_dataset(data, "data")
        run.check_columns()
        settings = pick_given(TrainingOptions, options)
        spec: fields.TrainFields = {
            "data": rows,
            "model": run.read_model(model),
            "precision": options["precision"],
            "quantization": options["quantization"],
            "encoding": encoding_message(options),
        }
        if not options["each_epoch"]:
            return _save(run.train("Training", settings, **spec), output)
        *checkpoints, trained = run.train_by_epoch("Training", settings, **spec)
        if output is not None:
            for epoch, checkpoint in enumerate(checkpoints, start=1):
                checkpoint.save(expanded(output) / f"epoch-{epoch}")
        return _save(trained, output)

    @overload
    def eval(
        self,
        benchmark: Rows,
        model: Model | Sequence[Model] | None = None,
        *,
        output: StrPath | None = None,
        **options: Unpack[PlainEvalOptions],
    ) -> Artifact[EvaluationSummary]: ...

    @overload
    def eval(
        self,
        benchmark: Rows,
        model: Model | Sequence[Model],
        *,
        variants: Rows,
        output: StrPath | None = None,
        **options: Unpack[RobustnessOptions],
    ) -> Artifact[RobustnessSummary]: ...

    @overload
    def eval(
        self,
        benchmark: Rows,
        model: Model | Sequence[Model] | None = None,
        *,
        output: StrPath | None = None,
        **options: Unpack[EvalOptions],
    ) -> Artifact[EvaluationSummary] | Artifact[RobustnessSummary]: ...

    def eval(
        self,
        benchmark: Rows,
        model: Model | Sequence[Model] | None = None,
        *,
        output: StrPath | None = None,
        **options: Unpack[EvalOptions],
    ) -> Artifact[EvaluationSummary] | Artifact[RobustnessSummary]:
        """Measure a model on a benchmark. The summary has `metrics` and their 95% `intervals`.

        The records say how the model did on each item. `model` may also be "endpoint:NAME", or be left out to grade
        saved `predictions`. `benchmark` may be "lm-eval:TASK". If it is a list, the result is that of the first, and
        `benchmarks` has the summary of each.

        With `variants`, which are one set or a list of two, `model` may be a list. `metrics` then also has the first
        model's oa, ara, rla, cra and strict, and `sets` has those for every set, model and type. Each record is then
        a pair of an original and a variant.
        """
        options = resolve(EvalOptions, options)
        sources = several(benchmark)
        models = several(model)
        variant_sets = several(options["variants"])
        has_variants = options["variants"] is not None
        _evaluation.check_arguments(
            sources, models, options["predictions"], has_variants=has_variants, has_output=output is not None
        )
        _check_options_about_variants(options, len(models))
        inputs = [*_evaluation.strip_modes(sources), options["predictions"], options["examples"], *variant_sets]
        _check_outputs(options, inputs, models, output, options["report"])
        run = self._start_run(options)
        running: fields.EvaluateFields = {
            "precision": options["precision"],
            "quantization": options["quantization"],
            "encoding": encoding_message(options),
        }
        if all(endpoint_name(source) for source in models):
            run.notice_no_model("No model runs here", options["quantization"])
        benchmarks = [benchmark.with_spec(running) for benchmark in _evaluation.read_benchmarks(run, sources, options)]
        if variant_sets:
            measured = _robustness.evaluate_with_variants(run, benchmarks[0], models, options)
            return _save(measured, output)
        saved = None if models else run.read_dataset(options["predictions"], "predictions", "PART_PREDICTIONS")
        run.check_columns()
        subject = run.read_subject(models[0]) if models else {"predictions": saved}
        return _save(_evaluation.evaluate_all(run, benchmarks, subject), output)

    def fit(self, model: Model, **options: Unpack[FitOptions]) -> FitSummary:
        """Say which commands can run a model in a GPU's memory, and what to change for those that cannot.

        It reads none of the model's weights. The summary has `jobs`, each with its `name`, its
        `peak_gb`, whether it `fits`, and the plan for each of its `steps`.
        """
        options = resolve(FitOptions, options)
        return _fit.fit(self._start_run(options), model, options)

    def methods(self) -> list[MethodInfo]:
        """List the server's scoring methods, each with its `name`, `description` and default `options`."""
        return [
            {
                "name": method.name,
                "description": method.description,
                "needs_model": method.needs_model,
                "needs_references": method.needs_references,
                "options": from_struct(method.options),
                "aggregates": list(method.aggregates),
                "error": method.error or None,
            }
            for method in self._start_run().list_methods()
        ]


def _refuse_method_as_model(run: Run, model: Model | None) -> None:
    """Refuse a method's name in the model's place, as in `score(pool, references, "bm25")`."""
    is_bare_name = isinstance(model, str) and "/" not in model and not as_path(model)
    if is_bare_name and any(method.name == model for method in run.list_methods()):
        raise InputError(f"--model is {model!r}, which is a scoring method. Give it with --method.")


def _check_outputs(
    options: RunningOptions | SelectOptions,
    sources: Sequence[object],
    models: Sequence[Model | None],
    output: StrPath | None,
    report: StrPath | None = None,
) -> None:
    """Refuse, before any work, an output that cannot be written or that would overwrite an input."""
    if output is None and report is None:
        return
    inputs = [*sources, options["template"]]
    for model in models:
        inputs += model_inputs(model, options["base_model"])
    if output is not None:
        outputs.check_file(output, inputs)
    if report is not None:
        outputs.check_page(report, inputs)


def _check_options_about_variants(options: EvalOptions, model_count: int) -> None:
    if options["variants"] is not None:
        if not several(options["variants"]):
            raise InputError("The list of variants is empty. Give at least one.")
    elif (
        model_count > 1 or options["report"] is not None or options["exclude"] is not None or options["metric"] != "acc"
    ):
        raise InputError("Several models, --report, --exclude and --metric go with --variants. Give that too.")


def _read_gradient_fields(
    run: Run, pool: Rows, model: Model, options: IndexOptions | TraceOptions
) -> fields.GradientFields:
    """Read the pool and the model, and return the fields on which an index and a trace must agree."""
    encoding = encoding_message(options)
    rows = run.read_dataset(pool, "pool")
    run.check_columns()
    return {
        "pool": rows,
        "model": run.read_model(model),
        "parameters": options["parameters"],
        **running_fields(options, encoding),
    }


def _save(artifact: AnyArtifact, output: StrPath | None) -> AnyArtifact:
    """Save an artifact if there is an output, and return it."""
    if output is not None:
        artifact.save(output)
    return artifact
