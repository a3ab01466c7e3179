"""What `inspect` prints."""

import textwrap

from rowsift.cli._views import Result, counted, fields, short

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}


def dataset(result: Result) -> str:
    encoded = result.get("encoded") or {}
    skipped = encoded.get("skipped", result["skipped"])
    readings = list(dict.fromkeys(map(_reading, result.get("reading", []))))
    facts = {
        "rows": f"{result['rows']:,}" + (f", of which {skipped:,} cannot be used" if skipped else ""),
        "read as": "; ".join(readings) + (f" ({result['files']:,} files)" if result.get("files", 1) > 1 else ""),
        "kind": counted(result["kinds"]),
        "layout": counted(result.get("layouts", {})),
        "columns": ", ".join(result.get("columns", [])),
        "characters": _spread(result.get("characters")),
        "tokens": _spread(encoded.get("lengths")),
        "duplicates": _duplicates(result),
        "cut": _cut(encoded),
        "artifact": short(result["id"]),
    }
    parts = [fields(facts), "\n".join(encoded.get("unread", []))]
    if example := encoded.get("example") or result.get("example"):
        text = "".join(f"[[{one['text']}]]" if one["target"] else one["text"] for one in example["pieces"])
        parts.append(f"{example['place']}, with its targets in [[ ]]:\n{textwrap.indent(text, '| ', lambda _: True)}")
    if not encoded:
        parts.append("With --model, this shows tokens, the chat template, and the rows that would be cut.")
    return "\n\n".join(filter(None, parts))


def _reading(one: Result) -> str:
    parts = [one["format"], one.get("sheet") and f"sheet {one['sheet']!r}", _SEPARATORS.get(one.get("separator", ""))]
    if "header" in one:
        parts.append(f"header in row {one['header']}" if one["header"] else "no header")
    return ", ".join(filter(None, parts))


def _spread(lengths: Result | None) -> str:
    names = ("min", "p25", "median", "p75", "p95", "max")
    return ", ".join(f"{name} {lengths[name]:,}" for name in names) if lengths else ""


def _duplicates(result: Result) -> str:
    if not result.get("duplicates"):
        return "0" if "duplicates" in result else ""
    first, repeat = result["first_duplicate"]
    return f"{result['duplicates']:,}; the first is {repeat}, which repeats {first}"


def _cut(encoded: Result) -> str:
    if not encoded:
        return ""
    places = f": {'; '.join(encoded['first_cut'])}" if encoded["cut"] else ""
    more = "; ..." * (encoded["cut"] > len(encoded["first_cut"]))
    return f"{encoded['cut']:,} at {encoded['max_length']:,} tokens{places}{more}"
