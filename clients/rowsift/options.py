"""Every option of every command, each declared once with its type, its default and its help.

A command's options are a TypedDict, such as `ScoreOptions`, which inherits the groups that commands share, such as
`EncodingOptions`. Each key is at once a keyword argument of the client's method, a flag on the command line, a setting
in a recipe and, where a service reads it, a field of the same name in that service's request.

To give None is the same as to leave the option out.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal, Protocol, runtime_checkable

# Before Python 3.12, the standard library's TypedDict forgets its bases.
from typing_extensions import TypedDict


@dataclass(frozen=True)
class Option:
    """What is known about an option besides its name and its type."""

    help: str
    _: KW_ONLY
    # The value that the client fills in when the option is left out.
    default: object = None
    # What happens when the default is None, for the help. It is a description, or the value that the service uses.
    when_unset: str | float | None = None
    # The spellings on the command line, if they are not the option's name with hyphens.
    flags: tuple[str, ...] = ()
    # What stands for the value in the command line's help.
    metavar: str | None = None
    # Whether the flag may be given several times. That is always so for rows and for mappings.
    repeatable: bool = False
    # The lowest number that the command line takes.
    minimum: int | None = None


# The kinds of values. The protocols stand for classes that take too long to import.


@runtime_checkable
class ArtifactLike(Protocol):
    """An `Artifact` that an earlier call returned."""

    @property
    def id(self) -> str: ...

    @property
    def kind(self) -> str: ...


@runtime_checkable
class DataFrameLike(Protocol):
    """A pandas frame or Series."""

    @property
    def iloc(self) -> object: ...


@runtime_checkable
class TableLike(Protocol):
    """An Arrow table or a `datasets.Dataset`."""

    @property
    def column_names(self) -> object: ...


# The path of a file or a folder.
StrPath = str | os.PathLike[str]
# A file, a folder, a glob, a hub id, an artifact or its id, or rows in memory.
RowSource = StrPath | ArtifactLike | Iterable[Mapping[str, object]] | DataFrameLike | TableLike
# One source of rows, or a list of them.
Rows = RowSource | Sequence[RowSource]
# A hub id, a folder with a full model or an adapter, or an artifact or its id.
Model = StrPath | ArtifactLike
# A score for each row of a pool: a file from any tool, an artifact or its id, or records or numbers in memory.
RowScores = Rows | Iterable[float | None]
# Several names, as a list or joined by commas.
Names = str | int | Iterable[str | int] | None
# A number of rows, such as 500, or a share of them, such as "10%" or 0.1.
Amount = int | float | str

# The floating-point type that a model runs in.
Precision = Literal["auto", "float32", "bfloat16", "float64"]
# The format into which a model's frozen weights are compressed.
Quantization = Literal["nf4"]
# How a row's scores for several references become one.
Aggregate = Literal["mean", "max", "pooled", "group", "matrix"]
# How a model answers a test item.
Mode = Literal["likelihood", "letter", "generation", "loss"]
# Whether a verifier gives one verdict, or judges three things apart.
Aggregation = Literal["implicit", "explicit"]
# A task on which `bench` grades scoring methods.
BenchTaskName = Literal["pretrain", "finetune", "toxicity", "facts", "lds"]

_PLUG_IN = "NAME|FILE.py:Class"
_OUTPUT = ("-o", "--output")


# Reading rows and running jobs.


class ColumnOptions(TypedDict, total=False):
    """Which of your columns Rowsift reads."""

    columns: Annotated[
        Mapping[str, str] | None,
        Option("Read a field from your column, as in prompt=q.", flags=("--column",), metavar="FIELD=COLUMN"),
    ]


class TemplateOptions(TypedDict, total=False):
    """The part of the encoding that `bench` lets you change too."""

    template: Annotated[
        StrPath | None, Option("A chat template: model, plain, datelm or a Jinja file.", metavar="NAME|FILE")
    ]
    max_length: Annotated[
        int | None,
        Option("Cut rows to this many tokens.", when_unset="2048 or less in training; scoring reads whole rows"),
    ]


class EncodingOptions(TemplateOptions, total=False):
    """How rows become tokens, and which tokens are targets. Scoring, training and evaluation share these."""

    system: Annotated[str | None, Option("A system prompt for rows that have none.", metavar="TEXT")]
    eos: Annotated[bool, Option("Whether the end-of-text token is a target.", default=True)]


class ReadingOptions(EncodingOptions, ColumnOptions, total=False):
    """How rows and models are read."""

    base_model: Annotated[
        Model | None, Option("An adapter's base model, in place of the one that it names.", metavar="MODEL")
    ]


class PrecisionOptions(TypedDict, total=False):
    """The numbers that a model computes with."""

    precision: Annotated[Precision, Option("The floating-point type that the model runs in.", default="auto")]
    quantization: Annotated[
        Quantization | None,
        Option("Hold the model's weights in 4 bits, which saves memory and changes results."),
    ]


class MemoryOptions(TypedDict, total=False):
    """How much memory a model may use."""

    device_memory: Annotated[
        str | int | None,
        Option(
            "The most memory to use on each GPU, or on a CPU in the process that holds the model, such as 24GB.",
            when_unset="all of it",
            metavar="SIZE",
        ),
    ]


class BatchOptions(MemoryOptions, total=False):
    """How much a device works on at once. It changes speed and memory, and results only by rounding."""

    batch_tokens: Annotated[int | None, Option("The most tokens in a batch. Lower it to save memory.", minimum=1)]


class ExecutionOptions(BatchOptions, total=False):
    """How a job is spread over devices. It changes speed and memory, and results only by rounding."""

    workers: Annotated[
        int | None,
        Option("How many GPUs share the work: processes on one host, or pods in a cluster.", when_unset=1, minimum=1),
    ]


class CacheOptions(TypedDict, total=False):
    """Whether stored results are used."""

    fresh: Annotated[bool, Option("Compute again instead of reusing a stored result.", default=False)]


class RunningOptions(ReadingOptions, PrecisionOptions, ExecutionOptions, CacheOptions, total=False):
    """What every command that runs a model over rows takes."""


# Scoring, selecting, training and evaluating.


class GradientOptions(TypedDict, total=False):
    """Which gradients a method takes."""

    parameters: Annotated[
        str | None,
        Option(
            "The parameters whose gradients count.",
            when_unset="lora for an adapter, else all; all-linear in fusion",
            metavar="all|lora|all-linear|REGEX",
        ),
    ]


class ScoringOptions(GradientOptions, total=False):
    """How the rows of a pool are scored against references."""

    method: Annotated[
        str,
        Option(
            "One of `rowsift methods`, or your own. auto is fusion, or bm25 with no model.",
            default="auto",
            metavar=_PLUG_IN,
        ),
    ]
    options: Annotated[
        Mapping[str, object] | None, Option("A setting of the method.", flags=("--option",), metavar="KEY=VALUE")
    ]
    aggregate: Annotated[
        Aggregate | None,
        Option("How a row's scores for the references combine. group and matrix also keep each.", when_unset="mean"),
    ]
    block: Annotated[
        int | None,
        Option("How many references or groups share one gradient pass.", when_unset="what fits in 2 GB", minimum=1),
    ]


class SelectionOptions(TypedDict, total=False):
    """How many of the best rows are kept, and how they are drawn."""

    keep: Annotated[
        Amount | None, Option("Keep the best rows: a count such as 500, or a share such as 10% or 0.1.", metavar="N|P%")
    ]
    keep_tokens: Annotated[int | None, Option("Keep the best rows that fit in this many of the model's tokens.")]
    temperature: Annotated[
        float | None, Option("Draw the rows by Gumbel-top-k, for variety.", when_unset="plain top-k")
    ]
    round_robin: Annotated[bool, Option("Let the references or groups take turns to pick a row.", default=False)]
    group_by: Annotated[
        str | None, Option("A column of the pool whose values are groups, for --max-share.", metavar="COLUMN")
    ]
    max_share: Annotated[
        str | float | None, Option("The largest share of the kept rows that one group may have.", metavar="P%")
    ]


class HyperparameterOptions(TypedDict, total=False):
    """How a model is trained. The optimiser is AdamW."""

    tuning: Annotated[Literal["lora", "full"] | None, Option("Train an adapter, or all weights.", when_unset="lora")]
    objective: Annotated[
        Literal["sft", "pretrain"] | None,
        Option("Learn each row's targets, or every token of rows that are packed into blocks.", when_unset="sft"),
    ]
    average: Annotated[
        Literal["tokens", "rows"] | None, Option("What weighs the same in a step's loss.", when_unset="tokens")
    ]
    epochs: Annotated[int | None, Option("Passes over the rows.", when_unset=2)]
    batch_size: Annotated[int | None, Option("Rows in one optimiser step.", when_unset=8)]
    learning_rate: Annotated[float | None, Option("The peak learning rate.", when_unset="2e-4 for lora, 2e-5 for full")]
    schedule: Annotated[
        Literal["cosine", "wsd"] | None,
        Option("How the learning rate falls. wsd is warm-up, stable, decay.", when_unset="cosine"),
    ]
    warmup: Annotated[float | None, Option("The share of steps in which the rate rises to its peak.", when_unset=0.03)]
    decay: Annotated[float | None, Option("The share of steps in which wsd decays.", when_unset=0.1)]
    weight_decay: Annotated[float | None, Option("Weight decay, on matrices only.", when_unset=0)]
    beta2: Annotated[float | None, Option("Adam's second beta.", when_unset=0.999)]
    clip: Annotated[float | None, Option("The largest gradient norm, or 0 for no limit.", when_unset=1)]
    lora_rank: Annotated[int | None, Option("The adapter's rank.", when_unset=16)]
    lora_alpha: Annotated[
        int | None, Option("The adapter's update is scaled by this over its rank.", when_unset="twice the rank")
    ]
    lora_dropout: Annotated[float | None, Option("Dropout on the adapter's input.", when_unset=0)]
    lora_modules: Annotated[
        str | None,
        Option(
            "The layers to adapt, joined by commas. all-linear,experts adds routed experts.",
            when_unset="all-linear",
            metavar="NAMES",
        ),
    ]


class TrainingOptions(HyperparameterOptions, total=False):
    """The hyperparameters, and the seed."""

    seed: Annotated[int | None, Option("Seeds the adapter, the order of rows and any random draw.", when_unset=0)]


class EvaluationOptions(TypedDict, total=False):
    """How a model is asked a benchmark's items, and how its answers are graded."""

    limit: Annotated[int | None, Option("Use only the first so many test items.")]
    mode: Annotated[Mode | None, Option("How the model answers an item.", when_unset="by the kind of item")]
    grader: Annotated[
        str | None, Option("What grades free answers: exact, number, regex or your own.", metavar=_PLUG_IN)
    ]
    grader_options: Annotated[
        Mapping[str, object] | None, Option("A setting of the grader.", flags=("--grader-option",), metavar="KEY=VALUE")
    ]
    shots: Annotated[
        int | None, Option("Worked examples before each question.", when_unset="up to 8 for generation, else 0")
    ]
    examples: Annotated[
        Rows | None,
        Option("Where the worked examples come from.", when_unset="the benchmark folder's own", metavar="FILE"),
    ]
    max_new_tokens: Annotated[
        int | None, Option("The longest generated answer, in tokens.", when_unset="512; for an endpoint, 4096")
    ]


