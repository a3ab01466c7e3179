"""What a service writes to define a kind of job, and what it can use while one runs."""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import BaseModel, ConfigDict

from rowsift.errors import CancelledError
from rowsift_services.runtime import manifests
from rowsift_services.runtime.jobs import Job
from rowsift_services.runtime.manifests import Artifact
from rowsift_services.runtime.store import canonical

_REPORT_SECONDS = 0.25


class Spec(BaseModel):
    """Everything that a job's result depends on."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


@dataclass(frozen=True)
class Stage:
    """One pass over some rows. Shards follow from the spec alone; their sizes only weigh the progress."""

    name: str
    sizes: Sequence[float]


S = TypeVar("S", bound=Spec)
T = TypeVar("T")


class Task(Generic[S]):
    """One attempt at a job: every shard of every stage is run once, and `finish` makes the artifact."""

    kind: ClassVar[str]
    spec_type: type[S]
    own_process: ClassVar[bool] = False

    def __init__(self, job: Job, attempt: int) -> None:
        self.job, self.attempt, self.store = job, attempt, job.store
        self.spec = self.spec_type.model_validate(job.request()["spec"])
        record = self.store.read_json(job.key("attempts", attempt))
        self.batch_tokens: int | None = record["execution"].get("batch_tokens")
        self._started: float = record["started"]
        self._inputs: set[str] = set()
        self._stage, self._before, self._share = "", 0.0, 0.0
        self._pace_from: tuple[float, float] | None = None
        self._reported = 0.0

    @cached_property
    def stages(self) -> list[Stage]:
        return []

    @property
    def uses_device(self) -> bool:
        return False

    def run(self, stage: int, shard: int) -> bytes:
        """Computes one shard's record."""
        raise NotImplementedError

    def finish(self) -> str:
        """Publishes the result, and returns its id."""
        raise NotImplementedError

    def input(self, artifact_id: str, kind: str) -> Artifact:
        self._inputs.add(artifact_id)
        return manifests.load(self.store, artifact_id, kind)

    def shard_key(self, stage: int, shard: int) -> str:
        return self.job.key("work", "shards", stage, shard)

    def records(self, stage: int) -> Iterator[bytes]:
        """A finished stage's records, in shard order."""
        for shard in range(len(self.stages[stage].sizes)):
            record = self.store.read(self.shard_key(stage, shard))
            assert record is not None
            yield record

    def decide(self, name: str, choose: Callable[[], T]) -> T:
        """Makes a choice once for the whole job, so that a resumed run or another worker cannot choose differently."""
        key = self.job.key("work", "decisions", name)
        if not self.store.exists(key):
            self.store.create(key, canonical(choose()))
        return self.store.read_json(key)

    @cached_property
    def scratch(self) -> Path:
        """A folder that lasts until the attempt ends."""
        path = self.store.root / "scratch" / self.job.id
        path.mkdir(parents=True, exist_ok=True)
        return path

    def clear_scratch(self) -> None:
        shutil.rmtree(self.store.root / "scratch" / self.job.id, ignore_errors=True)

    def store_scratch(self) -> dict[str, str]:
        """Stores every file in the scratch folder, and returns their digests by name."""
        paths = (path for path in self.scratch.rglob("*") if path.is_file())
        return {path.relative_to(self.scratch).as_posix(): self.store.put_file(path) for path in paths}

    def publish(self, kind: str, summary: dict[str, Any], files: dict[str, str] | None = None) -> str:
        """Makes an artifact of some stored files: by default, those in the scratch folder."""
        return manifests.publish(
            self.store,
            kind,
            files=self.store_scratch() if files is None else files,
            inputs=sorted(self._inputs),
            spec=self.spec.model_dump(mode="json"),
            summary=summary,
            notices=self.job.notices(),
        )

    def begin(self, stage: int, shard: int) -> None:
        name, sizes = self.stages[stage].name, self.stages[stage].sizes
        if name != self._stage:
            self._stage, self._pace_from = name, None
        self._before, self._share = sum(sizes[:shard]) / sum(sizes), sizes[shard] / sum(sizes)
        self.report(0, force=True)

    def report(self, done: float = 0, *, force: bool = False) -> None:
        """Records the share of the current shard that is done. It is also where a cancelled job stops."""
        now, fraction = time.time(), self._before + self._share * done
        # The pace is taken from the first finished batch on, as loading a model says nothing about the rest.
        if self._pace_from is None and done > 0:
            self._pace_from = (now, fraction)
        if not force and now - self._reported < _REPORT_SECONDS:
            return
        self._reported = now
        self.check_cancel()
        progress = {"stage": self._stage, "fraction": fraction, "seconds": now - self._started}
        if self._pace_from and fraction > self._pace_from[1]:
            since, start = self._pace_from
            progress["seconds_left"] = (now - since) * (1 - fraction) / (fraction - start)
        self.store.write(self.job.key("progress", self.attempt), canonical(progress))

    def check_cancel(self) -> None:
        if self.store.exists(self.job.key("cancel", self.attempt)):
            raise CancelledError(f"Job {self.job.id[:12]} was cancelled. Run the same command to resume it.")
