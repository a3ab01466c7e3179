"""The commands. Each is one call on the client, and a way to print what it returns."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import rowsift
from rowsift import _server
from rowsift._terminal import log, printable
from rowsift.cli import _flags as flags
from rowsift.cli import _views as views
from rowsift.cli._flags import taking
from rowsift.errors import InputError

if TYPE_CHECKING:
    from rowsift import Artifact, Client

app = typer.Typer(
    help="Find the training rows behind a language model's behaviour, pick better data, and prove the gain.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)

Pool = Annotated[str, Argument(metavar="POOL", help="Rows to choose from: a file, a folder, a hub id or an artifact.")]
Reference = Annotated[str | None, Option("--reference", metavar="REF", help="A few examples of what you want.")]
_MODEL = Option("--model", metavar="MODEL", help="A hub id, a folder (full or adapter) or an artifact.")
Model = Annotated[str, _MODEL]
AnyModel = Annotated[str | None, _MODEL]
File = Annotated[str, Option("-o", "--output", metavar="OUT", help="A .parquet, .jsonl, .json, .csv or .tsv file.")]
Folder = Annotated[str, Option("-o", "--output", metavar="DIR", help="The folder to write.")]
Limit = Annotated[int, Option("--limit", min=1, help="List at most this many.")]
_BENCHMARK = "Test items: a file, a folder, a hub id, or lm-eval:TASK."

Say = Callable[[dict[str, Any], Callable[[dict[str, Any]], str]], None]


@contextmanager
def _session(given: dict[str, Any]) -> Iterator[tuple["Client", Say]]:
    """Takes the flags that every command has out of those given."""
    as_json = given.pop("as_json")
    place = {name: given.pop(name, None) for name in ("target", "store", "token")}
    remote = place["target"] or os.environ.get("ROWSIFT_TARGET")
    if remote and place["store"]:
        log.warning("--store is ignored, because the server at the target has its own.")

    def say(result: dict[str, Any], view: Callable[[dict[str, Any]], str]) -> None:
        typer.echo(views.as_json(result) if as_json else printable(view(result)))

    try:
        with rowsift.connect(**place) as client:
            yield client, say
    except KeyboardInterrupt:
        fate = (
            "A running job goes on at the server; `rowsift jobs` can cancel it." if remote else "Finished work is kept."
        )
        typer.echo(f"Stopped. {fate} Run the same command to resume.", err=True)
        raise


def _flat(artifact: "Artifact", **more: Any) -> dict[str, Any]:
    return {"id": artifact.id, **artifact.summary, **more, "notices": artifact.notices}


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"rowsift {version('rowsift')}")
        raise typer.Exit


@app.callback()
@taking(flags.STORE, flags.TARGET, flags.TOKEN)
def _before_any_command(
    _: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")] = False,
    **given: str,
) -> None:
    os.environ.update({f"ROWSIFT_{name.upper()}": value for name, value in given.items()})


@app.command()
@taking(
    flags.SCORING,
    flags.BUDGET,
    flags.CURATION,
    flags.EVALUATION,
    flags.TRAINING,
    flags.COLUMNS,
    flags.ENCODING,
    flags.RUNNING,
    flags.EVERYWHERE,
)
def curate(
    pool: Pool,
    output: Folder,
    reference: Reference = None,
    benchmark: Annotated[str | None, Option("--benchmark", metavar="BENCHMARK", help=_BENCHMARK)] = None,
    model: AnyModel = None,
    **given: Any,
) -> None:
    """Choose the best rows, by default 10%, and test whether they beat random ones."""
    with _session(given) as (client, say):
        say(
            client.curate(pool, reference, benchmark, model, output=output, **given) | {"output": output},
            views.curation,
        )


@app.command()
@taking(flags.PRECISION, flags.FRESH, flags.EVERYWHERE)
def demo(output: Folder = "rowsift-demo", **given: Any) -> None:
    """Run curate on a small model-written sample, with pythia-70m."""
    with _session(given) as (client, say):
        say(client.demo(output, **given) | {"output": output}, views.curation)


@app.command()
@taking(flags.COLUMNS, flags.EVERYWHERE)
def inspect(file: Annotated[str, Argument(metavar="FILE", help="A file, a folder or a hub id.")], **given: Any) -> None:
    """Show how a file of rows is read."""
    with _session(given) as (client, say):
        say(_flat(client.inspect(file, **given)), views.dataset)


@app.command()
@taking(flags.SCORING, flags.COLUMNS, flags.ENCODING, flags.RUNNING, flags.EVERYWHERE)
def score(pool: Pool, output: File, reference: Reference = None, model: AnyModel = None, **given: Any) -> None:
    """Score every row of a pool against references."""
    with _session(given) as (client, say):
        say(_flat(client.score(pool, reference, model=model, output=output, **given), output=output), views.scores)


@app.command()
@taking(flags.BUDGET, flags.COLUMNS, flags.ENCODING, flags.FRESH, flags.EVERYWHERE)
def select(
    pool: Pool,
    scores: Annotated[str, Option("--scores", metavar="SCORES", help="One score for each row, from any tool.")],
    output: File,
    drop: Annotated[str | None, Option("--drop", metavar="N|P%", help="Remove the highest-scoring rows.")] = None,
    seed: Annotated[int | None, Option("--seed", help="Seeds the draw at a temperature. [default: 42]")] = None,
    model: AnyModel = None,
    **given: Any,
) -> None:
    """Keep or drop the highest-scoring rows."""
    with _session(given) as (client, say):
        chosen = client.select(pool, scores, drop=drop, seed=seed, model=model, output=output, **given)
        say(_flat(chosen, output=output), views.selection)


@app.command()
@taking(flags.TRAINING, flags.COLUMNS, flags.ENCODING, flags.RUNNING, flags.EVERYWHERE)
def train(
    data: Annotated[str, Argument(metavar="DATA", help="Rows to train on.")], model: Model, output: Folder, **given: Any
) -> None:
    """Train a LoRA adapter, or all of a model's weights."""
    with _session(given) as (client, say):
        say(_flat(client.train(data, model, output=output, **given), output=output), views.training)


