"""Runs work again with smaller memory settings when the device runs out, for scoring, evaluation and training alike."""

import weakref
from collections.abc import Callable, Hashable
from typing import Protocol, Self, TypeVar

from rowsift_services.runtime import device, failures

Result = TypeVar("Result")


class BatchedModel(Protocol):
    """A loaded model, whose batches can be made smaller."""

    batch_tokens: int


class ReducibleSettings(Protocol):
    """A model's memory settings, as `modeling.memory.plans.MemorySettings` has them."""

    def apply_to(self, model: BatchedModel) -> None:
        """Make a model run with these settings."""

    def reduced(self) -> tuple[Self, str] | None:
        """Return the next settings to try, and what changed, or None if nothing is left."""


class MemoryRetries:
    """The memory settings of one attempt at a job. Once they have been reduced, they stay so."""

    def __init__(self, add_notice: Callable[[str], None]) -> None:
        self._add_notice = add_notice
        # A job may hold its model in more than one way, such as two precisions, and each has settings of its own.
        self._settings: dict[Hashable, ReducibleSettings] = {}
        self._key_in_use: Hashable = None
        # It is weak, so that another job can unload the model.
        self._model_in_use: Callable[[], BatchedModel | None] = lambda: None

    def plan_once(self, plan: Callable[[], ReducibleSettings], key: Hashable = None) -> None:
        """Work out the settings, unless that is done. Call it before the model loads, as it may refuse the job."""
        if key not in self._settings:
            self._settings[key] = plan()

    def apply_to(self, model: BatchedModel, key: Hashable = None) -> None:
        """Give a model the planned settings, and make it the one whose settings `run` reduces."""
        self._settings[key].apply_to(model)
        self._key_in_use = key
        self._model_in_use = weakref.ref(model)

    def run(self, work: Callable[[], Result]) -> Result:
        """Return the result of some work, starting it afresh with smaller settings each time that memory runs out."""
        while True:
            try:
                return work()
            except (MemoryError, RuntimeError) as error:
                change = self._reduce() if failures.is_out_of_memory(error) else None
                if change is None:
                    raise
            # Only now has the traceback let go of the batch.
            device.free_memory()
            self._add_notice(f"The device ran out of memory, so the job went on {change}.")

    def _reduce(self) -> str | None:
        """Give the model its next smaller settings, and return what changed. No setting helps a model to load."""
        model = self._model_in_use()
        if model is None or not (reduction := self._settings[self._key_in_use].reduced()):
            return None
        self._settings[self._key_in_use], change = reduction
        self.apply_to(model, self._key_in_use)
        return change
