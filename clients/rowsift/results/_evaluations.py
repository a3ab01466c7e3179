"""The summaries of evaluations, and of comparisons between them."""

from typing import NotRequired

from typing_extensions import TypedDict

from rowsift.results._estimates import DifferenceSummary, IntervalSummary, MetricFields
from rowsift.results._variants import ShortcutAudit


class QuestioningFields(MetricFields):
    """A model's metrics, and how its test items were put to it."""

    items: int
    """How many test items were marked."""
    modes: list[str]
    """How the items were asked: by "likelihood", "letter", "generation" or "loss"."""
    shots: int
    """The most worked examples that stood before an item."""


class EvaluationFields(QuestioningFields):
    """A model's result on one benchmark."""

    skipped: int
    """How many further items could not be marked."""
    cut: int | None
    """How many items were longer than the model's window, or null if that cannot be known."""
    cut_off: int | None
    """How many generated answers were stopped before their end, or null if that cannot be known."""
    unparsed: int
    """How many generated outputs have no answer in the expected form."""
    right: NotRequired[int]
    """If answers were generated: how many are right."""
    wrong: NotRequired[int]
    """If answers were generated: how many are wrong. Outputs with no answer are not among them."""
    pairs: NotRequired[int]
    """How many items are preference pairs, if any are."""
    tokens: NotRequired[int]
    """For a loss: how many tokens it is the mean over."""
    precision: NotRequired[str]
    """The number format that the model ran in, if it ran here."""
    quantization: NotRequired[str]
    """The format that the model's frozen weights were compressed into, if they were."""
    endpoint_model: NotRequired[str]
    """The name of the model, if it is hosted elsewhere."""


class NamedEvaluation(EvaluationFields):
    """A model's result on one of several benchmarks."""

    name: str | None
    """The benchmark's name."""
    id: str
    """The id of this result."""


class EvaluationSummary(EvaluationFields):
    """The summary of an evaluation."""

    benchmarks: NotRequired[list[NamedEvaluation]]
    """If several benchmarks were given: the result on each. The other keys are about the first."""


class RobustnessFigures(MetricFields):
    """How a model did on some originals and their variants. Its metrics are "oa", "ara", "rla", "cra" and "strict"."""

    originals: int
    """How many originals have a variant."""
    variants: int
    """How many variants they have."""


class ModelRobustness(RobustnessFigures):
    """How one model did on one set of variants."""

    name: str
    """The model's name."""
    types: dict[str, RobustnessFigures]
    """The same figures for each variant type."""


class VariantSetSummary(TypedDict):
    """How every model did on one set of variants."""

    dataset: str
    """The id of the variants."""
    types: list[str]
    """The variant types in the set."""
    audit: ShortcutAudit
    """The shortcuts in the set."""
    models: list[ModelRobustness]
    """Each model's figures, in the order that the models were given."""


class RankAgreement(TypedDict):
    """How well two sets of variants agree on the ranking of the models."""

    spearman: IntervalSummary
    """Spearman's rank correlation."""
    kendall: float
    """Kendall's tau."""


class RobustnessSummary(QuestioningFields):
    """The summary of an evaluation on variants. Its own metrics are those of the first model on the first set."""

    metric: str
    """What decides whether an answer is right: "acc" or "acc_norm"."""
    sets: list[VariantSetSummary]
    """The figures for each set of variants."""
    agreement: dict[str, RankAgreement | None] | None
    """With two sets and enough models: their agreement by each metric, or null for one by which all models tie."""


class ComparedControl(IntervalSummary):
    """The result of one run in a comparison."""

    id: str
    """The id of its evaluation."""


class ComparedResult(ComparedControl):
    """The result of a run that is compared with random controls."""

    versus_controls: DifferenceSummary
    """This result minus the mean of the controls."""
    first_versus_this: DifferenceSummary | None
    """The first result minus this one, or null for the first."""


class ComparisonSummary(TypedDict):
    """The summary of a comparison of some results with random controls, by one metric on one benchmark."""

    metric: str
    """The metric that was compared."""
    items: int
    """How many test items all the results share."""
    results: list[ComparedResult]
    """The results, in the order given."""
    controls: list[ComparedControl]
    """The random controls."""
    control_mean: float
    """The mean of the controls."""
    open: NotRequired[bool]
    """Whether more controls could still change the first result's verdict."""


class MethodGrade(MetricFields):
    """How one scoring method did on a benchmark task."""

    replicates: list[float]
    """The headline metric on each bootstrap resample. Every method has the same resamples."""
    versus_best: DifferenceSummary | None
    """Its headline metric minus the best method's, or null for the best."""
    versus_controls: NotRequired[DifferenceSummary]
    """If the task trains on selected rows: its headline metric minus the mean of the random controls."""


class GradesSummary(TypedDict):
    """The summary of a comparison of scoring methods on a benchmark task."""

    headline: str
    """The metric that the methods are ranked by."""
    results: list[MethodGrade]
    """Each method's grade, in the order given."""
    control_mean: NotRequired[float]
    """If the task trains on selected rows: the mean headline metric of the random controls."""
    items: NotRequired[dict[str, int]]
    """If the task trains on selected rows: how many items each of its benchmarks has."""
    rows: NotRequired[int]
    """If the task grades the scores themselves: how many rows the pool has."""
    positives: NotRequired[int]
    """For detection: how many rows are to be found."""
    references: NotRequired[int]
    """For retrieval and datamodeling: how many references were graded."""
    facts: NotRequired[int]
    """For retrieval: how many different facts the references ask about."""
    subsets: NotRequired[int]
    """For datamodeling: how many subsets of the pool were trained on."""
