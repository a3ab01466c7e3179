"""When checkpoints are saved, and which one a job resumes from. The store is real, and the clock is the test's."""

import threading

import pytest
import safetensors.torch
import torch

from rowsift_services.runtime.failures import Interrupted
from rowsift_services.runtime.jobs.job import Job
from rowsift_services.runtime.store.store import Store
from rowsift_services.training import tensor_files
from rowsift_services.training.checkpoints import Checkpointer
from rowsift_services.training.process_group import ProcessGroup
from tests.services.training.runs import Handler


class Run:
    """A run whose state is the number of its steps. Each step, and each pause for a save, takes a set time."""

    def __init__(self, job, steps=100, step_seconds=1.0, pause_seconds=0.0):
        self.handler = Handler(job, 1)
        self.checkpointer = Checkpointer(self.handler, ProcessGroup(), lambda: self.now)
        self.now, self.done, self.saves = 0.0, 0, []
        self.steps, self.step_seconds, self.pause_seconds = steps, step_seconds, pause_seconds
        self.weight = torch.zeros(3)

    def state(self):
        # The first call only sizes the state.
        if self.done > 1 or self.handler.draining:
            self.now += self.pause_seconds
            self.saves.append(self.done)
        return {"weight": self.weight}

    def advance(self, steps, wait=True):
        for _ in range(steps):
            self.now += self.step_seconds
            self.done += 1
            self.weight += 1
            self.checkpointer.after_step(self.done, self.steps, self.state)
            if wait:
                self.checkpointer._uploader.submit(int).result()
        return self


@pytest.fixture
def job(tmp_path):
    declared = Job.declare(Store(tmp_path), "test", {}, {}, "")
    declared.begin_attempt(1, "none", {})
    return declared


def resumed_at(job):
    state = Run(job).checkpointer.load()
    return state and state["weight"].tolist()[0]


def store_tensors(job, name, tensors):
    path = job.store.root / "file"
    safetensors.torch.save_file(tensors, path)
    job.store.write_file(job.key("work", name), path)


@pytest.mark.parametrize(
    ("settings", "saves"),
    [
        ({"steps": 400}, [21, 41, 61, 81]),
        ({"steps": 10**6, "step_seconds": 20}, [31, 61, 91]),
        ({"steps": 200, "pause_seconds": 2}, [11, 51, 91]),
    ],
    ids=["a twentieth of the run", "ten minutes", "twenty times a pause"],
)
def test_saves_follow_the_time_that_has_passed_and_what_they_cost(job, settings, saves):
    assert Run(job, **settings).advance(100).saves == saves
    assert len(job.store.names(job.key("work", "checkpoints"))) == 1
    assert resumed_at(job) == saves[-1]


def test_training_goes_on_while_a_save_is_stored_and_the_earlier_one_stands_until_then(job, monkeypatch):
    run = Run(job).advance(6)
    write_file, may_write = job.store.write_file, threading.Event()
    monkeypatch.setattr(job.store, "write_file", lambda *arguments: may_write.wait(60) and write_file(*arguments))
    run.advance(30, wait=False)
    assert (run.saves, resumed_at(job)) == ([6, 11], 6)
    may_write.set()
    run.checkpointer._uploader.submit(int).result()
    assert resumed_at(job) == 11


def test_a_failed_save_stops_the_run_with_its_error(job, monkeypatch):
    def refuse(*_):
        raise OSError("the disk has gone")

    monkeypatch.setattr(job.store, "write_file", refuse)
    run = Run(job).advance(6)
    with pytest.raises(OSError, match="the disk has gone"):
        run.advance(1)


def test_a_drain_saves_at_once(job):
    run = Run(job).advance(7, wait=False)
    run.handler.draining = True
    with pytest.raises(Interrupted):
        run.advance(1, wait=False)
    assert resumed_at(job) == 8


def test_only_a_checkpoint_with_all_its_parts_from_one_launch_is_resumed(job):
    assert resumed_at(job) is None
    store_tensors(job, "checkpoints/9.a.2/0", {"weight": torch.tensor([9.0, 1.0]), "step": torch.tensor(9.0)})
    store_tensors(job, "checkpoints/9.a.2/1", {"weight": torch.tensor([2.0])})
    for name in ("10.a.2/0", "10.b.2/1", "11.a.2/1"):
        store_tensors(job, f"checkpoints/{name}", {"weight": torch.tensor([10.0])})
    state = Run(job).checkpointer.load()
    assert {name: tensor.tolist() for name, tensor in state.items()} == {"weight": [9, 1, 2], "step": 9}


def test_the_first_releases_checkpoint_is_passed_over(job):
    store_tensors(job, "checkpoint", {"weight": torch.tensor([3.0])})
    assert resumed_at(job) is None
    Run(job).advance(6)
    assert resumed_at(job) == 6


def test_a_file_has_the_bytes_that_the_library_would_write(tmp_path):
    torch.manual_seed(0)
    tensors = {
        f"{name}/{dtype}": (9 * torch.rand(3, 5)).to(dtype) for dtype in tensor_files._TYPE_NAMES for name in "éb"
    }
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.zeros(0, 3), "turned": torch.rand(2, 3).T}
    tensor_files.write(tensors, tmp_path / "file")
    expected = safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()})
    assert (tmp_path / "file").read_bytes() == expected
