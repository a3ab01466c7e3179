"""What the planner is given and what it answers: a device's memory, a model's memory settings, and a plan."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from rowsift._shared.sizes import CUDA_CONTEXT_BYTES
from rowsift_services.modeling.memory.workloads import Workload

WorkloadT = TypeVar("WorkloadT", bound=Workload, covariant=True)

# The resident memory of a process that has imported torch, transformers and Rowsift, and has run a model.
_CPU_RUNTIME_BYTES = 600 * 10**6
DROPOUT_NOTICE = "Smaller batches draw other masks for dropout, so the result differs as it would with another seed."
MIN_BATCH_TOKENS = 64
DEFAULT_GRADIENT_BYTES = 2 * 10**9
MIN_GRADIENT_BYTES = 1 << 26
# The share of the memory that a plan leaves unused, for fragmentation and for the estimate's error.
_SPARE_SHARE = 0.1
# On a CPU, what libraries and a method's arithmetic on the host add does not shrink with the model.
_MIN_CPU_SPARE_BYTES = 300 * 10**6
# These parts of a peak are known exactly. The others may be overestimated by the share below.
EXACT_PARTS = ("weights", "adapter", "optimiser", "reference gradients")
_ESTIMATE_ERROR = 0.3


@dataclass(frozen=True)
class DeviceMemory:
    """The memory that one process may use: a GPU's, or on a CPU its resident memory."""

    total_bytes: int
    is_gpu: bool
    # Whether the size is a limit that the user set, and not that of the hardware.
    is_capped: bool = False
    # How much of the total something else holds now. It changes batches, and never a job's result.
    taken_bytes: int = 0

    @property
    def runtime_bytes(self) -> int:
        """What a process takes of this memory before it holds any tensor."""
        return CUDA_CONTEXT_BYTES if self.is_gpu else _CPU_RUNTIME_BYTES

    @property
    def usable_bytes(self) -> int:
        """The most that a plan may use."""
        free_bytes = self.total_bytes - self.taken_bytes
        return max(0, min(int(free_bytes * (1 - _SPARE_SHARE)), free_bytes - self._min_spare_bytes))

    def size_for(self, peak_bytes: int) -> int:
        """Return the smallest memory of this kind in which a plan with that peak fits."""
        return max(math.ceil(peak_bytes / (1 - _SPARE_SHARE)), peak_bytes + self._min_spare_bytes)

    @property
    def _min_spare_bytes(self) -> int:
        return 0 if self.is_gpu else _MIN_CPU_SPARE_BYTES


@dataclass(frozen=True, kw_only=True)
class MemorySettings:
    """The settings of a `LanguageModel` that change its memory, and its results only by rounding."""

    batch_tokens: int
    checkpointing: bool = False
    gradient_bytes: int = DEFAULT_GRADIENT_BYTES
    # A row is never split, so batches below this size save nothing where it is longest.
    longest_row: int = MIN_BATCH_TOKENS
    # Whether the job runs backward passes. If not, only the size of its batches matters.
    has_gradients: bool = False
    # Whether other batches would draw other masks for dropout, so that checkpointing is to be tried before them.
    has_dropout: bool = False

    def apply_to(self, model: object) -> None:
        """Make a `LanguageModel` or a `SequenceClassifier` run with these settings."""
        vars(model).update(
            batch_tokens=self.batch_tokens, checkpointing=self.checkpointing, gradient_bytes=self.gradient_bytes
        )

    def reduced(self) -> "tuple[MemorySettings, str] | None":
        """Return the next settings to try after memory has run out, and what changed, or None if nothing is left."""
        can_halve = self.batch_tokens >= 2 * MIN_BATCH_TOKENS
        halved = replace(self, batch_tokens=self.batch_tokens // 2), "in smaller batches"
        if self.has_dropout:
            halved = halved[0], f"in smaller batches. {DROPOUT_NOTICE.removesuffix('.')}"
        should_keep_batches = self.has_dropout and not self.checkpointing
        if can_halve and self.batch_tokens > self.longest_row and not should_keep_batches:
            return halved
        if self.has_gradients and not self.checkpointing:
            return replace(self, checkpointing=True), "with activation checkpointing"
        if self.has_gradients and self.gradient_bytes > MIN_GRADIENT_BYTES:
            gradient_bytes = max(MIN_GRADIENT_BYTES, self.gradient_bytes // 4)
            return replace(self, gradient_bytes=gradient_bytes), "with fewer layers' gradients at a time"
        return halved if can_halve else None


@dataclass(frozen=True)
class JobPlan(Generic[WorkloadT]):
    """The fastest way to run a job within a device's memory, or the smallest way if none fits."""

    workload: WorkloadT
    device: DeviceMemory
    # What the workload's precision stands for, with "auto" at the larger of the precisions that it may become.
    precision: str
    settings: MemorySettings
    # How many columns of scores are computed in one pass over the pool.
    block: int
    # The bytes of each part of the peak, such as "weights" and "activations".
    parts: Mapping[str, int]
    # What the planner has changed in the workload, in sentences for the user.
    notices: tuple[str, ...] = ()

    @property
    def peak_bytes(self) -> int:
        """The most memory that the job is expected to hold."""
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        """Whether the job fits with memory to spare."""
        return self.peak_bytes <= self.device.usable_bytes

    @property
    def is_hopeless(self) -> bool:
        """Whether the job cannot fit even if the estimate is too high, so that it is not worth a try."""
        if self.device.is_capped and not self.device.is_gpu:
            # Nothing would stop the process at the cap, so the estimate's error must fit under it too.
            return self.device.size_for(self.peak_bytes) > self.device.total_bytes
        estimated_bytes = sum(size for name, size in self.parts.items() if name not in EXACT_PARTS)
        return self.peak_bytes - _ESTIMATE_ERROR * estimated_bytes > self.device.total_bytes


@dataclass(frozen=True)
class Remedy:
    """A change that makes a job fit."""

    # As the user would give it, such as "--quantization nf4".
    flags: str
    # The job's peak with it.
    peak_bytes: int
