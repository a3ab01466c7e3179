"""Calls to the services: addresses, the token, errors, files and waiting for jobs."""

import hashlib
import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import grpc
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from rowsift._places import StrPath
from rowsift._server import Server
from rowsift._wire import CHUNK_BYTES, CLIENT_OPTIONS, ERROR_DOMAIN, SERVICES, is_local
from rowsift.errors import BusyError, CancelledError, InputError, RowsiftError, UnavailableError, _from_reason
from rowsift.v1 import (
    artifacts_pb2,
    artifacts_pb2_grpc,
    evaluation_pb2_grpc,
    jobs_pb2,
    jobs_pb2_grpc,
    scoring_pb2_grpc,
    selection_pb2_grpc,
    training_pb2_grpc,
    variantgen_pb2_grpc,
    variantqual_pb2_grpc,
)

# How long a server may stay away in mid-job, and how often a job may die with nothing more done.
_PATIENCE_SECONDS, _FRUITLESS_ATTEMPTS = 120, 3
_CALL_SECONDS = 300


def _addresses(target: str) -> dict[str, str]:
    """From "HOST:PORT,scoring=HOST:PORT": one address for all services, and any that differ."""
    named = dict(part.strip().rpartition("=")[::2] for part in target.split(","))
    addresses = {service: named.get(service) or named.get("", "") for service in SERVICES}
    if named.keys() - {"", *SERVICES} or not all(
        re.fullmatch(r"unix:.+|[^/\s]+:\d+", one) for one in addresses.values()
    ):
        raise InputError(
            f"The target cannot be {target!r}. Give HOST:PORT, and after commas any SERVICE=HOST:PORT that differ; "
            f"the services are {', '.join(SERVICES)}."
        )
    return addresses


