"""Compares the memory planner's expected peak with the peak resident memory of real jobs on a CPU. It needs Linux.

    python -m benchmarks.memory_plan [--models NAME...] [--jobs JOB...] [--tokens N] [--cap SIZE]

Each job runs on a new server with an empty store. Its peak is the kernel's count for the process that held the model.
"""

import argparse
import tempfile
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import rowsift
from benchmarks import data, memory
from rowsift._shared.sizes import parse_size
from rowsift_services.evaluation.base_job import EvaluateSpec
from rowsift_services.evaluation.evaluate_job import evaluation_memory
from rowsift_services.fitting import devices
from rowsift_services.fitting.job_memory import JobMemory
from rowsift_services.modeling.memory.planner import Planner
from rowsift_services.modeling.memory.plans import JobPlan
from rowsift_services.modeling.memory.workloads import Workload
from rowsift_services.runtime.jobs.job import ExecutionSettings
from rowsift_services.runtime.store.store import Store
from rowsift_services.scoring import registry
from rowsift_services.scoring.memory import score_memory
from rowsift_services.scoring.score_job import ScoreSpec
from rowsift_services.training.train_job import TrainSpec

MODELS = ("EleutherAI/pythia-70m", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M")
# No tokenizer needs so many characters for a token of English.
_CHARACTERS_PER_TOKEN = 6


class MeasuredJob(NamedTuple):
    """How to run one kind of job on some rows, and how to describe its spec to the planner."""

    run: Callable[..., rowsift.Artifact[Any]]
    describe: Callable[[Store, Mapping[str, Any], ExecutionSettings], JobMemory[Workload]]
    rows: int = 2


def _scoring(method: str) -> MeasuredJob:
    return MeasuredJob(
        lambda client, rows, model, **options: client.score(rows, rows[:1], model, method=method, **options),
        lambda store, spec, execution: score_memory(store, ScoreSpec(**spec), registry.build(method, {}), execution),
        # The references' gradients are mapped from a file, so they are all resident only from the second batch on.
        rows=4,
    )


JOBS = {
    # Adam's moments exist only from the second step on.
    "train": MeasuredJob(
        lambda client, rows, model, **options: client.train(rows, model, epochs=1, batch_size=1, **options),
        lambda store, spec, execution: TrainSpec(**spec).memory(store, execution),
    ),
    "full": MeasuredJob(
        lambda client, rows, model, **options: client.train(
            rows, model, epochs=1, batch_size=1, tuning="full", **options
        ),
        lambda store, spec, execution: TrainSpec(**spec).memory(store, execution),
    ),
    "score": _scoring("grad-sim"),
    "fusion": _scoring("fusion"),
    "eval": MeasuredJob(
        lambda client, rows, model, **options: client.eval(rows, model, mode="loss", **options),
        lambda store, spec, execution: evaluation_memory(store, EvaluateSpec(**spec), execution),
    ),
}


def long_rows(count: int, tokens: int) -> data.Rows:
    """Return rows of web text that are each longer than some number of tokens."""
    text = " ".join(row["text"] for row in data.read("web/c4_sample.jsonl"))
    size = _CHARACTERS_PER_TOKEN * tokens
    return [{"text": text[number * size : (number + 1) * size]} for number in range(count)]


def measure(job: MeasuredJob, model: str, tokens: int, cap: int | None) -> tuple[JobPlan[Workload], int]:
    """Run a job on rows of some length, and return its plan with its real peak in bytes."""
    with tempfile.TemporaryDirectory() as folder:
        with memory.LargestPeak() as peak, rowsift.connect(store=folder, progress=False) as client:
            options = {"max_length": tokens, "precision": "float32", "device_memory": cap}
            result = job.run(client, long_rows(job.rows, tokens), model, **options)
        described = job.describe(Store(folder), result.spec, ExecutionSettings(device_memory=cap) if cap else {})
        device = devices.for_request(cap, in_workers=False)
        assert device
        return Planner(*described.folders(), device).plan(described.measured_workload()), peak.bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=["train", "score", "eval"])
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--cap", type=lambda size: parse_size("--cap", size), help="Give jobs this --device-memory.")
    arguments = parser.parse_args()
    for model in arguments.models:
        for name in arguments.jobs:
            plan, real_bytes = measure(JOBS[name], model, arguments.tokens, arguments.cap)
            parts = ", ".join(f"{part} {size / 1e9:.2f}" for part, size in plan.parts.items())
            print(
                f"{model} {name}: planned {plan.peak_bytes / 1e9:.2f} GB, real {real_bytes / 1e9:.2f} GB, "
                f"error {plan.peak_bytes / real_bytes - 1:+.0%}; checkpointing {plan.settings.checkpointing} ({parts})",
                flush=True,
            )


if __name__ == "__main__":
    main()
