"""What a curation found, as plain values and sentences."""

import os
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import pyarrow.compute as pc

from rowsift import _figures
from rowsift._artifact import Artifact
from rowsift._sources import as_path

_EXTREMES = 10
# Arms whose tokens differ by more than this factor are no longer alike in all but their rows.
_UNEVEN_TOKENS = 2
_UNEVEN_UNPARSED = 0.05


@dataclass(frozen=True)
class Arm:
    name: str
    # "chosen", "bm25", "untrained" or "random".
    role: str
    rows: Artifact | None
    model: Artifact | None
    # One for each benchmark.
    results: list[Artifact]


def describe(name: str | None, arms: list[Arm], results: list[Artifact], comparison: Artifact) -> dict[str, Any]:
    """The arms on one benchmark."""
    summary = comparison.summary
    compared = [*summary["results"], *summary["controls"]]
    described = [_describe(*one) for one in zip(arms, results, compared, strict=True)]
    return {
        "name": name,
        "metric": summary["metric"],
        "items": summary["items"],
        "verdict": described[0]["versus_random"]["verdict"],
        "random_mean": summary["control_mean"],
        "arms": described,
    }


def judge(method: str, selected: Artifact, tests: list[dict[str, Any]]) -> dict[str, Any]:
    """The first benchmark decides, and the others can only show harm."""
    rows = f"the {selected.summary['rows']:,} rows that {method} chose"
    if not tests:
        sentence = f"Nothing was trained, so {rows} are not tested."
        return {"verdict": "not tested", "sentence": sentence, "arms": [], "other_benchmarks": []}
    first, *others = tests
    gain, metric = first["arms"][0]["versus_random"], first["metric"]
    unit, low, high = _figures.unit(metric), *(_figures.change(gain[end], metric) for end in ("low", "high"))
    size = f"{_figures.value(abs(gain['value']), metric)} {unit} of {_figures.NAMES[metric]}"
    sentence = {
        "better": f"Training on {rows} beat random selection by {size}",
        "worse": f"Training on {rows} lost to random selection by {size}",
    }.get(gain["verdict"], f"There is no detectable difference between {rows} and random selection")
    sentence += f" (95% interval {low} to {high} {unit})"
    if _versus_untrained(first) == "worse":
        sentence += ", and the untrained model is better than the trained one"
    elif gain["verdict"] == "better" and _versus_untrained(first) != "better":
        sentence += ", but with no detectable gain over the untrained model"
    for other in others:
        verdicts = {"random rows": other["verdict"], "no training": _versus_untrained(other)}
        if worse := [rival for rival, verdict in verdicts.items() if verdict == "worse"]:
            sentence += f". On {other['name']}, they do worse than {' and '.join(worse)}"
    kept = {key: first[key] for key in ("verdict", "random_mean", "arms")}
    return {"sentence": f"{sentence}.", **kept, "other_benchmarks": others}


def _versus_untrained(test: dict[str, Any]) -> str:
    return next(arm for arm in test["arms"] if arm["role"] == "untrained")["chosen_versus_this"]["verdict"]


def _describe(arm: Arm, evaluated: Artifact, figures: dict[str, Any]) -> dict[str, Any]:
    trained, result = arm.model.summary if arm.model else {}, evaluated.summary
    generated = "generation" in result["modes"]
    return {
        "name": arm.name,
        "role": arm.role,
        "rows": trained.get("rows", 0),
        "tokens": trained.get("tokens", 0),
        "target_tokens": trained.get("target_tokens", 0),
        **{key: figures[key] for key in ("value", "low", "high")},
        "versus_random": figures.get("versus_controls"),
        "chosen_versus_this": figures.get("first_versus_this"),
        "metrics": result["metrics"],
        "items": result["items"],
        "unparsed": result["unparsed"] if generated else None,
        "cut_off": result["cut_off"] if generated else None,
        "artifacts": {"rows": arm.rows and arm.rows.id, "model": arm.model and arm.model.id, "result": evaluated.id},
    }


