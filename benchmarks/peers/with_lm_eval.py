"""lm-eval. Only its calls to the model are timed, and not the reading of a task or the grading."""

import tempfile
from pathlib import Path
from typing import Any

import lm_eval
import yaml
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from benchmarks import data
from benchmarks.peers import tensors
from benchmarks.peers.jobs import PeerWorkload, clock

BATCHES = {"rows": [4, 8, 16, 32, 64, 128, 256]}


def run(job: PeerWorkload, batch: int) -> list[float]:
    samples = evaluate_file(stock_task(job.task), data.path(data.TASKS[job.task]), job.model, job.items, batch)
    return [sample[metric] for sample in samples for metric in ("acc", "acc_norm")]


def stock_task(name: str) -> dict[str, Any]:
    """Return the settings of a task that comes with lm-eval."""
    return {"include": str(Path(lm_eval.__file__).parent / "tasks" / f"{name}.yaml")}


def simple_evaluate(
    folder: str, tasks: list[str], model: str, limit: int | None = None, batch: int = 8
) -> dict[str, Any]:
    """Run the tasks in a folder, with the clock running only inside the model's calls."""
    loaded = HFLM(model, dtype="float32", batch_size=batch, device=tensors.DEVICE)
    loaded.loglikelihood = clock.running()(loaded.loglikelihood)
    manager = TaskManager(include_path=folder, include_defaults=False)
    return lm_eval.simple_evaluate(loaded, tasks=tasks, task_manager=manager, limit=limit, bootstrap_iters=0)


def evaluate_file(
    task: dict[str, Any], file: Path, model: str, limit: int | None = None, batch: int = 8
) -> list[dict[str, float]]:
    """Return each item's scores, with the task reading a local file."""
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
        report = simple_evaluate(folder, ["local"], model, limit, batch)
    return sorted(report["samples"]["local"], key=lambda sample: sample["doc_id"])
