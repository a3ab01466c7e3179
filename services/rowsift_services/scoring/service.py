"""ScoringService."""

import grpc

from rowsift._wire import from_struct, to_struct
from rowsift.errors import InputError
from rowsift.v1 import scoring_pb2 as pb
from rowsift.v1 import scoring_pb2_grpc
from rowsift_services.modeling.settings import ENCODER_VERSION
from rowsift_services.runtime import diagnosis, manifests, rpc
from rowsift_services.runtime.runner import Runner
from rowsift_services.scoring import registry
from rowsift_services.scoring.task import Score, ScoreSpec

CHECKS = {"device": diagnosis.device, "workers": diagnosis.workers}


class Scoring(scoring_pb2_grpc.ScoringServiceServicer):
    def __init__(self, runner: Runner) -> None:
        self._runner, self._store = runner, runner.store

    def Score(self, request: pb.ScoreRequest, context: object) -> pb.ScoreResponse:
        asked = rpc.parse(ScoreSpec, request.spec)
        name = registry.automatic(asked.model is not None) if asked.method == "auto" else asked.method
        method = registry.build(name, from_struct(request.spec.options))
        # Whatever the method ignores is left out of the spec, so that it makes no new job.
        spec = ScoreSpec(pool=rpc.resolve(self._store, asked.pool, "dataset"), method=name, options=rpc.plain(method))
        versions = {"method": registry.version(type(method))}
        if outside := method.depends_on():
            versions["outside"] = outside
        if asked.aggregate not in method.aggregates:
            raise InputError(
                f"{name} cannot take --aggregate {asked.aggregate}. It takes {', '.join(method.aggregates)}."
            )
        if method.needs_references:
            if asked.references is None:
                raise InputError(f"{name} compares rows with examples of what you want. Give them with --reference.")
            spec.references, spec.aggregate = rpc.resolve(self._store, asked.references, "dataset"), asked.aggregate
        if method.needs_model:
            if asked.model is None:
                raise InputError(f"{name} runs a model. Give one with --model, or use bm25, which needs none.")
            model = manifests.load(self._store, asked.model, "model")
            spec.model, spec.precision = model.id, asked.precision
            spec.checkpoints = [rpc.resolve(self._store, one, "model") for one in asked.checkpoints]
            if len({*spec.checkpoints, model.id}) <= len(spec.checkpoints):
                raise InputError("A checkpoint is given twice, and would count twice. --model is the last one.")
            if method.needs_gradients:
                spec.parameters = asked.parameters or ("lora" if "base" in model.summary else "all")
                spec.block = asked.block
            if method.reads_tokens:
                spec.encoding, versions["encoder"] = asked.encoding, ENCODER_VERSION
        if request.validate_only:
            return pb.ScoreResponse()
        return pb.ScoreResponse(job=rpc.start(self._runner, Score, spec, versions, request))

    def ListMethods(self, request: pb.ListMethodsRequest, context: object) -> pb.ListMethodsResponse:
        return pb.ListMethodsResponse(methods=map(_describe, registry.names()))


def _describe(name: str) -> pb.Method:
    try:
        kind = registry.load(name)
    except InputError as error:
        return pb.Method(name=name, error=str(error))
    return pb.Method(
        name=name,
        description=registry.description(kind),
        needs_model=kind.needs_model,
        needs_references=kind.needs_references,
        options=to_struct(registry.defaults(kind)),
        aggregates=kind.aggregates,
        own_model=kind.own_model,
        preparation=kind.preparation,
        reads_training=kind.reads_training,
    )


def mount(server: grpc.Server, runner: Runner) -> list[str]:
    scoring_pb2_grpc.add_ScoringServiceServicer_to_server(Scoring(runner), server)
    return ["rowsift.v1.ScoringService"]
