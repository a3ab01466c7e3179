"""Starts attempts at jobs, each on a thread of its own, and sees them through."""

import threading
import time
from contextlib import ExitStack, suppress
from typing import Any

from rowsift.errors import BusyError
from rowsift_services.runtime import failures, worker
from rowsift_services.runtime.jobs import Job, Status
from rowsift_services.runtime.leases import Lease
from rowsift_services.runtime.store import Store, canonical
from rowsift_services.runtime.tasks import Spec, Task


class Runner:
    def __init__(self, store: Store, max_jobs: int = 64) -> None:
        self.store = store
        self._slots = threading.Semaphore(max_jobs)
        # A failure that a full disk kept out of the store, by job and attempt.
        self._unrecorded: dict[tuple[str, int], dict[str, str]] = {}

    def submit(
        self,
        task: type[Task[Any]],
        spec: Spec,
        versions: dict[str, str],
        salt: str = "",
        execution: dict[str, Any] | None = None,
    ) -> Job:
        """Returns the job that computes a spec, starting an attempt unless it is running or has succeeded."""
        job = Job.declare(self.store, task.kind, spec.model_dump(mode="json"), versions, salt)
        status = job.status()
        if status.state in ("running", "succeeded"):
            return job
        if not self._slots.acquire(blocking=False):
            raise BusyError("The server has all the jobs that it can take. Try again when some have finished.")
        with ExitStack() as held:
            held.callback(self._slots.release)
            lease = Lease(self.store)
            held.callback(lease.release)
            attempt = status.attempts + 1
            record = {"lease": lease.name, "started": time.time(), "execution": execution or {}}
            # Of all the runners that saw the same state, the one that creates this record does the work.
            if self.store.create(job.key("attempts", attempt), canonical(record)):
                threading.Thread(target=self._attempt, args=(task, job, attempt, held.pop_all()), daemon=True).start()
        return job

    def status(self, job: Job) -> Status:
        status = job.status()
        error = self._unrecorded.get((job.id, status.attempts))
        return Status("failed", status.attempts, error=error) if error and not status.artifact else status

    def _attempt(self, kind: type[Task[Any]], job: Job, attempt: int, held: ExitStack) -> None:
        with held:
            try:
                _complete(kind(job, attempt))
            except Exception as cause:
                error = failures.explain(cause, self.store)
                try:
                    job.record_error(attempt, error)
                except Exception:
                    self._unrecorded[job.id, attempt] = {"reason": error.reason, "message": str(error)}


def _complete(task: Task[Any]) -> None:
    store, job = task.store, task.job
    task.clear_scratch()
    try:
        for index, stage in enumerate(task.stages):
            for shard in range(len(stage.sizes)):
                if not store.exists(task.shard_key(index, shard)):
                    worker.dispatch(task, index, shard)
        artifact = task.finish()
    finally:
        task.clear_scratch()
    # Once the result exists, a late cancel or a failure to note the time is no reason to withhold it.
    with suppress(Exception):
        task.report(1, force=True)
    work = store.names(job.key("work"))
    store.create(job.key("result"), artifact.encode())
    for name in work:
        store.delete(job.key("work", name))
