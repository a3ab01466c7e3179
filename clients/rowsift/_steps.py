"""One command's dealings with the services: each step is a job, from artifacts to an artifact."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf.message import Message

from rowsift._artifact import Artifact
from rowsift._inputs import Inputs
from rowsift._messages import build
from rowsift._wire import to_struct
from rowsift.errors import InputError
from rowsift.v1 import evaluation_pb2, scoring_pb2, selection_pb2, training_pb2


class Steps(Inputs):
    def method(self, name: str) -> scoring_pb2.Method | None:
        name = self._to.plugin_name("method", name)
        listed = self._to.call(self._to.scoring.ListMethods, scoring_pb2.ListMethodsRequest()).methods
        return next((one for one in listed if one.name == name), None)

    def grading(self, grader: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
        return {
            "grader": grader and self._to.plugin_name("grader", grader),
            "grader_options": to_struct(options) if options else None,
        }

    def score(self, label: str, options: Mapping[str, Any] | None, **spec: Any) -> Artifact:
        scores = self._run(label, self._to.scoring.Score, self._score_request(options, spec))
        if spec.get("parameters") and not scores.spec["parameters"]:
            self.notice(f"{scores.spec['method']} takes no gradients, so --parameters is ignored.")
        return scores

    def check_score(self, options: Mapping[str, Any] | None, **spec: Any) -> None:
        self._to.call(self._to.scoring.Score, self._score_request(options, spec, validate_only=True))

    def index(self, **spec: Any) -> Artifact:
        message = build(scoring_pb2.IndexSpec, **spec)
        request = scoring_pb2.IndexRequest(spec=message, execution=self._execution, salt=self._salt)
        return self._run("Indexing", self._to.scoring.Index, request)

    def stored_index(self, **spec: Any) -> str | None:
        request = scoring_pb2.IndexRequest(spec=build(scoring_pb2.IndexSpec, **spec), only_if_stored=True)
        return self._to.call(self._to.scoring.Index, request).job.artifact or None

    def trace(self, **spec: Any) -> Artifact:
        message = build(scoring_pb2.TraceSpec, **spec)
        request = scoring_pb2.TraceRequest(spec=message, execution=self._execution, salt=self._salt)
        return self._run("Tracing", self._to.scoring.Trace, request)

    def check_trace(self, **spec: Any) -> None:
        request = scoring_pb2.TraceRequest(spec=build(scoring_pb2.TraceSpec, **spec), validate_only=True)
        self._to.call(self._to.scoring.Trace, request)

    def select(self, **spec: Any) -> Artifact:
        budgets = [name for name in ("keep", "drop", "keep_tokens") if spec.get(name) is not None]
        if len(budgets) > 1:
            raise InputError(f"--{budgets[0]} and --{budgets[1].replace('_', '-')} are both given. Give one of them.")
        spec |= {name: str(spec[name]) for name in ("keep", "drop", "max_share") if spec.get(name) is not None}
        request = selection_pb2.SelectRequest(spec=build(selection_pb2.SelectSpec, **spec), salt=self._salt)
        return self._run("Selecting", self._to.selection.Select, request)

    def screen(self, label: str, **spec: Any) -> Artifact:
        request = selection_pb2.ScreenRequest(spec=build(selection_pb2.ScreenSpec, **spec), salt=self._salt)
        return self._run(label, self._to.selection.Screen, request)

    def train(self, label: str, settings: Mapping[str, Any], **spec: Any) -> Artifact:
        return self._run(label, self._to.training.Train, self._train_request(settings, spec))

    def train_by_epoch(self, label: str, settings: Mapping[str, Any], **spec: Any) -> list[Artifact]:
        """One run, with the checkpoint at the end of each epoch."""
        checkpoints = [self.train(f"{label}, epoch 1", settings, until_epoch=1, **spec)]
        for epoch in range(2, checkpoints[0].spec["settings"]["epochs"] + 1):
            earlier = checkpoints[-1]
            checkpoints.append(
                self.train(f"{label}, epoch {epoch}", settings, until_epoch=epoch, resume=earlier, **spec)
            )
        return checkpoints

    def train_regressor(self, **spec: Any) -> Artifact:
        message = build(training_pb2.TrainRegressorSpec, **spec)
        request = training_pb2.TrainRegressorRequest(spec=message, execution=self._execution, salt=self._salt)
        return self._run("Fitting the regressor", self._to.training.TrainRegressor, request)

    def check_train(self, settings: Mapping[str, Any], **spec: Any) -> None:
        request = self._train_request(settings, spec, validate_only=True)
        if spec["model"]:
            self._to.call(self._to.training.Train, request)

    def evaluate(self, label: str, **spec: Any) -> Artifact:
        request = evaluation_pb2.EvaluateRequest(
            spec=build(evaluation_pb2.EvaluateSpec, **spec), execution=self._execution, salt=self._salt
        )
        result = self._run(label, self._to.evaluation.Evaluate, request)
        if spec["examples"] and spec["shots"] is None and not result.summary["shots"]:
            self.notice("No worked examples are shown. Say how many with --shots.")
        return result

    def compare(
        self, results: list[Artifact], controls: list[Artifact], metric: str, fixed: Sequence[Artifact] = ()
    ) -> Artifact:
        named = {"results": results, "controls": controls, "fixed": fixed}
        ids = {name: [one.id for one in artifacts] for name, artifacts in named.items()}
        request = evaluation_pb2.CompareRequest(spec=build(evaluation_pb2.CompareSpec, metric=metric, **ids))
        return self._run("Comparing", self._to.evaluation.Compare, request)

    def _score_request(self, options: Mapping[str, Any] | None, spec: dict[str, Any], **more: Any) -> Message:
        message = build(scoring_pb2.ScoreSpec, options=to_struct(options or {}), **spec)
        return scoring_pb2.ScoreRequest(spec=message, execution=self._execution, salt=self._salt, **more)

    def _train_request(self, settings: Mapping[str, Any], spec: dict[str, Any], **more: Any) -> Message:
        message = build(training_pb2.TrainSpec, settings=build(training_pb2.TrainSettings, **settings), **spec)
        return training_pb2.TrainRequest(spec=message, execution=self._execution, salt=self._salt, **more)