# Variants of questions.


class ExclusionOptions(TypedDict, total=False):
    """Which original questions are left out."""

    exclude: Annotated[Names, Option("The ids of originals to leave out.", metavar="A,B")]


class AggregationOptions(TypedDict, total=False):
    """How a verifier reaches its verdict."""

    aggregation: Annotated[
        Aggregation | None,
        Option("Ask the verifier for one verdict, or take the lowest of three.", when_unset="implicit"),
    ]


class BackendOptions(TypedDict, total=False):
    """What runs the model that writes variants."""

    backend: Annotated[
        str | None,
        Option(
            "What runs the generator: vllm, transformers or an endpoint's name.",
            when_unset="vllm if there is one",
            metavar="NAME",
        ),
    ]


class GenerationOptions(BackendOptions, total=False):
    """Which variants are written."""

    types: Annotated[Names, Option("Variant types, from `rowsift types`.", when_unset="SAGE's seven", metavar="A,B")]


class VerifierOptions(AggregationOptions, total=False):
    """How variants are judged."""

    model: Annotated[
        Model | None,
        Option(
            "A folder from `sage train`, or an instruction model.", when_unset="SmolLM2-360M-Instruct", metavar="MODEL"
        ),
    ]
    verifier: Annotated[Model | None, Option("The verifier, if it is not that of --model.", metavar="MODEL")]
    threshold: Annotated[float | None, Option("The lowest probability that is accepted.", when_unset=0.5)]
    limit: Annotated[int | None, Option("Use only the first so many rows.")]


