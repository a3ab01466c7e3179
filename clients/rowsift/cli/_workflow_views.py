"""Formats the results of `curate`, `harden`, `clean`, `demo` and `run` as text for a person."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rowsift._shared import figures
from rowsift._shared.terminal import duration
from rowsift.cli._bench_views import format_bench
from rowsift.cli._memory_views import format_planned_steps
from rowsift.cli._variant_views import format_sage
from rowsift.cli._views import format_fields, format_metric, format_table, join_paragraphs
from rowsift.options import StrPath

if TYPE_CHECKING:
    from rowsift.results import (
        ArmSummary,
        BrittlenessSummary,
        CandidatesSummary,
        CleanSummary,
        CurateSummary,
        DemoSummary,
        DryRunSummary,
        HardenSummary,
        VariantComparisonSummary,
    )


def format_experiment(summary: "CurateSummary | HardenSummary | CleanSummary | DryRunSummary", output: StrPath) -> str:
    """Return an experiment's verdict, the tables behind it and the files that it wrote; or a dry run's estimate."""
    if "dry_run" in summary:
        return _format_dry_run(summary)

    paragraphs = [summary["sentence"]]
    if summary["workflow"] == "harden":
        # Its arms are in the table on variants, so they need no table of their own.
        paragraphs.insert(0, _format_brittleness(summary["brittle"]))
    elif summary["metric"]:
        paragraphs.append(_format_arms(summary["arms"], summary["metric"]))

    files: dict[str, str | None]
    if summary["workflow"] == "clean":
        files = {"Rows:": "cleaned.jsonl", "Review:": summary["sheet"]}
    else:
        files = {"Rows:": "selected.jsonl"}
        if summary["robustness"]:
            paragraphs.append(_format_arms_on_variants(summary["robustness"]))
        if summary["compared"]:
            paragraphs.append(_format_candidates(summary["compared"]))
    for other in summary["other_benchmarks"]:
        paragraphs.append(f"Also on {other['name']}\n{_format_arms(other['arms'], other['metric'])}")

    files |= {"Report:": "report.html", "Recipe:": "recipe.yaml"}
    paths = {label: str(Path(output, name)) for label, name in files.items() if name}
    return join_paragraphs(*paragraphs, format_fields(paths))


def format_demo(summary: "DemoSummary", output: StrPath) -> str:
    """Return both of the demo's experiments, each under the question that it answers."""
    return (
        "1. A model routes support tickets. Can it when they are reworded, and which rows help?\n\n"
        f"{format_experiment(summary['harden'], Path(output, 'harden'))}\n\n\n"
        "2. Some rows of the help desk's chats are rude. Which, and does dropping them help?\n\n"
        f"{format_experiment(summary['clean'], Path(output, 'clean'))}"
    )


def format_recipe_run(result: Any) -> str:
    """Format what a recipe returned. Its type is that of the workflow which the recipe names, plus `output`."""
    if result["workflow"] == "bench":
        return format_bench(result)
    if result["workflow"] == "sage train":
        return format_sage(result, result["output"])
    return format_experiment(result, result["output"])


def _format_brittleness(brittle: "BrittlenessSummary") -> str:
    on_originals = format_metric(brittle["metrics"]["oa"], "oa")
    on_variants = format_metric(brittle["metrics"]["ara"], "ara")
    return (
        f"The model answers {on_originals} of {brittle['originals']:,} questions, and {on_variants} of their variants. "
        f"It loses {brittle['lost']:,} variants of questions that it answers."
    )


def _result_cells(arm: "ArmSummary", metric: str) -> tuple[str, str]:
    """Return an arm's value, and its difference from the random arms unless it is one of them."""
    value = format_metric(arm["value"], metric)
    gain = arm["versus_random"]
    if gain is None:
        return value, ""
    change, low, high = (figures.change(number, metric) for number in (gain["value"], gain["low"], gain["high"]))
    return value, f"{change} ({low} to {high})"


def _format_arms(arms: Sequence["ArmSummary"], metric: str) -> str:
    rows = [(arm["name"], f"{arm['rows']:,}", f"{arm['tokens']:,}", *_result_cells(arm, metric)) for arm in arms]
    return format_table(("arm", "rows", "tokens", metric, "minus random (95% interval)"), *rows)


def _format_arms_on_variants(robustness: "VariantComparisonSummary") -> str:
    heading = ["arm"]
    rows = [[arm["name"]] for arm in robustness["oa"]["arms"]]
    for comparison in (robustness["oa"], robustness["ara"], robustness["cra"]):
        heading += [comparison["metric"].upper(), "minus random"]
        for row, arm in zip(rows, comparison["arms"], strict=True):
            row += _result_cells(arm, comparison["metric"])
    title = f"On {robustness['originals']:,} questions and {robustness['variants']:,} variants, with 95% intervals"
    return f"{title}\n{format_table(heading, *rows)}"


def _format_candidates(compared: "CandidatesSummary") -> str:
    metric = compared["metric"]
    rows = []
    for position, candidate in enumerate(compared["candidates"]):
        mark = "chosen" if position == compared["winner"] else ""
        rows.append((candidate["name"], f"{candidate['rows']:,}", format_metric(candidate["value"], metric), mark))
    return f"Chosen on {compared['items']:,} other items\n{format_table(('candidate', 'rows', metric, ''), *rows)}"


def _format_dry_run(estimate: "DryRunSummary") -> str:
    if "selected" in estimate:
        action = f"choose {estimate['selected']['rows']:,}"
    else:
        action = f"drop at most {estimate['dropped']['rows']:,}"
    rows = [
        (step["step"], step["runs"], f"{step['rows']:,}", duration(step["seconds"]), figures.count_rows(step["sample"]))
        for step in estimate["plan"]
    ]
    totals = (
        f"About {duration(estimate['seconds'])} in all, and {estimate['peak_bytes'] / 1e9:.1f} GB of memory at the "
        "peak. Steps that are already stored would take no time."
    )
    if more := estimate["more_draws"]:
        totals += f" If the verdict is open, up to {more['draws']} more random draws add {duration(more['seconds'])}."
    return join_paragraphs(
        f"{estimate['method']} would {action} of {estimate['pool']['usable']:,} usable rows.",
        format_table(("step", "runs", "rows", "time", "timed on"), *rows),
        totals,
        format_planned_steps(estimate["memory"]),
    )
