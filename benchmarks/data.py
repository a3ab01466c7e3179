"""The public data that the benchmarks read, from the folder that ROWSIFT_DATA names."""

import json
import os
import sys
from pathlib import Path
from typing import Any

Rows = list[dict[str, Any]]
MODEL = "EleutherAI/pythia-70m"
# HellaSwag-Pro's originals, and the folder of their variants.
HELLASWAG_PRO = {
    "English": ("hellaswag-pro/exper_original_en/exper_original_en_test.jsonl", "hellaswag-pro/exper_robust_en/data"),
    "Chinese": ("hellaswag-pro/exper_original_cn/exper_original_cn_test.jsonl", "hellaswag-pro/exper_robust_zh/data"),
}
# lm-eval's stock tasks, and their files.
TASKS = {
    "arc/arc_easy": "benchmarks/arc_easy/validation.jsonl",
    "hellaswag/hellaswag": "benchmarks/hellaswag/hellaswag_val_subset.jsonl",
    "piqa/piqa": "benchmarks/piqa/validation.jsonl",
}
_SHORT = 400


def path(name: str) -> Path:
    found = Path(os.environ.get("ROWSIFT_DATA", "data"), name)
    if not found.exists():
        sys.exit(f"There is no {found}. Set ROWSIFT_DATA to a folder laid out as docs/benchmarks.md describes.")
    return found


def read(name: str) -> list[dict[str, Any]]:
    with path(name).open(encoding="utf-8") as file:
        return json.load(file) if name.endswith(".json") else [json.loads(line) for line in file if line.strip()]


def write(folder: Path, files: dict[str, Rows]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def marked(source: str, rows: Rows) -> Rows:
    return [{**row, "source": source} for row in rows]


def sources(selected: Path) -> list[str]:
    """Of the rows that a workflow chose from a marked pool."""
    with selected.open(encoding="utf-8") as file:
        return [json.loads(line)["source"] for line in file]


def lambada() -> list[dict[str, Any]]:
    return read("benchmarks/lambada/lambada_openai.jsonl")


def short_instructions(name: str, count: int) -> list[dict[str, Any]]:
    """The first rows whose texts come to fewer than 400 characters."""
    fields = ("instruction", "input", "context", "output", "response")
    return [row for row in read(name) if sum(len(row.get(field) or "") for field in fields) < _SHORT][:count]


def alpaca_pairs(count: int) -> list[dict[str, str]]:
    """The first short rows that have an answer, as prompts and completions."""
    rows = (row for row in short_instructions("chat/alpaca_random_9k.json", 2 * count) if row["output"].strip())
    pairs = (
        {"prompt": f"{row['instruction']}\n{row['input']}".strip() + "\n", "completion": row["output"]} for row in rows
    )
    return list(pairs)[:count]


def web_pairs(count: int, tokens: int = 500) -> list[dict[str, str]]:
    """The starts of C4's pages, in so many of `MODEL`'s tokens with end-of-text. Half of each is the completion."""
    from transformers import AutoTokenizer

    tokenizer, pairs = AutoTokenizer.from_pretrained(MODEL), []
    for row in read("web/c4_sample.jsonl"):
        text = row["text"]
        ends = [end for _, end in tokenizer(text, return_offsets_mapping=True).offset_mapping]
        if len(ends) >= tokens and len(pairs) < count:
            middle, end = ends[tokens // 2 - 1], ends[tokens - 2]
            pairs.append({"prompt": text[:middle], "completion": text[middle:end]})
    return pairs