# The commands that take one step.


class InspectOptions(ReadingOptions, total=False):
    """The options of `inspect`."""


class ScoreOptions(ScoringOptions, RunningOptions, total=False):
    """The options of `score`."""

    checkpoints: Annotated[
        Model | Sequence[Model],
        Option(
            "Earlier checkpoints of the model, oldest first.",
            default=(),
            flags=("--checkpoint",),
            metavar="MODEL",
            repeatable=True,
        ),
    ]


class IndexOptions(GradientOptions, RunningOptions, total=False):
    """The options of `index`."""

    dimensions: Annotated[int | None, Option("The size of a row's sketch, in bytes.", when_unset=7936)]


class TraceOptions(GradientOptions, RunningOptions, total=False):
    """The options of `trace`."""

    top: Annotated[int | None, Option("How many rows to show.", when_unset=10)]
    index: Annotated[
        str | ArtifactLike | Literal[False] | None,
        Option("The index to search.", when_unset="this pool's and model's, if there is one", metavar="ID"),
    ]
    shortlist: Annotated[int | None, Option("How many of the index's best rows are scored exactly.", when_unset=200)]
    report: Annotated[
        StrPath | None, Option("Write the rows, with their tokens highlighted, as an HTML page.", metavar="FILE")
    ]


class FitOptions(GradientOptions, PrecisionOptions, ExecutionOptions, total=False):
    """The options of `fit`. Each has the meaning that it has in the commands that are planned."""

    device_memory: Annotated[
        str | int | None,
        Option("Plan for a GPU of this size, such as 24GB.", when_unset="the server's own device", metavar="SIZE"),
    ]
    max_length: Annotated[int, Option("Plan for rows of this many tokens.", default=2048, minimum=1)]
    base_model: Annotated[
        Model | None, Option("An adapter's base model, in place of the one that it names.", metavar="MODEL")
    ]
    method: Annotated[str, Option("The scoring method of score, curate and clean.", default="auto", metavar=_PLUG_IN)]
    options: Annotated[
        Mapping[str, object] | None, Option("A setting of the method.", flags=("--option",), metavar="KEY=VALUE")
    ]
    tuning: Annotated[Literal["lora", "full"] | None, Option("Train an adapter, or all weights.", when_unset="lora")]
    batch_size: Annotated[int | None, Option("Rows in one optimiser step.", when_unset=8)]
    lora_rank: Annotated[int | None, Option("The adapter's rank.", when_unset=16)]
    lora_modules: Annotated[
        str | None, Option("The layers to adapt, joined by commas.", when_unset="all-linear", metavar="NAMES")
    ]


