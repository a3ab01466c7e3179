"""A job's record in the store. Any process can read it; there is no other state.

specs/ID                what was asked for
jobs/ID/attempts/N      the lease and the execution settings of the Nth runner
jobs/ID/progress/N      its latest progress and the seconds that it has worked
jobs/ID/cancel/N        a request that it stop
jobs/ID/errors/N        why it failed
jobs/ID/notices/DIGEST  a sentence for the user
jobs/ID/work/...        shard records, decisions and checkpoints; deleted on success
jobs/ID/result          the artifact's id
"""

import time
from dataclasses import dataclass
from typing import Any, Literal

from rowsift.errors import CancelledError, RowsiftError
from rowsift_services.runtime import leases
from rowsift_services.runtime.store import Store, canonical, digest_of

State = Literal["running", "succeeded", "failed", "cancelled", "interrupted"]


@dataclass(frozen=True)
class Status:
    state: State
    attempts: int
    artifact: str | None = None
    error: dict[str, str] | None = None


@dataclass(frozen=True)
class Job:
    store: Store
    id: str

    @classmethod
    def declare(cls, store: Store, kind: str, spec: dict[str, Any], versions: dict[str, str], salt: str) -> "Job":
        request = {"kind": kind, "spec": spec, "versions": versions, "salt": salt}
        job = cls(store, digest_of(canonical(request)))
        # A finished job must be readable even when the disk is full.
        if not store.exists(f"specs/{job.id}"):
            store.create(f"specs/{job.id}", canonical({**request, "created": time.time()}))
        return job

    @classmethod
    def find(cls, store: Store, prefix: str) -> "Job":
        return cls(store, store.complete("specs", prefix, "job"))

    def key(self, *parts: object) -> str:
        return "/".join(map(str, ("jobs", self.id, *parts)))

    def request(self) -> dict[str, Any]:
        return self.store.read_json(f"specs/{self.id}")

    def status(self) -> Status:
        attempts = len(self.store.names(self.key("attempts")))
        attempt = self.store.read_json(self.key("attempts", attempts))
        # A runner writes its outcome and then lets go, so looking in the other order could miss both.
        alive = attempt is not None and leases.is_held(self.store, attempt["lease"])
        if artifact := self.store.read(self.key("result")):
            return Status("succeeded", attempts, artifact=artifact.decode())
        if error := self.store.read_json(self.key("errors", attempts)):
            return Status("cancelled" if error["reason"] == CancelledError.reason else "failed", attempts, error=error)
        return Status("running" if alive else "interrupted", attempts)

    def progress(self, attempt: int) -> dict[str, Any]:
        return self.store.read_json(self.key("progress", attempt)) or {}

    def notices(self) -> list[str]:
        names = self.store.names(self.key("notices"))
        return sorted(self.store.read_json(self.key("notices", name)) for name in names)

    def add_notice(self, text: str) -> None:
        self.store.create(self.key("notices", digest_of(canonical(text))), canonical(text))

    def cancel(self) -> None:
        status = self.status()
        if status.state == "running":
            self.store.create(self.key("cancel", status.attempts), b"")

    def record_error(self, attempt: int, error: RowsiftError) -> None:
        self.store.create(self.key("errors", attempt), canonical({"reason": error.reason, "message": str(error)}))
