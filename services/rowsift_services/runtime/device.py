"""This process's use of its device: jobs take turns on it, and one model stays loaded between them."""

import ctypes
import gc
import os
import platform
import resource
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TypeVar, cast

from rowsift._shared.sizes import CUDA_CONTEXT_BYTES
from rowsift_services.runtime import allocation
from rowsift_services.runtime.allocation import Allocation, DevicePool

Model = TypeVar("Model")

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
# glibc gives a freed block back to the system only if it is at least this large. Its own threshold rises to the second.
_CAPPED_MMAP_BYTES = 1 << 17
_USUAL_MMAP_BYTES = 1 << 25

# It is made when a job first needs a device, since finding the GPUs takes time.
_pool: DevicePool | None = None
_pool_lock = threading.Lock()
# It holds at most one model, under the key that says which.
_warm_models: dict[Hashable, object] = {}
# What the job that ran last keeps on the device between its shards.
_job_cache: dict[Hashable, object] = {}
# The cap that is in force, in bytes.
_memory_cap: int | None = None
# The size of the verifier's weights. It stays loaded beside any job's model, and is no part of a job's cap.
_verifier_bytes = 0


def _host_pool() -> DevicePool:
    """Return the one pool of this host's GPUs and cores."""
    global _pool
    with _pool_lock:
        if _pool is None:
            _pool = DevicePool(allocation.visible_gpus(), allocation.core_count())
        return _pool


def take_turn(on_wait: Callable[[], None]) -> AbstractContextManager[None]:
    """Hold this process's device. `on_wait` is called until it is free, so that a queued job can notice a cancel."""
    return _host_pool().hold_for_server(on_wait)


@contextmanager
def allocate_workers(processes: int, concurrent_jobs: int, on_wait: Callable[[], None]) -> Iterator[Allocation]:
    """Hold devices for a job's worker processes, and unload this process's model if it is in their way."""
    with _host_pool().hold_for_workers(processes, concurrent_jobs, on_wait) as allocated:
        if allocated.displaces_model:
            unload_model()
        yield allocated


def note_progress() -> None:
    """Record that this thread's job is getting on, if it holds a device."""
    if _pool:
        _pool.note_progress()


def seconds_stuck() -> float:
    """Return how long a job that holds a device has made no progress, or 0 if no other job waits for it."""
    return _pool.seconds_stuck() if _pool else 0


def warm_model(key: Hashable, load: Callable[[], Model]) -> Model:
    """Return the model that a key stands for. Unless it is loaded already, it replaces the one that is."""
    with take_turn(lambda: None):
        if key not in _warm_models:
            unload_model()
            _warm_models[key] = load()
        return cast(Model, _warm_models[key])


def clear_gpu_for(key: Hashable) -> None:
    """Unload any model but this one from a GPU, so that a plan sees its memory as free. It may be vLLM's process."""
    with take_turn(lambda: None):
        if _uses_cuda() and _warm_models and key not in _warm_models:
            unload_model()


def note_verifier(size: int) -> None:
    """Record how many bytes of this process's device the verifier holds from now on."""
    global _verifier_bytes
    _verifier_bytes = size


def verifier_bytes() -> int:
    """Return how many bytes of this process's device the verifier holds."""
    return _verifier_bytes


def switch_cache(cache: dict[Hashable, object]) -> None:
    """Empty the last job's cache of tensors, unless it is this one. The caller holds the device."""
    global _job_cache
    if cache is not _job_cache:
        _job_cache.clear()
        _job_cache = cache


def unload_model() -> None:
    """Drop the loaded model, if there is one, and what a job keeps beside it. The caller holds the device."""
    _job_cache.clear()
    had_model = bool(_warm_models)
    _warm_models.clear()
    # Collecting takes 0.2 seconds. With no model, it is worth that only on a GPU, which a failed load may fill.
    if had_model or _uses_cuda():
        free_memory()


def free_memory() -> None:
    """Give back the memory that nothing uses."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def limit_memory(cap: int | None) -> None:
    """Hold this process to a job's `--device-memory`, or lift an earlier job's. The caller holds the device.

    On a GPU, torch then refuses what would pass the cap. On a CPU only the job's plan keeps to it. For that to hold,
    freed tensors must go back to the system at once, which costs some speed.
    """
    global _memory_cap
    if cap == _memory_cap:
        return
    _memory_cap = cap
    import torch

    if torch.cuda.is_available():
        _, total_bytes = torch.cuda.mem_get_info()
        share = 1 if cap is None else (cap + _verifier_bytes - CUDA_CONTEXT_BYTES) / total_bytes
        torch.cuda.set_per_process_memory_fraction(float(min(1, max(0, share))))
    elif platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        threshold = _USUAL_MMAP_BYTES if cap is None else _CAPPED_MMAP_BYTES
        libc.mallopt(_M_MMAP_THRESHOLD, threshold)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * threshold)
        libc.malloc_trim(0)


def lift_gpu_limit() -> None:
    """Stop torch from holding this process to a job's cap, which would bind the verifier too."""
    if _uses_cuda():
        limit_memory(None)


def resident_bytes_before_model() -> int:
    """Return this process's resident memory, or 0 if the system does not say or a loaded model is part of it."""
    statistics = Path("/proc/self/statm")
    if _warm_models or not statistics.exists():
        return 0
    return int(statistics.read_text().split()[1]) * resource.getpagesize()


def peak_bytes() -> int:
    """Return the most memory that this process has held: on its GPU, if it has used one."""
    if _uses_cuda():
        return sys.modules["torch"].cuda.max_memory_reserved()
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def _uses_cuda() -> bool:
    # Another thread may be half-way through importing torch.
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda is not None and hasattr(cuda, "max_memory_reserved") and cuda.is_initialized()


def share_one_heap() -> None:
    """Stop glibc from keeping a heap of freed tensors for each job's thread. Call this before any thread starts."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
