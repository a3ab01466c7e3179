"""The results of `curate`, `harden` and `clean`, which choose rows and test the choice by training.

Each trains several arms. An arm is one set of rows, the model trained on them, and that model's results. The
summaries are final, which lets a type checker tell them apart by a test such as `"dry_run" in summary`.
"""

from typing import Any, Literal, NotRequired, final

from typing_extensions import TypedDict

from rowsift.results._estimates import ComparisonVerdict, DifferenceSummary, IntervalSummary
from rowsift.results._evaluations import RobustnessFigures
from rowsift.results._memory import FitStep

ArmRole = Literal["chosen", "bm25", "whole", "untrained", "random"]


class ArmArtifacts(TypedDict):
    """The ids of what one arm is made of."""

    rows: str | None
    """The rows that it was trained on, or null for the untrained model."""
    model: str | None
    """The trained model, or null for the untrained one."""
    result: str
    """Its evaluation."""


class ArmSummary(IntervalSummary):
    """One arm's result by one metric on one benchmark."""

    name: str
    """The arm's name in tables."""
    role: ArmRole
    """Its rows: those under test, BM25's choice, the whole pool, none at all, or a random draw."""
    rows: int
    """How many rows it was trained on."""
    tokens: int
    """How many tokens those rows have."""
    target_tokens: int
    """How many of those tokens it was trained to write."""
    versus_random: DifferenceSummary | None
    """This arm minus the mean of the random arms, or null for a random arm."""
    chosen_versus_this: DifferenceSummary | None
    """The chosen arm minus this one, or null for the chosen arm and the random ones."""
    metrics: dict[str, float]
    """Every metric of its evaluation."""
    items: int
    """How many test items were marked."""
    unparsed: int | None
    """How many of its outputs have no answer in the expected form, or null if it generated none."""
    cut_off: int | None
    """How many of its answers were stopped before their end, or null if it generated none."""
    artifacts: ArmArtifacts
    """The ids of its rows, its model and its evaluation."""


class ArmComparisonSummary(TypedDict):
    """All arms compared by one metric on one benchmark."""

    name: str | None
    """The benchmark's name."""
    metric: str
    """The metric that was compared."""
    items: int
    """How many test items there are."""
    verdict: ComparisonVerdict
    """How the chosen arm did against the random ones."""
    open: NotRequired[bool]
    """Whether more random arms could still change the verdict."""
    random_mean: float
    """The mean of the random arms."""
    arms: list[ArmSummary]
    """The arms, with the chosen one first and the random ones last."""


class VariantComparisonSummary(TypedDict):
    """All arms compared on a benchmark's questions and on their variants."""

    name: str | None
    """The name of the variants."""
    originals: int
    """How many questions have a variant."""
    variants: int
    """How many variants they have."""
    oa: ArmComparisonSummary
    """By the share of the originals that are right."""
    ara: ArmComparisonSummary
    """By the share of the variants that are right."""
    rla: ArmComparisonSummary
    """By what is lost from originals to variants, which is `oa` less `ara`."""
    cra: ArmComparisonSummary
    """By the share of the variants that are right together with their original."""


class ScreenedRowsSummary(TypedDict):
    """A pool or a set of references, after it was screened for test items and for rows that cannot be used."""

    name: str | None
    """The name of its file, without the folders above it."""
    rows: int
    """How many rows it has."""
    usable: int
    """How many of them screening left."""
    leaks: int | None
    """How many rows hold a test item, or null if that was not checked."""
    leaked_items: int | None
    """How many different test items those rows hold, or null if that was not checked."""
    duplicates: int | None
    """How many rows were left out as repeats, or null if repeats were kept."""
    artifact: str
    """The id of the screened dataset."""


class BenchmarkUsed(TypedDict):
    """The benchmark that decides the verdict."""

    name: str | None
    """Its name."""
    items: int
    """How many test items it has."""
    artifact: str
    """The id of its items."""


class ScoresUsed(TypedDict):
    """The scores that the rows were chosen by."""

    meaning: str
    """What a higher score means, in words."""
    artifact: str
    """The id of the scores."""


class ShownRow(TypedDict):
    """A row of the pool, as the report shows it."""

    row: int
    """Its position in the pool, from 0."""
    place: str
    """The file and the line that it came from."""
    text: str | None
    """Its text, shortened if it is long. A row of token ids has none."""
    score: float | None
    """Its score, or null if it has none."""
    row_hash: str
    """A digest of its contents."""


