"""One job's need of memory: settled by the service before the job is named, and planned by the process that runs it."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Generic, NamedTuple, cast

import numpy as np

from rowsift._shared.places import cache_folder
from rowsift._shared.sizes import format_size
from rowsift.errors import NotFoundError
from rowsift.options import Precision
from rowsift_services.data import tables
from rowsift_services.data.tables import Dataset
from rowsift_services.fitting import devices, quantization
from rowsift_services.modeling.memory.plans import DROPOUT_NOTICE, DeviceMemory, MemorySettings, WorkloadT
from rowsift_services.modeling.memory.workloads import GradientScoring, Inference, Workload
from rowsift_services.modeling.settings import Encoding
from rowsift_services.runtime import sources
from rowsift_services.runtime.device import limit_memory
from rowsift_services.runtime.jobs.handler import JobHandler, Spec
from rowsift_services.runtime.jobs.job import ExecutionSettings
from rowsift_services.runtime.store import manifests, models
from rowsift_services.runtime.store.manifests import StoredArtifact

# So many of a dataset's longest rows, by characters, are tokenized to find the longest in tokens.
_LONGEST_ROWS = 64
# A device has room to spare if it has this much for each of a model's weights, and this much besides.
_AMPLE_BYTES_PER_WEIGHT = 64
_AMPLE_BYTES = 3 * 10**9


class Resolution(NamedTuple):
    """The settings with which a job fits. They are the requested ones, unless `notices` says otherwise."""

    precision: Precision
    # None for a job that takes no gradients of a frozen model.
    parameters: str | None
    notices: Sequence[str] = ()
    # None if the job was not planned, because its device is unknown or has ample room.
    peak_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class JobMemory(Generic[WorkloadT]):
    """A job that runs a stored model. A service and its handler build the same one from the job's spec."""

    # It starts a sentence, as "Training" does.
    job_name: str
    model: StoredArtifact
    workload: WorkloadT
    execution: ExecutionSettings
    # Whether it runs in a worker even when it has only one, as training does.
    own_process: bool = False
    # The ids of the datasets whose rows the model reads. With none, the workload's own `longest_row` stands.
    datasets: Sequence[str] = ()
    encoding: Encoding = field(default_factory=Encoding)
    # Whether the rows are test items, which may fill the model's whole window.
    reads_test_items: bool = False
    # How many rows make up one sequence, as worked examples and an item do; and how many tokens are added to it.
    rows_per_sequence: int = 1
    added_tokens: int = 0

    def resolve(self) -> Resolution:
        """Return the precision and the parameters to put in the spec, or raise if the job cannot fit with any."""
        device = self.device()
        if device is None or self._has_ample_room(device):
            return _resolution(self.workload)
        # The answer is kept, so that asking again for a finished job needs no torch.
        path = self._cache_path(device)
        with suppress(OSError, ValueError):
            return Resolution(*json.loads(path.read_text()))

        from rowsift_services.modeling.memory.planner import Planner

        planner = Planner(*self.folders(), device)
        requested = self.measured_workload()
        plan = planner.resolve(requested)
        planner.refuse_if_hopeless(plan, self.job_name, requested)
        resolution = _resolution(plan.workload)._replace(notices=plan.notices, peak_bytes=plan.peak_bytes)
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(resolution))
        return resolution

    def settings(self, handler: JobHandler[Spec], precision: str) -> MemorySettings:
        """Return the fastest settings with which the job fits on this process's device, or raise if none can.

        `precision` is what the job has made of "auto".
        """
        from rowsift_services.modeling.memory.planner import Planner, fastest_settings

        handler.job.add_notice(*quantization.notices(self.model, self.workload.quantization))
        limit_memory(self._cap)
        device = devices.for_running_job(self._cap, handler.workers * handler.concurrent_jobs)
        if not device.is_gpu and self._has_ample_room(device):
            # The rows are not measured, so if memory does run out, batches are halved whatever their length.
            return fastest_settings(replace(self._given_workload, longest_row=1), device)
        planner = Planner(*self.folders(), device)
        plan = planner.plan(replace(self.measured_workload(), precision=precision))
        planner.refuse_if_hopeless(plan, self.job_name)
        if not plan.fits:
            handler.job.add_notice(
                f"{self.job_name} may run out of memory: it needs about {format_size(plan.peak_bytes)}, and "
                f"{format_size(device.total_bytes - device.taken_bytes)} is free. To be safe, free some or allow more."
            )
        has_smaller_batches = plan.settings.batch_tokens < fastest_settings(plan.workload, device).batch_tokens
        if plan.settings.has_dropout and has_smaller_batches:
            handler.job.add_notice(DROPOUT_NOTICE)
        return plan.settings

    def block(self) -> int:
        """Return how many columns of scores fit in one pass over the pool."""
        from rowsift_services.modeling.memory.planner import Planner

        # Pods that score are most likely given what their server has.
        device = self.device() or devices.for_request(self._cap, in_workers=False)
        assert device
        workload = self.measured_workload()
        assert isinstance(workload, GradientScoring)
        # A block passes through the host's memory on its way to the store.
        return Planner(*self.folders(), device).largest_block(workload, most_bytes=devices.host_bytes() // 2)

    @property
    def _cap(self) -> int | None:
        return self.execution.get("device_memory")

    @property
    def _runs_in_workers(self) -> bool:
        return self.own_process or self.execution.get("workers", 1) > 1

    @property
    def _given_workload(self) -> WorkloadT:
        return replace(self.workload, batch_tokens=self.execution.get("batch_tokens"))

    def _has_ample_room(self, device: DeviceMemory) -> bool:
        """Return whether the model is so small beside the device that there is nothing to plan."""
        weight_count = _weight_count(self.model)
        may_have_long_rows = (self.encoding.max_length or self.workload.longest_row) > Workload.longest_row
        has_many_columns = isinstance(self.workload, GradientScoring) and self.workload.columns > 1
        if weight_count is None or device.is_capped or may_have_long_rows or has_many_columns:
            return False
        return _AMPLE_BYTES_PER_WEIGHT * weight_count + _AMPLE_BYTES <= device.usable_bytes

    def device(self) -> DeviceMemory | None:
        """Return the memory of the device that the job will run on, if this server can know it."""
        return devices.for_request(self._cap, in_workers=self._runs_in_workers)

    def folders(self) -> models.Folders:
        """Return the folders with the settings of the model and of its adapter."""
        return models.settings_folders(self.model)

    def _cache_path(self, device: DeviceMemory) -> Path:
        question = (sources.OWN_DIGEST, device, self.model.id, {**vars(self), "model": None})
        return cache_folder() / "memory" / f"{hashlib.sha256(repr(question).encode()).hexdigest()[:32]}.json"

    def measured_workload(self) -> WorkloadT:
        """Return the workload with the length of the datasets' longest row."""
        from rowsift_services.modeling.encoding.encoder import Encoder, Vocabulary

        is_classifier = isinstance(self.workload, Inference) and self.workload.is_classifier
        if not self.datasets or is_classifier:
            return self._given_workload
        encoder = Encoder(Vocabulary.shared(*self.folders()), self.encoding, keep_end=self.reads_test_items)
        longest = 1
        rows = 0
        for dataset_id in self.datasets:
            dataset = Dataset(manifests.load(self.model.store, dataset_id, "dataset").path(tables.ROWS))
            rows += len(dataset)
            positions = np.argsort(dataset.numbers("size"), kind="stable")[-_LONGEST_ROWS:]
            encoded = encoder.encode_entries(dataset.entries(sorted(positions.tolist())), whole=True)
            longest = max([longest, *(len(row.ids) for row in encoded if not isinstance(row, str))])
        length = min(encoder.max_length, self.rows_per_sequence * longest + self.added_tokens)
        return replace(self._given_workload, longest_row=length, rows=rows)


def _resolution(workload: Workload) -> Resolution:
    parameters = workload.parameters if isinstance(workload, GradientScoring) else None
    return Resolution(cast(Precision, workload.precision), parameters)


def _weight_count(model: StoredArtifact) -> int | None:
    """Return how many weights a model's base has, if its manifests say so."""
    if "parameters" in model.summary:
        return model.summary["parameters"]
    # A trained model is as large as the one that it was trained from.
    origin = model.summary.get("base", {}).get("artifact") or model.spec.get("model")
    try:
        return _weight_count(manifests.load(model.store, origin)) if origin else None
    except NotFoundError:
        return None
