"""Work on several threads of one run: shares of the workers, the order of notices, errors and progress."""

import io
import signal
import sys
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from rowsift._run.run import Run
from rowsift._shared import terminal
from rowsift.errors import InputError, NoRoomError, PreconditionError
from rowsift.v1 import common_pb2, jobs_pb2
from rowsift.v1.memory_pb2 import MemoryPlan
from rowsift.workflows._experiment import Arm, ArmSetup, Experiment

# A wait that should end at once fails the test after this long, and does not hang it.
PATIENCE = 30


def unconnected_run(workers):
    connection = SimpleNamespace(reword=str)
    return Run(connection, common_pb2.Execution(workers=workers), progress=False)


@pytest.mark.parametrize(
    ("workers", "calls", "at_once", "share"), [(1, 3, 1, 1), (2, 4, 2, 1), (3, 2, 2, 1), (8, 2, 2, 4), (4, 1, 1, 4)]
)
def test_calls_divide_the_workers_and_never_use_more(workers, calls, at_once, share):
    all_have_started = threading.Barrier(at_once, timeout=PATIENCE)
    threads = set()

    def work(view, number):
        threads.add(threading.current_thread())
        all_have_started.wait()
        return number, view.workers

    assert unconnected_run(workers).side_by_side(work, range(calls)) == [(number, share) for number in range(calls)]
    assert len(threads) == at_once


def test_notices_keep_the_order_of_the_inputs_and_are_shown_once_as_they_come(caplog):
    second_has_spoken = threading.Event()

    def work(view, name):
        if name == "first":
            assert second_has_spoken.wait(PATIENCE)
        view.about(name).notice("Its own.")
        view.quiet().notice("Dropped.")
        view.notice("From both.")
        second_has_spoken.set()

    run = unconnected_run(2)
    run.notice("Earlier.")
    run.side_by_side(work, ["first", "second"])
    assert run.notices == ["Earlier.", "first: Its own.", "From both.", "second: Its own."]
    assert caplog.messages == ["Earlier.", "second: Its own.", "From both.", "first: Its own."]


def fail():
    raise InputError("This arm cannot be trained.")


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.fixture
def ctrl_c_interrupts():
    """A process that a shell starts in the background inherits a setting that ignores Ctrl-C."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("ctrl_c_interrupts")
@pytest.mark.parametrize(("stop", "error"), [(fail, InputError), (press_ctrl_c, KeyboardInterrupt)])
def test_an_error_or_ctrl_c_is_raised_without_waiting_and_nothing_more_starts(stop, error):
    both_have_started = threading.Barrier(2, timeout=PATIENCE)
    may_end = threading.Event()
    threads = {}
    ended = []

    def work(view, name):
        threads[name] = threading.current_thread()
        both_have_started.wait()
        if name == "stops":
            stop()
        may_end.wait(PATIENCE)
        ended.append(name)

    with pytest.raises(error):
        unconnected_run(2).side_by_side(work, ["slow", "stops", "later"])
    assert ended == []
    may_end.set()
    for thread in list(threads.values()):
        thread.join(PATIENCE)
    assert set(threads) == {"slow", "stops"}


def train_with_room_on(fewest_workers, workers, monkeypatch):
    """Return the workers that each of three arms is trained on, if fewer than some number run out of memory."""

    def train(setup, run, label, rows, seed_offset):
        if run.workers < fewest_workers:
            raise NoRoomError("The device's memory is full.")
        return rows, run.workers

    monkeypatch.setattr(ArmSetup, "train", train)
    setup = ArmSetup(model=None, settings={}, seed=0, precision=None, encoding=common_pb2.Encoding())
    arms = [Arm(name, "chosen", name) for name in "abc"]
    return dict(arm.model for arm in Experiment(setup, arms, []).execute(unconnected_run(workers)))


def test_arms_that_do_not_fit_on_a_share_train_in_turn_on_all_workers(monkeypatch):
    assert train_with_room_on(1, 2, monkeypatch) == {"a": 1, "b": 1, "c": 1}
    assert train_with_room_on(2, 2, monkeypatch) == {"a": 2, "b": 2, "c": 2}
    for workers in (1, 2):
        with pytest.raises(NoRoomError):
            train_with_room_on(3, workers, monkeypatch)


@pytest.mark.parametrize("on_a_share", [PreconditionError("It does not fit."), MemoryPlan(precision="bfloat16")])
def test_arms_train_in_turn_if_a_share_would_be_refused_or_get_another_precision(monkeypatch, on_a_share):
    monkeypatch.setattr(ArmSetup, "check_training", Mock(side_effect=[on_a_share] * 3))
    assert train_with_room_on(1, 2, monkeypatch) == {"a": 2, "b": 2, "c": 2}


def test_a_terminal_shows_a_bar_for_each_job_and_gets_its_cursor_back(monkeypatch):
    class Screen(io.StringIO):
        def isatty(self):
            return True

    screen = Screen()
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    with terminal.ProgressDisplay(shown=True) as display:
        abandoned_job = display.job("Arm A")
        abandoned_job.__enter__()(jobs_pb2.Progress(stage="Training", fraction=0.25))
        with display.job("Arm B") as show_progress:
            show_progress(jobs_pb2.Progress(stage="Training", fraction=0.5))
            display._bars.refresh()
    shown = screen.getvalue()
    assert "Arm A: training 25%" in shown
    assert "Arm B: training 50%" in shown
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")
    abandoned_job.__exit__(None, None, None)
    assert screen.getvalue() == shown
