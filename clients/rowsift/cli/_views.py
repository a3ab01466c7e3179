"""Each command's result as text for a person. `--json` prints the same values."""

import json
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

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


def _difference(one: Result | None) -> str:
    return f"{100 * one['value']:+.1f} ({100 * one['low']:+.1f} to {100 * one['high']:+.1f})" if one else ""


def fields(result: Result) -> str:
    shown = {name: value for name, value in result.items() if value not in (None, "", [], {})}
    return table(*((name, one if isinstance(one, str) else json.dumps(one)) for name, one in shown.items()))


def dataset(result: Result) -> str:
    facts = {
        "rows": f"{result['rows']:,}"
        + (f", of which {result['skipped']:,} cannot be used" if result["skipped"] else ""),
        "kind": counted(result["kinds"]),
        "layout": counted(result.get("layouts", {})),
        "columns": ", ".join(result.get("columns", [])),
        "artifact": short(result["id"]),
    }
    return "\n\n".join(
        [fields(facts), *(textwrap.indent(text, "| ", lambda _: True) for text in result.get("sample", []))]
    )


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
    rows = [
        (name, f"{100 * result['metrics'][name]:.1f}%", f"{100 * low:.1f} to {100 * high:.1f}")
        for name, (low, high) in result["intervals"].items()
    ]
    how = f"{result['items']:,} items, by {' and '.join(result['modes'])}, {result['shots']}-shot"
    return f"{table(('metric', 'value', '95% interval'), *rows)}\n\n{how} ({short(result['id'])})"


def curation(result: Result) -> str:
    rows = [
        (
            arm["name"],
            f"{arm['rows']:,}",
            f"{arm['tokens']:,}",
            f"{100 * arm['value']:.1f}%",
            _difference(arm["versus_random"]),
        )
        for arm in result["arms"]
    ]
    arms = [table(("arm", "rows", "tokens", result["metric"], "less random (95% interval)"), *rows)] if rows else []
    folder = Path(result["output"])
    return "\n\n".join(
        [result["sentence"], *arms, f"Rows:   {folder / 'selected.jsonl'}\nReport: {folder / 'report.html'}"]
    )


def methods(result: Result) -> str:
    rows = []
    for one in result["methods"]:
        needs = ", ".join(name for name in ("model", "references") if one[f"needs_{name}"])
        rows.append((one["name"], needs, one["error"] or one["description"]))
        if one["options"]:
            rows.append(("", "", "Options: " + " ".join(f"{key}={value}" for key, value in one["options"].items())))
    return table(("method", "needs", "description"), *rows)
