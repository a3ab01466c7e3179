"""What all of the benchmark's tasks have in common."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar

from rowsift._io.sources import as_path
from rowsift._run.artifact import Artifact
from rowsift._run.fields import EvaluateFields
from rowsift._run.messages import encoding_message
from rowsift._run.run import Run, Settings
from rowsift._shared.option_groups import declarations, pick_given
from rowsift.errors import InputError
from rowsift.options import BenchGradingOptions, BenchOptions, HyperparameterOptions
from rowsift.results import DatasetSummary, GradesSummary, ModelSummary, RetrainingSummary, ScoresSummary
from rowsift.v1.common_pb2 import Encoding
from rowsift.workflows._evaluation import Benchmark
from rowsift.workflows._experiment import ArmSetup
from rowsift.workflows.bench._public_data import DataFolder

SMALL_MODEL = "EleutherAI/pythia-70m"
PAPER_MODEL = "EleutherAI/pythia-1b"
# The name of a task's set of references, if it has only one.
REFERENCES = "references"
_DEFAULT_DRAWS = 3

TaskRows = Artifact[DatasetSummary]
# A task's pool, and each of its sets of references by name.
TaskData = tuple[TaskRows, dict[str, TaskRows]]
# One method's scores for a task's pool: an artifact for each set of references.
MethodScores = Sequence[Artifact[ScoresSummary]]


class BenchTask(ABC):
    """One task at one setting. Making it reads or builds its rows, and trains nothing.

    To grade methods on it, call `check`, then `prepare`, and then `grade` as often as needed.
    """

    name: ClassVar[str]
    # The names of its settings at each scale, with the default first.
    settings_by_scale: ClassVar[Mapping[str, Sequence[str]]]
    # The group of the options that it takes, beside those that every task does.
    own_options: ClassVar[type]
    # How the references are combined, if a method can do it this way. With "matrix", each needs scores of its own.
    aggregate: ClassVar[str] = "mean"
    # What its intervals cover, as a sentence.
    noise: ClassVar[str]
    max_length_by_scale: ClassVar[Mapping[str, int]] = {"small": 256, "paper": 1024}
    # Whether the end-of-text token is a target.
    eos: ClassVar[bool] = True

    def __init__(self, run: Run, options: BenchOptions, setting: str | None, temperature: float | None = None) -> None:
        """`setting` and `temperature` are each one of those that the options list, or None for the task's default."""
        self.run = run
        self.options = options
        self._check_options()
        self.seed = options["seed"]
        self.is_paper_scale = options["scale"] == "paper"
        self.has_own_rows = options["pool"] is not None
        self.data_folder = DataFolder(options["data"])
        self.given_temperature = temperature
        self.setting = self._choose_setting(setting)

        # It is the user's, until `fit_arms_in_memory` finds that arms need another.
        self._arm_precision: str | None = options["precision"]
        self._given_training = pick_given(HyperparameterOptions, options)
        changes = (
            self.has_own_rows,
            self._given_training,
            options["label"],
            options["template"],
            options["max_length"],
            options["quantization"],
        )
        # A changed task is no longer the published one, and its results are ranked apart.
        self.scale: str = "own" if any(changes) else options["scale"]

        template = options["template"] or "datelm"
        max_length = options["max_length"] or self.max_length_by_scale[options["scale"]]
        self.encoding = encoding_message({"template": template, "max_length": max_length, "eos": self.eos})
        # A limit on the length of training rows is no reason to cut test items.
        self.test_encoding = Encoding(template=self.encoding.template)
        self.model_source = self.default_model() if options["model"] is None else options["model"]
        self.pool, self.references = self._read_own_rows() if self.has_own_rows else self.build_rows()

    def _check_options(self) -> None:
        options = self.options
        accepted = {*declarations(BenchGradingOptions), *declarations(self.own_options)}
        for name, value in options.items():
            if value is not None and name not in accepted:
                raise InputError(f"{name} is not a setting of the {self.name} task. Leave it out.")
        has_pool = options["pool"] is not None
        if has_pool != (options["reference"] is not None):
            raise InputError("A task of your own rows needs both --pool and --reference. Give the other too.")
        if options["columns"] and not has_pool:
            raise InputError("--column is for your own rows. Give --pool and --reference, or leave it out.")
        if options["split"] is not None and (options["scale"] != "small" or has_pool):
            raise InputError("--split halves the public data of the small scale, and no other rows. Leave it out.")
        if options["seed"] < 0:
            raise InputError(f"--seed cannot be {options['seed']}. Give a whole number from 0 up.")
        draws = options["draws"]
        if draws is not None and draws < 2:
            raise InputError(f"--draws cannot be {draws}: it takes two to show how they vary. Give 2 or more.")

    def _choose_setting(self, given: str | None) -> str:
        """Return the setting's name. With the user's own rows it is only a label, by default their file's name."""
        if self.has_own_rows:
            path = as_path(self.options["pool"])
            file_stem = path.resolve().name.partition(".")[0] if path else ""
            return given or file_stem or "own"
        scale = self.options["scale"]
        known = self.settings_by_scale[scale]
        setting = given or self.default_setting()
        if setting not in known:
            raise InputError(
                f"{self.name} has no setting {setting!r} at the {scale} scale. Choose from {', '.join(known)}."
            )
        return setting

    def _read_own_rows(self) -> TaskData:
        pool = self.run.read_dataset(self.options["pool"], "pool")
        references = self.run.read_dataset(self.options["reference"], REFERENCES)
        self.run.check_columns()
        return pool, {REFERENCES: references}

    # What each task must say.

    @abstractmethod
    def build_rows(self) -> TaskData:
        """Make the pool and the references from public data."""

    @abstractmethod
    def check(self) -> None:
        """Raise any error in the task that can be found without training."""

    @abstractmethod
    def prepare(self) -> None:
        """Train whatever every method is compared with, so that a failure there shows before any method has run."""

    @abstractmethod
    def grade(self, methods: Sequence[MethodScores]) -> Artifact[GradesSummary]:
        """Return a comparison with a result for each method, in order."""

    @abstractmethod
    def grading_identity(self) -> Sequence[object]:
        """Return whatever the grades depend on beside the rows and their encoding, as JSON values for `digest`."""

    # What a task may change.

    def default_setting(self) -> str:
        return self.settings_by_scale[self.options["scale"]][0]

    def default_model(self) -> str:
        return PAPER_MODEL if self.is_paper_scale else SMALL_MODEL

    def default_training(self) -> Settings:
        """Return the training settings in which the task differs from `rowsift train`."""
        return {}

    def measure_retraining(self, scores: MethodScores) -> RetrainingSummary | None:
        """Return what training without a method's top rows does, if the task was asked to measure that."""
        return None

    def is_tuned(self) -> bool:
        """Return whether the methods run a model that has been trained on the task's rows."""
        return self.options["tune"] is not False or self._model_is_adapter

    @property
    def title(self) -> str:
        """The setting's name, followed by whatever else gives the task other rows."""
        parts = [self.setting]
        if split := self.options["split"]:
            parts.append(split)
        if self.seed:
            parts.append(f"seed{self.seed}")
        return "-".join(parts)

    @cached_property
    def model(self) -> Artifact[ModelSummary]:
        """The task's model, as it came."""
        return self.run.read_model(self.model_source)

    @cached_property
    def scoring_model(self) -> Artifact:
        """The model that the methods run. By default it is trained on the whole pool first."""
        if self.options["tune"] is False:
            return self.model
        if self._model_is_adapter:
            self.run.notice("The model is an adapter, so it is taken to have learned the pool, and is not tuned.")
            return self.model
        return self.arm_setup.train(self.run, "the pool", self.pool)

    @property
    def arm_setup(self) -> ArmSetup:
        """How the task trains its model on any rows."""
        settings = self._training_settings
        base_seed = settings.pop("seed", 0)
        assert isinstance(base_seed, int)
        return ArmSetup(
            model=self.model,
            settings=settings,
            seed=base_seed + self.seed,
            precision=self._arm_precision,
            quantization=self.options["quantization"],
            encoding=self.encoding,
        )

    # What the tasks share.

    @property
    def tunes_scoring_model(self) -> bool:
        """Whether the methods run a model that the task must first train."""
        return self.options["tune"] is not False and not self._model_is_adapter

    @property
    def trains_adapters(self) -> bool:
        """Whether the task's training makes an adapter, and not a whole model."""
        return self._training_settings.get("tuning") != "full"

    def fit_arms_in_memory(self, benchmarks: Sequence[Benchmark] = ()) -> None:
        """Check that the task's models can be trained and evaluated, and give them all a precision that fits."""
        self._arm_precision = self.arm_setup.fitted(self.run, self.pool, benchmarks).precision

    @property
    def draw_count(self) -> int:
        """The number of random controls."""
        return self.options["draws"] or _DEFAULT_DRAWS

    @cached_property
    def random_scores(self) -> Artifact[ScoresSummary]:
        """Scores that cost nothing, to try the grading on. They also list the hash of each of the pool's rows."""
        return self.run.score("Drawing", None, pool=self.pool, method="random")

    @cached_property
    def reference_likelihood(self) -> Benchmark:
        """The references as a benchmark, which measures how likely a model finds each."""
        asking: EvaluateFields = {"mode": "likelihood", "encoding": self.test_encoding}
        return Benchmark("the references", self.references[REFERENCES], asking)

    @cached_property
    def digest(self) -> str:
        """A digest of everything that the grades depend on. Only results that share it are ranked together.

        It uses no artifact's id, since that also changes with a file's name and with Arrow's version.
        """
        rows = [digest_rows(artifact) for artifact in (self.random_scores, *self.references.values())]
        reading = [self.encoding.template, self.encoding.max_length, dict(self.options["columns"] or {})]
        return digest_json([self.name, rows, reading, self.grading_identity()])

    def training_identity(self) -> list[object]:
        """Return the part of `grading_identity` that says how models are trained."""
        weights = self.model.summary.get("hub") or self.model._files
        identity: list[object] = [weights, self._training_settings, self.seed, self.options["precision"]]
        if quantization := self.options["quantization"]:
            identity.append(quantization)
        return identity

    def read_public_rows(self, source: object, name: str) -> TaskRows:
        """Read rows that the task itself supplies, to which the user's column names do not apply."""
        return self.run.read_dataset(source, name, as_is=True)

    def read_pool_and_references(self, pool: object, references: object) -> TaskData:
        """Read the rows of a task that has a single set of references."""
        return self.read_public_rows(pool, "pool"), {REFERENCES: self.read_public_rows(references, REFERENCES)}

    def refuse_adapter(self) -> None:
        """Raise an error if the model is an adapter, which has already learned what the task means to teach it."""
        if self._model_is_adapter:
            raise InputError("This run trains from the model again, and the model is an adapter. Give its base.")

    @property
    def _model_is_adapter(self) -> bool:
        return "base" in self.model.summary

    @property
    def _training_settings(self) -> dict[str, object]:
        return {**self.default_training(), **self._given_training}


def digest_rows(artifact: Artifact) -> str:
    """Return a digest of the rows that a dataset holds, or that some scores are for."""
    return digest_json(artifact._columns("row_hash")[0].to_pylist())


def digest_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
