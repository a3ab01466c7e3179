"""The summaries of datasets, and of the scores, indexes and traces that are computed from them."""

from typing import NotRequired

from typing_extensions import TypedDict


class LengthSummary(TypedDict):
    """How the lengths of a dataset's usable rows are distributed."""

    min: int
    """The shortest length."""
    p25: int
    """The 25th percentile."""
    median: int
    """The median."""
    p75: int
    """The 75th percentile."""
    p95: int
    """The 95th percentile."""
    max: int
    """The longest length."""


class ExamplePiece(TypedDict):
    """A stretch of a row's text."""

    text: str
    """The text, with its middle left out if it is long."""
    target: bool
    """Whether a model is trained to write this text, and not only to read it."""


class ExampleRow(TypedDict):
    """The first usable row of a dataset, with its targets marked."""

    place: str
    """The file and the line that the row came from."""
    pieces: list[ExamplePiece]
    """The row's text, in order."""


class FileReading(TypedDict):
    """How one file was parsed."""

    file: str
    """The file's name."""
    format: str
    """The format that it was parsed as."""
    separator: NotRequired[str | None]
    """The character between the cells of a CSV file, or null if it has a single column."""
    header: NotRequired[int | None]
    """The number of the table's row that holds the column names, or null if it has none."""
    sheet: NotRequired[str]
    """The workbook's sheet that was read."""
    array: NotRequired[str]
    """The key of the JSON object under which the rows were found."""


class EncodingSummary(TypedDict):
    """A dataset as one model's tokens."""

    skipped: int
    """How many rows cannot be used with this model."""
    tokens: int
    """How many tokens the usable rows have, after any cut."""
    lengths: LengthSummary | None
    """The rows' lengths in tokens before any cut, or null if no row is usable."""
    max_length: int
    """The most tokens that a row keeps."""
    cut: int
    """How many rows are longer than that, and lose their end."""
    first_cut: list[str]
    """The places of the first few rows that are cut."""
    unread: list[str]
    """Sentences on the rows, and the parts of rows, that the model would not see."""
    example: ExampleRow | None
    """The first usable row under the model's chat template, or null if no row is usable."""


class DatasetSummary(TypedDict):
    """The summary of a dataset. Its optional keys depend on how the dataset was made."""

    rows: int
    """How many rows it has, counting the skipped ones."""
    skipped: int
    """How many rows cannot be used. They keep their positions."""
    kind: str
    """The kind of its rows: "text", "conversation", "question" or "tokens", or "mixed" if they differ."""
    kinds: dict[str, int]
    """How many rows there are of each kind."""

    layouts: NotRequired[dict[str, int]]
    """If it was read from files: how many rows have each layout of columns."""
    columns: NotRequired[list[str]]
    """If it was read from files: the names of their columns."""
    mapped: NotRequired[list[str]]
    """If it was read from files: those of the columns that you named which were found."""
    files: NotRequired[int]
    """If it was read from files: how many there were."""
    reading: NotRequired[list[FileReading]]
    """If it was read from files: how each of the first few was parsed."""
    free_answers: NotRequired[int]
    """If it was read from files: how many rows are questions without choices."""
    has_examples: NotRequired[bool]
    """If it was read from files: whether their source also has a split of worked examples."""
    sample: NotRequired[list[str]]
    """If it was read from files: the start of the first few rows."""
    characters: NotRequired[LengthSummary]
    """If it was read from files: the rows' lengths in characters."""
    duplicates: NotRequired[int]
    """How many rows repeat an earlier one, if that was checked."""
    first_duplicate: NotRequired[list[str]]
    """The places of the first row that is repeated and of its repeat. It is empty if no row is repeated."""
    example: NotRequired[ExampleRow]
    """The first usable row, with its targets marked."""
    encoded: NotRequired[EncodingSummary]
    """From `inspect` with a model: the rows as that model's tokens."""

    leaks: NotRequired[int]
    """If it was screened: how many rows hold a test item."""
    leaked_items: NotRequired[int]
    """If it was screened: how many different test items those rows hold."""
    tokens: NotRequired[int]
    """If it was made with a model's tokenizer: how many tokens its rows have."""
    lengths: NotRequired[LengthSummary]
    """If it was screened with a model: the rows' lengths in tokens before any cut."""
    max_length: NotRequired[int]
    """If it was screened with a model: the most tokens that a row keeps."""
    cut: NotRequired[int]
    """If it was screened with a model: how many rows lose their end."""
    first_cut: NotRequired[list[str]]
    """If it was screened with a model: the places of the first few rows that are cut."""
    unread: NotRequired[list[str]]
    """If it was screened with a model: sentences on the rows, and the parts of rows, that the model would not see."""

    task: NotRequired[str]
    """If it stands for an lm-eval task: that task's name."""
    fingerprint: NotRequired[str]
    """If it stands for an lm-eval task: a digest that changes when the task does."""


class SelectionSummary(DatasetSummary):
    """The summary of a dataset whose rows were selected from a pool."""

    pool_rows: int
    """How many rows the pool has."""


class ScoresSummary(TypedDict):
    """The summary of a pool's scores. Scores that were read from a file have only `rows` and `skipped`."""

    rows: int
    """How many rows the pool has. Each has a record, with or without a score."""
    skipped: int
    """How many rows have no score."""
    method: NotRequired[str]
    """The scoring method, with "auto" resolved."""
    meaning: NotRequired[str]
    """What a higher score means, in words."""
    neutral_score: NotRequired[float | None]
    """The score of a row that has no bearing on the references, or null if the method has no such score."""
    aggregate: NotRequired[str]
    """How the scores for the single references were combined."""
    groups: NotRequired[list[str]]
    """The names of the groups of references, if each group has a score of its own."""
    precision: NotRequired[str]
    """The number format that the model ran in, if the method runs one."""
    quantization: NotRequired[str]
    """The format that the model's frozen weights were compressed into, if they were."""
    tokens: NotRequired[int]
    """How many of the pool's tokens the model read."""
    cut: NotRequired[int]
    """How many rows were too long, and lost their end."""
    checkpoint_weights: NotRequired[list[float]]
    """The weight of each checkpoint in the score, if there are several."""


class IndexSummary(TypedDict):
    """The summary of an index of a pool's gradients, which makes `trace` quick."""

    rows: int
    """How many rows the pool has."""
    skipped: int
    """How many of them could not be indexed."""
    bytes: int
    """The size of the index."""
    quantization: NotRequired[str]
    """The format that the model's frozen weights were compressed into, if they were."""


class TraceSummary(TypedDict):
    """The summary of a search for the rows behind one answer."""

    rows: int
    """How many rows were found."""
    pool_rows: int
    """How many rows the pool has."""
    shortlist: int | None
    """How many rows the index proposed for exact scoring, or null if every row was scored exactly."""
    quantization: NotRequired[str]
    """The format that the model's frozen weights were compressed into, if they were."""