class SelectOptions(SelectionOptions, ReadingOptions, CacheOptions, total=False):
    """The options of `select`."""

    drop: Annotated[Amount | None, Option("Remove the highest-scoring rows: a count or a share.", metavar="N|P%")]
    by: Annotated[
        str | None,
        Option(
            "The column to rank by: one of --scores, or without those one of the pool itself.",
            when_unset="score, if there are --scores",
            metavar="COLUMN",
        ),
    ]
    lowest: Annotated[bool, Option("Rank the lowest figures first.", default=False)]
    seed: Annotated[int | None, Option("Seeds the draw at a temperature.", when_unset=42)]
    model: Annotated[Model | None, Option("The model whose tokens --keep-tokens counts.", metavar="MODEL")]


class TrainOptions(TrainingOptions, RunningOptions, total=False):
    """The options of `train`."""

    each_epoch: Annotated[
        bool, Option("Also save the checkpoint after each earlier epoch, as epoch-N in the output.", default=False)
    ]


class PlainEvalOptions(EvaluationOptions, RunningOptions, total=False):
    """The options of `eval` that need no variants."""

    predictions: Annotated[Rows | None, Option("Saved answers to grade, in place of a model's.", metavar="FILE")]


class RobustnessOptions(ExclusionOptions, PlainEvalOptions, total=False):
    """The options that `eval` takes beside variants."""

    metric: Annotated[Literal["acc", "acc_norm"], Option("What counts as right on variants.", default="acc")]
    report: Annotated[
        StrPath | None, Option("Write an HTML report, with the questions that each model lost.", metavar="FILE")
    ]


