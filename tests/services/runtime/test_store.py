"""The same guarantees from a folder and from a real S3 server."""

import errno
import os
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rowsift.errors import DamagedError, InputError, PreconditionError, UnavailableError
from rowsift_services.runtime.jobs import leases
from rowsift_services.runtime.store import manifests, usage
from rowsift_services.runtime.store.store import Store, blob_key, digest_of
from tests import s3, support


@pytest.fixture
def store(location):
    return Store(location)


def test_one_of_many_racing_writers_wins(store):
    store.check()
    with ThreadPoolExecutor(16) as threads:
        for number in range(10):
            won = list(threads.map(store.create, [f"jobs/{number}"] * 16, (b"%d" % writer for writer in range(16))))
            assert won.count(True) == 1
            assert store.read(f"jobs/{number}") == b"%d" % won.index(True)


@pytest.mark.parametrize("size", [0, 40 << 20])
def test_values_of_any_size_come_back_whole(store, tmp_path, size):
    data = os.urandom(size)
    assert store.create("a/record", data)
    assert not store.create("a/record", data[::-1])
    assert store.read("a/record") == data
    assert store.read_file("a/record", tmp_path / "copy")
    store.write_file("a/moved", tmp_path / "copy")
    assert store.read("a/moved") == data
    store.put_blob(digest_of(data), (data[start : start + (1 << 20)] for start in range(0, size, 1 << 20)))
    assert store.blob_path(digest_of(data)).read_bytes() == data
    assert not store.read_file("a/none", tmp_path / "none")


@pytest.mark.parametrize("size", [0, 1000, 40 << 20])
def test_a_file_becomes_a_record_once_and_is_mapped_without_a_copy_in_memory(store, tmp_path, size):
    data = os.urandom(size)
    (tmp_path / "first").write_bytes(data)
    (tmp_path / "second").write_bytes(data[::-1])
    tracemalloc.start()
    try:
        assert store.create_file("a/record", tmp_path / "first")
        assert not store.create_file("a/record", tmp_path / "second")
        view = store.read_mapped("a/record")
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
    assert not (tmp_path / "first").exists() and not (tmp_path / "second").exists()
    assert view.tobytes() == data
    view[:] = bytes(size)
    assert store.read("a/record") == data
    assert store.read_mapped("a/none") is None


def test_a_mapped_record_outlives_its_deletion_and_then_leaves_nothing(store):
    def files_held():
        return [area.path for area in psutil.Process().memory_maps() if area.path.startswith(str(store.root))]

    store.write("a/record", b"rows")
    small_view = store.read_mapped("a/record")
    assert small_view == b"rows" and not files_held()
    store.write("a/record", b"rows" * (2 << 20))
    view = store.read_mapped("a/record")
    store.delete("a/record")
    assert view[-4:] == b"rows" and files_held()
    del view
    assert not files_held()
    assert not [path for path in store.root.rglob("*") if path.is_file()]


def test_a_file_on_another_disk_becomes_a_record_too(tmp_path, monkeypatch):
    store = Store(tmp_path / "store")
    source = tmp_path / "source"
    link = type(source).hardlink_to

    def link_within_the_store(destination, target):
        if target == source:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        assert len(store.names("a")) == destination.exists()
        link(destination, target)

    monkeypatch.setattr(type(source), "hardlink_to", link_within_the_store)
    for data in (b"first", b"second"):
        source.write_bytes(data)
        assert store.create_file("a/record", source) == (data == b"first")
    assert store.read("a/record") == b"first"
    assert [path.name for path in (store.root / "a").iterdir()] == ["record"]


def test_an_upload_that_breaks_off_leaves_nothing(store):
    with pytest.raises(InputError, match="changed while"):
        store.put_blob(digest_of(b"whole"), [b"who"])
    assert store.missing_blobs([digest_of(b"whole")]) == [digest_of(b"whole")]


@pytest.mark.parametrize("damage", [lambda data: b"X" + data[1:], lambda data: data[:-1], lambda data: b""])
def test_damage_is_never_handed_out_and_can_be_mended(store, tmp_path, damage):
    digest = digest_of(b"rows")
    store.put_blob(digest, [b"rows"])
    fields = {"files": {"rows": digest}, "inputs": [], "spec": {}, "summary": {}, "notices": []}
    artifact = manifests.publish(store, "dataset", **fields)
    for key in ("jobs/a", "jobs/b", "jobs/c"):
        store.write(key, b"record")
    for key in (blob_key(digest), f"artifacts/{artifact}", "jobs/a", "jobs/b", "jobs/c"):
        store.bucket.put(key, damage(store.bucket.get(key)))

    for read in (
        lambda: store.blob_path(digest),
        lambda: manifests.load(store, artifact),
        lambda: store.read("jobs/a"),
        lambda: store.read_file("jobs/b", tmp_path / "b"),
        lambda: store.read_mapped("jobs/c"),
    ):
        with pytest.raises(DamagedError):
            read()
    assert (store.names("jobs"), store.missing_blobs([digest])) == ({}, [digest])
    assert manifests.publish(store, "dataset", **fields) == artifact
    assert not manifests.is_whole(store, artifact)
    store.put_blob(digest, [b"rows"])
    assert manifests.is_whole(store, artifact)
    assert manifests.load(store, artifact).path("rows").read_bytes() == b"rows"


def test_a_lease_lasts_as_long_as_its_holder(store, monkeypatch):
    monkeypatch.setenv("ROWSIFT_LEASE_SECONDS", "2")
    with leases.held(store) as lease:
        time.sleep(2.5)
        assert support.wait_until(lambda: leases.is_held(store, lease.name), 10)
    assert not leases.is_held(store, lease.name)


@pytest.mark.parametrize("location", ["s3"], indirect=True)
class TestOnS3:
    def test_a_damaged_copy_is_fetched_again(self, store):
        store.put_blob(digest_of(b"rows"), [b"rows"])
        store.blob_path(digest_of(b"rows")).write_bytes(b"cows")
        assert store.blob_path(digest_of(b"rows"), recheck=True).read_bytes() == b"rows"

    def test_a_restart_of_the_server_is_ridden_out(self, store, minio):
        store.write("jobs/a", b"before")
        minio.kill()
        restart = threading.Timer(1, minio.start)
        restart.start()
        assert store.create("jobs/b", b"during")
        assert (store.read("jobs/a"), sorted(store.names("jobs"))) == (b"before", ["a", "b"])
        restart.join()

    def test_pruning_stops_if_its_lease_has_lapsed(self, store, minio, monkeypatch):
        monkeypatch.setenv("ROWSIFT_LEASE_SECONDS", "1")
        store.write("jobs/a", b"")
        with usage.pruning(store) as (_, delete):
            minio.kill()
            time.sleep(1.1)
            minio.start()
            (lease,) = store.names("pruning")
            support.wait_until(lambda: leases.is_held(store, lease))
            with pytest.raises(UnavailableError, match="Prune again"):
                delete("jobs/a")
        assert store.exists("jobs/a")

    def test_a_wrong_bucket_or_key_is_named_at_once(self, location, monkeypatch):
        with pytest.raises(PreconditionError, match="NoSuchBucket"):
            Store("s3://no-such-bucket").check()
        with pytest.raises(InputError, match="s3://BUCKET"):
            Store("gs://rowsift")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"{s3.SECRET}-not")
        for request in (Store(location).check, lambda: Store(location).names("jobs")):
            with pytest.raises(PreconditionError, match="SignatureDoesNotMatch"):
                request()
