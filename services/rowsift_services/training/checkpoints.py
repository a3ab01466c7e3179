"""Saves a training job's state in the store as it runs, so that a killed job resumes. Only the latest is kept.

Training pauses only while each process writes its own part of the state to a local file. A thread then stores that
file while training goes on. A checkpoint counts once all of its parts are in the store, and each part appears there
whole or not at all. So a kill during a save leaves the checkpoint before it.

torch is imported only inside functions, so that a finished job is found without waiting for it.
"""

import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from rowsift_services.runtime.failures import Interrupted
from rowsift_services.runtime.jobs.handler import JobHandler, S

if TYPE_CHECKING:
    from torch import Tensor

    from rowsift_services.modeling.objectives import RowT
    from rowsift_services.training.loop import Trainer
    from rowsift_services.training.process_group import ProcessGroup

# A save is due after this share of the time that the whole run takes, or after this long if that is sooner.
_SHARE_OF_RUN = 1 / 20
_MAX_SECONDS_BETWEEN_SAVES = 600
# But it is put off until training has run for this many times as long as a save makes it pause.
_TRAINING_PER_PAUSE = 20
# Until a pause has been timed, it is guessed from the state's size.
_GUESSED_BYTES_PER_SECOND = 1e9


class _Action(IntEnum):
    """What to do after a step. The processes all do the highest that any of them wants."""

    CONTINUE = 0
    SAVE = 1
    # The last save is still on its way to the store.
    PUT_OFF_SAVING = 2
    SAVE_AND_STOP = 3


class _Checkpoint(NamedTuple):
    """One save. Its parts are stored as STEP.WRITER.PARTS/RANK."""

    step: int
    # It names the processes that wrote it, so that parts from two launches are never mixed.
    writer: str
    parts: int

    def part_name(self, rank: int) -> str:
        return f"{self.step}.{self.writer}.{self.parts}/{rank}"


