"""Deletes what nothing needs any more, by mark and sweep."""

import re
import shutil
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta

from rowsift._shared.wire import HOLD_SECONDS
from rowsift.errors import DamagedError, NotFoundError
from rowsift_services.runtime.jobs import leases
from rowsift_services.runtime.jobs.job import Job
from rowsift_services.runtime.store import manifests, models, sanitized_model, usage
from rowsift_services.runtime.store.buckets import ObjectInfo
from rowsift_services.runtime.store.store import Store, map_concurrently

# A lease or a part of a file that is this old has no living owner.
_ABANDONED = timedelta(days=1)
_HOLD = timedelta(seconds=HOLD_SECONDS)


@dataclass(frozen=True)
class Garbage:
    """What a prune deletes: the ids of the artifacts, the number of jobs, and the size of it all."""

    artifacts: list[str]
    jobs: int
    bytes: int
    # Each group goes before the next, and what refers before what it refers to, so that a kill leaves nothing dangling.
    key_groups: list[list[str]]


def prune(store: Store, unused: timedelta, *, dry_run: bool) -> Garbage:
    """Delete everything but these, and all that they were made from:

    - what was made or used within `unused`, or since a run that is still in progress began;
    - what is marked as kept;
    - what an unfinished job names, if that job stays.
    """
    with usage.pruning(store) as (now, delete):
        run_starts = [run.began for run in usage.runs(store).values() if now - run.last_seen <= _HOLD]
        cutoff = min([now - unused, *run_starts])
        garbage = _GarbageFinder(store, cutoff).find()
        if not dry_run:
            for keys in garbage.key_groups:
                map_concurrently(delete, keys)
            _remove_leftovers(store, garbage.artifacts, now)
        return garbage


class _GarbageFinder:
    """Lists the store once, and works out what nothing from `cutoff` on needs."""

    def __init__(self, store: Store, cutoff: datetime) -> None:
        self._store = store
        self._cutoff = cutoff
        self._last_use_times = store.names("used")
        self._specs = store.bucket.list("specs")
        self._records_by_job: dict[str, dict[str, ObjectInfo]] = defaultdict(dict)
        for key, record in store.bucket.list("jobs").items():
            job_id, _, name = key.partition("/")
            self._records_by_job[job_id][name] = record
        self._artifacts = store.bucket.list("artifacts")
        self._blobs = store.bucket.list("blobs")
        # The artifact of each job that has succeeded. It is filled as the roots are found.
        self._results: dict[str, str] = {}

    def find(self) -> Garbage:
        """Return what may be deleted."""
        needed = self._with_lineage(self._find_roots())
        needed |= {job_id for job_id, artifact_id in self._results.items() if artifact_id in needed}
        specs = _unneeded_sizes("specs", self._specs, needed)
        records = self._unneeded_records(needed)
        artifacts = _unneeded_sizes("artifacts", self._artifacts, needed)
        blobs = _unneeded_sizes("blobs", self._blobs, needed)
        # The cached answers of hosted models.
        replies = {
            f"replies/{name}": reply.size
            for name, reply in self._store.bucket.list("replies").items()
            if reply.written < self._cutoff
        }
        use_records = [
            f"used/{name}" for name, time in self._last_use_times.items() if name not in needed and time < self._cutoff
        ]
        damage_records = [f"damaged/{digest}" for digest in self._store.names("damaged") if digest not in needed]
        last_group = [*use_records, *damage_records, *replies]
        return Garbage(
            artifacts=sorted(self._artifacts.keys() - needed),
            jobs=len(specs),
            bytes=sum(sum(sizes.values()) for sizes in (specs, records, artifacts, blobs, replies)),
            key_groups=[list(specs), list(records), list(artifacts), list(blobs), last_group],
        )

    def _find_roots(self) -> set[str]:
        """Return the jobs, artifacts and blobs that stay for their own sake."""
        roots = set(self._store.names("kept"))
        file_cutoff = self._cutoff
        for job_id, spec in self._specs.items():
            with suppress(DamagedError, NotFoundError):
                job = Job(self._store, job_id)
                status = job.status()
                if status.artifact:
                    self._results[job_id] = status.artifact
                    if self._is_recent(job_id, spec.written, self._cutoff):
                        roots.add(status.artifact)
                    continue
                last_written = max(record.written for record in (spec, *self._records_by_job[job_id].values()))
                if status.state == "running" or self._is_recent(job_id, last_written, self._cutoff):
                    roots |= {job_id, *usage.named_in(job.request()["spec"])}
                    # Nothing names the files that it has stored so far, but all of them are younger than it is.
                    file_cutoff = min(file_cutoff, spec.written)
        for name, stored in (self._artifacts | self._blobs).items():
            if self._is_recent(name, stored.written, file_cutoff):
                roots.add(name)
        return roots

    def _with_lineage(self, roots: set[str]) -> set[str]:
        """Return some names together with the files and the inputs of the artifacts among them, at any depth."""
        needed: set[str] = set()
        unvisited = set(roots)
        while unvisited:
            name = unvisited.pop()
            needed.add(name)
            if name not in self._artifacts:
                continue
            try:
                artifact = manifests.load(self._store, name)
            except DamagedError as error:
                raise DamagedError(f"Nothing was pruned, because what an artifact needs is unknown. {error}") from None
            unvisited |= {*artifact.files.values(), *artifact.inputs} - needed
        return needed

    def _unneeded_records(self, needed: set[str]) -> dict[str, int]:
        """Return the size of each job record that may go, by its key."""
        sizes = {}
        for job_id, records in self._records_by_job.items():
            for name, record in records.items():
                # A slow worker can leave work behind after its job has succeeded.
                is_spent_work = job_id in self._results and name.startswith("work/")
                if job_id not in needed or is_spent_work:
                    sizes[f"jobs/{job_id}/{name}"] = record.size
        return sizes

    def _is_recent(self, name: str, written: datetime, cutoff: datetime) -> bool:
        return max(written, self._last_use_times.get(name, written)) >= cutoff


def _unneeded_sizes(folder: str, objects: Mapping[str, ObjectInfo], needed: set[str]) -> dict[str, int]:
    return {f"{folder}/{name}": stored.size for name, stored in objects.items() if name not in needed}


def _remove_leftovers(store: Store, deleted_artifacts: list[str], now: datetime) -> None:
    """Remove what killed processes have left, and this machine's folders for what has been deleted."""
    for folder in ("leases", "pruning"):
        for name, written in store.names(folder).items():
            if now - written > _ABANDONED and not leases.is_held(store, name):
                store.delete(f"{folder}/{name}")
    for run, times in usage.runs(store).items():
        if now - times.last_seen > _ABANDONED:
            usage.release(store, run)
    for artifact_id in deleted_artifacts:
        for with_weights in (True, False):
            name = models.view_name(artifact_id, with_weights=with_weights)
            shutil.rmtree(sanitized_model.folder_of(store, name), ignore_errors=True)
    for path in [*store.root.glob("scratch/*"), *store.root.glob("jobs/*")]:
        if re.fullmatch(r"[0-9a-f]{64}", path.stem) and not store.exists(f"specs/{path.stem}"):
            shutil.rmtree(path, ignore_errors=True)
    # obstore writes a file under such a name, and renames it once it is whole.
    for path in store.root.glob("blobs/*#*"):
        with suppress(FileNotFoundError):
            if now.timestamp() - path.stat().st_mtime > _ABANDONED.total_seconds():
                path.unlink()
