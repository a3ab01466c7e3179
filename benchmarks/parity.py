"""Checks Rowsift's own acc and acc_norm against lm-eval's, on its stock tasks and on HellaSwag-Pro."""

import argparse
import json
import math
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import lm_eval
import yaml
from lm_eval.tasks import TaskManager

import rowsift
from benchmarks import data

TASKS = {
    "arc/arc_easy": "benchmarks/arc_easy/validation.jsonl",
    "hellaswag/hellaswag": "benchmarks/hellaswag/hellaswag_val_subset.jsonl",
    "piqa/piqa": "benchmarks/piqa/validation.jsonl",
}
METRICS = ("acc", "acc_norm")
# HellaSwag-Pro's direct scoring: the bare context, then a space and each choice.
DIRECT = {
    "output_type": "multiple_choice",
    "doc_to_text": "{{context}}",
    "doc_to_choice": "choices",
    "doc_to_target": "label",
    "metric_list": [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in METRICS],
}

# What to print, and whether the two sides agree.
Line = tuple[str, bool]


def simple_evaluate(folder: str, tasks: list[str], model: str, limit: int | None = None) -> dict[str, Any]:
    return lm_eval.simple_evaluate(
        "hf",
        {"pretrained": model, "dtype": "float32"},
        tasks=tasks,
        task_manager=TaskManager(include_path=folder, include_defaults=False),
        limit=limit,
        batch_size=8,
        device="cpu",
        bootstrap_iters=0,
    )


def by_lm_eval(task: dict[str, Any], file: Path, model: str, limit: int | None = None) -> list[dict[str, float]]:
    settings = {
        **task,
        "task": "local",
        "tag": [],
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {"test": str(file.absolute())}},
        "training_split": None,
        "validation_split": None,
        "test_split": "test",
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "local.yaml").write_text(yaml.safe_dump(settings))
        report = simple_evaluate(folder, ["local"], model, limit)
    return sorted(report["samples"]["local"], key=lambda sample: sample["doc_id"])


def compare(name: str, metric: str, ours: list[float], theirs: list[float]) -> Line:
    differing = sum(one != other for one, other in zip(ours, theirs, strict=True))
    text = f"Rowsift {fmean(ours):.3f}  lm-eval {fmean(theirs):.3f}  {differing} of {len(ours)} items differ"
    return f"{name:28}{metric:10}{text}", not differing


def stock_tasks(client: rowsift.Client, model: str, limit: int) -> Iterator[Line]:
    for stock, name in TASKS.items():
        ours = client.eval(data.path(name), model, limit=limit, precision="float32").records()
        task = {"include": str(Path(lm_eval.__file__).parent / "tasks" / f"{stock}.yaml")}
        theirs = by_lm_eval(task, data.path(name), model, limit)
        for metric in METRICS:
            yield compare(stock, metric, *([one[metric] for one in side] for side in (ours, theirs)))


def hellaswag_pro(client: rowsift.Client, model: str, limit: int) -> Iterator[Line]:
    """About `limit` variants of each language: all those of its first originals."""
    for language, (name, folder) in data.HELLASWAG_PRO.items():
        originals = data.read(name)[: limit // 7]
        ids = {one["id"] for one in originals}
        files = sorted(data.path(folder).glob("*.jsonl"))
        variants = [row for file in files for row in data.read(f"{folder}/{file.name}") if row["id"] in ids]
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "variants.jsonl")
            file.write_text("".join(f"{json.dumps(one)}\n" for one in variants))
            theirs = by_lm_eval(DIRECT, file, model)
            client.export(variants, Path(scratch, "exported"), to="lm-eval", benchmark=originals)
            exported = simple_evaluate(scratch, ["exported", "exported_originals"], model)["results"]
        for metric in METRICS:
            result = client.eval(originals, model, variants=variants, metric=metric, precision="float32")
            ours = [one["variant_correct"] for one in result.records()]
            yield compare(f"HellaSwag-Pro, {language}", metric, ours, [one[metric] for one in theirs])
            for figure, task in (("ara", "exported"), ("oa", "exported_originals")):
                mine, other = result.summary["metrics"][figure], exported[task][f"{metric},none"]
                text = f"{f'  {figure}, as exported':28}{metric:10}Rowsift {mine:.3f}  lm-eval {other:.3f}"
                yield text, math.isclose(mine, other)


def main() -> None:
    parts = {"stock": stock_tasks, "hellaswag-pro": hellaswag_pro}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=data.MODEL)
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    chosen = [part for name, part in parts.items() if arguments.only in (None, name)]
    with tempfile.TemporaryDirectory() as store, rowsift.connect(store=store) as client:
        lines = [line for part in chosen for line in part(client, arguments.model, arguments.limit)]
    print(*(text for text, _ in lines), sep="\n")
    sys.exit(not all(agrees for _, agrees in lines))


if __name__ == "__main__":
    main()