class EvalOptions(RobustnessOptions, total=False):
    """The options of `eval`."""

    variants: Annotated[
        Rows | None, Option("Variants of the items. Give a second set to compare rankings.", metavar="FILE")
    ]


class VerifyOptions(VerifierOptions, ColumnOptions, PrecisionOptions, MemoryOptions, CacheOptions, total=False):
    """The options of `verify`."""


class AugmentOptions(GenerationOptions, VerifyOptions, BatchOptions, total=False):
    """The options of `augment`."""

    quota: Annotated[int | None, Option("How many variants of each type to write.", when_unset="one for each original")]
    attempts: Annotated[int | None, Option("Give up after this many attempts for each wanted variant.", when_unset=5)]
    rejected: Annotated[StrPath | None, Option("A file for the attempts that were not accepted.", metavar="FILE")]
    generator: Annotated[Model | None, Option("The generator, if it is not that of --model.", metavar="MODEL")]
    temperature: Annotated[float | None, Option("The generator's sampling temperature.", when_unset=0.7)]
    seed: Annotated[int | None, Option("Seeds every draw.", when_unset=0)]


class ExportOptions(ExclusionOptions, ColumnOptions, total=False):
    """The options of `export`."""

    to: Annotated[
        Literal["records", "lm-eval", "review"],
        Option("Write a file of records, an lm-eval task's folder, or a sheet to review.", default="records"),
    ]
    benchmark: Annotated[
        Rows | None, Option("The originals, if the variants hold only their ids.", metavar="BENCHMARK")
    ]
    per_type: Annotated[int | None, Option("For a review sheet, draw this many of each type.", when_unset="all")]
    seed: Annotated[int, Option("Seeds the draw for a review sheet.", default=0)]


# The workflows.


class ExperimentOptions(ScoringOptions, EvaluationOptions, TrainingOptions, RunningOptions, total=False):
    """How `curate`, `harden` and `clean` test their rows against random controls."""

    score_model: Annotated[Model | None, Option("Score with this model, and train --model.", metavar="MODEL")]
    metric: Annotated[
        Literal["acc", "acc_norm", "loss"] | None,
        Option("What the verdict is about.", when_unset="acc, or loss where that is the mode"),
    ]
    draws: Annotated[
        int | None,
        Option("Train exactly this many random controls.", when_unset="3, then 5 or 8 while the verdict is open"),
    ]
    keep_leaks: Annotated[
        bool, Option("Keep rows that hold a test item, in every arm and in the output.", default=False)
    ]
    train: Annotated[bool, Option("Whether to test the rows by training, or stop once they are chosen.", default=True)]


class KeepBestOptions(SelectionOptions, ExperimentOptions, total=False):
    """What `curate` and `harden` share, as they both keep the best rows."""

    dedupe: Annotated[bool, Option("Leave out rows that repeat an earlier one.", default=False)]
    variants: Annotated[
        Rows | None, Option("Variants of the first benchmark, to see whether a gain survives them.", metavar="FILE")
    ]
    held_out: Annotated[
        float | None, Option("The share of the questions that is kept for the verdict.", when_unset=0.5)
    ]


class CurateOptions(KeepBestOptions, total=False):
    """The options of `curate`."""

    compare: Annotated[
        Mapping[str, str | float | Iterable[str | float]] | None,
        Option("Try each method, keep, keep-tokens or temperature, and test the best.", metavar="KEY=A,B"),
    ]


