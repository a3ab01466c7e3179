"""Finds the fastest settings with which a job fits in a device's memory, and what to change if there are none."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from transformers import AutoConfig

from rowsift._shared.sizes import format_size
from rowsift.errors import PreconditionError
from rowsift_services.modeling.memory.estimates import peak_parts
from rowsift_services.modeling.memory.footprint import Footprint
from rowsift_services.modeling.memory.plans import (
    MIN_BATCH_TOKENS,
    MIN_GRADIENT_BYTES,
    DeviceMemory,
    MemorySettings,
    Plan,
    Remedy,
)
from rowsift_services.modeling.memory.workloads import GradientScoring, Inference, Training, Workload
from rowsift_services.modeling.settings import LoadSpec

WorkloadT = TypeVar("WorkloadT", bound=Workload)

# Larger batches than these are no faster.
_CPU_BATCH_TOKENS = 1024
_GPU_BATCH_TOKENS = 16384
# Below this, a GPU's small batches cost more time than activation checkpointing does.
_GPU_BUSY_TOKENS = 1024
_CPU_BUSY_TOKENS = 256
_SHORTEST_SUGGESTED_ROW = 256
_MOST_SUGGESTED_WORKERS = 8


class Planner:
    """Plans jobs for one model on one device. It reads the model's configuration, and none of its weights."""

    def __init__(self, base: Path, adapter: Path | None, device: DeviceMemory) -> None:
        self._base = base
        self._adapter = adapter
        self._device = device

    def plan(self, workload: WorkloadT) -> Plan[WorkloadT]:
        """Return the fastest plan that fits, or else the smallest. Nothing that changes the job's result is changed."""
        precision = self._precision(workload)
        footprint = Footprint.measure(self._base, self._adapter, LoadSpec(precision))

        def plan_with(settings: MemorySettings, block: int) -> Plan[WorkloadT]:
            parts = peak_parts(workload, footprint, self._device, settings, block)
            return Plan(workload, self._device, precision, settings, block, parts)

        for block in _blocks(workload):
            for settings in _settings_by_speed(workload, self._device):
                plan = plan_with(settings, block)
                if plan.fits:
                    return plan
        return plan

    def resolve(self, workload: WorkloadT) -> Plan[WorkloadT]:
        """Plan a job, changing the defaults that decide its result if it cannot fit with them.

        The plan's workload has the changes, and its notices say them. What the user has set is never changed.
        """
        plan = self.plan(workload)
        if plan.fits or workload.precision != "auto" or plan.precision == "bfloat16":
            return plan
        notice = f"The model runs in bfloat16, because float32 would need {self._shortfall(plan)}."
        return replace(self.plan(replace(workload, precision="bfloat16")), notices=(notice,))

    def remedies(self, workload: Workload) -> list[Remedy]:
        """Return changes that each make a job fit. Each has been planned."""
        found = []
        for alternatives in self._alternatives(workload):
            plans = ((flags, self.resolve(changed)) for flags, changed in alternatives)
            if remedy := next((Remedy(flags, plan.peak_bytes) for flags, plan in plans if plan.fits), None):
                found.append(remedy)
        return found

    def refuse_if_hopeless(self, plan: Plan[Workload], job_name: str) -> None:
        """Raise if a job is too far from fitting to be tried, and say what would fit. `job_name` starts a sentence."""
        if not plan.is_hopeless:
            return
        options = [f"{remedy.flags} ({format_size(remedy.peak_bytes)})" for remedy in self.remedies(plan.workload)]
        size = format_size(self.size_needed(plan))
        remedy = f"Give {', or '.join(options)}, or run it with {size}." if options else f"Run it with {size}."
        raise PreconditionError(f"{job_name} does not fit in memory: it needs {self._shortfall(plan)}. {remedy}")

    def size_needed(self, plan: Plan[Workload]) -> int:
        """Return the smallest memory, in bytes, in which a plan fits with the usual share to spare."""
        size = plan.peak_bytes * self._device.total_bytes / replace(self._device, taken_bytes=0).usable_bytes
        step = 10**9 if size > 10**10 else 10**8
        return math.ceil(size / step) * step

    def _shortfall(self, plan: Plan[Workload]) -> str:
        holder = "the GPU has" if self._device.is_gpu else "this machine has"
        limit = "the limit is" if self._device.is_capped else holder
        return f"{format_size(plan.peak_bytes)}, and {limit} {format_size(self._device.total_bytes)}"

    def _precision(self, workload: Workload) -> str:
        """Return the precision to plan for, which for "auto" is the larger of those that the job may choose."""
        if workload.precision != "auto":
            return workload.precision
        may_check = isinstance(workload, GradientScoring) or (
            isinstance(workload, Inference) and workload.checks_precision
        )
        if may_check or not self._device.is_gpu:
            return "float32"
        config = AutoConfig.from_pretrained(self._base, trust_remote_code=False)
        return "bfloat16" if str(config.dtype or config.get_text_config().dtype) == "torch.bfloat16" else "float32"

    def _alternatives(self, workload: Workload) -> Iterator[list[tuple[str, Workload]]]:
        """Yield each kind of change that may help, as flags with the workload that they give, mildest first."""
        if workload.batch_tokens:
            sizes = _halvings(workload.batch_tokens // 2, MIN_BATCH_TOKENS)
            yield [(f"--batch-tokens {size}", replace(workload, batch_tokens=size)) for size in sizes]
        if workload.precision == "float32":
            yield [("--precision bfloat16", replace(workload, precision="bfloat16"))]
        is_full_tuning = isinstance(workload, Training) and workload.tuning == "full"
        if isinstance(workload, Training) and is_full_tuning:
            yield [("--tuning lora", replace(workload, tuning="lora"))]
            counts = range(workload.processes + 1, _MOST_SUGGESTED_WORKERS + 1) if self._device.is_gpu else []
            yield [(f"--workers {count}", replace(workload, processes=count)) for count in counts]
        if not (workload.quantization or is_full_tuning):
            yield [("--quantization nf4", replace(workload, quantization="nf4"))]
        lengths = _halvings(1 << ((workload.longest_row - 1).bit_length() - 1), _SHORTEST_SUGGESTED_ROW)
        yield [(f"--max-length {length}", replace(workload, longest_row=length)) for length in lengths]


def fastest_settings(workload: Workload, device: DeviceMemory) -> MemorySettings:
    """Return a job's settings where memory is no concern."""
    return next(_settings_by_speed(workload, device))


def _settings_by_speed(workload: Workload, device: DeviceMemory) -> Iterator[MemorySettings]:
    """Yield the settings to try, from the fastest to the smallest.

    Batches double, so that a little more or less free memory seldom changes them, and with them the rounding.
    """
    has_gradients = not isinstance(workload, Inference)
    sizes = _halvings(_GPU_BATCH_TOKENS if device.is_gpu else _CPU_BATCH_TOKENS, MIN_BATCH_TOKENS)
    busy_sizes = [size for size in sizes if size >= (_GPU_BUSY_TOKENS if device.is_gpu else _CPU_BUSY_TOKENS)]
    if workload.batch_tokens:
        sizes = busy_sizes = [workload.batch_tokens]
    start = MemorySettings(batch_tokens=sizes[0], longest_row=workload.longest_row, has_gradients=has_gradients)
    yield from (replace(start, batch_tokens=size) for size in busy_sizes)
    yield from (replace(start, batch_tokens=size, checkpointing=has_gradients) for size in sizes)
    yield replace(start, batch_tokens=sizes[-1], checkpointing=has_gradients, gradient_bytes=MIN_GRADIENT_BYTES)


def _blocks(workload: Workload) -> list[int]:
    """Return the numbers of columns to try in one pass, the most first."""
    if not isinstance(workload, GradientScoring):
        return [1]
    return [workload.block] if workload.block else _halvings(workload.columns, 1)


def _halvings(start: int, least: int) -> list[int]:
    """Return `start`, and each half of it down to `least`."""
    return [start >> shift for shift in range(start.bit_length()) if start >> shift >= least]