class Checkpointer:
    """Saves and loads one job's checkpoint. All the processes that train together make the same calls."""

    def __init__(
        self, handler: JobHandler[S], group: "ProcessGroup", clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._handler = handler
        self._store = handler.store
        self._group = group
        self._clock = clock
        self._folder = handler.job.key("work", "checkpoints")
        self._uploader = ThreadPoolExecutor(1)
        self._upload: Future[None] | None = None
        # When the last save ended, or else the first step, and how many steps were done then.
        self._saved_at: float | None = None
        self._saved_steps = 0
        self._guessed_pause = 0.0
        self._shortest_pause: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Let a save that is under way finish. After an error, that is the one to resume from."""
        self._uploader.shutdown()

    def load(self) -> Mapping[str, "Tensor"] | None:
        """Return the latest whole state that an earlier attempt saved, with any number of processes."""
        from rowsift_services.training.tensor_files import JoinedFiles

        group = self._group
        # The processes share a folder, so one fetches for all.
        part_count = int(group.all_reduce_max(self._fetch_latest() if group.is_main else 0))
        if not part_count:
            return None
        paths = [self._local_path(rank) for rank in range(part_count)]
        state = JoinedFiles(paths)
        group.barrier()
        if group.is_main:
            for path in paths:
                path.unlink()
        # No process may write a new part before the old file of that name has gone.
        group.barrier()
        return state

    def train(self, trainer: "Trainer[RowT]", steps: int) -> None:
        """Run a trainer until it has taken `steps` in all, saving its state on the way."""
        while len(trainer.history) < steps:
            trainer.step()
            self.after_step(len(trainer.history), steps, trainer.state)

    def after_step(self, done: int, steps: int, get_state: Callable[[], Mapping[str, "Tensor"]]) -> None:
        """Save the state if that is due, and report progress. A process that is told to stop saves first.

        An error in storing an earlier save is raised here. After the last step, no save is left under way.
        """
        if self._saved_at is None:
            state_bytes = sum(tensor.numel() * tensor.element_size() for tensor in get_state().values())
            self._guessed_pause = state_bytes / _GUESSED_BYTES_PER_SECOND
            self._start_interval(done)
        if done == steps or (self._upload and self._upload.done()):
            self._wait_for_upload()

        action = self._group.all_reduce_max(self._wanted_action(done, steps))
        should_stop = action == _Action.SAVE_AND_STOP
        if action == _Action.SAVE or should_stop:
            self._wait_for_upload()
            self._save(done, get_state)
        if should_stop:
            self._wait_for_upload()
        if self._group.is_main:
            self._handler.report_progress(done / steps, force=should_stop)
        if should_stop:
            # torchrun ends the rest as soon as one has ended, so none may end before the checkpoint is stored.
            self._group.barrier()
            self._handler.draining = True
            self._handler.stop_if_draining()

    def _wanted_action(self, done: int, steps: int) -> _Action:
        if done == steps:
            return _Action.CONTINUE
        if self._handler.draining:
            return _Action.SAVE_AND_STOP
        if self._upload:
            return _Action.PUT_OFF_SAVING
        assert self._saved_at is not None
        seconds = self._clock() - self._saved_at
        is_due = done - self._saved_steps >= int(_SHARE_OF_RUN * steps) or seconds >= _MAX_SECONDS_BETWEEN_SAVES
        pause = self._guessed_pause if self._shortest_pause is None else self._shortest_pause
        is_worth_its_pause = seconds >= _TRAINING_PER_PAUSE * pause
        return _Action.SAVE if self._group.is_main and is_due and is_worth_its_pause else _Action.CONTINUE

    def _start_interval(self, done: int) -> None:
        self._saved_at = self._clock()
        self._saved_steps = done

    def _save(self, done: int, get_state: Callable[[], Mapping[str, "Tensor"]]) -> None:
        """Write this process's part of the state to a file, and start to store it."""
        from rowsift_services.training import sharding, tensor_files

        started = self._clock()
        group = self._group
        state = get_state()
        # If the state is not sharded, every process has the same, and the main one saves it.
        checkpoint = _Checkpoint(done, self._handler.scratch_name, group.size if sharding.is_any_sharded(state) else 1)
        if group.rank < checkpoint.parts:
            tensor_files.write(sharding.own_parts(state, is_main=group.is_main), self._local_path(group.rank))
            self._upload = self._uploader.submit(self._store_part, checkpoint)
        # The shortest is kept, so that one busy moment does not put later saves off.
        pause = self._clock() - started
        self._shortest_pause = pause if self._shortest_pause is None else min(pause, self._shortest_pause)
        self._start_interval(done)

    def _wait_for_upload(self) -> None:
        """Wait until this process's last part is stored, and raise any error in storing it."""
        if self._upload:
            self._upload.result()
            self._upload = None

    def _store_part(self, checkpoint: _Checkpoint) -> None:
        """Store this process's part. The process that stores the last one deletes the earlier checkpoints."""
        rank = self._group.rank
        self._store.write_file(f"{self._folder}/{checkpoint.part_name(rank)}", self._local_path(rank))
        names_by_checkpoint = self._stored_parts()
        if len(names_by_checkpoint.get(checkpoint, ())) < checkpoint.parts:
            return
        for other, names in names_by_checkpoint.items():
            if other.step < checkpoint.step:
                for name in names:
                    self._store.delete(f"{self._folder}/{name}")

    def _stored_parts(self) -> dict[_Checkpoint, list[str]]:
        """Return the names of the parts that the store has of each checkpoint."""
        names_by_checkpoint: dict[_Checkpoint, list[str]] = {}
        for name in self._store.names(self._folder):
            if match := re.fullmatch(r"(\d+)\.(\w+)\.(\d+)/\d+", name):
                checkpoint = _Checkpoint(int(match[1]), match[2], int(match[3]))
                names_by_checkpoint.setdefault(checkpoint, []).append(name)
        return names_by_checkpoint

    def _fetch_latest(self) -> int:
        """Copy the parts of the latest whole checkpoint into local files, and return how many there are."""
        whole = [checkpoint for checkpoint, names in self._stored_parts().items() if len(names) == checkpoint.parts]
        if not whole:
            return 0
        latest = max(whole)
        for rank in range(latest.parts):
            if not self._store.read_file(f"{self._folder}/{latest.part_name(rank)}", self._local_path(rank)):
                raise Interrupted("A checkpoint has gone: another attempt has replaced it, or has finished.")
        return latest.parts

    def _local_path(self, rank: int) -> Path:
        return self._handler.scratch / f"checkpoint.{rank}"
