"""The parts of a summary that `curate`, `harden` and `clean` share, and the settings that go into their recipes."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version

import pyarrow as pa
import pyarrow.compute as pc

from rowsift._run.artifact import Artifact
from rowsift._run.run import Run
from rowsift.results import BenchmarkUsed, RunFields, ScreenedRowsSummary, SetupFields, ShownRow
from rowsift.workflows._configs import ExperimentConfig
from rowsift.workflows._evaluation import Benchmark
from rowsift.workflows._experiment import ArmResult

_FORMAT_VERSION = 1
# How many of the best, the worst and the leaked rows a summary shows.
_SHOWN_ROWS = 10


class Ranking:
    """A pool's rows with their scores. With no scores, no row is ranked."""

    def __init__(self, pool: Artifact, scores: Artifact | None) -> None:
        self.scores = scores
        rows = pool._columns("place", "preview", "skipped", "row_hash").rename_columns({"preview": "text"})
        values = scores._columns("score")["score"] if scores else pa.nulls(len(rows), pa.float64())
        rows = rows.append_column("row", pa.array(range(len(rows)), pa.int64())).append_column("score", values)
        is_usable = pc.and_(pc.is_null(rows["skipped"]), pc.is_valid(rows["score"]))
        self._in_pool_order = rows.drop_columns("skipped")
        # The rows that could be chosen, best first, in the order in which the selection service takes them.
        self.table = self._in_pool_order.filter(is_usable).sort_by([("score", "descending")])

    @property
    def sorted_scores(self) -> list[float]:
        """The scores of the rows that could be chosen, highest first."""
        return self.table["score"].to_pylist()

    def top_rows(self, count: int) -> list[ShownRow]:
        """Return the best rows, best first."""
        return self.table[:count].to_pylist()

    def bottom_rows(self, count: int) -> list[ShownRow]:
        """Return the worst rows, worst first, without any that is also among as many top rows."""
        return self.table[max(count, len(self.table) - count) :].to_pylist()[::-1]

    def rows_at(self, positions: Sequence[int]) -> list[ShownRow]:
        """Return the rows at some positions in the pool, whether they could be chosen or not."""
        return self._in_pool_order.take(positions).to_pylist() if positions else []


def describe_run(run: Run) -> RunFields:
    """Return what a summary says about itself. Its notices are the run's own list, so later ones still reach it."""
    return {"format_version": _FORMAT_VERSION, "rowsift": version("rowsift"), "notices": run.notices}


def describe_setup(
    run: Run,
    config: ExperimentConfig,
    *,
    pool: Artifact,
    references: ScreenedRowsSummary | None,
    ranking: Ranking,
    output_rows: Artifact,
    benchmark: Benchmark | None,
    arms: Sequence[ArmResult],
) -> SetupFields:
    """Return what an experiment was run on, and how. `pool` is the screened one, and `benchmark` the deciding one."""
    scores = ranking.scores
    chosen_model = arms[0].model if arms else None
    chosen_result = arms[0].results[benchmark] if arms and benchmark else None
    _note_quantized_steps(run, {"scoring": scores, "training": chosen_model, "evaluation": chosen_result})
    leaked_positions = pc.unique(pool._columns("row", file="leaks.parquet")["row"])[:_SHOWN_ROWS].to_pylist()
    return {
        "method": scores.summary["method"] if scores else None,
        "model": run.name_of(config.model),
        "score_model": run.name_of(config.options["score_model"]),
        "pool": describe_screened(run.name_of(config.pool), pool),
        "references": references,
        "benchmark": _describe_benchmark(benchmark, chosen_result) if benchmark else None,
        "leaks_kept": config.options["keep_leaks"],
        "scores": {"meaning": scores.summary["meaning"], "artifact": scores.id} if scores else None,
        "leaked_rows": ranking.rows_at(leaked_positions),
        "top_rows": ranking.top_rows(_SHOWN_ROWS),
        "bottom_rows": ranking.bottom_rows(_SHOWN_ROWS),
        "settings": {
            "scoring": scores.spec if scores else None,
            "selection": output_rows.spec,
            "training": chosen_model.spec if chosen_model else None,
            "evaluation": chosen_result.spec if chosen_result else None,
        },
    }


def _note_quantized_steps(run: Run, artifacts_by_step: Mapping[str, Artifact | None]) -> None:
    """Say which steps ran a quantised model, since their figures are not those of the whole one."""
    formats = {
        step: artifact.summary.get("quantization")
        for step, artifact in artifacts_by_step.items()
        if artifact is not None
    }
    for quantization in dict.fromkeys(filter(None, formats.values())):
        steps = ", ".join(step for step, used in formats.items() if used == quantization)
        run.notice(f"The model was quantised to {quantization} in these steps: {steps}.")


def _describe_benchmark(benchmark: Benchmark, result: Artifact | None) -> BenchmarkUsed:
    items = result.summary["items"] if result else len(benchmark.items)
    return {"name": benchmark.name, "items": items, "artifact": benchmark.items.id}


def describe_screened(name: str | None, screened: Artifact) -> ScreenedRowsSummary:
    """Return the counts of a pool or of references, after screening."""
    return {
        "name": name,
        "rows": len(screened),
        "usable": screened._usable,
        "leaks": screened.summary.get("leaks"),
        "leaked_items": screened.summary.get("leaked_items"),
        "duplicates": screened.summary.get("duplicates"),
        "artifact": screened.id,
    }


def resolve_arguments(
    config: ExperimentConfig, scores: Artifact | None, arms: Sequence[ArmResult]
) -> dict[str, object]:
    """Return the config's arguments for a recipe, with every default that a later release could change written out."""
    arguments = config.arguments()
    if scores:
        arguments |= _resolve_scoring(config, scores)
    if arms and arms[0].model:
        arguments |= arms[0].model.spec["settings"]
    return arguments


def _resolve_scoring(config: ExperimentConfig, scores: Artifact) -> dict[str, object]:
    spec = scores.spec
    # A method that was named keeps that name, since the server knows a plug-in's file by another.
    given_method = config.options["method"]
    arguments: dict[str, object] = {"method": spec["method"] if given_method == "auto" else given_method}
    # A stored spec omits an option that has the value from before it existed, even if the user had to ask for that.
    method_options = {**(config.options["options"] or {}), **spec["options"]}
    if method_options:
        arguments["options"] = method_options
    if spec["parameters"]:
        arguments["parameters"] = spec["parameters"]
    if spec["references"]:
        arguments["aggregate"] = spec["aggregate"]
    return arguments
