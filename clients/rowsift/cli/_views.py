"""Each command's result as text for a person. `--json` prints the same values."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rowsift import _figures
from rowsift._terminal import duration

Result = dict[str, Any]


def as_json(result: Result) -> str:
    return json.dumps(result, indent=2)


def table(*rows: Sequence[object]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows)


def short(artifact_id: str) -> str:
    kind, _, digest = artifact_id.partition("-")
    return f"{kind}-{digest[:12]}" if digest else ""


def counted(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} ({count:,})" for name, count in counts.items())


def _value(number: float, metric: str) -> str:
    return _figures.value(number, metric) + "%" * _figures.is_share(metric)


def _difference(one: Result | None, metric: str) -> str:
    return (
        "{} ({} to {})".format(*(_figures.change(one[key], metric) for key in ("value", "low", "high"))) if one else ""
    )


def fields(result: Result) -> str:
    shown = {name: value for name, value in result.items() if value not in (None, "", [], {})}
    return table(*((name, one if isinstance(one, str) else json.dumps(one)) for name, one in shown.items()))


def scores(result: Result) -> str:
    return (
        f"Scored {result['rows'] - result['skipped']:,} of {result['rows']:,} rows by {result['method']} into "
        f"{result['output']} ({short(result['id'])}).\n{result['meaning']}"
    )


def selection(result: Result) -> str:
    tokens = f", with {result['tokens']:,} tokens," if "tokens" in result else ""
    rows = f"{result['rows']:,} of {result['pool_rows']:,} rows"
    return f"Wrote {rows}{tokens} to {result['output']} ({short(result['id'])})."


def training(result: Result) -> str:
    return (
        f"Trained on {result['rows']:,} rows ({result['tokens']:,} tokens) for {result['steps']:,} steps. The first "
        f"step's loss was {result['first_loss']:.3f} and the last's {result['last_loss']:.3f}.\n"
        f"Wrote {result['output']} ({short(result['id'])})."
    )


def result(result: Result) -> str:
    if "benchmarks" in result:
        return "\n\n".join(f"{one['name']}\n{_measures(one)}" for one in result["benchmarks"])
    return _measures(result)


def _measures(result: Result) -> str:
    rows = [
        (name, _value(result["metrics"][name], name), " to ".join(_figures.value(end, name) for end in ends))
        for name, ends in result["intervals"].items()
    ]
    how = f"{result['items']:,} items, by {' and '.join(result['modes'])}, {result['shots']}-shot"
    if "right" in result:
        how += f": {result['right']:,} right, {result['wrong']:,} wrong, {result['unparsed']:,} with no answer"
    return f"{table(('metric', 'value', '95% interval'), *rows)}\n\n{how} ({short(result['id'])})"


def curation(result: Result) -> str:
    arms = [_arms(result)] if result["arms"] else []
    arms += [f"Also on {one['name']}\n{_arms(one)}" for one in result["other_benchmarks"]]
    folder = Path(result["output"])
    return "\n\n".join(
        [result["sentence"], *arms, f"Rows:   {folder / 'selected.jsonl'}\nReport: {folder / 'report.html'}"]
    )


def _arms(test: Result) -> str:
    metric = test["metric"]
    rows = [
        (
            arm["name"],
            f"{arm['rows']:,}",
            f"{arm['tokens']:,}",
            _value(arm["value"], metric),
            _difference(arm["versus_random"], metric),
        )
        for arm in test["arms"]
    ]
    return table(("arm", "rows", "tokens", metric, "less random (95% interval)"), *rows)


def plan(result: Result) -> str:
    rows = [
        (one["step"], one["runs"], f"{one['rows']:,}", duration(one["seconds"]), f"{one['sample']:,} rows")
        for one in result["plan"]
    ]
    chosen, usable = result["selected"]["rows"], result["pool"]["usable"]
    return (
        f"{result['method']} would choose {chosen:,} of {usable:,} usable rows.\n\n"
        f"{table(('step', 'runs', 'rows', 'time', 'timed on'), *rows)}\n\n"
        f"About {duration(result['seconds'])} in all, and {result['peak_bytes'] / 1e9:.1f} GB of memory at the peak. "
        "Steps that are already stored would take no time."
    )


def methods(result: Result) -> str:
    rows = []
    for one in result["methods"]:
        needs = ", ".join(name for name in ("model", "references") if one[f"needs_{name}"])
        rows.append((one["name"], needs, one["error"] or one["description"]))
        if one["options"]:
            rows.append(("", "", "Options: " + " ".join(f"{key}={value}" for key, value in one["options"].items())))
    return table(("method", "needs", "description"), *rows)
