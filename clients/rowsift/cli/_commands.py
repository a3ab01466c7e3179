"""The commands that take one step each. Each makes one call on the client, and prints what that returns."""

import sys
from typing import TYPE_CHECKING, Annotated, Unpack, cast

from typer import Argument, Option

from rowsift.cli import _inspect_views, _memory_views, _trace_views, _variant_views
from rowsift.cli import _views as views
from rowsift.cli._app import (
    BENCHMARK_HELP,
    ModelFlag,
    OptionalModelFlag,
    OutputFileFlag,
    OutputFolderFlag,
    PoolArgument,
    ReferenceFlag,
    command,
)
from rowsift.cli._session import Session, flatten
from rowsift.errors import InputError
from rowsift.options import (
    EvalOptions,
    FitOptions,
    IndexOptions,
    InspectOptions,
    ScoreOptions,
    SelectOptions,
    TraceOptions,
    TrainOptions,
)

if TYPE_CHECKING:
    from rowsift import Artifact
    from rowsift.results import EvaluationSummary, RobustnessSummary


@command()
def inspect(
    session: Session,
    file: Annotated[list[str], Argument(metavar="FILE...", help="Files, folders, globs or hub ids, read as one.")],
    model: OptionalModelFlag = None,
    **options: Unpack[InspectOptions],
) -> None:
    """Show how a file of rows is read, and with --model, what that model would learn from it."""
    with session.connect() as client:
        dataset = client.inspect(file, model=model, **options)
    session.show(flatten(dataset), _inspect_views.format_dataset(dataset))


@command()
def score(
    session: Session,
    pool: PoolArgument,
    output: OutputFileFlag,
    reference: ReferenceFlag = None,
    model: OptionalModelFlag = None,
    **options: Unpack[ScoreOptions],
) -> None:
    """Score every row of a pool against references."""
    with session.connect() as client:
        scores = client.score(pool, reference, model, output=output, **options)
    session.show(flatten(scores, output=output), views.format_scores(scores, output))


@command()
def select(
    session: Session,
    pool: PoolArgument,
    output: OutputFileFlag,
    scores: Annotated[
        str | None, Option("--scores", metavar="SCORES", help="One score for each row, from any tool.")
    ] = None,
    **options: Unpack[SelectOptions],
) -> None:
    """Keep or drop the highest-scoring rows."""
    with session.connect() as client:
        selected = client.select(pool, scores, output=output, **options)
    session.show(flatten(selected, output=output), views.format_selection(selected, output))


@command()
def train(
    session: Session,
    data: Annotated[list[str], Argument(metavar="DATA...", help="Rows to train on.")],
    model: ModelFlag,
    output: OutputFolderFlag,
    **options: Unpack[TrainOptions],
) -> None:
    """Train a LoRA adapter, or all of a model's weights."""
    with session.connect() as client:
        trained = client.train(data, model, output=output, **options)
    session.show(flatten(trained, output=output), views.format_training(trained, output))


@command("eval")
def evaluate(
    session: Session,
    benchmark: Annotated[list[str], Argument(metavar="BENCHMARK", help=BENCHMARK_HELP)],
    model: Annotated[
        list[str] | None,
        Option(
            "--model",
            metavar="MODEL",
            help="A hub id, a folder, an artifact or endpoint:NAME. With --variants, it may be repeated.",
        ),
    ] = None,
    output: Annotated[
        str | None, Option("-o", "--output", metavar="OUT", help="A file for the result on each item.")
    ] = None,
    **options: Unpack[EvalOptions],
) -> None:
    """Measure a model's accuracy or loss, and how much of it survives variants, with intervals."""
    with session.connect() as client:
        measured = client.eval(benchmark, model, output=output, **options)
    if measured.kind == "robustness":
        text = _variant_views.format_robustness(cast("Artifact[RobustnessSummary]", measured))
    else:
        text = views.format_evaluation(cast("Artifact[EvaluationSummary]", measured))
    session.show(flatten(measured, output=output), text)


@command()
def fit(
    session: Session,
    model: Annotated[
        str, Argument(metavar="MODEL", help="A hub id, a folder or an artifact. Its weights are not needed.")
    ],
    **options: Unpack[FitOptions],
) -> None:
    """Say which commands can run a model in a GPU's memory, and what to change for the others."""
    with session.connect() as client:
        summary = client.fit(model, **options)
    session.show(summary, _memory_views.format_fit(summary))


@command()
def methods(session: Session) -> None:
    """List the scoring methods and their options."""
    with session.connect() as client:
        listed = client.methods()
    session.show({"methods": listed}, views.format_methods(listed))


@command()
def index(session: Session, pool: PoolArgument, model: ModelFlag, **options: Unpack[IndexOptions]) -> None:
    """Sketch every row's gradient, so that `trace` need not score them all."""
    with session.connect() as client:
        built = client.index(pool, model, **options)
    session.show(flatten(built), _trace_views.format_index(built))


@command()
def trace(
    session: Session,
    pool: PoolArgument,
    model: ModelFlag,
    prompt: Annotated[str, Option("--prompt", metavar="TEXT", help="What the model was asked.")],
    completion: Annotated[str, Option("--completion", metavar="TEXT", help="The answer whose source you want.")],
    output: Annotated[str | None, Option("-o", "--output", metavar="OUT", help="A file for the rows found.")] = None,
    no_index: Annotated[bool, Option("--no-index", help="Score every row, even if there is an index.")] = False,
    **options: Unpack[TraceOptions],
) -> None:
    """Find the rows that teach an answer, and the tokens in them that count."""
    if no_index:
        if "index" in options:
            raise InputError("--index and --no-index are both given. Give one of them.")
        options["index"] = False
    with session.connect() as client:
        traced = client.trace(pool, model, prompt, completion, output=output, **options)
        rows = traced.records()
    if sys.stdout.isatty() and not session.as_json:
        _trace_views.print_trace_in_colour(traced, rows)
    else:
        session.show(flatten(traced, found=rows), _trace_views.format_trace(traced, rows))