class StepSettings(TypedDict):
    """The settings of each step, with every default filled in. A step that did not run has null."""

    scoring: dict[str, Any] | None
    """The scoring job's spec."""
    selection: dict[str, Any]
    """The spec of the job that made the rows which are handed over."""
    training: dict[str, Any] | None
    """The spec of the chosen arm's training job."""
    evaluation: dict[str, Any] | None
    """The spec of the chosen arm's evaluation."""


class VerdictFields(TypedDict):
    """What an experiment found."""

    verdict: ComparisonVerdict | Literal["not tested"]
    """How the chosen arm did against the random ones, on the benchmark that decides."""
    sentence: str
    """The verdict in words, with its figures and what qualifies it."""
    metric: str | None
    """The metric that decides, or null if nothing was trained."""
    random_mean: float | None
    """The mean of the random arms, or null if nothing was trained."""
    arms: list[ArmSummary]
    """The arms on the benchmark that decides, with the chosen one first. It is empty if nothing was trained."""
    other_benchmarks: list[ArmComparisonSummary]
    """The arms on each further benchmark."""


class SetupFields(TypedDict):
    """What an experiment was run on, and how."""

    method: str | None
    """The scoring method, or null if no row was scored."""
    model: str | None
    """The name of the model that the arms start from."""
    score_model: str | None
    """The name of the model that scored the rows, if it is another one."""
    pool: ScreenedRowsSummary
    """The pool that the rows were chosen from."""
    references: ScreenedRowsSummary | None
    """The references that the rows were scored against, if there are any."""
    benchmark: BenchmarkUsed | None
    """The benchmark that decides, if there is one."""
    scores: ScoresUsed | None
    """The scores, if any row was scored."""
    leaks_kept: bool
    """Whether rows that hold a test item were allowed into the arms."""
    leaked_rows: list[ShownRow]
    """The first few rows that hold a test item."""
    top_rows: list[ShownRow]
    """The few rows with the highest scores, highest first."""
    bottom_rows: list[ShownRow]
    """The few rows with the lowest scores, lowest first."""
    settings: StepSettings
    """The settings of each step."""


class RunFields(TypedDict):
    """What every summary.json of an experiment says about itself."""

    format_version: int
    """The version of this format."""
    rowsift: str
    """The version of Rowsift that wrote it."""
    notices: list[str]
    """What you should know about this run, each a sentence."""


class SelectedRows(TypedDict):
    """The rows in selected.jsonl."""

    rows: int
    """How many there are."""
    tied: NotRequired[int]
    """How many of them have the same score as a row that was left out, and so won by their position."""
    artifact: str
    """Their id."""


class CandidateSummary(IntervalSummary):
    """One combination of the settings that `compare` varies, and how a model trained on its rows did."""

    name: str
    """Its name in tables."""
    method: str
    """Its scoring method."""
    keep: int | float | str | None
    """How many rows it keeps, as a number or a percentage, unless it has a budget of tokens."""
    keep_tokens: int | None
    """Its budget of tokens, if it has one."""
    temperature: float | None
    """Its sampling temperature, if it has one."""
    rows: int
    """How many rows were trained on."""
    tokens: int
    """How many tokens those rows have."""


class CandidatesSummary(TypedDict):
    """How the candidates of `compare` did, on test items that have no part in the verdict."""

    metric: str
    """The metric that chose the winner."""
    items: int
    """How many test items it was chosen on."""
    winner: int
    """The winner's position in `candidates`, from 0."""
    candidates: list[CandidateSummary]
    """Every candidate."""


class SelectionFields(RunFields, VerdictFields, SetupFields):
    """What `curate` and `harden` both report."""

    selected: SelectedRows
    """The rows that were chosen."""
    robustness: VariantComparisonSummary | None
    """The arms on variants of the questions, or null if there are no variants or no arms."""
    compared: CandidatesSummary | None
    """The candidates that `compare` chose between, or null if it was not given."""


@final
class CurateSummary(SelectionFields):
    """What `curate` returns, and writes as summary.json."""

    workflow: Literal["curate"]
    """The command that wrote it."""


