"""The demo: a help desk wants a model that sends each ticket to the right team, and has a pool of mixed rows."""

from pathlib import Path
from typing import Any

_SAMPLE = Path(__file__).with_name("sample")


def arguments() -> dict[str, Any]:
    return {
        "pool": _SAMPLE / "pool.jsonl",
        "reference": _SAMPLE / "references.jsonl",
        "benchmark": _SAMPLE / "benchmark.jsonl",
        "model": "EleutherAI/pythia-70m",
        "keep": 48,
        "epochs": 3,
        "learning_rate": 1e-3,
    }
