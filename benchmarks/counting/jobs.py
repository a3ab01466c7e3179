"""Plans a job with its defaults for a GPU, and counts what it then holds."""

from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

from benchmarks.counting.counter import counting
from benchmarks.model_jobs import JOBS, PlannedJob
from rowsift._shared.sizes import CUDA_CONTEXT_BYTES
from rowsift_services.modeling.memory.planner import Planner
from rowsift_services.modeling.memory.plans import DeviceMemory, JobPlan
from rowsift_services.modeling.memory.workloads import Workload
from rowsift_services.scoring.methods import _whitening


@dataclass(frozen=True)
class CountedJob:
    """A job's plan, and what its code held under that plan."""

    plan: JobPlan[Workload]
    # With the planner's allowance for the CUDA context, which cannot be counted.
    peak_bytes: int
    peak_place: str


def count_job(folder: Path, job_name: str, gpu_bytes: int, quantization: str | None = None) -> CountedJob:
    """Count one of `JOBS` for the model whose config and tokenizer are in a folder, with rows of 2,048 tokens."""
    workload, run = JOBS[job_name]
    planner = Planner(folder, None, DeviceMemory(gpu_bytes, is_gpu=True))
    plan = planner.resolve(replace(workload, quantization=quantization))
    # Made-up covariances cannot be whitened. That is done on the host, and only its result's shape matters here.
    with counting() as counter, mock.patch.object(_whitening, "whitening_matrix", lambda covariance, *_: covariance):
        # On the meta device a model is built whole and then quantised, whereas its files are read weight by weight.
        run(PlannedJob(folder, plan, device="meta", on_loaded=counter.reset))
    return CountedJob(plan, counter.peak_bytes + CUDA_CONTEXT_BYTES, counter.peak_place)
