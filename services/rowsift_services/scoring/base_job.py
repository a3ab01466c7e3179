"""What the scoring service's jobs share: the check on `--parameters`, and the base of `index` and `trace`."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Annotated, TypeVar

from pydantic import AfterValidator

from rowsift.options import Precision, Quantization
from rowsift_services.data.dataset_job import DatasetJobHandler
from rowsift_services.data.tables import Dataset, DatasetRow
from rowsift_services.fitting.job_memory import JobMemory
from rowsift_services.later_settings import OmitWhen
from rowsift_services.modeling import patterns
from rowsift_services.modeling.memory.workloads import Workload
from rowsift_services.modeling.settings import Encoding, LoadSpec
from rowsift_services.runtime.jobs.handler import Spec
from rowsift_services.runtime.store.ids import DatasetId, ModelId
from rowsift_services.scoring.checkpoints import StoredCheckpoint
from rowsift_services.scoring.memory import trace_memory
from rowsift_services.scoring.rows import UsableRows

if TYPE_CHECKING:
    from rowsift_services.modeling.encoding.encoder import Encoder
    from rowsift_services.modeling.gradients.capture import Gradients


def _check_compiles(pattern: str | None) -> str | None:
    try:
        re.compile(pattern or "")
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"it should be all, lora or a regular expression ({error})") from None
    return pattern


# The value of --parameters: a name such as "lora", or a regular expression over the parameters' names.
ParameterSelector = Annotated[str | None, AfterValidator(_check_compiles)]


class GradientSpec(Spec):
    """The settings that decide a pool's gradients, which an index and a trace that searches it have in common."""

    pool: DatasetId
    model: ModelId
    parameters: ParameterSelector = None
    precision: Precision = "auto"
    quantization: Annotated[Quantization | None, OmitWhen(None)] = None
    encoding: Encoding = Encoding()


GradientSpecT = TypeVar("GradientSpecT", bound=GradientSpec)


class GradientJobHandler(DatasetJobHandler[GradientSpecT]):
    """A job that takes the gradients of a pool's rows under one model."""

    uses_device = True

    def preflight(self) -> None:
        super().preflight()
        patterns.check_selector_speed(self.spec.parameters)

    @cached_property
    def _pool(self) -> Dataset:
        return self.dataset(self.spec.pool)

    @cached_property
    def _checkpoint(self) -> StoredCheckpoint:
        return StoredCheckpoint(self, self.spec.model, self._job_memory)

    def _job_memory(self) -> JobMemory[Workload]:
        """Describe the job to the memory planner."""
        return trace_memory(self.store, self.spec, self.execution)

    @cached_property
    def _encoder(self) -> "Encoder":
        from rowsift_services.modeling.encoding.encoder import Encoder

        return Encoder(self._checkpoint.vocabulary, self.spec.encoding)

    @cached_property
    def _read_rows(self) -> Callable[[Sequence[DatasetRow]], UsableRows]:
        """The function that tokenizes rows. It uses nothing else of the job, so another thread may call it."""
        return partial(UsableRows, encoder=self._encoder, cut=self.spec.encoding.max_length is not None)

    def _load_gradients(self) -> "Gradients":
        """Return what takes the model's gradients. It is not kept, since another job may need the model's memory."""
        from rowsift_services.modeling.gradients.capture import Gradients

        model = self._checkpoint.load_language_model(LoadSpec(self.spec.precision, quantization=self.spec.quantization))
        return Gradients.for_model(model, self.spec.parameters or "all")
