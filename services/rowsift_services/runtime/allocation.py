"""Divides one host's GPUs, or with none its cores, among the jobs that run at the same time.

The server's own process computes on the first GPU, or on all the cores. Worker processes get GPUs of their own, or a
share of the cores. A job for which nothing is free waits, and no later job takes what an earlier one is waiting for.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from rowsift.errors import InputError

# A host with none of these has no GPU that torch could use: NVIDIA's driver, the same under WSL, and AMD's.
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Allocation:
    """What a job's worker processes may use."""

    # As CUDA_VISIBLE_DEVICES names them, one for each process. It is empty on a host without GPUs.
    gpus: Sequence[str] = ()
    # Whether the workers need the memory in which the server keeps its own model.
    displaces_model: bool = False


@dataclass(eq=False)
class _Claim:
    """One job's request for some units. A unit is a GPU or a core, by its number."""

    # The units that would do, best first, and how many of them are needed.
    candidates: Sequence[int]
    count: int
    thread: int = field(default_factory=threading.get_ident)
    units: Sequence[int] = ()
    last_progress_time: float = 0


class DevicePool:
    """The GPUs and the cores of a host, and the jobs that hold them or wait for them."""

    def __init__(self, gpus: Sequence[str], cores: int) -> None:
        self._gpus = gpus
        self._cores = cores
        self._changed = threading.Condition()
        self._holders: dict[int, _Claim] = {}
        self._queue: list[_Claim] = []

    @contextmanager
    def hold_for_server(self, on_wait: Callable[[], None]) -> Iterator[None]:
        """Hold the device on which this process computes. A thread that holds it already may ask again."""
        if threading.get_ident() in self._holders:
            yield
            return
        units = [0] if self._gpus else range(self._cores)
        with self._hold(_Claim(units, len(units)), on_wait):
            yield

    @contextmanager
    def hold_for_workers(
        self, processes: int, concurrent_jobs: int, on_wait: Callable[[], None]
    ) -> Iterator[Allocation]:
        """Hold a GPU for each of a job's processes, or their share of the cores."""
        if not self._gpus:
            claim = _Claim(range(self._cores), self._cores_for(processes, concurrent_jobs))
            with self._hold(claim, on_wait):
                yield Allocation(displaces_model=True)
            return
        if processes > len(self._gpus):
            raise InputError(
                f"{processes} workers need a GPU each, and this host has {len(self._gpus)}. Lower --workers."
            )
        # The first GPU goes last, so that the server can keep its model and go on with other jobs.
        claim = _Claim([*range(1, len(self._gpus)), 0], processes)
        with self._hold(claim, on_wait):
            gpus = [self._gpus[unit] for unit in sorted(claim.units)]
            yield Allocation(gpus, displaces_model=0 in claim.units)

    def note_progress(self) -> None:
        """Record that this thread's job is getting on, if it holds anything."""
        if claim := self._holders.get(threading.get_ident()):
            claim.last_progress_time = time.monotonic()

    def seconds_stuck(self) -> float:
        """Return the longest time for which a job has made no progress while it holds what another waits for."""
        with self._changed:
            wanted = {unit for claim in self._queue for unit in claim.candidates}
            times = [claim.last_progress_time for claim in self._holders.values() if wanted.intersection(claim.units)]
        return time.monotonic() - min(times) if times else 0

    def _cores_for(self, processes: int, concurrent_jobs: int) -> int:
        """Return how many cores a job takes out of the pool."""
        busy_cores = processes * threads_per_process(self._cores, processes, concurrent_jobs)
        # Each job also holds a model in memory, so idle cores let in only two jobs, unless their caller asks for more.
        least_cores = self._cores // max(2, concurrent_jobs)
        return min(self._cores, max(busy_cores, least_cores))

    @contextmanager
    def _hold(self, claim: _Claim, on_wait: Callable[[], None]) -> Iterator[None]:
        """Wait until a claim is granted, and release it afterwards. `on_wait` may raise, to give the wait up."""
        with self._changed:
            self._queue.append(claim)
        try:
            while not self._wait_for_grant(claim):
                on_wait()
            yield
        finally:
            with self._changed:
                if claim in self._queue:
                    self._queue.remove(claim)
                else:
                    del self._holders[claim.thread]
                self._changed.notify_all()

    def _wait_for_grant(self, claim: _Claim) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._try_grant(claim), _POLL_SECONDS)

    def _try_grant(self, claim: _Claim) -> bool:
        """Give a claim its units, if enough are left once each earlier claim has reserved the free ones it wants."""
        taken = {unit for holder in self._holders.values() for unit in holder.units}
        for earlier in self._queue[: self._queue.index(claim)]:
            taken.update(_best_free_units(earlier, taken))
        units = _best_free_units(claim, taken)
        if len(units) < claim.count:
            return False
        claim.units = units
        claim.last_progress_time = time.monotonic()
        self._queue.remove(claim)
        self._holders[claim.thread] = claim
        return True


def _best_free_units(claim: _Claim, taken: set[int]) -> list[int]:
    free_units = [unit for unit in claim.candidates if unit not in taken]
    return free_units[: claim.count]


def threads_per_process(cores: int, processes: int, concurrent_jobs: int) -> int:
    """Return how many threads each of a job's processes should start, within any limit in OMP_NUM_THREADS.

    It never depends on what else is running, because the number of threads changes how sums are rounded.
    """
    share = max(1, cores // (processes * concurrent_jobs))
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if limit.isdecimal() and int(limit) > 0:
        return min(share, int(limit))
    return share


def core_count() -> int:
    """Return the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def has_gpu_driver() -> bool:
    """Return whether this host may have a GPU, without importing torch."""
    return any(Path(file).exists() for file in _DRIVER_FILES)


def visible_gpus() -> list[str]:
    """Return this host's GPUs, as CUDA_VISIBLE_DEVICES names them."""
    # Importing torch takes seconds, and a server that only starts workers has no other need of it.
    if not has_gpu_driver():
        return []
    import torch

    count = torch.cuda.device_count()
    if names := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [name.strip() for name in names.split(",")][:count]
    return [str(number) for number in range(count)]
