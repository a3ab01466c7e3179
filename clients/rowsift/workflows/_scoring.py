"""Scores a pool, after whatever the method needs first: its own model, a warm-up, or a regressor.

The scoring service never trains. A method that needs training is therefore a `Scorer` here in the client, which puts
several jobs together. A scorer may also be built from other scorers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, cast

from rowsift._run.artifact import Artifact
from rowsift._run.fields import RunningFields, ScoreFields
from rowsift._run.run import Run, Settings
from rowsift._shared.option_groups import pick
from rowsift._shared.wire import MOMENTS_FILE, from_struct
from rowsift.errors import InputError
from rowsift.options import EncodingOptions, ScoringOptions
from rowsift.results import ScoresSummary
from rowsift.v1 import common_pb2, scoring_pb2

# The method that measures the rows to which a regressor is fitted.
_PROBE_METHOD = "mates-probe"
_FEWEST_PROBES = 30
# Training holds all of a row's chunks in memory at once, so it reads only this many. Scoring reads every chunk.
_TRAINING_CHUNKS = 4


@dataclass(frozen=True, kw_only=True)
class ScoringConfig:
    """What the user asked of a scoring method."""

    method: str
    options: Settings | None
    # The model whose data is being chosen, and earlier checkpoints of it, as the user gave them.
    model: object
    checkpoints: Sequence[object] = ()
    # Further fields of the scoring job, such as parameters, aggregate and block.
    scoring: ScoreFields
    # Any training that the method needs shares these.
    running: RunningFields
    # True where the rows are also trained on, so that the encoding is used even if the method ignores it.
    then_trains: bool = False
    # True where the model has another job too, and so cannot be meant as the method's own.
    model_is_trained: bool = False
    # True where no other step of the command runs a model.
    is_only_step: bool = False
    # True where the scorer is only checked, and the model stands in for an adapter that is yet to be trained on it.
    for_adapter: bool = False


class Scorer(Protocol):
    """A way to give each row of a pool a score, in one job or in several."""

    @property
    def name(self) -> str:
        """The method's name on the server."""

    @property
    def can_be_sampled(self) -> bool:
        """Whether its time follows the pool's size, so that a dry run can time it on a sample."""

    def check(self, run: Run, pool: Artifact, references: Artifact | None) -> None:
        """Raise any error in the settings, or if a step would not fit in memory, without starting a job."""

    def score(
        self, run: Run, pool: Artifact, references: Artifact | None, trainable: Artifact | None = None
    ) -> Artifact[ScoresSummary]:
        """Return a score for each row of the pool.

        A scorer that trains draws its rows from `trainable`, which is the pool after screening, if that is given.
        """


def scoring_fields(options: ScoringOptions) -> ScoreFields:
    """Return the scoring options that go into the job as they are: all but the method and its own options."""
    fields = {name: value for name, value in pick(ScoringOptions, options).items() if name not in ("method", "options")}
    return cast(ScoreFields, fields)


def make_scorer(run: Run, config: ScoringConfig) -> Scorer:
    """Return the scorer that a method needs, with its models read."""
    # An unknown method is left for the service to refuse.
    method = run.find_method(config.method) or scoring_pb2.Method(needs_model=config.method == "auto")
    # The server knows FILE.py:Class by another name.
    config = replace(config, method=method.name or config.method)
    config = _settle_quantization(run, config, method)
    scorer_type = _SCORERS_BY_PREPARATION.get(method.preparation, DirectScorer)
    return scorer_type(config, method, _read_models(run, config, method))


def _settle_quantization(run: Run, config: ScoringConfig, method: scoring_pb2.Method) -> ScoringConfig:
    """Return the config with --quantization only if that is meant for the scoring model, and say so where in doubt.

    It is for the models that the user names. A method's own model is quantised only if the command has no other.
    """
    if not config.running.get("quantization"):
        return config
    if method.own_model and config.model_is_trained and not config.is_only_step:
        run.notice(
            f"--quantization is for --model, so {config.method}'s own model is not quantised. To quantise it too, give "
            f"--score-model {method.own_model}."
        )
        return replace(config, running=config.running | {"quantization": None})
    if method.needs_model and not (config.model_is_trained or config.is_only_step):
        run.notice("--quantization applies to --score-model too.")
    return config


def _read_models(run: Run, config: ScoringConfig, method: scoring_pb2.Method) -> list[Artifact]:
    """Return the models that a method scores with: any earlier checkpoints, and then the last."""
    if method.own_model:
        is_replaced = config.model not in (None, method.own_model) and not config.model_is_trained
        if not is_replaced:
            return [run.read_model(method.own_model, own_base=True)]
        run.notice(f"{config.method} is made for {method.own_model}, and is run with --model in its place.")
        return [run.read_model(config.model)]
    if config.model is None or not method.needs_model:
        return []
    sources = (*config.checkpoints, config.model)
    return [run.read_model(source, with_training=method.reads_training) for source in sources]


