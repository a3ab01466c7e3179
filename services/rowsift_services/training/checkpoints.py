"""A training job's one checkpoint, in the store."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rowsift_services.runtime.tasks import Task

if TYPE_CHECKING:
    from torch import Tensor

# A kill loses at most this share of the steps, or this much time.
_CHECKPOINTS, _SECONDS = 20, 1200


class Checkpoints:
    def __init__(self, task: Task[Any]) -> None:
        self._task, self._key, self._saved = task, task.job.key("work", "checkpoint"), time.monotonic()

    def load(self) -> dict[str, "Tensor"] | None:
        import safetensors.torch

        data = self._task.store.read(self._key)
        return safetensors.torch.load(data) if data else None

    def after_step(self, done: int, steps: int, state: Callable[[], dict[str, "Tensor"]]) -> None:
        """Saves the state if that is due, and reports progress."""
        import safetensors.torch

        if done % max(1, steps // _CHECKPOINTS) == 0 or time.monotonic() - self._saved > _SECONDS:
            path = self._task.scratch / "checkpoint"
            safetensors.torch.save_file(state(), path)
            self._task.store.write(self._key, path)
            path.unlink()
            self._saved = time.monotonic()
        self._task.report(done / steps)
