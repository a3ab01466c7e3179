"""Sees that every shard of a stage gets its record: in this thread, in local processes, or in a Kubernetes Job."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import Protocol

from rowsift.errors import UnavailableError
from rowsift_services.runtime import allocation, device
from rowsift_services.runtime.allocation import Allocation
from rowsift_services.runtime.jobs.handler import JobHandler, Spec
from rowsift_services.runtime.jobs.progress import ProgressRecorder
from rowsift_services.runtime.logs import log
from rowsift_services.runtime.server import metrics
from rowsift_services.runtime.workers import cluster, worker
from rowsift_services.runtime.workers.launches import Launch, WorkerStatus
from rowsift_services.runtime.workers.processes import LocalWorkers

# How many times in a row workers may end with nothing more done.
_MAX_STALLED_LAUNCHES = 3


class WorkerGroup(Protocol):
    """The running workers of one launch."""

    def poll(self) -> WorkerStatus:
        """Return how the workers stand. Raise if waiting or trying again cannot help."""

    def close(self) -> None:
        """End the workers."""


class StageRunner:
    """Runs the shards of one stage that have no record yet."""

    def __init__(self, handler: JobHandler[Spec], stage: int, progress: ProgressRecorder) -> None:
        self._handler = handler
        self._stage = stage
        self._progress = progress
        self._name = handler.stages[stage].name
        self._shard_sizes = handler.stages[stage].sizes
        self._missing_shards = handler.missing_shards(stage)
        # The furthest that the stage has ever got. A worker that starts again may report less.
        self._best_fraction = self._fraction_done({})

    def run(self) -> None:
        """Return once every shard has its record."""
        handler = self._handler
        if not self._missing_shards:
            return
        self._progress.record(self._name, self._best_fraction)
        if self._stage == 0:
            handler.preflight()
        if not handler.own_process and handler.workers == 1:
            try:
                self._run_in_this_thread()
            finally:
                handler.device_cache.clear()
        elif cluster.is_set_up():
            self._run_in_workers(partial(cluster.IndexedJob, uses_device=handler.uses_device))
        else:
            self._run_in_local_workers()
        self._progress.record(self._name, 1)

    def _run_in_this_thread(self) -> None:
        while self._missing_shards:
            shard = self._missing_shards[0]
            # The device is held for one shard at a time, so that jobs take turns.
            turn = device.take_turn(self._on_wait) if self._handler.uses_device else nullcontext()
            with turn:
                worker.run_shard(self._handler, self._stage, shard, partial(self._record_shard_progress, shard))
            self._missing_shards.pop(0)

    def _run_in_local_workers(self) -> None:
        """Wait for devices on this host, and hold them until the stage is done."""
        handler = self._handler
        process_count = handler.workers if handler.collective else min(handler.workers, len(self._missing_shards))
        threads = None
        if process_count * handler.concurrent_jobs > 1:
            threads = allocation.threads_per_process(allocation.core_count(), process_count, handler.concurrent_jobs)
        with ExitStack() as held:
            allocated = Allocation()
            if handler.uses_device:
                devices = device.allocate_workers(process_count, handler.concurrent_jobs, self._on_wait)
                allocated = held.enter_context(devices)
            start_workers = partial(LocalWorkers, gpus=allocated.gpus, uses_device=handler.uses_device, threads=threads)
            self._run_in_workers(start_workers)

    def _run_in_workers(self, start_workers: Callable[[Launch], WorkerGroup]) -> None:
        """Start workers on the missing shards, again and again for as long as they get further."""
        stalled_launches = 0
        note = ""
        while True:
            self._on_wait()
            fraction_before = self._best_fraction
            launch = Launch.create(self._handler, self._stage, self._missing_shards)
            log.info(f"{self._name}: {len(self._missing_shards)} shards go to {launch.process_count} workers.")
            with closing(start_workers(launch)) as workers:
                status = self._watch(launch, workers, note)
            if not self._missing_shards:
                return
            self._handler.stop_if_draining()
            metrics.RELAUNCHES.labels(self._handler.kind).inc()
            log.warning(f"The workers ended with {len(self._missing_shards)} shards left. {status.note}")
            made_progress = self._best_fraction > fraction_before
            stalled_launches = 0 if made_progress else stalled_launches + 1
            note = status.note
            if stalled_launches == _MAX_STALLED_LAUNCHES:
                raise status.cause or UnavailableError("The job's workers keep stopping. See the server's log.")

    def _watch(self, launch: Launch, workers: WorkerGroup, earlier_note: str) -> WorkerStatus:
        """Record the workers' progress until the stage is done or they have all ended, and return their status."""
        while True:
            # The workers are looked at first, so that nothing which they stored before they ended is missed.
            status = workers.poll()
            self._handler.check_cancel()
            launch.raise_failure()
            reports = launch.read_reports()
            self._missing_shards = self._handler.missing_shards(self._stage)
            for report in reports:
                self._progress.workers_peak_bytes = max(self._progress.workers_peak_bytes, report.peak_bytes)
            fraction = self._fraction_done({report.shard: report.fraction_done for report in reports})
            self._best_fraction = max(self._best_fraction, fraction)
            note = status.note
            # Why the last workers ended is shown until the new ones are at work.
            if not note and not reports:
                note = earlier_note
            self._progress.record(self._name, fraction, note)
            if status.ended or not self._missing_shards:
                return status
            time.sleep(self._handler.store.poll_seconds)

    def _on_wait(self) -> None:
        """Stop a job that is told to while it waits, and otherwise count the time."""
        self._handler.check_cancel()
        self._handler.stop_if_draining()
        self._progress.record_time()

    def _record_shard_progress(self, shard: int, fraction: float) -> None:
        self._progress.record(self._name, self._fraction_done({shard: fraction}))

    def _fraction_done(self, fractions_by_shard: Mapping[int, float]) -> float:
        """Return the share of the stage that is done, given the share of each shard that is under way."""
        size_left = 0.0
        for shard in self._missing_shards:
            size_left += self._shard_sizes[shard] * (1 - fractions_by_shard.get(shard, 0))
        return 1 - size_left / sum(self._shard_sizes) if size_left else 1