class DirectScorer:
    """Scores a pool in one job, with the models as they were given."""

    can_be_sampled = True
    # Whether the encoding serves some training of the scorer's own, even if its scoring job reads rows as text.
    _trains = False

    def __init__(self, config: ScoringConfig, method: scoring_pb2.Method, models: Sequence[Artifact]) -> None:
        self.name = config.method
        self._config = config
        self._method = method
        self._models = models
        self._options_with_defaults = from_struct(method.options)
        self._options_with_defaults.update(config.options or {})

    def check(self, run: Run, pool: Artifact, references: Artifact | None) -> None:
        """Have the service check the scoring job's settings."""
        fields = self._job_fields(pool, references, self._models)
        run.check_score(self._config.options, for_adapter=self._config.for_adapter, **fields)

    def score(
        self, run: Run, pool: Artifact, references: Artifact | None, trainable: Artifact | None = None
    ) -> Artifact[ScoresSummary]:
        """Score the pool. Nothing is trained, so `trainable` has no part in it."""
        return self._run_job(run, self._job_fields(pool, references, self._models), references)

    def _job_fields(self, pool: Artifact, references: Artifact | None, models: Sequence[Artifact]) -> ScoreFields:
        fields: ScoreFields = {
            "pool": pool,
            "references": references,
            "method": self.name,
            "model": models[-1] if models else None,
            "checkpoints": models[:-1],
            "precision": self._config.running.get("precision"),
            "quantization": self._config.running.get("quantization"),
            "encoding": self._config.running.get("encoding"),
        }
        return fields | self._config.scoring

    def _run_job(self, run: Run, fields: ScoreFields, references: Artifact | None) -> Artifact[ScoresSummary]:
        """Run the job that gives the final scores, and say which of the user's settings had no part in them."""
        scores = run.score("Scoring", self._config.options, **fields)
        if self.name == "auto":
            run.notice(f"auto picked {scores.spec['method']}. A later release may pick another method.")
        self._note_ignored_settings(run, scores, has_references=references is not None)
        return scores

    def _note_ignored_settings(self, run: Run, scores: Artifact, *, has_references: bool) -> None:
        config = self._config
        method = scores.spec["method"]
        if config.checkpoints and not scores.spec["checkpoints"]:
            run.notice(f"{method} does not use the model's checkpoints, so --checkpoint is ignored.")
        if config.then_trains and has_references and not scores.spec["references"]:
            run.notice(f"{method} reads no references, so they have no part in its choice.")
        if config.is_only_step and not scores.spec["model"]:
            run.notice_no_model(f"{method} needs no model", config.running.get("quantization"))
        # The model and the encoding serve for training too, and so are not ignored.
        if config.model_is_trained:
            return
        if config.model is not None and not self._method.needs_model:
            flag = "--score-model" if config.then_trains else "--model"
            run.notice(f"{method} needs no model, so {flag} is ignored.")
        if not (config.then_trains or self._trains or _used_encoding(scores, config.running.get("encoding"))):
            run.notice(f"{method} reads rows as text, so --system, --template, --max-length and --no-eos are ignored.")


def _used_encoding(scores: Artifact, asked: common_pb2.Encoding | None) -> bool:
    """Say whether scores were made with the encoding that was asked for."""
    if asked is None:
        return True
    used = pick(EncodingOptions, scores.spec["encoding"])
    # A field that is not set reads as 0 or "" in the message, and as None in the stored spec.
    return all((getattr(asked, name) or None) == (value or None) for name, value in used.items())


class WarmedUpScorer(DirectScorer):
    """Scores with an optimiser's state, as LESS does. A model that has none is first trained on a few random rows."""

    _trains = True

    def check(self, run: Run, pool: Artifact, references: Artifact | None) -> None:
        """Check the scoring job, and any warm-up before it."""
        for_adapter = self._config.for_adapter or self._needs_warm_up
        fields = self._job_fields(pool, references, self._models)
        run.check_score(self._config.options, for_adapter=for_adapter, **fields)
        if self._needs_warm_up:
            run.quiet().check_train(self._warm_up_settings, data=pool, model=self._models[0], **self._config.running)

    def score(
        self, run: Run, pool: Artifact, references: Artifact | None, trainable: Artifact | None = None
    ) -> Artifact[ScoresSummary]:
        """Warm the model up unless it comes with checkpoints or an optimiser's state, and score the pool."""
        self.check(run, pool, references)
        models = self._warm_up(run, trainable or pool) if self._needs_warm_up else self._models
        return self._run_job(run, self._job_fields(pool, references, models), references)

    @property
    def _needs_warm_up(self) -> bool:
        return len(self._models) == 1 and MOMENTS_FILE not in self._models[0]._files

    @property
    def _warm_up_settings(self) -> Settings:
        options = self._options_with_defaults
        return {
            "epochs": options["warmup_epochs"],
            "learning_rate": options["warmup_learning_rate"],
            "lora_rank": options["warmup_lora_rank"],
            "seed": options["seed"],
        }

    def _warm_up(self, run: Run, pool: Artifact) -> Sequence[Artifact]:
        """Train on a random part of the pool, and return the checkpoint of each epoch."""
        options = self._options_with_defaults
        rows = run.select(pool=pool, keep=_at_least_one_row(options["warmup_rows"], pool), seed=options["seed"])
        settings = self._warm_up_settings
        run.notice(
            f"The model has no optimiser state, so it is warmed up on {len(rows):,} random rows for "
            f"{settings['epochs']} epochs."
        )
        return run.train_by_epoch("Warming up", settings, data=rows, model=self._models[0], **self._config.running)


