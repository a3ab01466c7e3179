"""The gRPC methods of VariantQualService."""

from dataclasses import asdict

import grpc

from rowsift.errors import InputError
from rowsift.v1 import variantqual_pb2 as pb
from rowsift.v1 import variantqual_pb2_grpc
from rowsift_services.plugins import Item
from rowsift_services.runtime.server import diagnosis, rpc
from rowsift_services.runtime.store import manifests, models
from rowsift_services.runtime.workers.runner import Runner
from rowsift_services.variantqual import judging
from rowsift_services.variantqual.make_examples_job import MakeExamplesHandler
from rowsift_services.variantqual.verify_job import VerifyHandler, VerifySpec
from rowsift_services.variants import catalog, verdicts
from rowsift_services.variants.verdicts import MAX_CANDIDATES, Candidate, VerifierSpec

CHECKS = {"device": diagnosis.check_device}


class VariantQualService(variantqual_pb2_grpc.VariantQualServiceServicer):
    """Judges variants. variantqual.proto documents each method."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._store = runner.store

    def Verify(self, request: pb.VerifyRequest, context: object) -> pb.VerifyResponse:
        """Judge a few candidates at once, without a job."""
        if len(request.candidates) > MAX_CANDIDATES:
            raise InputError(f"Verify takes at most {MAX_CANDIDATES} candidates. Send fewer, or use VerifyDataset.")
        spec = rpc.parse(VerifierSpec, request.verifier, self._store)
        candidates = [_candidate_from_message(message) for message in request.candidates]
        return pb.VerifyResponse(
            verdicts=[pb.Verdict(**asdict(verdict)) for verdict in judging.judge(self._store, spec, candidates)],
            notices=judging.describe_training_gaps(self._store, spec, candidates),
        )

    def VerifyDataset(self, request: pb.VerifyDatasetRequest, context: object) -> pb.VerifyDatasetResponse:
        """Give the verifier a precision in which it fits, and start the job."""
        spec = rpc.parse(VerifySpec, request.spec, self._store)
        resolution = spec.memory(self._store, rpc.execution_settings(request)).resolve()
        spec.verifier.precision = resolution.precision
        verifier = manifests.load(self._store, spec.verifier.model)
        versions = verdicts.VERSIONS | catalog.versions() | models.architecture_versions(verifier)
        job = rpc.start_job(self._runner, VerifyHandler, spec, versions, request, resolution.notices)
        return pb.VerifyDatasetResponse(job=job)

    def MakeExamples(self, request: pb.MakeExamplesRequest, context: object) -> pb.MakeExamplesResponse:
        job = rpc.start_job_from_request(self._runner, MakeExamplesHandler, catalog.versions(), request)
        return pb.MakeExamplesResponse(job=job)


def _candidate_from_message(message: pb.Candidate) -> Candidate:
    original = _item_from_message(message.original) if message.HasField("original") else None
    return Candidate(message.type, original, _item_from_message(message.variant))


def _item_from_message(message: pb.Item) -> Item:
    return Item(message.context, tuple(message.choices), message.label, message.asks)


def mount(server: grpc.Server, runner: Runner) -> list[str]:
    """Add the service to a server, and return its gRPC name."""
    variantqual_pb2_grpc.add_VariantQualServiceServicer_to_server(VariantQualService(runner), server)
    return ["rowsift.v1.VariantQualService"]
