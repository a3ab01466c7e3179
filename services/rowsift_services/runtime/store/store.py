"""Records under keys, and blobs under their digests. Nothing is handed out before it is checked."""

import fcntl
import hashlib
import json
import mmap
import os
import re
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from rowsift._shared.places import is_url, store_folder
from rowsift._shared.wire import file_digest
from rowsift.errors import DamagedError, InputError, NotFoundError, PreconditionError, _writing
from rowsift.options import StrPath
from rowsift_services.runtime.server import metrics
from rowsift_services.runtime.store.buckets import Bucket

Answer = TypeVar("Answer")

_SEAL_BYTES = 66
_READ_BYTES = 1 << 20
_MIN_MAPPED_BYTES = 4 << 20
# How long this machine keeps its copy of a blob on S3 that nothing reads.
_CACHE_SECONDS = 7 * 86400


def canonical_json(value: object) -> bytes:
    """Return the one spelling of a JSON value that ids are hashed from."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def map_concurrently(request: Callable[[str], Answer], keys: Iterable[str]) -> list[Answer]:
    """Return `request(key)` for each key, several at a time, since a request to S3 is mostly waiting."""
    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(request, keys))


def _seal(key: str, digest: str) -> bytes:
    """Return the checksum line that ends a record. A blob needs none, since its name is its digest."""
    return f"\n{digest_of(f'{key} {digest}'.encode())}\n".encode()


def _append_seal(key: str, path: Path) -> None:
    """Make a file into a record, by adding its checksum line."""
    seal = _seal(key, file_digest(path))
    with path.open("ab") as file:
        file.write(seal)


def _checked_size(key: str, file: BinaryIO) -> int | None:
    """Return the size of a record's file without its checksum line, or None if the checksum is wrong."""
    size = max(0, file.seek(0, os.SEEK_END) - _SEAL_BYTES)
    file.seek(0)
    hasher = hashlib.sha256()
    for start in range(0, size, _READ_BYTES):
        hasher.update(file.read(min(_READ_BYTES, size - start)))
    return size if file.read() == _seal(key, hasher.hexdigest()) else None