def _at_least_one_row(amount: int | str, pool: Artifact) -> int | str:
    """Return an amount as it is, unless it is a share of the pool that comes to less than one row."""
    text = str(amount)
    percent = text.removesuffix("%")
    is_share = text.endswith("%") and percent.replace(".", "", 1).isdecimal()
    if is_share and 0 < float(percent) * pool._usable < 100:
        return 1
    return amount


class RegressorScorer(DirectScorer):
    """Probes a few rows exactly, and fits a small model that predicts the scores of all rows, as MATES does."""

    # The number of probes does not depend on the pool's size.
    can_be_sampled = False
    _trains = True

    def check(self, run: Run, pool: Artifact, references: Artifact | None) -> None:
        """Check the settings of both the probing and the prediction."""
        if self._config.scoring.get("aggregate") in ("group", "matrix") or self._config.checkpoints:
            raise InputError(
                f"{self.name} predicts one score from one model. Leave out --checkpoint, and give --aggregate mean or "
                "max."
            )
        for_adapter = self._config.for_adapter
        run.check_score(self._probe_options, for_adapter=for_adapter, **self._probe_fields(pool, references))
        run.check_score(self._config.options, **self._prediction_fields(pool, self._read_untrained_regressor(run)))

    def score(
        self, run: Run, pool: Artifact, references: Artifact | None, trainable: Artifact | None = None
    ) -> Artifact[ScoresSummary]:
        """Fit the regressor, and score the pool with it."""
        self.check(run, pool, references)
        regressor = self._fit_regressor(run, trainable or pool, references)
        return self._run_job(run, self._prediction_fields(pool, regressor), references)

    @property
    def _probe_options(self) -> Settings:
        return {"learning_rate": self._options_with_defaults["probe_learning_rate"]}

    def _probe_fields(self, rows: Artifact, references: Artifact | None) -> ScoreFields:
        return self._job_fields(rows, references, self._models) | {"method": _PROBE_METHOD}

    def _prediction_fields(self, pool: Artifact, regressor: Artifact) -> ScoreFields:
        # The regressor is small, and is trained whole, so it is never quantised.
        precision = self._config.running.get("precision")
        return {"pool": pool, "method": self.name, "model": regressor, "precision": precision}

    def _read_untrained_regressor(self, run: Run) -> Artifact:
        return run.read_model(self._options_with_defaults["regressor"], own_base=True)

    def _fit_regressor(self, run: Run, pool: Artifact, references: Artifact | None) -> Artifact:
        """Probe some random rows of the pool, and return a model that is trained to predict their scores."""
        options = self._options_with_defaults
        untrained = self._read_untrained_regressor(run)
        rows = run.select(pool=pool, keep=options["probe_rows"], seed=options["seed"])
        if len(rows) < _FEWEST_PROBES:
            raise InputError(
                f"probe_rows gives {len(rows)} rows, and a regressor needs {_FEWEST_PROBES}. Raise it, or score a pool "
                f"this small with {_PROBE_METHOD}."
            )
        if run.device_memory:
            run.notice("The regressor's training has no memory plan, so on a CPU it may use more than --device-memory.")
        probes = run.score("Probing", self._probe_options, **self._probe_fields(rows, references))
        regressor = run.train_regressor(
            data=rows,
            scores=probes,
            model=untrained,
            epochs=options["regressor_epochs"],
            learning_rate=options["regressor_learning_rate"],
            chunks=options["chunks"] or _TRAINING_CHUNKS,
            seed=options["seed"],
        )
        run.notice(
            f"On the {regressor.summary['held_out']:,} held-out probes that chose its best epoch, the regressor has a "
            f"Spearman correlation of {regressor.summary['spearman']:.2f}. The scores are no better than that."
        )
        return regressor


# A method's `preparation` says which scorer it needs. A method with none is scored directly.
_SCORERS_BY_PREPARATION: Mapping[str, type[DirectScorer]] = {"warm-up": WarmedUpScorer, "regressor": RegressorScorer}


def options_by_method(methods: Sequence[str], given: Settings) -> dict[str, dict[str, object]]:
    """Divide options between methods. A key is written METHOD.KEY, or as KEY alone if there is only one method."""
    options: dict[str, dict[str, object]] = {method: {} for method in methods}
    for key, value in given.items():
        method, _, option = key.rpartition(".")
        if not method and len(methods) == 1:
            method = methods[0]
        if method not in options:
            raise InputError(f"The option {key} names none of this run's methods. Write METHOD.KEY, as in bm25.k1.")
        options[method][option] = value
    return options
