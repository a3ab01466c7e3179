"""Prints the planned and the counted peak of each job, for models of real sizes. Arguments narrow it to some lines.

python -m benchmarks.counting [MODEL | JOB | nf4]...
"""

import sys
import tempfile
from pathlib import Path

from benchmarks import random_models
from benchmarks.counting.jobs import CountedJob, count_job
from benchmarks.model_jobs import JOBS
from benchmarks.shapes import SHAPES

# Each model, with the gigabytes of its GPU and its quantisation.
_CASES = [
    ("Llama-3.1-8B", 80, None),
    ("Llama-3.1-8B", 24, "nf4"),
    ("Qwen2.5-14B", 80, None),
    ("Qwen3-30B-A3B", 80, None),
]


def main(filters: list[str]) -> None:
    print("| Model | GPU | Job | Plan | Planned | Counted |\n|---|---|---|---|---|---|")
    for model, gigabytes, quantization in _CASES:
        with tempfile.TemporaryDirectory() as temporary:
            folder = random_models.save_without_weights(Path(temporary), SHAPES[model]())
            for job_name in JOBS:
                if not set(filters) <= {model, job_name, quantization}:
                    continue
                job = count_job(folder, job_name, gigabytes * 10**9, quantization)
                peaks = [f"{size / 1e9:.1f} GB" for size in (job.plan.peak_bytes, job.peak_bytes)]
                print("|", " | ".join([model, f"{gigabytes} GB", job_name, _describe(job), *peaks]), "|", flush=True)
                print(f"The peak is at {job.peak_place}.", file=sys.stderr)


def _describe(job: CountedJob) -> str:
    plan = job.plan
    parts = [plan.workload.quantization, plan.precision, f"{plan.settings.batch_tokens:,} tokens"]
    if plan.settings.checkpointing:
        parts.append("checkpointing")
    if getattr(plan.workload, "parameters", "all") not in ("all", "all-linear"):
        parts.append("fewer parameters")
    return ", ".join(filter(None, parts))


if __name__ == "__main__":
    main(sys.argv[1:])
