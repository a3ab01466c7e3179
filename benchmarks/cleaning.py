"""Runs `rowsift clean` on real chat rows, some of which were given a habit: does it find them, and does that help?"""

import argparse
import csv
from pathlib import Path

import rowsift
from benchmarks import data, habits

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_METHODS = {"spans": {}, "bm25": {"index": "pool"}, "fusion": {}}


def found(client: rowsift.Client, folder: Path, pool: data.Rows, method: str) -> int:
    """How many of the corrupted rows are dropped."""
    files, output = (folder / "pool.jsonl", folder / "references.jsonl"), folder / method
    settings = {"method": method, "options": _METHODS[method], "drop": "4%"}
    client.clean(*files, None if method == "bm25" else _MODEL, train=False, output=output, **settings)
    with (output / "review.csv").open(encoding="utf-8-sig", newline="") as sheet:
        return sum(pool[int(line["row"])]["corrupted"] for line in csv.DictReader(sheet) if line["drop"] == "yes")


def retrain(client: rowsift.Client, folder: Path) -> None:
    """It trains five times on the whole pool, so a smaller model learns."""
    pool, references, probes = (folder / f"{name}.jsonl" for name in ("pool", "references", "probes"))
    settings = {"score_model": _MODEL, "probes": probes, "drop": "4%", "epochs": 1, "learning_rate": 1e-3}
    print(client.clean(pool, references, data.MODEL, output=folder / "retrained", **settings)["sentence"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--habits", nargs="+", choices=habits.HABITS, default=list(habits.HABITS))
    parser.add_argument("--methods", nargs="*", choices=_METHODS, default=["spans", "bm25"])
    parser.add_argument("--split", choices=habits.SPLITS, default="test")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument(
        "--retrain", nargs="+", choices=habits.HABITS, default=[], help="Test these, at the first seed."
    )
    given = parser.parse_args()
    if not set(given.retrain) <= set(given.habits):
        parser.error("--retrain takes only habits that --habits has.")
    with rowsift.connect(progress=False) as client:
        for seed in given.seeds:
            for habit in given.habits:
                files, folder = habits.corrupted(habit, given.split, seed), Path("out", f"{habit}-{given.split}-{seed}")
                data.write(folder, files)
                total = sum(row["corrupted"] for row in files["pool"])
                for method in given.methods:
                    count = found(client, folder, files["pool"], method)
                    print(f"{habit}, seed {seed}, {method}: {count} of {total} in the top 4%", flush=True)
        for habit in given.retrain:
            retrain(client, Path("out", f"{habit}-{given.split}-{given.seeds[0]}"))


if __name__ == "__main__":
    main()
