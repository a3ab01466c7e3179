"""Bytes under keys, and blobs under their digests."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from obstore.exceptions import AlreadyExistsError
from obstore.store import LocalStore

from rowsift._places import expanded
from rowsift._wire import file_digest
from rowsift.errors import InputError, NotFoundError, RowsiftError, _writing


def canonical(value: Any) -> bytes:
    """The one spelling of a JSON value that ids are hashed from."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class Store:
    """A folder in which every write is atomic: a reader sees all of a value or none of it."""

    def __init__(self, root: Path) -> None:
        self.root = expanded(root).resolve()
        with _writing(f"the store at {self.root}"):
            self.root.mkdir(parents=True, exist_ok=True)
        self._objects = LocalStore(self.root, automatic_cleanup=False)
        self._verified: set[tuple[str, int]] = set()

    def read(self, key: str) -> bytes | None:
        try:
            return self._objects.get(key).bytes().to_bytes()
        except FileNotFoundError:
            return None

    def read_json(self, key: str) -> Any:
        data = self.read(key)
        return None if data is None else json.loads(data)

    def exists(self, key: str) -> bool:
        try:
            self._objects.head(key)
        except FileNotFoundError:
            return False
        return True

    def write(self, key: str, data: bytes | Path) -> None:
        self._objects.put(key, data)

    def create(self, key: str, data: bytes) -> bool:
        """Writes the key unless it exists. Of several racing writers, exactly one gets True."""
        try:
            self._objects.put(key, data, mode="create")
        except AlreadyExistsError:
            return False
        return True

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self._objects.delete(key)

    def names(self, folder: str) -> dict[str, datetime]:
        """The names below a folder, each with the time when it was written."""
        entries = self._objects.list(folder).collect()
        return {entry["path"].removeprefix(f"{folder}/"): entry["last_modified"] for entry in entries}

    def complete(self, folder: str, prefix: str, noun: str) -> str:
        """The one name in a folder that starts with the prefix."""
        if re.fullmatch(r"[a-z0-9-]{1,100}", prefix):
            if self.exists(f"{folder}/{prefix}"):
                return prefix
            matches = [name for name in self.names(folder) if name.startswith(prefix)]
            if len(matches) == 1:
                return matches[0]
            if matches:
                raise InputError(f"{len(matches)} {noun}s start with {prefix!r}. Give more of the id.")
        raise NotFoundError(f"The store has no {noun} {prefix!r}. `rowsift {noun}s` lists those that it has.")

    def has_blob(self, digest: str) -> bool:
        return self.exists(_blob_key(digest))

    def put_blob(self, digest: str, chunks: Iterable[bytes]) -> None:
        def checked() -> Iterator[bytes]:
            seen = hashlib.sha256()
            for chunk in chunks:
                seen.update(chunk)
                yield chunk
            if seen.hexdigest() != digest:
                raise InputError("A file changed while it was being uploaded. Wait until it is written, and run again.")

        self._objects.put(_blob_key(digest), checked())

    def put_file(self, path: Path) -> str:
        digest = file_digest(path)
        if not self.has_blob(digest):
            self._objects.put(_blob_key(digest), path)
        return digest

    def blob_path(self, digest: str) -> Path:
        """A local file with the blob's bytes, checked against the digest once in each process."""
        path = self.root / _blob_key(digest)
        if not path.exists():
            raise NotFoundError(f"The store has no file with digest {digest}. Upload it, or run again with --fresh.")
        state = (digest, path.stat().st_mtime_ns)
        if state not in self._verified:
            if file_digest(path) != digest:
                raise RowsiftError(f"The stored file {path} is corrupt. Delete it and run again with --fresh.")
            self._verified.add(state)
        return path


def _blob_key(digest: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise InputError(f"{digest[:80]!r} is not a digest. Give a SHA-256 in lower-case hex.")
    return f"blobs/{digest}"