def cautions(arms: list[dict[str, Any]]) -> list[str]:
    """What a reader should know before acting on the verdict."""
    if not arms:
        return []
    chosen, draws, found = arms[0], [arm for arm in arms if arm["role"] == "random"], []
    tokens = mean(arm["tokens"] for arm in draws)
    if not 1 / _UNEVEN_TOKENS <= chosen["tokens"] / tokens <= _UNEVEN_TOKENS:
        found.append(
            f"The chosen rows have {chosen['tokens']:,} tokens, and a random draw about {tokens:,.0f}. For arms of "
            "equal tokens, use --keep-tokens."
        )
    metric = "loss" if "loss" in chosen["metrics"] else "acc"
    unit = _figures.unit(metric)
    span = _figures.value(max(arm["value"] for arm in draws) - min(arm["value"] for arm in draws), metric)
    apart = all(arm["high"] < chosen["low"] for arm in draws) or all(arm["low"] > chosen["high"] for arm in draws)
    if apart and chosen["versus_random"]["verdict"] not in ("better", "worse"):
        found.append(
            f"The chosen arm stands apart from every random draw, but the draws span {span} {unit}, and "
            f"{len(draws)} are too few to rule out chance. Run again with more --draws; finished arms are kept."
        )
    if chosen["unparsed"] is not None:
        unparsed = mean(arm["unparsed"] for arm in draws)
        if abs(chosen["unparsed"] - unparsed) > _UNEVEN_UNPARSED * chosen["items"]:
            found.append(
                f"{chosen['unparsed']:,} answers of the chosen arm could not be parsed, and about {unparsed:,.0f} of a "
                "random draw's. Part of the difference may be one of format."
            )
    if not any(arm["value"] for arm in arms):
        found.append("No arm got any item right, so this benchmark cannot tell them apart. Use an easier one.")
    return found


def name_of(source: Any) -> str | None:
    """A report is passed on, so it names a file without the folders above it."""
    if isinstance(source, Artifact):
        return source.id
    if isinstance(source, str | os.PathLike):
        return Path(os.path.abspath(source)).name if as_path(source) else str(source)  # noqa: PTH100 - links stay
    return None if source is None else "rows in memory"


def counts(source: Any, screened: Artifact) -> dict[str, Any]:
    summary = screened.summary
    return {
        "name": name_of(source),
        "rows": summary["rows"],
        "usable": summary["rows"] - summary["skipped"],
        "leaks": summary["leaks"],
        "leaked_items": summary["leaked_items"],
        "duplicates": summary.get("duplicates"),
        "artifact": screened.id,
    }


def first_reason(dataset: Artifact) -> str:
    with dataset._file("rows.parquet") as file:
        return file.read_row_group(0, ["skipped"])["skipped"][0].as_py()


def extremes(pool: Artifact, scores: Artifact) -> dict[str, list[dict[str, Any]]]:
    """The best and the worst of the rows that could be chosen, and some of those that hold a test item."""
    with pool._file("rows.parquet") as file:
        rows = file.read(["place", "preview", "skipped"]).rename_columns(["place", "text", "skipped"])
    with pool._file("leaks.parquet") as file:
        leaks = pc.unique(file.read()["row"])
    scored = scores.table()
    rows = rows.append_column("row", scored["row"]).append_column("score", scored["score"])
    ranked = (
        rows.filter(pc.is_null(rows["skipped"])).drop_columns("skipped").drop_null().sort_by([("score", "descending")])
    )
    return {
        "top_rows": ranked[:_EXTREMES].to_pylist(),
        "bottom_rows": ranked[max(_EXTREMES, len(ranked) - _EXTREMES) :].to_pylist()[::-1],
        "leaked_rows": rows.take(leaks[:_EXTREMES]).drop_columns("skipped").to_pylist(),
    }