class HardenOptions(GenerationOptions, KeepBestOptions, total=False):
    """The options of `harden`."""

    variants: Annotated[
        Rows | None, Option("Variants of the first benchmark.", when_unset="build them", metavar="FILE")
    ]
    variant_model: Annotated[
        Model | None,
        Option("What builds the variants: a folder from `sage train`, or an instruction model.", metavar="MODEL"),
    ]
    max_references: Annotated[int, Option("Choose rows by at most this many lost variants.", default=256)]


class CleanOptions(ExperimentOptions, total=False):
    """The options of `clean`."""

    drop: Annotated[
        Amount | None,
        Option("The most rows to drop. A row with no evidence against it stays.", when_unset="5%", metavar="N|P%"),
    ]
    review: Annotated[
        Rows | None, Option("A review sheet from an earlier run, whose decisions replace --drop.", metavar="FILE")
    ]
    probes: Annotated[
        Rows | None,
        Option("Other examples of the behaviour, to measure it on.", when_unset="the references", metavar="FILE"),
    ]
    method: Annotated[
        str,
        Option(
            "One of `rowsift methods`, or your own. auto is spans, or bm25 with no model.",
            default="auto",
            metavar=_PLUG_IN,
        ),
    ]


class DemoOptions(PrecisionOptions, MemoryOptions, CacheOptions, total=False):
    """The options of `demo`."""


class RerunOptions(ExecutionOptions, CacheOptions, total=False):
    """The options of `run` on the command line. They say how the work is done, and so are not saved in a recipe."""


class SageTrainOptions(
    ExclusionOptions,
    AggregationOptions,
    BackendOptions,
    ColumnOptions,
    PrecisionOptions,
    BatchOptions,
    CacheOptions,
    total=False,
):
    """The options of `sage train`."""

    preset: Annotated[Literal["cpu", "paper"], Option("The base model and the training settings.", default="cpu")]
    model: Annotated[
        Model | None, Option("The instruction model to start from.", when_unset="the preset's", metavar="MODEL")
    ]
    labels: Annotated[
        Rows | None,
        Option("Labelled variants for the verifier to learn.", when_unset="synthesised rejects", metavar="FILE"),
    ]
    verifier: Annotated[Model | None, Option("A finished verifier, instead of training one.", metavar="MODEL")]
    stages: Annotated[Names, Option("Any of verifier, generator and grpo.", when_unset="all", metavar="A,B")]
    options: Annotated[
        Mapping[str, object] | None,
        Option("Change a setting of the preset, as in grpo.samples=8.", flags=("--option",), metavar="STAGE.KEY=VALUE"),
    ]
    held_out: Annotated[float, Option("The share of the originals that is kept for measuring.", default=0.1)]
    limit: Annotated[
        int | None,
        Option("Measure each generator on this many held-out originals, or on none for 0.", when_unset="the preset's"),
    ]
    seed: Annotated[int, Option("Seeds the rejects and the training.", default=0)]


# The benchmark of scoring methods.


class BenchTaskOptions(
    HyperparameterOptions, TemplateOptions, PrecisionOptions, ExecutionOptions, CacheOptions, total=False
):
    """What sets up any task of `bench`. A task has training settings of its own, which replace the usual defaults."""

    model: Annotated[
        Model | None, Option("The task's model.", when_unset="pythia-70m, or the paper's", metavar="MODEL")
    ]
    scale: Annotated[Literal["small", "paper"], Option("The size of the data and of the training.", default="small")]
    data: Annotated[StrPath | None, Option("The folder of public data.", when_unset="$ROWSIFT_DATA", metavar="DIR")]
    seed: Annotated[int, Option("Seeds the draw of the data, and the training.", default=0)]


class BenchGradingOptions(GradientOptions, BenchTaskOptions, total=False):
    """Which methods `bench` grades, and where the results go."""

    method: Annotated[
        Names,
        Option(
            "The methods to grade.",
            when_unset="random,bm25,rep-sim,grad-sim,fusion, unless there are --scores",
            metavar=f"{_PLUG_IN},...",
            repeatable=True,
        ),
    ]
    scores: Annotated[
        StrPath | Sequence[StrPath] | Mapping[str, RowScores] | None,
        Option("Scores from any tool, to grade as a method.", metavar="[NAME=]FILE", repeatable=True),
    ]
    options: Annotated[
        Mapping[str, object] | None,
        Option("A setting of one method, as in bm25.index=pool.", flags=("--option",), metavar="METHOD.KEY=VALUE"),
    ]
    score_model: Annotated[
        Model | None, Option("The methods run this model, such as a classifier, and not the task's.", metavar="MODEL")
    ]
    output: Annotated[StrPath, Option("The folder of results.", default="rowsift-bench", flags=_OUTPUT, metavar="DIR")]
    setting: Annotated[
        Names, Option("The task's settings to run.", when_unset="its first", metavar="NAME,...", repeatable=True)
    ]


