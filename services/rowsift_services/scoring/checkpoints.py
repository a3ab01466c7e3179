"""What a scoring job reads from its models: their weights, and what training left beside them."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import pyarrow.parquet as pq

from rowsift._shared.wire import MOMENTS_FILE, STEPS_FILE
from rowsift_services.fitting.job_memory import JobMemory
from rowsift_services.modeling.loading.names import with_text_names
from rowsift_services.modeling.memory.plans import MemorySettings
from rowsift_services.modeling.memory.workloads import Workload
from rowsift_services.modeling.settings import LoadSpec
from rowsift_services.runtime.jobs.handler import JobHandler, Model, Spec
from rowsift_services.runtime.store import models

if TYPE_CHECKING:
    from torch import Tensor

    from rowsift_services.modeling.classifier import SequenceClassifier
    from rowsift_services.modeling.encoding.encoder import Vocabulary
    from rowsift_services.modeling.model import LanguageModel

SpecT = TypeVar("SpecT", bound=Spec)


class StoredCheckpoint:
    """A model artifact that a job scores with. Nothing of it is loaded until it is asked for."""

    def __init__(self, handler: JobHandler[SpecT], model_id: str, memory: Callable[[], JobMemory[Workload]]) -> None:
        """`memory` describes the job, for which the model's memory settings are planned."""
        self._handler = handler
        self._memory = memory
        self._artifact = handler.input_artifact(model_id, "model")

    @cached_property
    def vocabulary(self) -> "Vocabulary":
        from rowsift_services.modeling.encoding.encoder import Vocabulary

        return Vocabulary.shared(*models.local_folders(self._artifact))

    def load_language_model(self, load_spec: LoadSpec) -> "LanguageModel":
        """Return the model, loading it unless the process still has it in memory."""
        from rowsift_services.modeling.model import LanguageModel

        return self._warm_model(LanguageModel.load, load_spec)

    def load_classifier(self, load_spec: LoadSpec) -> "SequenceClassifier":
        """Return the model as a classifier, loading it unless the process still has it in memory."""
        from rowsift_services.modeling.classifier import SequenceClassifier

        return self._warm_model(SequenceClassifier.load, load_spec)

    def _warm_model(self, load: Callable[[Path, Path | None, LoadSpec], Model], load_spec: LoadSpec) -> Model:
        def plan() -> MemorySettings:
            return self._memory().settings(self._handler, load_spec.precision)

        return self._handler.warm_model(self._artifact.id, load, load_spec, plan)

    def load_moments(self) -> "Mapping[str, Tensor]":
        """Return Adam's state on the device, or nothing if the model was trained elsewhere."""
        import safetensors.torch

        from rowsift_services.modeling.devices import default_device

        if MOMENTS_FILE not in self._artifact.files:
            return {}
        state = with_text_names(safetensors.torch.load_file(self._artifact.path(MOMENTS_FILE), str(default_device())))
        # To read a count of steps from a GPU would make the host wait for it.
        return {name: values.cpu() if name.startswith("step/") else values for name, values in state.items()}

    def scored_shapes(self, selector: str) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the parameters that a value of `--parameters` chooses, without loading any weight."""
        from rowsift_services.modeling.gradients.selection import select_parameters
        from rowsift_services.modeling.loading.weights import load_causal_lm

        network = load_causal_lm(*models.local_folders(self._artifact), LoadSpec("bfloat16", device="meta"))
        return {name: tuple(parameter.shape) for name, parameter in select_parameters(network, selector).items()}

    def learning_rates(self) -> list[float]:
        """Return the learning rate of every step that led to the model, or nothing if it was trained elsewhere."""
        if STEPS_FILE not in self._artifact.files:
            return []
        steps = pq.read_table(self._artifact.path(STEPS_FILE), columns=["learning_rate"])
        return steps["learning_rate"].to_pylist()


def mean_learning_rates(checkpoints: Sequence[StoredCheckpoint]) -> list[float | None]:
    """Return each checkpoint's mean learning rate since the latest other one that it continues, or None if unknown.

    A checkpoint continues another if its history of rates starts with all of the other's.
    """
    histories = [checkpoint.learning_rates() for checkpoint in checkpoints]
    means: list[float | None] = []
    for history in histories:
        earlier = [other for other in histories if len(other) < len(history) and history[: len(other)] == other]
        steps_before = max((len(other) for other in earlier), default=0)
        own_rates = history[steps_before:]
        means.append(sum(own_rates) / len(own_rates) if own_rates else None)
    return means
