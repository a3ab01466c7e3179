"""What a service writes to define a kind of job, and what it can use while one runs.

A job has stages, and each stage has shards. The runtime calls `run_shard` once for each shard, in this process or in a
worker, and stores the record that it returns. When every shard has its record, `finish` makes the job's artifact.
"""

import time
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Generic, Protocol, TypeVar, runtime_checkable

from pydantic import BaseModel, ConfigDict

from rowsift._shared.wire import file_digest
from rowsift.errors import PreconditionError
from rowsift_services.runtime import device
from rowsift_services.runtime.failures import Interrupted
from rowsift_services.runtime.jobs.job import Job
from rowsift_services.runtime.jobs.memory_retries import BatchedModel, MemoryRetries, ReducibleSettings
from rowsift_services.runtime.jobs.specs import canonical_spec, restored_spec
from rowsift_services.runtime.store import manifests, models, usage
from rowsift_services.runtime.store.manifests import StoredArtifact
from rowsift_services.runtime.store.store import canonical_json


class Spec(BaseModel):
    """Everything that a job's result depends on."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


@runtime_checkable
class HasPreflight(Protocol):
    """A part of a spec that may hold a user's program, such as a chat template."""

    def preflight(self) -> None:
        """Run the program on a small input, and raise if it fails or takes too long."""


@dataclass(frozen=True)
class Stage:
    """One pass over some rows. Shards follow from the spec alone; their sizes only weigh the progress."""

    name: str
    sizes: Sequence[float]


# It is covariant, so `JobHandler[Spec]` stands for a handler of any kind of job.
S = TypeVar("S", bound=Spec, covariant=True)
Decision = TypeVar("Decision")
Record = TypeVar("Record")
Model = TypeVar("Model", bound=BatchedModel)
LoadSettings = TypeVar("LoadSettings", bound=Hashable)


