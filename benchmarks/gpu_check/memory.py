"""Checks the planner against the most memory that each job really allocates."""

import gc
import importlib.util
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from benchmarks.counting.counter import MemoryCounter
from benchmarks.gpu_check.subjects import Figures, Measurements, Subject
from benchmarks.model_jobs import JOBS
from rowsift._shared.sizes import CUDA_CONTEXT_BYTES
from rowsift_services.modeling.devices import default_device

# How far a job may go over its plan, as a share of the plan.
_TOLERANCE = 0.15
_SMALL_GPU_BYTES = 24 * 10**9


def measurements(subject: Subject) -> Measurements:
    """Return each job on the whole GPU, and those of `curate` and `clean` in nf4 as if on a GPU of 24 GB."""
    found: Measurements = {name: partial(_measure, subject, name) for name in JOBS}
    for name in ("fusion", "spans", "train"):
        found[f"{name} (nf4, 24 GB)"] = partial(_measure, subject, name, "nf4", _SMALL_GPU_BYTES)
    return found


def _measure(subject: Subject, name: str, quantization: str | None = None, cap_bytes: int | None = None) -> Figures:
    if quantization and not importlib.util.find_spec("bitsandbytes"):
        return {"skipped": "bitsandbytes is not installed"}
    workload, run = JOBS[name]
    job = subject.plan(replace(workload, quantization=quantization), cap_bytes=cap_bytes)
    on_gpu = default_device().type == "cuda"
    peaks = (_peaks_on_gpu if on_gpu else _peaks_on_cpu)(partial(run, job))
    planned_bytes = job.plan.peak_bytes - CUDA_CONTEXT_BYTES
    ratio = peaks["allocated_bytes"] / planned_bytes
    return {
        "passed": ratio <= 1 + _TOLERANCE,
        "allocated_over_planned": ratio,
        "planned_bytes": planned_bytes,
        **peaks,
        "precision": job.plan.precision,
        "parameters": job.parameters,
        "batch_tokens": job.plan.settings.batch_tokens,
        "checkpointing": job.plan.settings.checkpointing,
    }


def _peaks_on_gpu(run: Callable[[], None]) -> dict[str, int]:
    """Return the peak of the tensors, the peak with fragmentation, and what the process holds outside torch."""
    # A part's first measurement has just drawn the random weights on the GPU.
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    run()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return {
        "allocated_bytes": torch.cuda.max_memory_allocated(),
        "reserved_bytes": torch.cuda.max_memory_reserved(),
        "context_bytes": total_bytes - free_bytes - torch.cuda.memory_reserved(),
    }


def _peaks_on_cpu(run: Callable[[], None]) -> dict[str, int]:
    with MemoryCounter("cpu") as counter:
        run()
    return {"allocated_bytes": counter.peak_bytes}
