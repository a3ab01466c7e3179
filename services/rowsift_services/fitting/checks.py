"""Answers the requests that start no job, and only ask whether one would fit in memory, or how."""

from dataclasses import replace
from typing import Protocol

from rowsift.errors import InputError
from rowsift.v1 import memory_pb2 as pb
from rowsift_services.fitting.job_memory import JobMemory
from rowsift_services.modeling.memory.plans import DeviceMemory
from rowsift_services.modeling.memory.workloads import GradientScoring, Inference, Workload


class CheckableRequest(Protocol):
    """A request for a job that runs a model."""

    @property
    def validate_only(self) -> bool: ...

    @property
    def planning(self) -> pb.Planning: ...

    def __contains__(self, field_name: str, /) -> bool: ...


def starts_nothing(request: CheckableRequest) -> bool:
    """Say whether a request only asks about its job."""
    return request.validate_only or "planning" in request


def answer(memory: JobMemory[Workload], request: CheckableRequest) -> pb.MemoryPlan:
    """Return how a job would fit. Unless the request has `planning`, raise as the job would if it cannot."""
    if "planning" in request:
        return _plan(memory, request.planning)
    resolution = memory.resolve()
    return pb.MemoryPlan(precision=resolution.precision, parameters=resolution.parameters, notices=resolution.notices)


def _plan(memory: JobMemory[Workload], planning: pb.Planning) -> pb.MemoryPlan:
    """Plan a job as `JobMemory.resolve` does, and return the whole plan."""
    from rowsift_services.modeling.memory.planner import Planner

    device = DeviceMemory(planning.gpu_bytes, is_gpu=True) if planning.gpu_bytes else memory.device()
    if device is None:
        return _plan_message(memory.workload)
    if "row_tokens" in planning:
        memory = _with_rows_of(memory, planning.row_tokens)
    planner = Planner(*memory.folders(), device)
    asked = memory.measured_workload()
    plan = planner.resolve(asked)
    estimate = pb.MemoryEstimate(
        job=memory.job_name,
        peak_bytes=plan.peak_bytes,
        parts=plan.parts,
        fits=plan.fits,
        is_refused=plan.is_hopeless,
        device_bytes=device.total_bytes,
        is_gpu=device.is_gpu,
        row_tokens=plan.workload.longest_row,
        precision=plan.precision,
        batch_tokens=plan.settings.batch_tokens,
        checkpointing=plan.settings.checkpointing,
        parameter_count=_parameter_count(memory),
    )
    if not plan.fits:
        estimate.needed_bytes = planner.size_needed(plan)
        for remedy in planner.remedies(asked):
            estimate.remedies.add(flags=remedy.flags, peak_bytes=remedy.peak_bytes)
    message = _plan_message(plan.workload, estimate)
    message.notices.extend(plan.notices)
    return message


def _parameter_count(memory: JobMemory[Workload]) -> int:
    """Return how many weights a job's base model has, from the footprint that planning has left in the cache."""
    from rowsift_services.modeling.memory.footprint import Footprint

    workload = memory.workload
    is_classifier = isinstance(workload, Inference) and workload.is_classifier
    return Footprint.shared(*memory.folders(), workload.quantization, is_classifier).weight_count


def _plan_message(workload: Workload, estimate: pb.MemoryEstimate | None = None) -> pb.MemoryPlan:
    parameters = workload.parameters if isinstance(workload, GradientScoring) else None
    return pb.MemoryPlan(precision=workload.precision, parameters=parameters, estimate=estimate)


def _with_rows_of(memory: JobMemory[Workload], tokens: int) -> JobMemory[Workload]:
    """Return the job with rows of a given length in place of its datasets'."""
    from rowsift_services.modeling.loading import configs

    if tokens < 2:
        raise InputError(f"row_tokens cannot be {tokens}. Give at least 2 tokens.")
    workload = memory.workload
    if isinstance(workload, Inference) and workload.is_classifier:
        # It reads long rows in chunks.
        limit = workload.longest_row
    else:
        base, _ = memory.folders()
        limit = configs.context_length(configs.read_config(base)) or tokens
    return replace(memory, datasets=(), workload=replace(workload, longest_row=min(tokens, limit)))
