"""One command's dealings with the services: each step is a job, from artifacts to an artifact."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

from google.protobuf.message import Message

from rowsift._run import fields
from rowsift._run.artifact import Artifact
from rowsift._run.inputs import InputReader
from rowsift._run.jobs import Rpc
from rowsift._run.messages import build
from rowsift._shared.wire import to_struct
from rowsift.errors import InputError
from rowsift.results import (
    ComparisonSummary,
    DatasetSummary,
    EvaluationSummary,
    GradesSummary,
    IndexSummary,
    JoinedVariantsSummary,
    RegressorSummary,
    RobustnessSummary,
    ScoresSummary,
    SelectionSummary,
    TraceSummary,
    TrainedModelSummary,
    VariantModelSummary,
    VariantSplitSummary,
    VariantsSummary,
    VerdictsSummary,
    VerifierExamplesSummary,
)
from rowsift.v1 import evaluation_pb2, scoring_pb2, selection_pb2, training_pb2, variantgen_pb2, variantqual_pb2
from rowsift.v1.memory_pb2 import MemoryPlan

# The options of a method or a grader, or the settings of a training run. The service checks them.
Settings = Mapping[str, object]


class Run(InputReader):
    """Everything that one command asks of the services. Most methods run one job, and return what it made.

    A method called `check_...` starts nothing. The service only checks its settings, and that it fits in memory.
    """

    def get_artifact(self, artifact_id: str) -> Artifact:
        """Return a stored artifact."""
        return Artifact(self.connection, artifact_id)

    def describe_hardware(self) -> str:
        """Return the scoring service's device, with the number of workers if there are several."""
        findings = self.connection.diagnose("scoring").findings
        device = next(finding.text for finding in findings if finding.name == "device")
        return f"{device}; {self.workers} workers" if self.workers > 1 else device

    # Scoring

    def list_methods(self) -> Sequence[scoring_pb2.Method]:
        """Return the scoring methods that the server has."""
        return self.connection.call(self.connection.scoring.ListMethods, scoring_pb2.ListMethodsRequest()).methods

    def find_method(self, name: str) -> scoring_pb2.Method | None:
        """Return what the server says of a method, which may be given as FILE.py:Class, or None if it has none."""
        name = self.connection.plugin_name("method", name)
        return next((method for method in self.list_methods() if method.name == name), None)

    def score(
        self, label: str, options: Settings | None, **spec: Unpack[fields.ScoreFields]
    ) -> Artifact[ScoresSummary]:
        """Score every row of a pool, by a method with these options."""
        with_options = {**spec, "options": to_struct(options or {})}
        scores = self._run_job(label, self.connection.scoring.Score, scoring_pb2.ScoreRequest, with_options)
        if spec.get("parameters") and not scores.spec["parameters"]:
            self.notice(f"{scores.spec['method']} takes no gradients, so --parameters is ignored.")
        return scores

    def check_score(
        self, options: Settings | None, *, for_adapter: bool = False, **spec: Unpack[fields.ScoreFields]
    ) -> MemoryPlan:
        """Raise the error that `score` would. With `for_adapter`, the model stands in for an adapter of it."""
        with_options = {**spec, "options": to_struct(options or {})}
        rpc = self.connection.scoring.Score
        return self._check_memory(rpc, scoring_pb2.ScoreRequest, with_options, for_adapter=for_adapter)

    def index(self, **spec: Unpack[fields.IndexFields]) -> Artifact[IndexSummary]:
        """Build an index of a pool's gradients."""
        return self._run_job("Indexing", self.connection.scoring.Index, scoring_pb2.IndexRequest, spec)

    def find_stored_index(self, **spec: Unpack[fields.IndexFields]) -> str | None:
        """Return the id of the index that `index` would build, if the store has it already."""
        request = self._build_request(scoring_pb2.IndexRequest, spec, only_if_stored=True)
        return self.connection.call(self.connection.scoring.Index, request).job.artifact or None

    def trace(self, **spec: Unpack[fields.TraceFields]) -> Artifact[TraceSummary]:
        """Find the rows behind one output of a model."""
        return self._run_job("Tracing", self.connection.scoring.Trace, scoring_pb2.TraceRequest, spec)

    def check_trace(self, **spec: Unpack[fields.TraceFields]) -> MemoryPlan:
        """Raise the error that `trace` would, without tracing."""
        return self._check_memory(self.connection.scoring.Trace, scoring_pb2.TraceRequest, spec)

    # Selection

    def select(self, **spec: Unpack[fields.SelectFields]) -> Artifact[SelectionSummary]:
        """Keep or drop some of a pool's rows, by their scores or at random."""
        given: dict[str, object] = {name: value for name, value in spec.items() if value is not None}
        budgets = [name for name in ("keep", "drop", "keep_tokens") if name in given]
        if len(budgets) > 1:
            raise InputError(f"--{budgets[0]} and --{budgets[1].replace('_', '-')} are both given. Give one of them.")
        # An amount is a count or a percentage, so it travels as text.
        amounts = {name: str(given[name]) for name in ("keep", "drop", "max_share") if name in given}
        rpc = self.connection.selection.Select
        return self._run_job("Selecting", rpc, selection_pb2.SelectRequest, given | amounts)

    def sample(self, rows: Artifact, count: int | None, seed: int) -> Artifact[SelectionSummary]:
        """Draw so many usable rows at random. With no count, or too high a one, all of them are taken."""
        return self.select(pool=rows, keep=min(count or rows._usable, rows._usable), seed=seed)

    def screen(self, label: str, **spec: Unpack[fields.ScreenFields]) -> Artifact[DatasetSummary]:
        """Mark the rows that hold a test item or cannot be used. Every row keeps its place."""
        return self._run_job(label, self.connection.selection.Screen, selection_pb2.ScreenRequest, spec)

    def split(self, **spec: Unpack[fields.SplitFields]) -> Artifact[DatasetSummary]:
        """Return one side of a split of a dataset."""
        return self._run_job("Splitting", self.connection.selection.Split, selection_pb2.SplitRequest, spec)

    def filter(self, dataset: Artifact, row_hashes: Iterable[str], *, drop: bool = False) -> Artifact[DatasetSummary]:
        """Keep the rows that have these hashes, or with `drop` all the others."""
        spec = {"dataset": dataset, "row_hashes": sorted(set(row_hashes)), "drop": drop}
        return self._run_job("Filtering", self.connection.selection.Filter, selection_pb2.FilterRequest, spec)

    def pack(self, **spec: Unpack[fields.PackFields]) -> Artifact[DatasetSummary]:
        """Join documents and cut them into blocks of equal length."""
        return self._run_job("Packing blocks", self.connection.selection.Pack, selection_pb2.PackRequest, spec)

    def split_variants(self, **spec: Unpack[fields.SplitVariantsFields]) -> Artifact[VariantSplitSummary]:
        """Return one side of a split of variants, which keeps those of one original together."""
        rpc = self.connection.selection.SplitVariants
        return self._run_job("Splitting", rpc, selection_pb2.SplitVariantsRequest, spec)

    def join_variants(self, **spec: Unpack[fields.JoinVariantsFields]) -> Artifact[JoinedVariantsSummary]:
        """Match variants to their originals in a benchmark."""
        rpc = self.connection.selection.JoinVariants
        return self._run_job("Matching variants to originals", rpc, selection_pb2.JoinVariantsRequest, spec)

    # Training

    def train(
        self, label: str, settings: Settings, **spec: Unpack[fields.TrainFields]
    ) -> Artifact[TrainedModelSummary]:
        """Train a model on some rows."""
        with_settings = {**spec, "settings": build(training_pb2.TrainSettings, **settings)}
        return self._run_job(label, self.connection.training.Train, training_pb2.TrainRequest, with_settings)

    def check_train(self, settings: Settings, **spec: Unpack[fields.TrainFields]) -> MemoryPlan:
        """Raise the error that `train` would, without training. With no model, only the settings' types are checked."""
        with_settings = {**spec, "settings": build(training_pb2.TrainSettings, **settings)}
        if spec["model"] is None:
            return MemoryPlan(precision=spec.get("precision") or "auto")
        return self._check_memory(self.connection.training.Train, training_pb2.TrainRequest, with_settings)

    def train_by_epoch(
        self, label: str, settings: Settings, **spec: Unpack[fields.TrainFields]
    ) -> list[Artifact[TrainedModelSummary]]:
        """Train a model, and return its checkpoint at the end of each epoch."""
        spec["until_epoch"] = 1
        checkpoints = [self.train(f"{label}, epoch 1", settings, **spec)]
        epochs = checkpoints[0].spec["settings"]["epochs"]
        for epoch in range(2, epochs + 1):
            spec["until_epoch"] = epoch
            spec["resume"] = checkpoints[-1]
            checkpoints.append(self.train(f"{label}, epoch {epoch}", settings, **spec))
        return checkpoints

    def train_regressor(self, **spec: Unpack[fields.RegressorFields]) -> Artifact[RegressorSummary]:
        """Train a small model to predict the scores of rows."""
        rpc = self.connection.training.TrainRegressor
        return self._run_job("Fitting the regressor", rpc, training_pb2.TrainRegressorRequest, spec)

    def train_stage(
        self, label: str, settings: Settings, **spec: Unpack[fields.StageFields]
    ) -> Artifact[VariantModelSummary]:
        """Run one stage of training a generator or a verifier of variants."""
        with_settings = {**spec, "settings": build(training_pb2.VariantModelSettings, **settings)}
        rpc = self.connection.training.TrainVariantModel
        return self._run_job(label, rpc, training_pb2.TrainVariantModelRequest, with_settings)

    def check_stage(self, settings: Settings, **spec: Unpack[fields.StageFields]) -> None:
        """Raise the error that `train_stage` would, without training."""
        with_settings = {**spec, "settings": build(training_pb2.VariantModelSettings, **settings)}
        rpc = self.connection.training.TrainVariantModel
        self._check_job(rpc, training_pb2.TrainVariantModelRequest, with_settings)

    # Evaluation

    def grader_fields(self, grader: str | None, options: Settings | None) -> fields.GraderFields:
        """Return the fields of an evaluation that name its grader, which may be given as FILE.py:Class."""
        return {
            "grader": self.connection.plugin_name("grader", grader) if grader else grader,
            "grader_options": to_struct(options) if options else None,
        }

    def evaluate(self, label: str, **spec: Unpack[fields.EvaluateFields]) -> Artifact[EvaluationSummary]:
        """Measure a model, a hosted model or saved answers on a benchmark."""
        result = self._run_job(label, self.connection.evaluation.Evaluate, evaluation_pb2.EvaluateRequest, spec)
        if spec.get("examples") is not None and spec.get("shots") is None and not result.summary["shots"]:
            self.notice("No worked examples are shown. Say how many with --shots.")
        return result

    def check_evaluate(self, **spec: Unpack[fields.EvaluateFields]) -> MemoryPlan:
        """Raise any error that `evaluate` would before it starts its job."""
        return self._check_memory(self.connection.evaluation.Evaluate, evaluation_pb2.EvaluateRequest, spec)

    def compare(self, **spec: Unpack[fields.CompareFields]) -> Artifact[ComparisonSummary]:
        """Compare results on one benchmark with those of random controls."""
        return self._run_job("Comparing", self.connection.evaluation.Compare, evaluation_pb2.CompareRequest, spec)

    def compare_runs(
        self, metrics: Mapping[str, str], runs: Sequence[Sequence[Artifact]], controls: Sequence[Sequence[Artifact]]
    ) -> Artifact[GradesSummary]:
        """Compare training runs with controls on several benchmarks at once.

        `metrics` gives each benchmark's metric by its name, and a run has one result for each, in that order.
        """
        spec = {
            "measures": [{"name": name, "metric": metric} for name, metric in metrics.items()],
            "runs": [{"results": [result.id for result in results]} for results in runs],
            "controls": [{"results": [result.id for result in results]} for results in controls],
        }
        rpc = self.connection.evaluation.CompareRuns
        return self._run_job("Comparing", rpc, evaluation_pb2.CompareRunsRequest, spec)

    def grade_scores(self, scores: Sequence[Artifact], **spec: Unpack[fields.GradeFields]) -> Artifact[GradesSummary]:
        """Grade several methods' scores against what is known of a pool's rows."""
        rpc = self.connection.evaluation.GradeScores
        return self._run_job("Grading", rpc, evaluation_pb2.GradeScoresRequest, {"scores": scores, **spec})

    def measure_robustness(
        self, *, models: Sequence[fields.EvaluatedModelFields], metric: str
    ) -> Artifact[RobustnessSummary]:
        """Set each model's results on variants beside its results on their originals."""
        spec = {"models": models, "metric": metric}
        rpc = self.connection.evaluation.MeasureRobustness
        return self._run_job("Measuring robustness", rpc, evaluation_pb2.MeasureRobustnessRequest, spec)

    # Variants

    def list_variant_types(self) -> Sequence[variantgen_pb2.VariantType]:
        """Return the variant types that the server has."""
        return self.connection.call(self.connection.variantgen.ListTypes, variantgen_pb2.ListTypesRequest()).types

    def augment(self, label: str, **spec: Unpack[fields.AugmentFields]) -> Artifact[VariantsSummary]:
        """Write variants of a benchmark's questions."""
        return self._run_job(label, self.connection.variantgen.Augment, variantgen_pb2.AugmentRequest, spec)

    def check_augment(self, **spec: Unpack[fields.AugmentFields]) -> None:
        """Raise the error that `augment` would, without writing any variant."""
        self._check_job(self.connection.variantgen.Augment, variantgen_pb2.AugmentRequest, spec)

    def verify(self, label: str, **spec: Unpack[fields.VerifyFields]) -> Artifact[VerdictsSummary]:
        """Judge whether each variant is valid."""
        rpc = self.connection.variantqual.VerifyDataset
        return self._run_job(label, rpc, variantqual_pb2.VerifyDatasetRequest, spec)

    def make_verifier_examples(
        self, *, dataset: fields.Stored, seed: int | None = None
    ) -> Artifact[VerifierExamplesSummary]:
        """Return labelled examples to train a verifier on: valid variants, and spoiled copies of them."""
        spec = {"dataset": dataset, "seed": seed}
        rpc = self.connection.variantqual.MakeExamples
        return self._run_job("Making rejects", rpc, variantqual_pb2.MakeExamplesRequest, spec)

    def _run_job(self, label: str, rpc: Rpc, request_type: type[Message], spec: Mapping[str, object]) -> Artifact[Any]:
        return self._await_job(label, rpc, self._build_request(request_type, spec, salt=self.salt))

    def _check_job(self, rpc: Rpc, request_type: type[Message], spec: Mapping[str, object]) -> None:
        self.connection.call(rpc, self._build_request(request_type, spec, validate_only=True))

    def _check_memory(
        self, rpc: Rpc, request_type: type[Message], spec: Mapping[str, object], **others: object
    ) -> MemoryPlan:
        """Check a job that may run a model, and return how it would fit. The user is told of any change for that."""
        request = self._build_request(request_type, spec, validate_only=True, planning=self._planning, **others)
        plan: MemoryPlan = getattr(self.connection.call(rpc, request), "plan")  # noqa: B009 - other responses have none
        if self._planning is None:
            for text in plan.notices:
                self.notice(text)
        elif plan.HasField("estimate"):
            self._plans.append(plan)
        return plan

    def _build_request(self, request_type: type[Message], spec: Mapping[str, object], **others: object) -> Message:
        """Return a request with a spec, the run's execution if the request has one, and any other fields."""
        if "execution" in request_type.DESCRIPTOR.fields_by_name:
            others["execution"] = self._execution
        spec_type = type(getattr(request_type(), "spec"))  # noqa: B009 - Message's type has no fields
        others["spec"] = build(spec_type, **spec)
        return request_type(**others)
