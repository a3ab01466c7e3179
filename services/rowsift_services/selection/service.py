"""SelectionService."""

import grpc

from rowsift.v1 import selection_pb2 as pb
from rowsift.v1 import selection_pb2_grpc
from rowsift_services.modeling.settings import ENCODER_VERSION
from rowsift_services.runtime import rpc
from rowsift_services.runtime.runner import Runner
from rowsift_services.selection import packing, screening, tasks, variants
from rowsift_services.variants import catalog

# Raise "selection" with any change to which rows are chosen or marked.
_VERSIONS = {"selection": "3", "encoder": ENCODER_VERSION}
_VARIANT_VERSIONS = _VERSIONS | catalog.versions(())


class Selection(selection_pb2_grpc.SelectionServiceServicer):
    def __init__(self, runner: Runner) -> None:
        self._runner, self._store = runner, runner.store

    def Select(self, request: pb.SelectRequest, context: object) -> pb.SelectResponse:
        spec = rpc.parse(tasks.SelectSpec, request.spec)
        spec.pool = rpc.resolve(self._store, spec.pool, "dataset")
        spec.scores = rpc.resolve(self._store, spec.scores, "scores")
        spec.model = rpc.resolve(self._store, spec.model if spec.keep_tokens else None, "model")
        return pb.SelectResponse(job=rpc.start(self._runner, tasks.Select, spec, _VERSIONS, request))

    def Screen(self, request: pb.ScreenRequest, context: object) -> pb.ScreenResponse:
        spec = rpc.parse(screening.ScreenSpec, request.spec)
        spec.dataset = rpc.resolve(self._store, spec.dataset, "dataset")
        spec.benchmarks = [rpc.resolve(self._store, one, "dataset") for one in spec.benchmarks]
        spec.model = rpc.resolve(self._store, spec.model, "model")
        return pb.ScreenResponse(job=rpc.start(self._runner, screening.Screen, spec, _VERSIONS, request))

    def Pack(self, request: pb.PackRequest, context: object) -> pb.PackResponse:
        spec = rpc.parse(packing.PackSpec, request.spec)
        spec.dataset = rpc.resolve(self._store, spec.dataset, "dataset")
        spec.model = rpc.resolve(self._store, spec.model, "model")
        return pb.PackResponse(job=rpc.start(self._runner, packing.Pack, spec, _VERSIONS, request))

    def SplitVariants(self, request: pb.SplitVariantsRequest, context: object) -> pb.SplitVariantsResponse:
        spec = rpc.parse(variants.SplitSpec, request.spec)
        spec.dataset = rpc.resolve(self._store, spec.dataset, "dataset")
        return pb.SplitVariantsResponse(job=rpc.start(self._runner, variants.Split, spec, _VARIANT_VERSIONS, request))

    def JoinVariants(self, request: pb.JoinVariantsRequest, context: object) -> pb.JoinVariantsResponse:
        spec = rpc.parse(variants.JoinSpec, request.spec)
        spec.benchmark = rpc.resolve(self._store, spec.benchmark, "dataset")
        spec.variants = rpc.resolve(self._store, spec.variants, "dataset")
        return pb.JoinVariantsResponse(job=rpc.start(self._runner, variants.Join, spec, _VARIANT_VERSIONS, request))


def mount(server: grpc.Server, runner: Runner) -> list[str]:
    selection_pb2_grpc.add_SelectionServiceServicer_to_server(Selection(runner), server)
    return ["rowsift.v1.SelectionService"]