@app.command("eval")
@taking(flags.EVALUATION, flags.COLUMNS, flags.PROMPTING, flags.RUNNING, flags.EVERYWHERE)
def evaluate(
    benchmark: Annotated[str, Argument(metavar="BENCHMARK", help=_BENCHMARK)],
    model: Model,
    output: Annotated[str | None, Option("-o", "--output", metavar="OUT", help="A file for each item's mark.")] = None,
    **given: Any,
) -> None:
    """Measure a model's accuracy, with intervals."""
    with _session(given) as (client, say):
        say(_flat(client.eval(benchmark, model, output=output, **given), output=output), views.result)


@app.command()
@taking(flags.EVERYWHERE)
def methods(**given: Any) -> None:
    """List the scoring methods and their options."""
    with _session(given) as (client, say):
        say({"methods": client.methods()}, views.methods)


@app.command()
@taking(flags.EVERYWHERE)
def jobs(
    job: Annotated[str | None, Argument(metavar="[ID]", help="A job's id, or the start of it.")] = None,
    wait: Annotated[bool, Option("--wait", help="Follow the job until it ends.")] = False,
    cancel: Annotated[bool, Option("--cancel", help="Stop the job. Its finished work is kept.")] = False,
    limit: Limit = 50,
    **given: Any,
) -> None:
    """List jobs, or show, follow or cancel one."""
    if job is None and (wait or cancel):
        raise InputError("--wait and --cancel act on one job. Give its id, from `rowsift jobs`.")
    with _session(given) as (client, say):
        if job is None:
            say({"jobs": client.jobs(limit=limit)}, views.jobs)
        else:
            say(client.cancel(job) if cancel else client.job(job, wait=wait), views.fields)


@app.command()
@taking(flags.EVERYWHERE)
def artifacts(
    artifact: Annotated[str | None, Argument(metavar="[ID]", help="An artifact's id, or the start of it.")] = None,
    output: Annotated[str | None, Option("-o", "--output", metavar="OUT", help="Save it to a file or folder.")] = None,
    limit: Limit = 50,
    **given: Any,
) -> None:
    """List stored results, or show or save one."""
    if artifact is None and output:
        raise InputError("-o saves one artifact. Give its id, from `rowsift artifacts`.")
    with _session(given) as (client, say):
        if artifact is None:
            say({"artifacts": client.artifacts(limit=limit)}, views.artifacts)
            return
        found = client.artifact(artifact)
        if output:
            found.save(output)
        say(
            {name: getattr(found, name) for name in ("id", "kind", "summary", "spec", "inputs", "notices")},
            views.fields,
        )


@app.command()
@taking(flags.JSON, flags.STORE, flags.TOKEN)
def serve(
    services: Annotated[
        list[str] | None,
        Argument(metavar="[SERVICE]...", help="artifacts, scoring, selection, training or evaluation. [default: all]"),
    ] = None,
    listen: Annotated[
        str, Option("--listen", metavar="HOST:PORT", help="Port 0 takes a free one.")
    ] = _server.DEFAULT_LISTEN,
    **given: Any,
) -> None:
    """Run the services, keeping a model warm between commands."""
    command = _server.command(services or [], listen) + ["--json"] * given["as_json"]
    # The server takes this process's place, so that signals reach it.
    os.execve(command[0], command, _server.environment(given.get("store"), given.get("token")))
