"""The keywords that each step of a `Run` takes. They are the fields of its job's spec, which the protos describe.

An artifact stands for its id, and None leaves a field to the service's default.
"""

from collections.abc import Mapping, Sequence
from typing import TypedDict

from google.protobuf.struct_pb2 import Struct

from rowsift._run.artifact import Artifact
from rowsift.v1.common_pb2 import Encoding
from rowsift.v1.variantqual_pb2 import Verifier

# An artifact, or its id.
Stored = Artifact | str


class RunningFields(TypedDict, total=False):
    """How a model is loaded, and how rows become its tokens."""

    precision: str | None
    quantization: str | None
    encoding: Encoding | None


class GradientFields(RunningFields, total=False):
    """Whose gradients are taken, and on which rows."""

    pool: Stored
    model: Stored | None
    parameters: str | None


class ScoreFields(GradientFields, total=False):
    """The fields of `ScoreSpec`, apart from the method's options."""

    references: Stored | None
    method: str
    aggregate: str | None
    checkpoints: Sequence[Stored]
    block: int | None
    whole_rows: bool | None


class IndexFields(GradientFields, total=False):
    """The fields of `IndexSpec`."""

    dimensions: int | None


class TraceFields(GradientFields, total=False):
    """The fields of `TraceSpec`."""

    question: Stored
    index: Stored | None
    scores: Stored | None
    top: int | None
    shortlist: int | None


class CountingFields(TypedDict, total=False):
    """How a row's tokens are counted."""

    model: Stored | None
    encoding: Encoding | None
    whole_rows: bool | None


class BudgetFields(TypedDict, total=False):
    """How much of a pool a selection keeps."""

    keep: int | float | str | None
    drop: int | float | str | None
    keep_tokens: int | None
    group_by: str | None
    max_share: str | float | None


class RankingFields(BudgetFields, total=False):
    """How much a selection keeps, and in which order it takes the rows. With no scores, the order is random."""

    scores: Stored | None
    temperature: float | None
    seed: int | None
    round_robin: bool | None


class SelectFields(RankingFields, CountingFields, total=False):
    """The fields of `SelectSpec`."""

    pool: Stored


class ScreenFields(CountingFields, total=False):
    """The fields of `ScreenSpec`."""

    dataset: Stored
    benchmarks: Sequence[Stored]
    keep_leaks: bool | None
    dedupe: bool | None
    for_training: bool | None


class SplitFields(TypedDict, total=False):
    """The fields of `SplitSpec`."""

    dataset: Stored
    part: str
    held_out: float | None
    limit: int | None


class PackFields(TypedDict, total=False):
    """The fields of `PackSpec`."""

    dataset: Stored
    model: Stored
    encoding: Encoding | None
    limit: int | None


class TrainFields(RunningFields, total=False):
    """The fields of `TrainSpec`, apart from the settings."""

    data: Stored
    model: Stored | None
    until_epoch: int | None
    resume: Stored | None
    keep_moments: bool | None


class RegressorFields(TypedDict, total=False):
    """The fields of `TrainRegressorSpec`."""

    data: Stored
    scores: Stored
    model: Stored
    epochs: int | None
    batch_size: int | None
    learning_rate: float | None
    chunks: int | None
    seed: int | None


class SubjectFields(TypedDict, total=False):
    """What answers a benchmark's items: one of a model, a hosted model's name and saved answers."""

    model: Stored | None
    endpoint: str | None
    predictions: Stored | None


class GraderFields(TypedDict, total=False):
    """What decides whether a free answer is right."""

    grader: str | None
    grader_options: Struct | None


class EvaluateFields(SubjectFields, GraderFields, RunningFields, total=False):
    """The fields of `EvaluateSpec`."""

    benchmark: Stored
    mode: str | None
    limit: int | None
    examples: Stored | None
    shots: int | None
    max_new_tokens: int | None


class CompareFields(TypedDict, total=False):
    """The fields of `CompareSpec`."""

    results: Sequence[Stored]
    controls: Sequence[Stored]
    fixed: Sequence[Stored]
    metric: str | None
    unwanted: bool
    sequential: bool


class GradeFields(TypedDict, total=False):
    """The fields of `GradeScoresSpec`, apart from the scores."""

    pool: Stored
    references: Stored | None
    detection: Mapping[str, str]
    retrieval: Mapping[str, Sequence[str]]
    retraining: Mapping[str, Sequence[str]]


class EvaluatedModelFields(TypedDict):
    """The fields of `ModelResults`: the ids of a model's results on originals and on each set of variants."""

    name: str
    originals: str
    variants: Sequence[str]


class AugmentFields(TypedDict, total=False):
    """The fields of `AugmentSpec`."""

    benchmark: Stored
    types: Sequence[str]
    quota: int | None
    attempts: int | None
    limit: int | None
    generator: Stored | None
    verifier: Verifier | None
    threshold: float | None
    backend: str | None
    temperature: float | None
    seed: int | None
    precision: str | None
    quantization: str | None


class VerifyFields(TypedDict, total=False):
    """The fields of `VerifyDatasetSpec`."""

    dataset: Stored
    verifier: Verifier | None
    threshold: float | None
    limit: int | None


class SplitVariantsFields(TypedDict, total=False):
    """The fields of `SplitVariantsSpec`."""

    dataset: Stored
    part: str
    held_out: float | None
    exclude: Sequence[str]


class JoinVariantsFields(TypedDict, total=False):
    """The fields of `JoinVariantsSpec`."""

    benchmark: Stored | None
    variants: Stored
    limit: int | None
    exclude: Sequence[str]


class StageFields(TypedDict, total=False):
    """The fields of `TrainVariantModelSpec`, apart from the settings."""

    stage: str
    data: Stored
    model: Stored
    verifier: Verifier | None
    precision: str | None
