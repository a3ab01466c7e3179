"""Finds the fastest settings with which a job fits in a device's memory, and what to change if there are none."""

import math
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch

from rowsift._shared.sizes import GIGABYTE, format_size
from rowsift.errors import PreconditionError
from rowsift_services.modeling.memory.estimates import Estimate
from rowsift_services.modeling.memory.footprint import Footprint, count_weights
from rowsift_services.modeling.memory.plans import (
    MIN_BATCH_TOKENS,
    MIN_GRADIENT_BYTES,
    DeviceMemory,
    JobPlan,
    MemorySettings,
    Remedy,
)
from rowsift_services.modeling.memory.workloads import GradientScoring, Inference, Training, Workload

WorkloadT = TypeVar("WorkloadT", bound=Workload)
# Some flags, with the workload that they give.
_Change = tuple[str, Workload]

# Larger batches than these are no faster.
_CPU_BATCH_TOKENS = 1024
_GPU_BATCH_TOKENS = 16384
# Smaller batches than these cost more time than activation checkpointing does.
_CPU_BUSY_TOKENS = 256
_GPU_BUSY_TOKENS = 1024
_SHORTEST_SUGGESTED_ROW = 256
_SUGGESTED_WORKERS = (2, 4, 8)


class Planner:
    """Plans jobs for one model on one device. It reads the model's configuration, and none of its weights."""

    def __init__(self, base: Path, adapter: Path | None, device: DeviceMemory) -> None:
        self._base = base
        self._adapter = adapter
        self._device = device

    def plan(self, workload: WorkloadT) -> JobPlan[WorkloadT]:
        """Return the fastest plan that fits, or else the smallest. Nothing that changes the job's result is changed."""
        block = self.largest_block(workload) if isinstance(workload, GradientScoring) else 1
        plans = [self._plan_with(workload, settings, block) for settings in _settings_by_speed(workload, self._device)]
        return next((plan for plan in plans if plan.fits), None) or min(plans, key=lambda plan: plan.peak_bytes)

    def resolve(self, workload: WorkloadT) -> JobPlan[WorkloadT]:
        """Plan a job, changing the defaults that decide its result if it cannot fit with them.

        The plan's workload has the changes, and its notices say them. What the user has set is never changed.
        """
        tried = []
        for plan in self._plans_by_fidelity(workload):
            if plan.fits:
                return plan
            tried.append(plan)
        without_spare = (plan for plan in tried if plan.peak_bytes <= self._device.total_bytes)
        return next(without_spare, None) or min(tried, key=lambda plan: plan.peak_bytes)

    def largest_block(self, workload: GradientScoring, most_bytes: float = math.inf) -> int:
        """Return the most columns that fit in one pass, in batches that still keep the device busy.

        What the method holds for them may take `most_bytes` at most.
        """
        if workload.block or workload.columns <= 1:
            return min(workload.block or 1, workload.columns)
        batch_tokens = workload.batch_tokens or _busy_tokens(self._device)
        settings = MemorySettings(batch_tokens=batch_tokens, checkpointing=True, has_gradients=True)

        def is_too_large(block: int) -> bool:
            plan = self._plan_with(workload, settings, block)
            return not plan.fits or plan.parts.get("reference gradients", 0) > most_bytes

        most = max(1, bisect_left(range(1, workload.columns + 1), True, key=is_too_large))
        # Blocks of even size take no more passes, and leave room for larger batches.
        return math.ceil(workload.columns / math.ceil(workload.columns / most))

    def remedies(self, workload: Workload) -> list[Remedy]:
        """Return changes that each make a job fit. Each has been planned, and has one flag if one is enough."""
        single = [remedy for changes in self._changes(workload) if (remedy := self._mildest(changes))]
        if single:
            return single
        # Each kind of change is made in full, and the next kind is then tried on top of it.
        earlier_flags: list[str] = []
        while changes := next((changes for changes in self._changes(workload) if changes), None):
            if remedy := self._mildest(changes):
                return [replace(remedy, flags=" ".join([*earlier_flags, remedy.flags]))]
            flags, workload = changes[-1]
            earlier_flags.append(flags)
        return []

    def refuse_if_hopeless(self, plan: JobPlan[Workload], job_name: str, requested: Workload | None = None) -> None:
        """Raise if a job is too far from fitting to be tried, and say what would fit.

        `job_name` starts a sentence. `requested` is the workload before `resolve` changed it.
        """
        if not plan.is_hopeless:
            return
        options = [remedy.flags for remedy in self.remedies(requested or plan.workload)]
        size = f"{format_size(self.size_needed(plan))} of memory"
        advice = f"Give {', or '.join(options)}, or run it with {size}." if options else f"Run it with {size}."
        raise PreconditionError(f"{job_name} does not fit: it needs {self._shortfall(plan)}. {advice}")

    def size_needed(self, plan: JobPlan[Workload]) -> int:
        """Return the smallest memory, in bytes, in which a plan fits with the usual share to spare."""
        size = self._device.size_for(plan.peak_bytes)
        step = GIGABYTE if size > 10 * GIGABYTE else GIGABYTE // 10
        return math.ceil(size / step) * step

    def _plan_with(self, workload: WorkloadT, settings: MemorySettings, block: int) -> JobPlan[WorkloadT]:
        precision = self._precision(workload)
        estimate = Estimate(workload, self._footprint(workload), self._device, precision, settings, block)
        return JobPlan(workload, self._device, precision, settings, block, estimate.peak_parts())

    def _footprint(self, workload: Workload) -> Footprint:
        is_classifier = isinstance(workload, Inference) and workload.is_classifier
        return Footprint.shared(self._base, self._adapter, workload.quantization, is_classifier)

    def _precision(self, workload: Workload) -> str:
        """Return the precision to plan for, which for "auto" is the larger of those that the job may choose."""
        if workload.precision != "auto":
            return workload.precision
        is_scoring = (
            workload.checks_precision if isinstance(workload, Inference) else not isinstance(workload, Training)
        )
        is_native = self._device.is_gpu and not is_scoring and self._footprint(workload).saved_dtype == torch.bfloat16
        return "bfloat16" if is_native else "float32"

    def _plans_by_fidelity(self, workload: WorkloadT) -> Iterator[JobPlan[WorkloadT]]:
        """Yield the plan for a job as it was asked for, and then plans that give up more and more of its defaults."""
        plan = self.plan(workload)
        yield plan
        if workload.precision == "auto" and plan.precision == "float32" and workload.allows_bfloat16:
            notice = f"The model runs in bfloat16, because float32 would need {self._shortfall(plan)}."
            plan = replace(self.plan(replace(workload, precision="bfloat16")), notices=(notice,))
            yield plan
        scoring = plan.workload
        if not (isinstance(scoring, GradientScoring) and scoring.has_default_parameters):
            return
        footprint = self._footprint(scoring)
        for selector, description in self._fewer_parameters(scoring):
            share = count_weights(footprint.shapes(selector)) / footprint.weight_count
            notice = (
                f"The scores use only {description} ({share:.0%} of the weights), because --parameters "
                f"{scoring.parameters} would need {self._shortfall(plan)}. That is --parameters '{selector}'."
            )
            yield replace(self.plan(replace(scoring, parameters=selector)), notices=(*plan.notices, notice))

    def _fewer_parameters(self, workload: GradientScoring) -> Iterator[tuple[str, str]]:
        """Yield ever smaller values of `--parameters`, each with a description. Their blocks are evenly spaced."""
        footprint = self._footprint(workload)
        if workload.parameters == "lora" or self._adapter or not footprint.block_names:
            return
        count_now = count_weights(footprint.shapes(workload.parameters))
        containers, _, numbers = zip(*(name.rpartition(".") for name in footprint.block_names), strict=True)
        start = f"{re.escape(containers[0].rpartition('.')[2])}\\."
        for stride in reversed(_halvings(1 << (len(numbers).bit_length() - 1), 1)):
            chosen = numbers[stride // 2 :: stride]
            if stride == 1:
                selector, description = rf"{start}\d+\.", "the transformer blocks"
            else:
                selector, description = rf"{start}({'|'.join(chosen)})\.", f"{len(chosen)} of {len(numbers)} blocks"
            if count_weights(footprint.shapes(selector)) < count_now:
                yield selector, description

    def _changes(self, workload: Workload) -> Iterator[Sequence[_Change]]:
        """Yield each kind of change that may help, the least harmful first. Within a kind, the mildest is first."""
        if workload.batch_tokens and workload.batch_tokens > workload.longest_row:
            sizes = _halvings(workload.batch_tokens // 2, max(MIN_BATCH_TOKENS, workload.longest_row // 2))
            yield [(f"--batch-tokens {size}", replace(workload, batch_tokens=size)) for size in sizes]
        if isinstance(workload, GradientScoring) and workload.block:
            sizes = _halvings(min(workload.block, workload.columns) // 2, 1)
            yield [(f"--block {size}", replace(workload, block=size)) for size in sizes]
        if workload.precision == "float32" and workload.allows_bfloat16:
            yield [("--precision bfloat16", replace(workload, precision="bfloat16"))]
        if isinstance(workload, Training) and workload.tuning == "full":
            yield [("--tuning lora", replace(workload, tuning="lora"))]
            counts = [count for count in _SUGGESTED_WORKERS if self._device.is_gpu and count > workload.processes]
            yield [(f"--workers {count}", replace(workload, processes=count)) for count in counts]
        elif not self._footprint(workload).largest_packed_count:
            yield [("--quantization nf4", replace(workload, quantization="nf4"))]
        if isinstance(workload, GradientScoring) and not workload.has_default_parameters:
            selectors = [selector for selector, _ in self._fewer_parameters(workload)]
            yield [(f"--parameters '{selector}'", replace(workload, parameters=selector)) for selector in selectors]
        power_below = (1 << (workload.longest_row - 1).bit_length()) // 2
        lengths = _halvings(power_below, _SHORTEST_SUGGESTED_ROW)
        yield [(f"--max-length {length}", replace(workload, longest_row=length)) for length in lengths]

    def _mildest(self, changes: Sequence[_Change]) -> Remedy | None:
        """Return the first of some changes with which a job fits."""
        plans = ((flags, self.resolve(changed)) for flags, changed in changes)
        return next((Remedy(flags, plan.peak_bytes) for flags, plan in plans if plan.fits), None)

    def _shortfall(self, plan: JobPlan[Workload]) -> str:
        """Return what a plan needs and what there is, to follow the word "need"."""
        device = self._device
        owner = "the GPU's" if device.is_gpu else "this machine's"
        total = f"{'the limit of' if device.is_capped else owner} {format_size(device.total_bytes)}"
        return f"{format_size(plan.peak_bytes)}, and a job may use {format_size(device.usable_bytes)} of {total}"


def fastest_settings(workload: Workload, device: DeviceMemory) -> MemorySettings:
    """Return a job's settings where memory is no concern."""
    return next(_settings_by_speed(workload, device))


def _settings_by_speed(workload: Workload, device: DeviceMemory) -> Iterator[MemorySettings]:
    """Yield the settings to try, from the fastest to the smallest.

    Batches double, so that a little more or less free memory seldom changes them, and with them the rounding.
    """
    has_gradients = not isinstance(workload, Inference)
    sizes = _halvings(_GPU_BATCH_TOKENS if device.is_gpu else _CPU_BATCH_TOKENS, MIN_BATCH_TOKENS)
    busy_sizes = [size for size in sizes if size >= _busy_tokens(device)]
    if workload.batch_tokens:
        sizes = busy_sizes = [workload.batch_tokens]
    has_dropout = isinstance(workload, Training) and workload.has_dropout
    start = MemorySettings(
        batch_tokens=sizes[0], longest_row=workload.longest_row, has_gradients=has_gradients, has_dropout=has_dropout
    )
    yield from (replace(start, batch_tokens=size) for size in (busy_sizes[:1] if has_dropout else busy_sizes))
    yield from (replace(start, batch_tokens=size, checkpointing=has_gradients) for size in sizes)
    yield replace(start, batch_tokens=sizes[-1], checkpointing=has_gradients, gradient_bytes=MIN_GRADIENT_BYTES)


def _busy_tokens(device: DeviceMemory) -> int:
    return _GPU_BUSY_TOKENS if device.is_gpu else _CPU_BUSY_TOKENS


def _halvings(start: int, least: int) -> list[int]:
    """Return `start`, and each half of it down to `least`."""
    return [start >> shift for shift in range(start.bit_length()) if start >> shift >= least]
