"""Objects in a folder or on S3, where every write is atomic. Requests to S3 ride out a short outage."""

import errno
import io
import math
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

from obstore import exceptions
from obstore.store import LocalStore, S3Store

from rowsift.errors import InputError, PreconditionError
from rowsift_services.runtime.failures import Interrupted
from rowsift_services.runtime.server import metrics

Answer = TypeVar("Answer")

# Large objects travel in parts, and few at once keep the memory small.
_PART_BYTES = 16 << 20
_PARTS_AT_ONCE = 3
# S3's limit. A file of over 160 GB needs larger parts.
_MAX_PARTS = 10_000
# Up to this size an object travels in one request.
_WHOLE_BYTES = 2 * _PART_BYTES
# How long requests are repeated. A store that has never answered is more likely misnamed than restarting.
_FIRST_OUTAGE_SECONDS = 15
_OUTAGE_SECONDS = 60
_CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_", "AWS_SKIP_SIGNATURE")
_ACCESS_ERRORS = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError)
_REFUSAL = re.compile(r"status code: (301|40[0134])|redirect|<Code>(NoSuchBucket|AccessDenied)")


class ObjectInfo(NamedTuple):
    """When an object was written, and its size in bytes."""

    written: datetime
    size: int


def _open_s3(url: str) -> S3Store:
    if not re.fullmatch(r"s3://[a-z0-9][a-z0-9.-]+(/[\w.-]+)*/?", url):
        raise InputError(f"The store cannot be {url!r}. Give a folder, s3://BUCKET or s3://BUCKET/PREFIX.")
    # obstore does not know this switch, and would ask the machine's metadata service.
    is_metadata_disabled = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    has_credentials = any(name.startswith(_CREDENTIALS) and value for name, value in os.environ.items())
    if is_metadata_disabled and not has_credentials:
        raise PreconditionError(f"There are no credentials for {url}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
    try:
        return S3Store.from_url(
            url.rstrip("/"),
            # `timeout` covers a whole response, however steadily it arrives. Only silence is a sign of an outage.
            client_options={"allow_http": True, "connect_timeout": "5s", "read_timeout": "60s", "timeout": "1h"},
            # These retries save the parts of an upload. `Bucket` itself repeats whole requests.
            retry_config={"max_retries": 6, "retry_timeout": timedelta(seconds=10)},
        )
    except (exceptions.BaseError, ValueError) as error:
        raise PreconditionError(f"Cannot open {url}: {_gist(error)} Check the AWS_ variables.") from None


def _gist(error: Exception) -> str:
    """Return one sentence from obstore's long message: S3's error code, or else the last cause."""
    text = str(error).partition("\n\n")[0]
    if code := re.search(r"<Code>(\w+)</Code>", text):
        return f"{code[1]}."
    last_cause = text.rpartition(" - ")[2]
    return f"{last_cause[:300].rstrip('.: ')}."


class Bucket:
    """The bytes under a folder, which is given as a path, or under an s3:// URL."""

    def __init__(self, location: str | Path) -> None:
        self.remote = not isinstance(location, Path)
        self._location = location
        self._outage_seconds = _FIRST_OUTAGE_SECONDS
        self._objects = (
            LocalStore(location, automatic_cleanup=False) if isinstance(location, Path) else _open_s3(location)
        )

    def get(self, key: str) -> bytes | None:
        """Return an object's bytes, or None if there is no such object."""

        def get_if_small() -> bytes | None:
            response = self._objects.get(key)
            if self.remote and response.meta["size"] > _WHOLE_BYTES:
                return None
            return response.bytes().to_bytes()

        try:
            data = self._retry(get_if_small)
        except FileNotFoundError:
            return None
        if data is not None:
            return data
        # In ranges, a broken connection costs one part and not the whole object.
        buffer = io.BytesIO()
        return buffer.getvalue() if self._copy(key, buffer) else None

    def exists(self, key: str) -> bool:
        return self._unless_missing(lambda: self._objects.head(key)) is not None

    def list(self, folder: str) -> dict[str, ObjectInfo]:
        """Return the objects below a folder, by name."""
        entries = self._retry(lambda: self._objects.list(folder).collect())
        return {
            entry["path"].removeprefix(f"{folder}/"): ObjectInfo(entry["last_modified"], entry["size"])
            for entry in entries
        }

    def put(self, key: str, data: bytes | Path) -> None:
        self._retry(lambda: self._put(key, data))

    def put_stream(self, key: str, chunks: Iterable[bytes]) -> None:
        """Write an object from a stream. That cannot be sent twice, so after an outage the sender tries again."""
        with self._explain_errors():
            self._put(key, chunks)

    def create(self, key: str, data: bytes | Path) -> bool:
        """Write the key unless it exists. Of several racing writers, at most one gets True."""
        if isinstance(self._location, Path) and isinstance(data, Path):
            return _link_unless_exists(data, self._location / key)
        # A conditional write cannot go in parts. Only a shard's record is this large, and any writer's copy will do.
        if self.remote and _size_of(data) > _WHOLE_BYTES:
            if self.exists(key):
                return False
            self.put(key, data)
            return True
        return self._retry(lambda: self._put_unless_exists(key, data))

    def delete(self, key: str) -> None:
        self._unless_missing(lambda: self._objects.delete(key))

    def download(self, key: str, path: Path) -> bool:
        """Copy an object into a file, and return whether there is such an object."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            is_found = self._copy(key, file)
        if not is_found:
            path.unlink()
        return is_found

    @contextmanager
    def open(self, key: str, copies_folder: Path) -> Iterator[BinaryIO | None]:
        """Open an object as a local file, or yield None if there is no such object.

        An object on S3 is copied into a file with no name, so that even a killed process leaves nothing behind.
        """
        if isinstance(self._location, Path):
            try:
                stored_file = (self._location / key).open("rb")
            except FileNotFoundError:
                yield None
                return
            with stored_file:
                yield stored_file
        else:
            with tempfile.TemporaryFile(dir=copies_folder) as copy:
                yield copy if self._copy(key, copy) else None

    def _copy(self, key: str, file: BinaryIO) -> bool:
        """Write one version of an object to an open file, and return whether there is such an object."""
        while (meta := self._unless_missing(lambda: self._objects.head(key))) is not None:
            # If it is replaced or deleted on the way, the copy starts again.
            with suppress(exceptions.PreconditionError, FileNotFoundError):
                self._copy_version(key, meta["e_tag"], meta["size"], file)
                return True
        return False

    def _copy_version(self, key: str, version: str | None, size: int, file: BinaryIO) -> None:
        file_lock = threading.Lock()

        def copy_part(start: int) -> None:
            span = (start, min(start + _PART_BYTES, size))
            data = self._retry(lambda: self._objects.get(key, options={"range": span, "if_match": version}).bytes())
            with file_lock:
                file.seek(start)
                file.write(data)

        file.truncate(0)
        with ThreadPoolExecutor(_PARTS_AT_ONCE) as threads:
            for _ in threads.map(copy_part, range(0, size, _PART_BYTES)):
                pass
        file.flush()

    def _put(self, key: str, data: bytes | Path | Iterable[bytes]) -> None:
        part_bytes = _PART_BYTES
        if isinstance(data, bytes | Path):
            part_bytes = max(part_bytes, math.ceil(_size_of(data) / _MAX_PARTS))
        self._objects.put(key, data, chunk_size=part_bytes, max_concurrency=_PARTS_AT_ONCE)

    def _put_unless_exists(self, key: str, data: bytes | Path) -> bool:
        try:
            self._objects.put(key, data, mode="create")
        except exceptions.AlreadyExistsError:
            # obstore raises this for S3's 409 too, which only says that another request for the key was under way.
            if self.remote and not self.exists(key):
                raise Interrupted(
                    f"The store at {self._location} keeps reporting a conflict for {key}, which does not exist. Run "
                    "the same command to resume."
                ) from None
            return False
        return True

    def _unless_missing(self, request: Callable[[], Answer]) -> Answer | None:
        try:
            return self._retry(request)
        except FileNotFoundError:
            return None

    def _retry(self, request: Callable[[], Answer]) -> Answer:
        """Return a request's answer, sending it again for as long as an outage may last."""
        deadline = time.monotonic() + self._outage_seconds
        delay = 0.05
        while True:
            try:
                with self._explain_errors():
                    answer = request()
                self._outage_seconds = _OUTAGE_SECONDS
                return answer
            except Interrupted:
                if time.monotonic() > deadline:
                    raise
            metrics.STORE_RETRIES.inc()
            time.sleep(delay)
            delay = min(2 * delay, 2)

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        """Turn S3's errors into a refusal, which the operator must mend, or an outage, which may pass."""
        try:
            yield
        except (exceptions.GenericError, FileNotFoundError, *_ACCESS_ERRORS) as error:
            is_missing_object = isinstance(error, FileNotFoundError) and "NoSuchBucket" not in str(error)
            if not self.remote or is_missing_object:
                raise
            if _is_refusal(error):
                raise PreconditionError(
                    f"The store at {self._location} refuses a request: {_gist(error)} Check that the bucket exists, "
                    "and the AWS_ variables where the services run."
                ) from None
            raise Interrupted(
                f"The store at {self._location} does not answer: {_gist(error)} Check it and AWS_ENDPOINT_URL, and "
                "run the same command to resume."
            ) from None


def _size_of(data: bytes | Path) -> int:
    return data.stat().st_size if isinstance(data, Path) else len(data)


def _link_unless_exists(source: Path, destination: Path) -> bool:
    """Give a file a second name unless that name is taken, and return whether it was free."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        destination.hardlink_to(source)
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # The source is on another disk. obstore does not list a name that ends in # and digits.
        with tempfile.NamedTemporaryFile(dir=destination.parent, suffix="#0") as copy:
            shutil.copy(source, copy.name)
            return _link_unless_exists(Path(copy.name), destination)
    return True


def _is_refusal(error: Exception) -> bool:
    if isinstance(error, (FileNotFoundError, *_ACCESS_ERRORS)):
        return True
    # S3 reports a time-out with the status 400.
    return bool(_REFUSAL.search(str(error))) and "RequestTimeout" not in str(error)
