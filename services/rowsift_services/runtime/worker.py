"""The one function that computes a shard, in a thread or as a process of its own."""

import os
import pkgutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from rowsift.errors import NoRoomError, RowsiftError, _from_reason
from rowsift_services.runtime import device, failures, lifeline
from rowsift_services.runtime.jobs import Job
from rowsift_services.runtime.store import Store
from rowsift_services.runtime.tasks import Task

_REPORTED = 3  # The exit status of a worker that has sent its error.
# Every training step frees its tensors and makes them again. glibc would return them to the system each time.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 33)}
_children: set[subprocess.Popen[bytes]] = set()


def run_shard(task: Task[Any], stage: int, shard: int) -> None:
    task.begin(stage, shard)
    task.store.create(task.shard_key(stage, shard), task.run(stage, shard))


def dispatch(task: Task[Any], stage: int, shard: int) -> None:
    """Runs a shard where its task belongs. The device is held for this one shard, so that jobs take turns."""
    with device.turn(task.report) if task.uses_device else nullcontext():
        if task.own_process:
            device.empty()
            _run_in_process(task, stage, shard)
        else:
            run_shard(task, stage, shard)


def end_children() -> None:
    for child in list(_children):
        child.kill()
        child.wait()


def _run_in_process(task: Task[Any], stage: int, shard: int) -> None:
    task.begin(stage, shard)
    kind = f"{type(task).__module__}:{type(task).__name__}"
    arguments = map(str, (kind, task.store.root, task.job.id, task.attempt, stage, shard))
    # The error comes back through a pipe, because a full disk cannot be reported through the store.
    command = [sys.executable, "-P", "-m", __name__, *arguments]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=_KEEP_MEMORY | os.environ
    ) as child:
        _children.add(child)
        assert child.stdout
        reason, _, message = child.stdout.read().decode(errors="replace").rpartition("\0")[2].partition(" ")
        child.wait()
        _children.discard(child)
    if child.returncode == _REPORTED:
        raise _from_reason(reason, message)
    if child.returncode == -9:
        raise NoRoomError(
            f"The {task.kind} process was killed, most often for lack of memory. Run the same command to resume it, "
            "with a lower --batch-tokens if it happens again."
        )
    if not task.store.exists(task.shard_key(stage, shard)):
        raise RowsiftError(f"The {task.kind} process ended with status {child.returncode}. See the server's log.")


def _main(kind: str, root: str, job_id: str, attempt: str, stage: str, shard: str) -> int:
    lifeline.end_with_parent()
    store = Store(Path(root))
    try:
        run_shard(pkgutil.resolve_name(kind)(Job(store, job_id), int(attempt)), int(stage), int(shard))
    except Exception as cause:
        error = failures.explain(cause, store)
        sys.stdout.buffer.write(f"\0{error.reason} {error}".encode())
        return _REPORTED
    return 0


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