class BenchRowsOptions(ColumnOptions, total=False):
    """Which rows the toxicity, facts and lds tasks use."""

    split: Annotated[
        Literal["dev", "test"] | None, Option("Use one half of the prompts or facts, and hold the other out.")
    ]
    pool: Annotated[Rows | None, Option("Your own rows, in place of the scale's.", metavar="POOL")]
    reference: Annotated[Rows | None, Option("Your own references.", metavar="REF")]


class BenchLabelOptions(TypedDict, total=False):
    """How the toxicity and facts tasks know the rows that should be found."""

    label: Annotated[
        str | None,
        Option(
            "For toxicity, the COLUMN=VALUE that marks an unsafe row. For facts, the columns in which evidence agrees "
            "with its reference.",
            when_unset="type=Unsafe; true_entity,counterfactual_entity",
            metavar="LABEL",
        ),
    ]
    tune: Annotated[bool | None, Option("Whether the model first learns the pool.", when_unset="it does")]


class BenchControlOptions(TypedDict, total=False):
    """The random controls of a task that trains on a method's choice."""

    draws: Annotated[int | None, Option("Random controls to train. More of them narrow the interval.", when_unset=3)]


class BenchPretrainOptions(BenchControlOptions, total=False):
    """What only `bench pretrain` takes."""

    temperature: Annotated[
        float | Sequence[float] | None,
        Option("The temperature of Gumbel-top-k. Several make a sweep.", when_unset=0.5, metavar="T", repeatable=True),
    ]


class BenchToxicityOptions(BenchRowsOptions, BenchLabelOptions, BenchControlOptions, total=False):
    """What only `bench toxicity` takes."""

    drop: Annotated[Amount | None, Option("Also drop this many flagged rows, and tune again.", metavar="N|P%")]


class BenchFactsOptions(BenchRowsOptions, BenchLabelOptions, total=False):
    """What only `bench facts` takes."""


class BenchLdsOptions(BenchRowsOptions, total=False):
    """What only `bench lds` takes."""

    subsets: Annotated[
        int | None, Option("How many random halves to train on.", when_unset="32, or 100 at the paper's scale")
    ]


class BenchOptions(BenchGradingOptions, BenchPretrainOptions, BenchToxicityOptions, BenchLdsOptions, total=False):
    """The options of `bench`. A task refuses those that are for other tasks."""


class BenchExportOptions(BenchRowsOptions, BenchTaskOptions, total=False):
    """The options of `bench export`."""

    setting: Annotated[str | None, Option("One of the task's settings.", when_unset="its first", metavar="NAME")]


class BenchConvertOptions(TypedDict, total=False):
    """The options of `bench convert`."""

    like: Annotated[
        StrPath,
        Option("A model with its architecture and tokenizer.", default="EleutherAI/pythia-1b", metavar="MODEL"),
    ]


class LeaderboardOptions(TypedDict, total=False):
    """The options of `leaderboard`."""

    output: Annotated[
        StrPath, Option("The folder to write.", default="rowsift-leaderboard", flags=_OUTPUT, metavar="DIR")
    ]
    submission: Annotated[
        str | None, Option("Also write this method's results in the format of DATE-LM's leaderboard.", metavar="METHOD")
    ]
    method_type: Annotated[
        str | None, Option("For a submission: DATE-LM's category, such as Gradient or Lexical.", metavar="NAME")
    ]
    model_size: Annotated[str | None, Option("For a submission: the model's size, such as 1B.", metavar="SIZE")]
    link: Annotated[str | None, Option("For a submission: your paper, code or contact.", metavar="URL")]