class Connection:
    def __init__(self, target: str | None, store: StrPath | None, token: str | None) -> None:
        self._local: Server | None = None
        if not target:
            token = secrets.token_hex()
            self._local = Server((), None, store, token)
        elif token and not re.fullmatch(r"[ -~]+", token):
            raise InputError("The token has a character that is not printable ASCII. Copy it again.")
        self._addresses = dict.fromkeys(SERVICES, self._local.address) if self._local else _addresses(target or "")
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self._channels = {
            address: grpc.insecure_channel(
                address, [*CLIENT_OPTIONS, ("grpc.enable_http_proxy", int(not is_local(address)))]
            )
            for address in set(self._addresses.values())
        }
        channel = {service: self._channels[address] for service, address in self._addresses.items()}
        self.artifacts = artifacts_pb2_grpc.ArtifactServiceStub(channel["artifacts"])
        self.jobs = jobs_pb2_grpc.JobServiceStub(channel["artifacts"])
        self.scoring = scoring_pb2_grpc.ScoringServiceStub(channel["scoring"])
        self.selection = selection_pb2_grpc.SelectionServiceStub(channel["selection"])
        self.training = training_pb2_grpc.TrainingServiceStub(channel["training"])
        self.evaluation = evaluation_pb2_grpc.EvaluationServiceStub(channel["evaluation"])
        self.variantgen = variantgen_pb2_grpc.VariantGenServiceStub(channel["variantgen"])
        self.variantqual = variantqual_pb2_grpc.VariantQualServiceStub(channel["variantqual"])
        # Where each uploaded model came from, so that a saved adapter can name its base.
        self.model_folders: dict[str, Path] = {}
        self._closed = False

    def close(self) -> None:
        self._closed = True
        for channel in self._channels.values():
            channel.close()
        if self._local:
            self._local.close()

    def call(self, method: Callable[..., Any], request: object) -> Any:
        with self._translated():
            return method(request, metadata=self._metadata, timeout=_CALL_SECONDS)

    def upload(self, files: Mapping[str, Path]) -> None:
        """Sends those of some files, given by digest, that the store lacks."""
        missing = self.call(self.artifacts.FindMissingBlobs, artifacts_pb2.FindMissingBlobsRequest(digests=files))
        for digest in missing.digests:
            with files[digest].open("rb") as file, self._translated():
                self.artifacts.UploadBlob(_chunks(digest, file), metadata=self._metadata)

    def download(self, digest: str, file: IO[bytes]) -> None:
        seen, request = hashlib.sha256(), artifacts_pb2.DownloadBlobRequest(digest=digest)
        with self._translated():
            for chunk in self.artifacts.DownloadBlob(request, metadata=self._metadata):
                seen.update(chunk.data)
                file.write(chunk.data)
        if seen.hexdigest() != digest:
            raise UnavailableError("A file was damaged on its way from the server. Run the same command again.")

    def run(self, method: Callable[..., Any], request: object, seen: Callable[[jobs_pb2.Job], None]) -> jobs_pb2.Job:
        """Starts a job and waits for its success. Asking again is safe, so a job that dies is asked for again."""
        fruitless, reached = 0, set()
        last_answer: float | None = None

        def note(job: jobs_pb2.Job) -> None:
            nonlocal last_answer, fruitless
            last_answer = time.monotonic()
            if (point := (job.progress.stage, job.progress.fraction)) not in reached:
                reached.add(point)
                fruitless = 0
            seen(job)

        while True:
            try:
                job = self.follow(self.call(method, request).job, note)
            except BusyError:
                time.sleep(1)
                continue
            except UnavailableError:
                if self._local or last_answer is None or time.monotonic() - last_answer > _PATIENCE_SECONDS:
                    raise
                time.sleep(1)
                continue
            if job.state == jobs_pb2.JOB_STATE_SUCCEEDED:
                return job
            if job.state == jobs_pb2.JOB_STATE_CANCELLED:
                raise CancelledError(f"Job {job.id[:12]} was cancelled. Run the same command to resume it.")
            if job.state == jobs_pb2.JOB_STATE_FAILED:
                raise _from_reason(job.error.reason, job.error.message)
            fruitless += 1
            if fruitless >= _FRUITLESS_ATTEMPTS:
                raise UnavailableError(
                    f"Job {job.id[:12]} died {fruitless} times at the same point, most often for lack of memory. See "
                    "the server's log, and try a lower --batch-tokens."
                )

    def follow(self, job: jobs_pb2.Job, seen: Callable[[jobs_pb2.Job], None]) -> jobs_pb2.Job:
        """Waits until a job is no longer running."""
        seen(job)
        while job.state == jobs_pb2.JOB_STATE_RUNNING:
            with self._translated():
                request = jobs_pb2.WatchJobRequest(id=job.id)
                for update in self.jobs.WatchJob(request, metadata=self._metadata, timeout=_CALL_SECONDS):
                    job = update.job
                    seen(job)
        return job

    @contextmanager
    def _translated(self) -> Iterator[None]:
        if self._closed:
            raise InputError("The client is closed. Read an artifact inside the `with` block, or connect again.")
        try:
            yield
        except grpc.RpcError as error:
            raise self._explain(error) from None

    def _explain(self, error: Any) -> RowsiftError:
        status, info = rpc_status.from_call(error), error_details_pb2.ErrorInfo()
        if status and any(detail.Unpack(info) for detail in status.details) and info.domain == ERROR_DOMAIN:
            return _from_reason(info.reason, status.message)
        where = ", ".join(sorted(self._channels))
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            return InputError(
                f"The server at {where} lacks a service that this needs. Start it there, or name its address in the "
                "target, as in HOST:PORT,scoring=HOST:PORT."
            )
        if error.code() not in (
            grpc.StatusCode.UNAVAILABLE,
            grpc.StatusCode.CANCELLED,
            grpc.StatusCode.DEADLINE_EXCEEDED,
        ):
            return RowsiftError(f"The call failed with {error.code().name}: {error.details()}")
        if self._local:
            return self._local._death()
        return UnavailableError(
            f"Cannot reach Rowsift at {where}. Check the target, and that `rowsift serve` runs there."
        )


def _chunks(digest: str, file: IO[bytes]) -> Iterator[artifacts_pb2.UploadBlobRequest]:
    yield artifacts_pb2.UploadBlobRequest(digest=digest)
    for data in iter(partial(file.read, CHUNK_BYTES), b""):
        yield artifacts_pb2.UploadBlobRequest(data=data)
