"""A job's record in the store. Any process can read it; there is no other state.

specs/ID                what was asked for
jobs/ID/attempts/N      the lease and the execution settings of the Nth runner
jobs/ID/progress/N      its latest progress and the seconds that it has worked
jobs/ID/stop/N          a request that it stop, and why
jobs/ID/errors/N        why it failed
jobs/ID/notices/DIGEST  a sentence for the user
jobs/ID/work/...        shard records, decisions, checkpoints and workers' reports; deleted on success
jobs/ID/result          the artifact's id
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self, TypedDict

from rowsift.errors import CancelledError, NotFoundError, RowsiftError
from rowsift_services.runtime import failures
from rowsift_services.runtime.failures import ErrorRecord
from rowsift_services.runtime.jobs import leases
from rowsift_services.runtime.logs import redacted
from rowsift_services.runtime.store import usage
from rowsift_services.runtime.store.store import Store, canonical_json, digest_of

JobState = Literal["running", "succeeded", "failed", "cancelled", "interrupted"]
# "cancel": stop at once, because a user asked. "drain": stop after the current shard, because the server is shutting
# down. "over": stop at once, because the attempt has ended or been replaced.
StopReason = Literal["cancel", "drain", "over"]


class JobRequest(TypedDict):
    """What was asked for. All of it but the time is hashed into the job's id."""

    kind: str
    spec: Mapping[str, object]
    versions: dict[str, str]
    salt: str
    created: float


class ExecutionSettings(TypedDict, total=False):
    """How an attempt runs: the fields of the Execution message. None of them changes the job's id."""

    batch_tokens: int
    workers: int
    concurrent_jobs: int
    device_memory: int


class ProgressRecord(TypedDict, total=False):
    """How far an attempt has got, and what it has cost so far."""

    stage: str
    fraction: float
    note: str
    seconds_left: float
    seconds: float
    peak_bytes: int


@dataclass(frozen=True)
class JobStatus:
    """Where a job's latest attempt stands."""

    state: JobState
    attempts: int
    artifact: str | None = None
    error: ErrorRecord | None = None


@dataclass(frozen=True)
class Job:
    """Reads and writes the records of one job."""

    store: Store
    id: str

    @classmethod
    def for_request(
        cls, store: Store, kind: str, spec: Mapping[str, object], versions: Mapping[str, str], salt: str
    ) -> Self:
        """Return the job that a request names, whether or not the store has it."""
        return cls(store, digest_of(canonical_json(_hashed_fields(kind, spec, versions, salt))))

    @classmethod
    def declare(
        cls, store: Store, kind: str, spec: Mapping[str, object], versions: Mapping[str, str], salt: str
    ) -> Self:
        """Return the job that a request names, after storing the request and protecting its inputs from pruning."""
        job = cls.for_request(store, kind, spec, versions, salt)
        usage.claim(store, job.id, *usage.artifacts_in(spec))
        # A finished job must be readable even when the disk is full.
        if not store.exists(f"specs/{job.id}"):
            request = _hashed_fields(kind, spec, versions, salt) | {"created": time.time()}
            store.create(f"specs/{job.id}", canonical_json(request))
        return job

    @classmethod
    def find(cls, store: Store, prefix: str) -> Self:
        """Return the one stored job whose id starts with a prefix."""
        return cls(store, store.resolve_prefix("specs", prefix, "job"))

    def key(self, *parts: object) -> str:
        return "/".join(map(str, ("jobs", self.id, *parts)))

    def scratch(self, attempt: int) -> Path:
        """Return the folder on this machine for an attempt's unfinished files."""
        return self.store.root / "scratch" / f"{self.id}.{attempt}"

    def request(self) -> JobRequest:
        request = self.store.read_json(f"specs/{self.id}")
        if request is None:
            raise NotFoundError(f"Job {self.id[:12]} has just been pruned. Run the command that made it again.")
        return request

    def begin_attempt(self, attempt: int, lease_name: str, execution: ExecutionSettings) -> bool:
        """Record that an attempt begins, and return whether this caller is the one who may make it."""
        record = {"lease": lease_name, "execution": execution}
        return self.store.create(self.key("attempts", attempt), canonical_json(record))

    def execution(self, attempt: int) -> ExecutionSettings:
        return self.store.read_json(self.key("attempts", attempt))["execution"]

    def status(self) -> JobStatus:
        """Work out the job's state from its records and its lease."""
        attempts = max(map(int, self.store.names(self.key("attempts"))), default=0)
        latest = self.store.read_json(self.key("attempts", attempts))
        # A runner writes its outcome and then lets go, so looking in the other order could miss both.
        is_alive = latest is not None and leases.is_held(self.store, latest["lease"])
        if artifact_id := self.store.read(self.key("result")):
            return JobStatus("succeeded", attempts, artifact=artifact_id.decode())
        if error := self.store.read_json(self.key("errors", attempts)):
            was_cancelled = error["reason"] == CancelledError.reason
            return JobStatus("cancelled" if was_cancelled else "failed", attempts, error=error)
        return JobStatus("running" if is_alive else "interrupted", attempts)

    def progress(self, attempt: int) -> ProgressRecord:
        return self.store.read_json(self.key("progress", attempt)) or ProgressRecord()

    def notices(self) -> list[str]:
        names = self.store.names(self.key("notices"))
        texts = [self.store.read_json(self.key("notices", name)) for name in names]
        return sorted(text for text in texts if text)

    def add_notice(self, *texts: str) -> None:
        """Store sentences for the user. One that is given twice is shown once."""
        for text in texts:
            record = canonical_json(redacted(text))
            self.store.create(self.key("notices", digest_of(record)), record)

    def cancel(self) -> None:
        """Ask the latest attempt to stop, unless it has an outcome."""
        status = self.status()
        # The workers of an interrupted attempt may have outlived its runner.
        if status.state in ("running", "interrupted"):
            self.request_stop(status.attempts, "cancel")
        if status.state == "interrupted":
            self.record_error(status.attempts, self.cancellation())

    def cancellation(self) -> CancelledError:
        return CancelledError(f"Job {self.id[:12]} was cancelled. Run the same command to resume it.")

    def request_stop(self, attempt: int, reason: StopReason) -> None:
        """Tell an attempt to stop. A drain is the mildest reason, and never replaces another."""
        key = self.key("stop", attempt)
        if reason == "drain":
            self.store.create(key, canonical_json(reason))
        else:
            self.store.write(key, canonical_json(reason))

    def stop_reason(self, attempt: int) -> StopReason | None:
        return self.store.read_json(self.key("stop", attempt))

    def record_error(self, attempt: int, error: RowsiftError) -> None:
        self.store.create(self.key("errors", attempt), canonical_json(failures.as_json(error)))


def _hashed_fields(kind: str, spec: Mapping[str, object], versions: Mapping[str, str], salt: str) -> dict[str, object]:
    return {"kind": kind, "spec": spec, "versions": versions, "salt": salt}
