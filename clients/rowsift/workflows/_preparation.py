"""The first steps of `curate`, `harden` and `clean`, which read the user's inputs and check them before any work."""

import copy
from collections.abc import Sequence
from contextlib import suppress

from rowsift._run.artifact import Artifact
from rowsift._run.messages import encoding_message, running_fields
from rowsift._run.run import Run
from rowsift.errors import InputError, PreconditionError
from rowsift.options import ExperimentOptions
from rowsift.workflows import _evaluation
from rowsift.workflows._configs import ExperimentConfig, HardenConfig
from rowsift.workflows._evaluation import Benchmark
from rowsift.workflows._experiment import ArmSetup
from rowsift.workflows._scoring import Scorer, ScoringConfig, make_scorer, scoring_fields


def read_benchmarks(run: Run, sources: Sequence[object], options: ExperimentOptions) -> list[Benchmark]:
    """Read the benchmarks that arms are measured on. The first must give the metric that the user asked for."""
    metric = options["metric"]
    if metric == "loss" and options["mode"] is None:
        options = options | {"mode": "loss"}
    benchmarks = _evaluation.read_benchmarks(run, sources, options)
    if benchmarks and metric and benchmarks[0].by_loss != (metric == "loss"):
        raise InputError(f"The benchmark's mode gives no {metric}. Leave out --metric, or give another --mode.")
    return benchmarks


def read_arm_setup(
    run: Run, config: ExperimentConfig, pool: Artifact, tests: Sequence[Benchmark], *, names_benchmarks: bool
) -> ArmSetup:
    """Read the model, and check that it can be trained on the pool and evaluated on the tests.

    Call this once every file of rows is read.
    """
    run.check_columns()
    encoding = encoding_message(config.options)
    # A limit on the length of training rows is no reason to cut test items.
    test_encoding = copy.copy(encoding)
    test_encoding.ClearField("max_length")
    setup = ArmSetup(
        model=None if config.model is None else run.read_model(config.model),
        settings=config.training,
        seed=config.seed,
        precision=config.options["precision"],
        quantization=config.options["quantization"],
        encoding=encoding,
        test_encoding=test_encoding,
        names_benchmarks=names_benchmarks,
    )
    if config.options["train"]:
        return setup.fitted(run, pool, tests)
    # The training settings must still make sense, but training need not fit.
    with suppress(PreconditionError):
        setup.check_training(run, pool)
    return setup.fitted(run, None, tests) if isinstance(config, HardenConfig) else setup


def make_pool_scorer(run: Run, config: ExperimentConfig, setup: ArmSetup, *, whole_rows: bool | None = None) -> Scorer:
    """Return the scorer of the config's method. With `whole_rows`, it also reads what training would cut off."""
    options = config.options
    scores_with_trained_model = options["score_model"] is None
    scoring = ScoringConfig(
        method=options["method"],
        options=options["options"],
        model=config.model if scores_with_trained_model else options["score_model"],
        scoring=scoring_fields(options) | {"whole_rows": whole_rows},
        running=running_fields(options, setup.encoding),
        then_trains=True,
        model_is_trained=scores_with_trained_model and config.model is not None,
        is_only_step=not options["train"] and not isinstance(config, HardenConfig),
    )
    return make_scorer(run, scoring)
