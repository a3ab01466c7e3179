"""The one function that computes a shard. Run as a program, this is a worker: a local process, or a pod."""

import errno
import math
import os
import pkgutil
import shutil
import signal
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

from rowsift._shared.places import default_store
from rowsift.errors import CancelledError, PreconditionError, RowsiftError, _is_full_disk
from rowsift_services.runtime import device, failures, gpu_health, logs, parent_watchdog, settings, sources
from rowsift_services.runtime.failures import Interrupted
from rowsift_services.runtime.jobs.handler import JobHandler, Spec
from rowsift_services.runtime.jobs.job import Job
from rowsift_services.runtime.store.store import Store
from rowsift_services.runtime.workers.launches import INDEX_VARIABLE, Launch

MODULE = "rowsift_services.runtime.workers.worker"
# Set for a worker whose parent holds its standard input, and which must end with that parent.
WATCH_PARENT_VARIABLE = "ROWSIFT_WATCH_PARENT"


def run_shard(handler: JobHandler[Spec], stage: int, shard: int, on_progress: Callable[[float], None]) -> None:
    """Compute one shard, and store its record."""
    handler.on_progress = on_progress
    handler.report_progress(force=True)
    handler.stop_if_draining()
    if handler.uses_device:
        gpu_health.require_usable()
        device.switch_cache(handler.device_cache)
        device.limit_memory(handler.device_memory)
    compute = partial(handler.run_shard, stage, shard)
    try:
        # The whole shard is run again, since a batch that fails may have added some of its rows to a sum. Processes
        # that share a shard cannot do that alone, so their handler retries its own steps.
        record = compute() if handler.collective else handler.memory.run(compute)
    finally:
        if handler.device_memory:
            device.lift_gpu_limit()
    if isinstance(record, Path):
        handler.store.create_file(handler.shard_key(stage, shard), record)
    else:
        handler.store.create(handler.shard_key(stage, shard), record)


def _run_own_shards(launch: Launch) -> None:
    """Run the shards that a launch gives this worker."""
    if launch.code_digest != sources.OWN_DIGEST:
        raise PreconditionError(
            "The workers have another version of Rowsift than the server that started them. Restart the server; in a "
            "cluster, give each image a tag of its own."
        )
    handler: JobHandler[Spec] = pkgutil.resolve_name(launch.handler_name)(launch.job, launch.attempt)

    def start_draining(*_: object) -> None:
        handler.draining = True

    # An evicted pod has some seconds in which to finish a shard or to save a checkpoint.
    signal.signal(signal.SIGTERM, start_draining)
    worker_index = int(os.environ[INDEX_VARIABLE])
    own_shards = launch.shards_by_worker[worker_index]
    needs_torchrun = launch.processes_per_worker > 1
    if needs_torchrun:
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            _exec_torchrun(launch, handler)
        handler.scratch_name = os.environ["TORCHELASTIC_RUN_ID"]
        if os.environ["RANK"] != "0":
            # Only the first process reports progress and stores the record.
            (shard,) = own_shards
            handler.run_shard(launch.stage, shard)
            return
    try:
        missing_shards = handler.missing_shards(launch.stage)
        for shard in own_shards:
            # Under torchrun the other processes have begun the shard, and would wait for this one for ever.
            if shard in missing_shards or needs_torchrun:
                run_shard(handler, launch.stage, shard, partial(launch.write_report, worker_index, shard))
    finally:
        shutil.rmtree(handler.scratch, ignore_errors=True)


def _exec_torchrun(launch: Launch, handler: JobHandler[Spec]) -> NoReturn:
    """Replace this process with torchrun, which starts this program again for each GPU.

    The processes meet through a file and talk over loopback, so that no port is open to other machines.
    """
    flags = [
        f"--nproc-per-node={launch.processes_per_worker}",
        f"--rdzv-id={handler.scratch_name}",
        "--local-addr=127.0.0.1",
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={handler.scratch}.torchrun",
    ]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        **os.environ,
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(math.ceil(settings.DRAIN_SECONDS())),
        "PYTHONSAFEPATH": "1",
    }
    command = [sys.executable, "-m", "torch.distributed.run", *flags, "-m", MODULE, *launch.arguments]
    os.execve(sys.executable, command, environment)


def _main(handler_name: str, job_id: str, launch_id: str) -> int:
    """Run a worker, and return its exit status. Any status but 0 has the worker started again."""
    if os.environ.get(WATCH_PARENT_VARIABLE):
        parent_watchdog.end_with_parent()
    logs.set_up()
    logs.job_id.set(job_id)
    job = Job(Store(default_store()), job_id)
    launch = Launch.find(job, launch_id, handler_name)
    if launch is None:
        return 0
    try:
        _run_own_shards(launch)
    except (Interrupted, CancelledError) as error:
        logs.log.info(f"The worker stops. {error}")
        return 0 if job.stop_reason(launch.attempt) else 1
    except Exception as cause:
        trace = "" if isinstance(cause, RowsiftError) else logs.redacted(traceback.format_exc())
        try:
            launch.record_failure(failures.explain(cause, job.store.root), trace)
        except Exception as error:
            if _is_full_disk(error):
                return errno.ENOSPC
            raise
        return 1
    return 0


if __name__ == "__main__":
    try:
        status = _main(*sys.argv[1:])
    except Exception:
        logs.log.exception("The worker cannot start, or cannot report.")
        status = 1
    # Tearing torch down takes seconds, and a process group that has lost a member never ends.
    os._exit(status)
