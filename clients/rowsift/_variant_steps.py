"""The steps that concern question variants."""

from collections.abc import Mapping, Sequence
from typing import Any

from rowsift._artifact import Artifact
from rowsift._messages import build
from rowsift._steps import Steps
from rowsift.v1 import evaluation_pb2, selection_pb2, training_pb2, variantgen_pb2, variantqual_pb2

# Several names as a list, or joined by commas.
Names = str | int | Sequence[str | int] | None


def listed(names: Names) -> list[str]:
    parts = [] if names is None else str(names).split(",") if isinstance(names, str | int) else map(str, names)
    return list(dict.fromkeys(filter(None, map(str.strip, parts))))


def judged_by(model: Artifact, aggregation: str | None, precision: str) -> variantqual_pb2.Verifier:
    return build(variantqual_pb2.Verifier, model=model, aggregation=aggregation, precision=precision)


class VariantSteps(Steps):
    def types(self) -> list[dict[str, Any]]:
        found = self._to.call(self._to.variantgen.ListTypes, variantgen_pb2.ListTypesRequest()).types
        return [
            {
                "name": one.name,
                "description": one.description,
                "needs_model": one.needs_model,
                "error": one.error or None,
            }
            for one in found
        ]

    def augment(self, label: str, **spec: Any) -> Artifact:
        request = variantgen_pb2.AugmentRequest(
            spec=build(variantgen_pb2.AugmentSpec, **spec), execution=self._execution, salt=self._salt
        )
        return self._run(label, self._to.variantgen.Augment, request)

    def check_augment(self, **spec: Any) -> None:
        request = variantgen_pb2.AugmentRequest(spec=build(variantgen_pb2.AugmentSpec, **spec), validate_only=True)
        self._to.call(self._to.variantgen.Augment, request)

    def verify(self, label: str, **spec: Any) -> Artifact:
        request = variantqual_pb2.VerifyDatasetRequest(
            spec=build(variantqual_pb2.VerifyDatasetSpec, **spec), salt=self._salt
        )
        return self._run(label, self._to.variantqual.VerifyDataset, request)

    def examples(self, dataset: Artifact, seed: int) -> Artifact:
        spec = build(variantqual_pb2.MakeExamplesSpec, dataset=dataset, seed=seed)
        request = variantqual_pb2.MakeExamplesRequest(spec=spec, salt=self._salt)
        return self._run("Making rejects", self._to.variantqual.MakeExamples, request)

    def split(self, dataset: Artifact, part: str, **spec: Any) -> Artifact:
        message = build(selection_pb2.SplitVariantsSpec, dataset=dataset, part=part, **spec)
        request = selection_pb2.SplitVariantsRequest(spec=message, salt=self._salt)
        return self._run("Splitting", self._to.selection.SplitVariants, request)

    def join(self, **spec: Any) -> Artifact:
        request = selection_pb2.JoinVariantsRequest(spec=build(selection_pb2.JoinVariantsSpec, **spec), salt=self._salt)
        return self._run("Matching variants to originals", self._to.selection.JoinVariants, request)

    def robustness(self, models: Sequence[Mapping[str, Any]], metric: str) -> Artifact:
        spec = build(evaluation_pb2.MeasureRobustnessSpec, models=models, metric=metric)
        request = evaluation_pb2.MeasureRobustnessRequest(spec=spec, salt=self._salt)
        return self._run("Measuring robustness", self._to.evaluation.MeasureRobustness, request)

    def train_stage(self, label: str, settings: Mapping[str, Any], **spec: Any) -> Artifact:
        return self._run(label, self._to.training.TrainVariantModel, self._stage_request(settings, spec))

    def check_stage(self, settings: Mapping[str, Any], **spec: Any) -> None:
        self._to.call(self._to.training.TrainVariantModel, self._stage_request(settings, spec, validate_only=True))

    def _stage_request(
        self, settings: Mapping[str, Any], spec: dict[str, Any], **more: Any
    ) -> training_pb2.TrainVariantModelRequest:
        message = build(
            training_pb2.TrainVariantModelSpec, settings=build(training_pb2.VariantModelSettings, **settings), **spec
        )
        return training_pb2.TrainVariantModelRequest(spec=message, execution=self._execution, salt=self._salt, **more)
