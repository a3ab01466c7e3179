"""Scores, trains and evaluates a model in float32 and in nf4, and compares their memory and their results."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import spearmanr

from benchmarks import data

_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_MAX_CHARACTERS = 100
_REFERENCES = 4
_TRAINING_ROWS = 16
_TEST_ROWS = 16
_FORMATS = {"float32": [], "nf4": ["--quantization", "nf4"]}
_METHODS = ("fusion", "grad-sim")


class Outcome(NamedTuple):
    """What one command printed, and the most memory that the process with the model held."""

    result: dict[str, object]
    gigabytes: float


def write_inputs(folder: Path, pool_rows: int) -> None:
    """Write Alpaca's first short rows as the references, the test rows and the pool, whose start is trained on."""
    rows = [row for row in data.alpaca_pairs(3000) if len(row["prompt"] + row["completion"]) < _MAX_CHARACTERS]
    pool = rows[_REFERENCES + _TEST_ROWS :][:pool_rows]
    files = {"references": rows[:_REFERENCES], "test": rows[_REFERENCES:][:_TEST_ROWS]}
    data.write(folder, files | {"pool": pool, "train": pool[:_TRAINING_ROWS]})


def rowsift(folder: Path, *arguments: str) -> str:
    """Run a command in a folder, with a store there, and return its JSON. Each starts services of its own."""
    command = [sys.executable, "-m", "rowsift", *arguments, "--store", "store", "--json"]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout


def measure(folder: Path, *arguments: str) -> Outcome:
    """Run a command that uses a model."""
    printed = rowsift(folder, *arguments, "--precision", "float32", "--template", "plain")
    (last_job,) = json.loads(rowsift(folder, "jobs", "--limit", "1"))["jobs"]
    return Outcome(json.loads(printed), int(last_job["peak_bytes"]) / 1e9)


def read_scores(path: Path) -> NDArray[np.float64]:
    return np.array([json.loads(line)["score"] for line in path.read_text().splitlines()])


def top_overlap(first: NDArray[np.float64], second: NDArray[np.float64]) -> str:
    """Say how many of one ranking's top tenth are in the other's."""
    count = len(first) // 10
    shared = np.intersect1d(np.argsort(-first)[:count], np.argsort(-second)[:count])
    return f"{len(shared)} of {count}"


def compare_scoring(folder: Path, model: str, method: str) -> None:
    scores = []
    for name, flags in _FORMATS.items():
        output = f"{method}-{name}.jsonl"
        inputs = ["pool.jsonl", "--reference", "references.jsonl", "--model", model]
        outcome = measure(folder, "score", *inputs, "--method", method, "-o", output, *flags)
        print(f"{method} in {name}: {outcome.gigabytes:.2f} GB", flush=True)
        scores.append(read_scores(folder / output))
    print(f"{method}: Spearman {spearmanr(*scores).statistic:.3f}; top tenth, {top_overlap(*scores)}", flush=True)


def compare_training(folder: Path, model: str) -> None:
    for name, flags in _FORMATS.items():
        adapter = f"adapter-{name}"
        outcome = measure(folder, "train", "train.jsonl", "--model", model, "--batch-size", "4", "-o", adapter, *flags)
        print(f"train in {name}: {outcome.gigabytes:.2f} GB", flush=True)
        for label, evaluated in (("untrained", model), ("trained", adapter)):
            outcome = measure(folder, "eval", "loss:test.jsonl", "--model", evaluated, *flags)
            print(f"eval in {name}, {label}: {outcome.gigabytes:.2f} GB, {outcome.result['metrics']}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=_MODEL)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--only", choices=("train", *_METHODS), help="train includes evaluation")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder, arguments.rows)
        if arguments.only in (None, "train"):
            compare_training(folder, arguments.model)
        for method in _METHODS:
            if arguments.only in (None, method):
                compare_scoring(folder, arguments.model, method)


if __name__ == "__main__":
    main()