class Store:
    """A folder or an S3 prefix. `root` is that folder, or else this machine's place for copies and scratch files."""

    def __init__(self, location: StrPath) -> None:
        self.root = store_folder(location)
        with _writing(f"the store at {self.root}"):
            self.root.mkdir(parents=True, exist_ok=True)
        self.location = str(location if is_url(location) else self.root)
        self.bucket = Bucket(self.location if is_url(location) else self.root)
        # How often it is worth writing or looking for progress.
        self.poll_seconds = 1.0 if self.bucket.remote else 0.25
        # The digest, the time and the size of each local file that has been checked.
        self._verified: set[tuple[str, int, int]] = set()

    def check(self) -> None:
        """Refuse a server that ignores the condition of a conditional write. Two runners would share a job there."""
        key = f"checks/{uuid.uuid4().hex}"
        self.create(key, b"first")
        self.create(key, b"second")
        kept = self.read(key)
        self.delete(key)
        if kept != b"first":
            raise PreconditionError(
                f"The store at {self.location} ignores If-None-Match on writes. Use Amazon S3, or a server that "
                "honours it, such as MinIO from 2025 on."
            )

    def read(self, key: str) -> bytes | None:
        """Return a record, or None if there is none. A damaged one is dropped, and raises."""
        sealed = self.bucket.get(key)
        if sealed is None:
            return None
        data = sealed[:-_SEAL_BYTES]
        if sealed[-_SEAL_BYTES:] != _seal(key, digest_of(data)):
            raise self._drop_damaged(key)
        return data

    def read_json(self, key: str) -> Any:
        data = self.read(key)
        return None if data is None else json.loads(data)

    def write(self, key: str, data: bytes) -> None:
        self.bucket.put(key, data + _seal(key, digest_of(data)))

    def create(self, key: str, data: bytes) -> bool:
        """Write the key unless it exists. Of several racing writers, at most one gets True."""
        return self.bucket.create(key, data + _seal(key, digest_of(data)))

    def read_file(self, key: str, path: Path) -> bool:
        """Copy a record that should not be held in memory into a file, and return whether there is one."""
        if not self.bucket.download(key, path):
            return False
        with path.open("r+b") as file:
            size = _checked_size(key, file)
            if size is None:
                raise self._drop_damaged(key)
            file.truncate(size)
        return True

    def read_mapped(self, key: str) -> memoryview | None:
        """Return a record as a memory-mapped file, or None if there is none. A damaged one is dropped, and raises.

        A folder's record is mapped where it lies. One on S3 is downloaded, and that copy goes with the last reference
        to the view. A small one is simply read. The view outlives the record's deletion, and writing to it changes
        nothing in the store.
        """
        with self.bucket.open(key, self.root) as file:
            if file is None:
                return None
            size = _checked_size(key, file)
            if size is None:
                raise self._drop_damaged(key)
            # Each map holds a file descriptor, and a job may have thousands of small records open at once.
            if size < _MIN_MAPPED_BYTES:
                file.seek(0)
                return memoryview(bytearray(file.read(size)))
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        return memoryview(mapped)[:size]

    def write_file(self, key: str, path: Path) -> None:
        """Move a file into the store, as a record."""
        _append_seal(key, path)
        self.bucket.put(key, path)
        path.unlink()

    def create_file(self, key: str, path: Path) -> bool:
        """Move a file into the store unless the key exists, and return whether it did not. The file goes either way."""
        _append_seal(key, path)
        is_created = self.bucket.create(key, path)
        path.unlink()
        return is_created

    def exists(self, key: str) -> bool:
        return self.bucket.exists(key)

    def delete(self, key: str) -> None:
        self.bucket.delete(key)

    def names(self, folder: str) -> dict[str, datetime]:
        """Return the names below a folder, each with the time when it was written."""
        return {name: entry.written for name, entry in self.bucket.list(folder).items()}

    def resolve_prefix(self, folder: str, prefix: str, noun: str) -> str:
        """Return the one name in a folder that starts with the prefix."""
        if re.fullmatch(r"[a-z0-9-]{1,100}", prefix):
            if self.exists(f"{folder}/{prefix}"):
                return prefix
            matches = [name for name in self.names(folder) if name.startswith(prefix)]
            if len(matches) == 1:
                return matches[0]
            if matches:
                raise InputError(f"{len(matches)} {noun}s start with {prefix!r}. Give more of the id.")
        raise NotFoundError(f"The store has no {noun} {prefix!r}. `rowsift {noun}s` lists those that it has.")

    def missing_blobs(self, digests: Collection[str]) -> list[str]:
        """Return those of some digests whose blobs are absent, or known to be damaged."""
        damaged = self.names("damaged")
        presence = map_concurrently(self.exists, map(blob_key, digests))
        return [digest for digest, exists in zip(digests, presence, strict=True) if not exists or digest in damaged]

    def put_blob(self, digest: str, chunks: Iterable[bytes]) -> None:
        """Store an upload. Nothing is kept unless its bytes have the digest."""

        def checked_chunks() -> Iterator[bytes]:
            hasher = hashlib.sha256()
            for chunk in chunks:
                hasher.update(chunk)
                yield chunk
            if hasher.hexdigest() != digest:
                raise InputError("A file changed while it was being uploaded. Wait until it is written, and run again.")

        self.bucket.put_stream(blob_key(digest), checked_chunks())
        self.delete(f"damaged/{digest}")

    def put_file(self, digest: str, path: Path) -> None:
        """Store a file whose digest is known."""
        self.bucket.put(blob_key(digest), path)
        self.delete(f"damaged/{digest}")

    def blob_path(self, digest: str, *, recheck: bool = False) -> Path:
        """Return a local file with the blob's bytes. It is checked once in each process, or again with `recheck`."""
        path = self.root / blob_key(digest)
        if not self._is_intact(digest, path, recheck):
            self.verify_blob(digest, keep_copy=True)
        if self.bucket.remote:
            # The time of access tells which copies are still in use.
            with suppress(OSError):
                os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
        return path

    def verify_blob(self, digest: str, *, keep_copy: bool = False) -> None:
        """Check the store's own bytes, and not this machine's copy of them."""
        path = self.root / blob_key(digest)
        is_intact = None
        if self.bucket.remote:
            is_intact = self._download_and_check(digest, path, keep_copy)
        elif path.exists():
            is_intact = self._is_intact(digest, path, recheck=True)
        if is_intact is None:
            raise NotFoundError(f"The store has no file with digest {digest}. Run the command that made it again.")
        if not is_intact:
            metrics.DAMAGED.inc()
            # This record makes the next upload, or the next run of the job that made the file, replace it.
            self.write(f"damaged/{digest}", b"")
            raise DamagedError(
                f"The stored file {self.location}/{blob_key(digest)} is damaged. Run the command that made it again, "
                "which replaces it."
            )
        self.delete(f"damaged/{digest}")

    def _is_intact(self, digest: str, path: Path, recheck: bool) -> bool:
        """Return whether a local file exists and has a digest."""
        with suppress(FileNotFoundError):
            stat = path.stat()
            state = (digest, stat.st_mtime_ns, stat.st_size)
            if state in self._verified and not recheck:
                return True
            if file_digest(path) == digest:
                self._verified.add(state)
                return True
            self._verified.discard(state)
        return False

    def _download_and_check(self, digest: str, path: Path, keep_copy: bool) -> bool | None:
        """Return whether a blob on S3 is intact, or None if there is none. A kept copy goes to `path`."""
        path.parent.mkdir(exist_ok=True)
        _delete_unused_copies(path.parent)
        download = path.with_suffix(f".{uuid.uuid4().hex}")
        # Workers that share a cache all want the same model at once, and one download serves them.
        with path.with_suffix(".lock").open("wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if keep_copy and self._is_intact(digest, path, recheck=False):
                return True
            try:
                if not self.bucket.download(blob_key(digest), download):
                    return None
                is_intact = self._is_intact(digest, download, recheck=True)
                if is_intact and keep_copy:
                    download.replace(path)
                return is_intact
            finally:
                download.unlink(missing_ok=True)

    def _drop_damaged(self, key: str) -> DamagedError:
        """Delete a damaged record, which its job can make again, and return the error to raise."""
        metrics.DAMAGED.inc()
        self.delete(key)
        return DamagedError(
            f"The stored record {self.location}/{key} was damaged, and has been dropped. Run the same command to "
            "make it again."
        )


def _delete_unused_copies(folder: Path) -> None:
    for copy in folder.iterdir():
        with suppress(OSError):
            if time.time() - copy.stat().st_atime > _CACHE_SECONDS:
                copy.unlink()


def checked_digest(digest: str) -> str:
    """Return a digest that a request gave, if it is one. It becomes part of a path."""
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise InputError(f"{digest[:80]!r} is not a digest. Give a SHA-256 in lower-case hex.")
    return digest


def blob_key(digest: str) -> str:
    return f"blobs/{checked_digest(digest)}"
