"""ArtifactService and JobService."""

import time
from collections.abc import Iterator
from itertools import chain

import grpc

from rowsift._wire import CHUNK_BYTES, to_struct
from rowsift.errors import InputError
from rowsift.v1 import artifacts_pb2 as pb
from rowsift.v1 import artifacts_pb2_grpc, jobs_pb2, jobs_pb2_grpc
from rowsift_services.artifacts import hub, tasks
from rowsift_services.runtime import manifests, models, rpc
from rowsift_services.runtime.jobs import Job
from rowsift_services.runtime.runner import Runner

# Raise it with any change to what a file is read as.
_VERSIONS = {"reader": "2"}
_WATCH_SECONDS = 30


class Artifacts(artifacts_pb2_grpc.ArtifactServiceServicer):
    def __init__(self, runner: Runner) -> None:
        self._runner, self._store = runner, runner.store

    def FindMissingBlobs(self, request: pb.FindMissingBlobsRequest, context: object) -> pb.FindMissingBlobsResponse:
        return pb.FindMissingBlobsResponse(digests=[one for one in request.digests if not self._store.has_blob(one)])

    def UploadBlob(self, request_iterator: Iterator[pb.UploadBlobRequest], context: object) -> pb.UploadBlobResponse:
        first = next(request_iterator, None)
        if first is None:
            raise InputError("The upload has no message. Send at least one, with the digest.")
        self._store.put_blob(first.digest, (request.data for request in chain([first], request_iterator)))
        return pb.UploadBlobResponse()

    def ImportDataset(self, request: pb.ImportDatasetRequest, context: object) -> pb.ImportDatasetResponse:
        spec = rpc.parse(tasks.DatasetSpec, request.spec)
        if spec.hub:
            spec.hub.revision = hub.pin_dataset(spec.hub.repo, spec.hub.revision)
        return pb.ImportDatasetResponse(job=rpc.start(self._runner, tasks.ImportDataset, spec, _VERSIONS, request))

    def ImportScores(self, request: pb.ImportScoresRequest, context: object) -> pb.ImportScoresResponse:
        spec = rpc.parse(tasks.ScoresSpec, request.spec)
        return pb.ImportScoresResponse(job=rpc.start(self._runner, tasks.ImportScores, spec, _VERSIONS, request))

    def ImportModel(self, request: pb.ImportModelRequest, context: object) -> pb.ImportModelResponse:
        spec = rpc.parse(tasks.ModelSpec, request.spec)
        if spec.hub:
            spec.hub.revision = models.pin(spec.hub.repo, spec.hub.revision)
        spec.base = rpc.resolve(self._store, spec.base, "model")
        return pb.ImportModelResponse(job=rpc.start(self._runner, tasks.ImportModel, spec, _VERSIONS, request))

    def GetArtifact(self, request: pb.GetArtifactRequest, context: object) -> pb.GetArtifactResponse:
        return pb.GetArtifactResponse(artifact=self._message(request.id, whole=True))

    def ListArtifacts(self, request: pb.ListArtifactsRequest, context: object) -> pb.ListArtifactsResponse:
        ids, token = rpc.page(self._store.names("artifacts"), request.page_size, request.page_token)
        return pb.ListArtifactsResponse(
            artifacts=[self._message(one, whole=False) for one in ids], next_page_token=token
        )

    def DownloadBlob(self, request: pb.DownloadBlobRequest, context: object) -> Iterator[pb.DownloadBlobResponse]:
        with self._store.blob_path(request.digest).open("rb") as file:
            while data := file.read(CHUNK_BYTES):
                yield pb.DownloadBlobResponse(data=data)

    def _message(self, artifact_id: str, *, whole: bool) -> pb.Artifact:
        artifact = manifests.load(self._store, artifact_id)
        return pb.Artifact(
            id=artifact.id,
            kind=artifact.kind,
            format_version=artifact.format_version,
            files=[pb.File(name=name, digest=digest) for name, digest in artifact.files.items() if whole],
            inputs=artifact.inputs,
            spec=to_struct(artifact.spec) if whole else None,
            summary=to_struct(artifact.summary),
            notices=artifact.notices,
        )


class Jobs(jobs_pb2_grpc.JobServiceServicer):
    def __init__(self, runner: Runner) -> None:
        self._runner, self._store = runner, runner.store

    def GetJob(self, request: jobs_pb2.GetJobRequest, context: object) -> jobs_pb2.GetJobResponse:
        return jobs_pb2.GetJobResponse(job=rpc.job_message(self._runner, Job.find(self._store, request.id)))

    def WatchJob(
        self, request: jobs_pb2.WatchJobRequest, context: grpc.ServicerContext
    ) -> Iterator[jobs_pb2.WatchJobResponse]:
        job, sent, pause = Job.find(self._store, request.id), None, 0.01
        deadline = time.monotonic() + _WATCH_SECONDS
        while context.is_active() and time.monotonic() < deadline:
            message = rpc.job_message(self._runner, job)
            if message != sent:
                yield jobs_pb2.WatchJobResponse(job=message)
            if message.state != jobs_pb2.JOB_STATE_RUNNING:
                return
            # Short jobs are seen at once, and long ones lose no time to being watched.
            sent, pause = message, min(pause * 1.3, 0.5)
            time.sleep(pause)

    def ListJobs(self, request: jobs_pb2.ListJobsRequest, context: object) -> jobs_pb2.ListJobsResponse:
        ids, token = rpc.page(self._store.names("specs"), request.page_size, request.page_token)
        jobs = [rpc.job_message(self._runner, Job(self._store, one)) for one in ids]
        return jobs_pb2.ListJobsResponse(jobs=jobs, next_page_token=token)

    def CancelJob(self, request: jobs_pb2.CancelJobRequest, context: object) -> jobs_pb2.CancelJobResponse:
        job = Job.find(self._store, request.id)
        job.cancel()
        return jobs_pb2.CancelJobResponse(job=rpc.job_message(self._runner, job))


def mount(server: grpc.Server, runner: Runner) -> list[str]:
    artifacts_pb2_grpc.add_ArtifactServiceServicer_to_server(Artifacts(runner), server)
    jobs_pb2_grpc.add_JobServiceServicer_to_server(Jobs(runner), server)
    return ["rowsift.v1.ArtifactService", "rowsift.v1.JobService"]