class BrittlenessSummary(RobustnessFigures):
    """How the untrained model did on the questions that `harden` searched, and on their variants."""

    known: int
    """How many originals it answers."""
    lost: int
    """How many variants of those it gets wrong."""
    lost_by_type: dict[str, int]
    """How many of the lost variants are of each type."""
    examples: list[dict[str, Any]]
    """The records of a few lost variants, each with the position of the model's `choice`."""
    artifact: str
    """The id of the result on every pair of an original and a variant."""


@final
class HardenSummary(SelectionFields):
    """What `harden` returns, and writes as summary.json."""

    workflow: Literal["harden"]
    """The command that wrote it."""
    brittle: BrittlenessSummary
    """The variants that the model lost, which are the references."""


class DroppedRows(TypedDict):
    """The rows that `clean` flagged."""

    rows: int
    """How many were dropped."""
    asked: NotRequired[int]
    """The most that could have been."""
    fewer_because: NotRequired[str | None]
    """Why fewer were dropped than that, or null if none fewer were."""


class CleanedRows(TypedDict):
    """The rows in cleaned.jsonl."""

    rows: int
    """How many there are."""
    artifact: str
    """Their id."""


@final
class CleanSummary(RunFields, VerdictFields, SetupFields):
    """What `clean` returns, and writes as summary.json. In its verdicts, "better" means less of the behaviour."""

    workflow: Literal["clean"]
    """The command that wrote it."""
    dropped: DroppedRows
    """The rows that were flagged."""
    leaks_removed: NotRequired[int | None]
    """How many more rows were removed for holding a test item, or null if no benchmark was given."""
    cleaned: CleanedRows
    """The rows that are left."""
    sheet: str | None
    """The name of the review sheet, or null if none was written."""


class StepEstimate(TypedDict):
    """How long one step of an experiment would take."""

    step: str
    """The step's name."""
    runs: int
    """How many times it would run."""
    rows: int
    """How many rows or test items each run has."""
    seconds: float
    """How long all its runs would take together."""
    peak_bytes: int
    """The most memory that it used on the sample."""
    sample: int
    """How many rows it was timed on."""


class MoreDrawsEstimate(TypedDict):
    """The random arms that would be added if the verdict stayed open."""

    draws: int
    """The most that would be added."""
    seconds: float
    """How long they would take."""


class PlannedRows(TypedDict):
    """The rows that a full run would select or drop."""

    rows: int
    """How many there would be, at most."""


@final
class DryRunSummary(TypedDict):
    """What `curate` and `clean` return with `dry_run`. The estimate assumes that nothing is stored yet."""

    dry_run: Literal[True]
    """Tells this result from that of a full run."""
    workflow: Literal["curate", "clean"]
    """The command that was estimated."""
    method: str
    """The scoring method, or the methods that would be compared."""
    pool: ScreenedRowsSummary
    """The pool that the rows would be chosen from."""
    selected: NotRequired[PlannedRows]
    """For `curate`: the rows that would be chosen."""
    dropped: NotRequired[PlannedRows]
    """For `clean`: the rows that would be dropped."""
    plan: list[StepEstimate]
    """Each step, with the fewest random arms."""
    seconds: float
    """How long the whole run would take."""
    more_draws: MoreDrawsEstimate | None
    """What an open verdict would add, or null if the number of random arms is fixed."""
    peak_bytes: int
    """The most memory that any step used on its sample."""
    memory: list[FitStep]
    """The memory that each step which runs a model is planned to use on the whole of its rows."""
    notices: list[str]
    """What you should know about this run, each a sentence."""


class DemoSummary(TypedDict):
    """What `demo` returns."""

    harden: HardenSummary
    """The summary of its `harden` run."""
    clean: CleanSummary
    """The summary of its `clean` run."""


@final
class PrintedJob(TypedDict):
    """What `curate`, `harden` and `clean` return with `print_job`. Nothing runs until the Job is created."""

    workflow: str
    """The command that the Job runs."""
    manifest: dict[str, object]
    """The Kubernetes Job, for `kubectl create`."""
    recipe: str | None
    """The path of the saved recipe, or null if no output folder was given."""
    recipe_id: str
    """The id of the same recipe in the store. `run` takes either, and follows the Job or collects its outputs."""
    notices: list[str]
    """What you should know about the inputs, each a sentence."""
