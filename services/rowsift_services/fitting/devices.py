"""Finds how much memory a job's device has. It imports no torch where it can help it, so that requests stay quick."""

import ctypes
import os
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from rowsift_services.modeling.memory.plans import DeviceMemory
from rowsift_services.runtime import allocation, settings
from rowsift_services.runtime.device import resident_bytes_before_model, verifier_bytes
from rowsift_services.runtime.workers import cluster

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def for_request(cap: int | None, *, in_workers: bool) -> DeviceMemory | None:
    """Return the whole memory of the device that a job will run on, or None if this server cannot know it.

    What is free plays no part, so that the same request always names the same job.
    """
    if not (in_workers and cluster.is_set_up()):
        return _capped(_own_device(), cap)
    if gpu_bytes := settings.worker_gpu_bytes():
        return _capped(DeviceMemory(gpu_bytes, is_gpu=True), cap)
    return None


def for_running_job(cap: int | None, processes: int = 1) -> DeviceMemory:
    """Return the memory of this process's device, with what is taken of it. So many `processes` run on this host."""
    device = _capped(_own_device(), cap)
    if device.is_gpu:
        import torch

        free_bytes, _ = torch.cuda.mem_get_info()
        within_reach = free_bytes + torch.cuda.memory_reserved() - verifier_bytes() + device.runtime_bytes
    elif device.is_capped:
        # The cap also covers whatever else the process holds, such as a long dataset's tokens.
        within_reach = device.total_bytes + device.runtime_bytes - resident_bytes_before_model()
    else:
        # What is free would differ from run to run, and so might the rounding.
        within_reach = device.total_bytes // processes
    return replace(device, taken_bytes=max(0, device.total_bytes - within_reach))


def host_bytes() -> int:
    """Return the memory of this machine, or the limit of the container that this process is in."""
    machine_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([machine_bytes, *cgroup_limits(_CGROUPS, _OWN_CGROUPS)])


def _capped(device: DeviceMemory, cap: int | None) -> DeviceMemory:
    if cap is None or cap >= device.total_bytes:
        return device
    return replace(device, total_bytes=cap, is_capped=True)


def _own_device() -> DeviceMemory:
    if gpu_bytes := _gpu_bytes():
        return DeviceMemory(gpu_bytes, is_gpu=True)
    return DeviceMemory(host_bytes(), is_gpu=False)


@cache
def _gpu_bytes() -> int | None:
    """Return the size of the first visible GPU, if there is one. NVIDIA's driver says it faster than torch loads."""
    if not allocation.has_gpu_driver():
        return None
    with suppress(OSError, AttributeError):
        driver = ctypes.CDLL("libcuda.so.1")
        gpu, size = ctypes.c_int(), ctypes.c_size_t()
        # Each call returns 0 if it succeeds.
        has_failed = (
            driver.cuInit(0)
            or driver.cuDeviceGet(ctypes.byref(gpu), 0)
            or driver.cuDeviceTotalMem_v2(ctypes.byref(size), gpu)
        )
        return None if has_failed else size.value
    import torch

    return torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else None


def cgroup_limits(root: Path, own_cgroups: Path) -> list[int]:
    """Return the memory limits of this process's control group and of those above it, as a container has."""
    limits = []
    with suppress(OSError):
        for line in own_cgroups.read_text().splitlines():
            _, controllers, group_name = line.split(":", 2)
            # Version 2 names no controller, and version 1 has a tree for each.
            tree, file_name = (root / "memory", "memory.limit_in_bytes") if controllers else (root, "memory.max")
            if controllers and "memory" not in controllers.split(","):
                continue
            group = Path(group_name.lstrip("/"))
            for folder in (group, *group.parents):
                # A group with no limit has no such file, or the word "max" in it.
                with suppress(OSError, ValueError):
                    limits.append(int((tree / folder / file_name).read_text()))
    return limits
