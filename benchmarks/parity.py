"""Checks Rowsift's own acc and acc_norm against lm-eval's stock tasks, on the same files."""

import argparse
import sys
import tempfile
from pathlib import Path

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


def by_lm_eval(stock: str, file: Path, model: str, limit: int) -> list[dict[str, float]]:
    settings = {
        "include": str(Path(lm_eval.__file__).parent / "tasks" / f"{stock}.yaml"),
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
        report = lm_eval.simple_evaluate(
            "hf",
            {"pretrained": model, "dtype": "float32"},
            tasks=["local"],
            task_manager=TaskManager(include_path=folder, include_defaults=False),
            limit=limit,
            batch_size=8,
            device="cpu",
            bootstrap_iters=0,
        )
    return sorted(report["samples"]["local"], key=lambda sample: sample["doc_id"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=data.MODEL)
    parser.add_argument("--limit", type=int, default=200)
    arguments = parser.parse_args()
    lines, disagreements = [], 0
    with tempfile.TemporaryDirectory() as store, rowsift.connect(store=store) as client:
        for stock, name in TASKS.items():
            ours = client.eval(data.path(name), arguments.model, limit=arguments.limit, precision="float32").records()
            theirs = by_lm_eval(stock, data.path(name), arguments.model, arguments.limit)
            for metric in METRICS:
                differing = sum(one[metric] != other[metric] for one, other in zip(ours, theirs, strict=True))
                mine, reference = (sum(item[metric] for item in items) / len(items) for items in (ours, theirs))
                lines.append(
                    f"{stock:22}{metric:10}Rowsift {mine:.3f}  lm-eval {reference:.3f}  {differing} items differ"
                )
                disagreements += differing
    print(*lines, sep="\n")
    sys.exit(bool(disagreements))


if __name__ == "__main__":
    main()