class JobHandler(Generic[S]):
    """Computes one kind of job. An instance serves one attempt at one job, in one process."""

    # The job's name in the store and in its id.
    kind: ClassVar[str]
    spec_type: type[S]
    # Whether the job runs in a worker process even when it has only one worker.
    own_process: ClassVar[bool] = False
    # Whether the job may be given to several workers at all.
    divisible: ClassVar[bool] = False
    # Whether several workers run each shard together, under torchrun, instead of taking some shards each.
    collective: ClassVar[bool] = False

    def __init__(self, job: Job, attempt: int) -> None:
        self.job = job
        self.attempt = attempt
        self.store = job.store
        self.spec = self.spec_type.model_validate(restored_spec(self.spec_type, job.request()["spec"]))
        self.execution = job.execution(attempt)
        self.batch_tokens = self.execution.get("batch_tokens")
        # The most bytes that the job may use on each device, if the user has set a limit.
        self.device_memory = self.execution.get("device_memory")
        self.workers = self.execution.get("workers", 1) if self.divisible else 1
        self.concurrent_jobs = self.execution.get("concurrent_jobs", 1)
        # Set when the process is asked to stop as soon as that loses nothing.
        self.draining = False
        # It is told the share of the current shard that is done.
        self.on_progress: Callable[[float], None] = lambda _: None
        self.scratch_name = uuid.uuid4().hex
        self._last_report_time = 0.0
        self.memory = MemoryRetries(job.add_notice)
        # What the job keeps on the device from one shard to the next. It is emptied when the stage ends, and when
        # another job takes its turn.
        self.device_cache: dict[Hashable, object] = {}

    @cached_property
    def stages(self) -> Sequence[Stage]:
        """The job's stages, in order. A quick job has none, and does all its work in `finish`."""
        return []

    @property
    def uses_device(self) -> bool:
        """Whether the shards run a model, and so must wait for a device."""
        return False

    def preflight(self) -> None:
        """Try any setting that is a program, before the job loads a model or makes others wait for the device."""
        for _, setting in self.spec:
            if isinstance(setting, HasPreflight):
                setting.preflight()

    def run_shard(self, stage: int, shard: int) -> bytes | Path:
        """Compute one shard's record. A large one is returned as a scratch file, which is moved into the store."""
        raise NotImplementedError

    def finish(self) -> str:
        """Publish the result, and return its id."""
        raise NotImplementedError

    def warm_model(
        self,
        model_id: str,
        load: Callable[[Path, Path | None, LoadSettings], Model],
        load_spec: LoadSettings,
        plan: Callable[[], ReducibleSettings],
    ) -> Model:
        """Return the process's one model, loading it if need be, with the memory settings that `plan` returns.

        A job that gets its model here has a shard run again, with smaller settings, if it runs out of memory.
        """
        key = (model_id, load, load_spec)
        device.clear_gpu_for(key)
        self.memory.plan_once(plan, load_spec)
        model = device.warm_model(key, lambda: load(*self.model_folders(model_id), load_spec))
        self.memory.apply_to(model, load_spec)
        return model

    def input_artifact(self, artifact_id: str, kind: str) -> StoredArtifact:
        return manifests.load(self.store, artifact_id, kind)

    def model_folders(self, model_id: str) -> models.Folders:
        """Return the local folders of a model's weights and of its adapter."""
        return models.local_folders(self.input_artifact(model_id, "model"))

    def check_versions(self, what: str, **current_versions: str) -> None:
        """Refuse to go on if this process has other code or settings than those that named the job."""
        named_versions = self.job.request()["versions"]
        if any(named_versions.get(name, "") != version for name, version in current_versions.items()):
            raise PreconditionError(f"{what} has changed since the server started. Restart the server.")

    def shard_key(self, stage: int, shard: int) -> str:
        return self.job.key("work", "shards", stage, shard)

    def missing_shards(self, stage: int) -> list[int]:
        """Return the shards of a stage that have no record yet."""
        finished = self.store.names(self.job.key("work", "shards", stage))
        return [shard for shard in range(len(self.stages[stage].sizes)) if str(shard) not in finished]

    def shard_records(self, stage: int) -> Iterator[bytes]:
        """Yield a finished stage's records, in shard order."""
        return self._read_records(stage, self.store.read)

    def mapped_shard_records(self, stage: int) -> Iterator[memoryview]:
        """Yield the same as `shard_records`, but with large records mapped from files, and not copied into memory."""
        return self._read_records(stage, self.store.read_mapped)

    def _read_records(self, stage: int, read: Callable[[str], Record | None]) -> Iterator[Record]:
        for shard in range(len(self.stages[stage].sizes)):
            record = read(self.shard_key(stage, shard))
            if record is None:
                raise Interrupted("A shard's record has gone: another attempt has finished, or found it damaged.")
            yield record

    def decide_once(self, name: str, choose: Callable[[], Decision]) -> Decision:
        """Make a choice once for the whole job, so that a resumed run or another worker cannot choose differently."""
        key = self.job.key("work", "decisions", name)
        if not self.store.exists(key):
            self.store.create(key, canonical_json(choose()))
        return self.store.read_json(key)

    def decide_layout_once(self, name: str, choose: Callable[[], Decision]) -> Decision:
        """Make a choice that decides which rows are in which shard, as `decide_once` does.

        Any record that is older than the choice was left by a release that laid the job out otherwise, and is dropped.
        """

        def choose_and_drop_records() -> Decision:
            for shard in self.store.names(self.job.key("work", "shards")):
                self.store.delete(self.job.key("work", "shards", shard))
            return choose()

        return self.decide_once(name, choose_and_drop_records)

    def resolve_precision(self, asked: str, choose: Callable[[], str]) -> str:
        """Return the precision that was asked for, or for "auto" the one that is chosen for the whole job."""
        return self.decide_once("precision", choose) if asked == "auto" else asked

    @cached_property
    def scratch(self) -> Path:
        """A folder that no other worker or attempt uses, and that lasts until the attempt ends."""
        path = self.job.scratch(self.attempt) / self.scratch_name
        path.mkdir(parents=True, exist_ok=True)
        return path

    def store_scratch(self) -> dict[str, str]:
        """Store every file in the scratch folder, and return their digests by name."""
        digests = {path: file_digest(path) for path in self.scratch.rglob("*") if path.is_file()}
        # An attempt is declared over before its folders are cleared, so if it is not, the list is whole.
        self.check_cancel()
        usage.claim(self.store, *set(digests.values()))
        paths = {digest: path for path, digest in digests.items()}
        for digest in self.store.missing_blobs(paths):
            self.store.put_file(digest, paths[digest])
        return {path.relative_to(self.scratch).as_posix(): digest for path, digest in digests.items()}

    def publish(self, kind: str, summary: Mapping[str, object], files: Mapping[str, str] | None = None) -> str:
        """Make an artifact of some stored files, by default those in the scratch folder, and return its id."""
        spec = canonical_spec(self.spec)
        return manifests.publish(
            self.store,
            kind,
            files=self.store_scratch() if files is None else files,
            inputs=usage.artifacts_in(spec),
            spec=spec,
            summary=summary,
            notices=self.job.notices(),
        )

    def report_progress(self, done: float = 0, *, force: bool = False) -> None:
        """Record the share of the current shard that is done. This is also where a cancelled job stops."""
        if force or time.monotonic() - self._last_report_time >= self.store.poll_seconds:
            self.check_cancel()
            self.on_progress(done)
            self._last_report_time = time.monotonic()

    def check_cancel(self) -> None:
        """Raise if the attempt has been told to stop.

        Every loop of a job comes through here, so it is also the sign of life that health checks go by.
        """
        device.note_progress()
        reason = self.job.stop_reason(self.attempt)
        if reason == "cancel":
            raise self.job.cancellation()
        if reason == "over":
            raise Interrupted("The attempt has ended, or a later one has taken the job over.")
        if reason == "drain":
            self.draining = True

    def stop_if_draining(self) -> None:
        """Raise if the process is shutting down. Call this where stopping loses nothing."""
        if self.draining:
            raise Interrupted("The process is shutting down.")
