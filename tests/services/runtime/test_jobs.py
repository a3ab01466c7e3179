"""Jobs on a real store: each shard once, whoever asks and whatever goes wrong."""

import errno
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rowsift.errors import BusyError, InputError
from rowsift_services.runtime.jobs.handler import JobHandler, Spec, Stage
from rowsift_services.runtime.store import manifests
from rowsift_services.runtime.store.store import Store
from rowsift_services.runtime.workers.runner import Runner
from tests import support


class Word(Spec):
    word: str = "abcd"


@pytest.fixture
def spelling(tmp_path):
    """A job with a shard for each letter. `before` is called ahead of each."""

    class Spell(JobHandler):
        kind, spec_type = "spell", Word
        stages = (Stage("Spelling", [1] * 4),)
        ran, store_ = [], Store(tmp_path)
        before = staticmethod(lambda handler, shard: None)

        def run_shard(self, stage, shard):
            self.before(self, shard)
            self.ran.append(shard)
            return self.spec.word[shard].encode()

        def finish(self):
            return self.publish("result", {"word": b"".join(self.shard_records(0)).decode()})

    return Spell


def ended(job):
    return support.wait_until(lambda: (status := job.status()).state != "running" and status)


def test_racing_runners_do_the_work_once(spelling):
    with ThreadPoolExecutor(8) as threads:
        jobs = list(threads.map(lambda _: Runner(spelling.store_).submit(spelling, Word(), {}), range(8)))
    status = ended(jobs[0])
    assert (len({job.id for job in jobs}), status.attempts, spelling.ran) == (1, 1, [0, 1, 2, 3])
    assert manifests.load(spelling.store_, status.artifact).summary == {"word": "abcd"}


def test_the_spec_the_versions_and_the_salt_name_a_job_and_the_execution_does_not(spelling):
    runner = Runner(spelling.store_)
    first = runner.submit(spelling, Word(), {"v": "1"})
    assert runner.submit(spelling, Word(), {"v": "1"}, execution={"batch_tokens": 7}).id == first.id
    others = [(Word(word="abce"), {"v": "1"}, ""), (Word(), {"v": "2"}, ""), (Word(), {"v": "1"}, "again")]
    jobs = [first, *(runner.submit(spelling, *other) for other in others)]
    assert len({job.id for job in jobs if ended(job)}) == 4


@pytest.mark.parametrize(
    ("error", "reason", "message"),
    [
        (InputError("Mend it."), "INVALID_INPUT", "Mend it."),
        (OSError(errno.ENOSPC, "full"), "NO_ROOM", "No space is left"),
        (MemoryError(), "NO_ROOM", "rowsift fit"),
        (KeyError("x" * 9000), "INTERNAL", "Unexpected KeyError at test_jobs.py"),
    ],
)
def test_a_failure_is_explained_and_not_cached(spelling, error, reason, message):
    def fail_once(handler, shard):
        if (handler.attempt, shard) == (1, 2):
            raise error

    spelling.before = staticmethod(fail_once)
    failed = ended(Runner(spelling.store_).submit(spelling, Word(), {}))
    assert (failed.state, failed.error["reason"]) == ("failed", reason)
    assert message in failed.error["message"]
    assert len(failed.error["message"]) <= 2000
    assert ended(Runner(spelling.store_).submit(spelling, Word(), {})).state == "succeeded"
    assert spelling.ran == [0, 1, 2, 3]


def test_a_cancelled_job_keeps_its_shards(spelling):
    spelling.before = staticmethod(lambda handler, shard: shard == 1 and handler.job.cancel())
    assert ended(Runner(spelling.store_).submit(spelling, Word(), {})).state == "cancelled"
    assert spelling.ran == [0, 1]
    assert ended(Runner(spelling.store_).submit(spelling, Word(), {})).state == "succeeded"
    assert spelling.ran == [0, 1, 2, 3]


def test_a_full_runner_refuses_new_jobs_but_attaches_to_its_own(spelling, monkeypatch):
    monkeypatch.setenv("ROWSIFT_MAX_JOBS", "1")
    release, runner = threading.Event(), Runner(spelling.store_)
    spelling.before = staticmethod(lambda *_: release.wait())
    job = runner.submit(spelling, Word(), {})
    assert runner.submit(spelling, Word(), {}).id == job.id
    with pytest.raises(BusyError, match="ROWSIFT_MAX_JOBS=1"):
        runner.submit(spelling, Word(word="wxyz"), {})
    release.set()
    assert ended(job).state == "succeeded"


def test_an_attempt_that_was_only_slow_stops_when_another_has_taken_over(spelling):
    asleep, wake = threading.Event(), threading.Event()

    def doze(handler, shard):
        if (handler.attempt, shard) == (1, 1):
            asleep.set()
            wake.wait()
        elif (handler.attempt, shard) == (2, 3):
            wake.set()
            support.wait_until(lambda: not slow._running)

    spelling.before, slow = staticmethod(doze), Runner(spelling.store_)
    slow.submit(spelling, Word(), {})
    asleep.wait()
    (lease,) = (spelling.store_.root / "leases").iterdir()
    lease.unlink()
    status = ended(Runner(spelling.store_).submit(spelling, Word(), {}))
    assert (status.attempts, spelling.ran) == (2, [0, 1, 2, 1, 3])
    assert manifests.load(spelling.store_, status.artifact).summary == {"word": "abcd"}


def test_a_damaged_shard_fails_the_job_and_alone_is_computed_again(spelling):
    def damage(handler, shard):
        if (handler.attempt, shard) == (1, 3):
            path = handler.store.root / handler.shard_key(0, 1)
            path.write_bytes(b"x" + path.read_bytes()[1:])

    spelling.before = staticmethod(damage)
    assert ended(Runner(spelling.store_).submit(spelling, Word(), {})).error["reason"] == "DAMAGED"
    status = ended(Runner(spelling.store_).submit(spelling, Word(), {}))
    assert (manifests.load(spelling.store_, status.artifact).summary, spelling.ran) == (
        {"word": "abcd"},
        [0, 1, 2, 3, 1],
    )


def test_a_draining_runner_finishes_its_shard_and_takes_no_more(spelling):
    runner, begun = Runner(spelling.store_), threading.Event()
    spelling.before = staticmethod(
        lambda handler, _: (begun.set(), support.wait_until(lambda: handler.job.stop_reason(1)))
    )
    job = runner.submit(spelling, Word(), {})
    begun.wait()
    runner.drain(60)
    assert (job.status().state, list(spelling.store_.names(job.key("work")))) == ("interrupted", ["shards/0/0"])
    with pytest.raises(BusyError, match="shutting down"):
        runner.submit(spelling, Word(), {})
