"""How one command waits for its jobs and gathers their notices, on one thread or on several."""

import copy
import queue
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from google.protobuf.message import Message

from rowsift._run.artifact import Artifact
from rowsift._shared import terminal
from rowsift._transport.connection import Connection, JobResponse
from rowsift.v1 import common_pb2, jobs_pb2, memory_pb2

Input = TypeVar("Input")
Output = TypeVar("Output")
# A method of a service's stub.
Rpc = Callable[..., JobResponse]


class RunBase:
    """The part of a `Run` that holds the connection, the salt and the notices.

    A run has no modes to switch. Methods such as `quiet` and `uncached` return a view instead: a run that differs in
    one respect, and shares everything else.
    """

    def __init__(
        self, connection: Connection, execution: common_pb2.Execution, *, progress: bool, fresh: bool = False
    ) -> None:
        self.connection = connection
        # It is part of every job's id, so a new salt finds no stored result. A view keeps the one that it began with.
        self.salt = uuid.uuid4().hex if fresh else ""
        self.notices: list[str] = []
        # When the run began, by `time.monotonic`.
        self.started = time.monotonic()
        self._execution = execution
        self._shows_progress = progress
        self._is_quiet = False
        self._notice_prefix = ""
        self._recorded: list[Artifact] | None = None
        self._planning: memory_pb2.Planning | None = None
        self._plans: list[memory_pb2.MemoryPlan] = []
        self._logged_notices: set[str] = set()
        self._logging_lock = threading.Lock()
        # The views that `side_by_side` makes share one display, and one signal to stop waiting.
        self._shared_display: terminal.ProgressDisplay | None = None
        self._abandoned: threading.Event | None = None

    @property
    def workers(self) -> int:
        """The number of devices that this run may use at once."""
        return self._execution.workers or 1

    @property
    def device_memory(self) -> int | None:
        """The most bytes that a job may use on each device, if the user has set a limit."""
        return self._execution.device_memory or None

    def notice_no_model(self, cause: str, quantization: str | None) -> None:
        """Say that the settings about a model's memory are ignored, if any is given. `cause` is a clause on why."""
        settings = {"--quantization": quantization, "--device-memory": self.device_memory}
        flags = [flag for flag, value in settings.items() if value]
        if flags:
            self.notice(f"{cause}, so {' and '.join(flags)} {'is' if len(flags) == 1 else 'are'} ignored.")

    def quiet(self) -> Self:
        """Return a view that drops its notices, for steps that would only repeat what the workflow reports."""
        view = copy.copy(self)
        view._is_quiet = True
        return view

    def about(self, name: str | None) -> Self:
        """Return a view whose notices start with a name, to say which of several inputs they are about."""
        view = copy.copy(self)
        view._notice_prefix = f"{name}: " if name else ""
        return view

    def uncached(self) -> Self:
        """Return a view whose jobs use no stored result."""
        view = copy.copy(self)
        view.salt = uuid.uuid4().hex
        return view

    def recording(self, artifacts: list[Artifact]) -> Self:
        """Return a view that appends what each of its jobs makes to a list."""
        view = copy.copy(self)
        view._recorded = artifacts
        return view

    def planning(self, planning: memory_pb2.Planning, plans: list[memory_pb2.MemoryPlan]) -> Self:
        """Return a view whose checks refuse no job for its size, and append each job's estimated plan to a list."""
        view = copy.copy(self)
        view._planning = planning
        view._plans = plans
        return view

    def sharing(self, job_count: int) -> Self:
        """Return a view for one of so many jobs that run side by side, with an equal share of the workers."""
        if job_count == 1:
            return self
        view = copy.copy(self)
        view._execution = copy.copy(self._execution)
        view._execution.workers = self.workers // job_count
        view._execution.concurrent_jobs = job_count
        return view

    def notice(self, text: str) -> None:
        """Tell the user something now, and keep it for the summary. A repeated notice is given once."""
        if self._is_quiet:
            return
        text = self._notice_prefix + text
        self._keep_notice(text)
        with self._logging_lock:
            is_new = text not in self._logged_notices
            self._logged_notices.add(text)
        if is_new:
            terminal.log.warning(terminal.printable(self.connection.reword(text)))

    def _keep_notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)

    def threads_for(self, call_count: int) -> int:
        """Return how many of so many calls `side_by_side` makes at once: one for each worker, at most."""
        return min(self.workers, call_count)

    def side_by_side(self, work: Callable[[Self, Input], Output], inputs: Sequence[Input]) -> list[Output]:
        """Call `work` on each input, as many at once as there are workers, and return the outputs in order.

        Each call gets a view with an equal share of the workers. Notices are kept in the order of the inputs,
        whichever call ends first.

        An error in one call, or Ctrl-C, is raised at once, and no further job starts. Jobs that are already running
        are left to the server, which stores their results for the next run.
        """
        thread_count = self.threads_for(len(inputs))
        if thread_count <= 1:
            return [work(self, value) for value in inputs]

        abandoned = threading.Event()
        with terminal.ProgressDisplay(shown=self._shows_progress) as display:
            views = [self.sharing(thread_count)._for_thread(display, abandoned) for _ in inputs]
            try:
                outputs = _map_in_threads(
                    lambda position: work(views[position], inputs[position]), len(inputs), thread_count, abandoned
                )
            finally:
                abandoned.set()
        for view in views:
            for text in view.notices:
                self._keep_notice(text)
        return outputs

    def _for_thread(self, display: terminal.ProgressDisplay, abandoned: threading.Event) -> Self:
        """Return a view with a list of notices of its own."""
        view = copy.copy(self)
        view.notices = []
        view._shared_display = display
        view._abandoned = abandoned
        return view

    def _await_job(self, label: str, rpc: Rpc, request: Message) -> Artifact[Any]:
        """Start a job, show its progress and notices, and return what it made."""
        if self._shared_display:
            progress = self._shared_display.job(label)
        else:
            progress = terminal.progress(label, shown=self._shows_progress)
        with progress as show_progress:

            def on_update(job: jobs_pb2.Job) -> None:
                for text in job.notices:
                    self.notice(text)
                show_progress(job.progress)

            job = self.connection.run(rpc, request, on_update, self._abandoned)
            artifact = Artifact(self.connection, job.artifact, job.seconds)
        artifact._peak_bytes = job.peak_bytes
        if self._recorded is not None:
            self._recorded.append(artifact)
        return artifact


def _map_in_threads(
    call: Callable[[int], Output], count: int, thread_count: int, abandoned: threading.Event
) -> list[Output]:
    """Return `call(0)` to `call(count - 1)`, or raise the first error without waiting for the other calls.

    The threads are daemons. Python would wait at exit for those of a `ThreadPoolExecutor`, and so for their jobs.
    """
    positions = iter(range(count))
    positions_lock = threading.Lock()
    outputs: dict[int, Output] = {}
    # Each thread puts its error here as it ends, or None.
    endings: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def take_calls() -> None:
        """Make the next call that no thread has taken, until none is left."""
        try:
            while not abandoned.is_set():
                with positions_lock:
                    position = next(positions, None)
                if position is None:
                    break
                outputs[position] = call(position)
        except BaseException as error:
            abandoned.set()
            endings.put(error)
        else:
            endings.put(None)

    for _ in range(thread_count):
        threading.Thread(target=take_calls, daemon=True).start()
    for _ in range(thread_count):
        error = endings.get()
        if error is not None:
            raise error
    return [outputs[position] for position in range(count)]
