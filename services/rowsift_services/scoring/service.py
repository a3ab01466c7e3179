"""The gRPC face of the Scoring service. It resolves each request into the spec and the versions that name its job."""

from collections.abc import Sequence
from typing import Literal, TypeVar

import grpc

from rowsift._shared.wire import from_struct, to_struct
from rowsift.errors import InputError
from rowsift.v1 import scoring_pb2 as pb
from rowsift.v1 import scoring_pb2_grpc
from rowsift.v1.memory_pb2 import MemoryPlan
from rowsift_services.fitting import checks
from rowsift_services.fitting.job_memory import JobMemory
from rowsift_services.modeling.memory.workloads import Workload
from rowsift_services.modeling.settings import ENCODER_VERSION
from rowsift_services.plugins import Method
from rowsift_services.runtime.jobs.specs import canonical_spec
from rowsift_services.runtime.server import diagnosis, rpc
from rowsift_services.runtime.store import manifests, models
from rowsift_services.runtime.workers.runner import Runner
from rowsift_services.scoring import registry
from rowsift_services.scoring.base_job import GradientSpec
from rowsift_services.scoring.index_job import IndexHandler, IndexSpec
from rowsift_services.scoring.memory import score_memory, trace_memory
from rowsift_services.scoring.score_job import ScoreHandler, ScoreSpec
from rowsift_services.scoring.trace_job import TraceHandler, TraceSpec

AnyPrecision = TypeVar("AnyPrecision", bound=str)

# Raise "windows" with any change to how long rows are split, or to how their windows' scores are combined.
_TOKEN_VERSIONS = {"encoder": ENCODER_VERSION, "windows": "1"}
# A stored index is searched with a new sketch, so a change to sketches must keep the old way for old indexes.
_TRACE_VERSIONS = {"sketch": "1"} | _TOKEN_VERSIONS
# Raise this with any change to which of the experts' and routers' gradients count, or to how they are projected.
_EXPERT_VERSIONS = {"experts": "1"}
# What `rowsift doctor` checks for this service.
CHECKS = {"device": diagnosis.check_device, "workers": diagnosis.check_workers}


class ScoringService(scoring_pb2_grpc.ScoringServiceServicer):
    """Implements the RPCs that protos/rowsift/v1/scoring.proto documents."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._store = runner.store

    def Score(self, request: pb.ScoreRequest, context: object) -> pb.ScoreResponse:
        """Start scoring a pool, or only check that the request would do."""
        requested = rpc.parse(ScoreSpec, request.spec, self._store)
        if requested.method == "auto":
            requested.method = registry.resolve_auto(requested.model is not None, requested.aggregate)
        method = registry.build(requested.method, from_struct(request.spec.options))
        versions = _score_versions(method)
        spec = self._resolve_score_spec(requested, method)
        if checks.starts_nothing(request):
            return pb.ScoreResponse(plan=self._check_score_memory(spec, method, request))
        if spec.model:
            versions |= self._model_versions(spec.model, takes_gradients=method.needs_gradients)
        notices = self._fit_score_in_memory(spec, method, request)
        return pb.ScoreResponse(job=rpc.start_job(self._runner, ScoreHandler, spec, versions, request, notices))

    def Index(self, request: pb.IndexRequest, context: object) -> pb.IndexResponse:
        """Start indexing a pool, or only look for a finished index of it."""
        spec = rpc.parse(IndexSpec, request.spec, self._store)
        notices = self._fill_in_defaults(spec, request)
        versions = _TRACE_VERSIONS | self._model_versions(spec.model, takes_gradients=True)
        if request.only_if_stored:
            job = self._runner.find_finished(IndexHandler, spec, versions)
            return pb.IndexResponse(job=rpc.job_message(self._runner, job) if job else None)
        return pb.IndexResponse(job=rpc.start_job(self._runner, IndexHandler, spec, versions, request, notices))

    def Trace(self, request: pb.TraceRequest, context: object) -> pb.TraceResponse:
        """Start tracing an answer, or only check that the request would do."""
        spec = rpc.parse(TraceSpec, request.spec, self._store)
        if checks.starts_nothing(request):
            plan = checks.answer(self._trace_memory(spec, request), request)
            plan.precision = _trace_precision(plan.precision)
            return pb.TraceResponse(plan=plan)
        notices = self._fill_in_defaults(spec, request)
        self._check_shortlist_source(spec)
        versions = _TRACE_VERSIONS | self._model_versions(spec.model, takes_gradients=True)
        return pb.TraceResponse(job=rpc.start_job(self._runner, TraceHandler, spec, versions, request, notices))

    def ListMethods(self, request: pb.ListMethodsRequest, context: object) -> pb.ListMethodsResponse:
        return pb.ListMethodsResponse(methods=[_method_message(name) for name in registry.names()])

    def _resolve_score_spec(self, requested: ScoreSpec, method: Method) -> ScoreSpec:
        """Return a spec with only the settings that the method uses, so that one it ignores makes no new job."""
        name = requested.method
        spec = ScoreSpec(pool=requested.pool, method=name, options=canonical_spec(method))
        if requested.aggregate not in method.aggregates:
            raise InputError(
                f"{name} cannot take --aggregate {requested.aggregate}. It takes {', '.join(method.aggregates)}."
            )
        if method.needs_references:
            if requested.references is None:
                raise InputError(f"{name} compares rows with examples of what to find. Give them with --reference.")
            spec.references = requested.references
            spec.aggregate = requested.aggregate
        if not method.needs_model:
            return spec

        if requested.model is None:
            raise InputError(f"{name} runs a model. Give one with --model, or use bm25, which needs none.")
        model = manifests.load(self._store, requested.model, "model")
        model_ids = [*requested.checkpoints, model.id]
        if len(set(model_ids)) < len(model_ids):
            raise InputError("A checkpoint is given twice, and would count twice. --model is the last one.")
        spec.model = model.id
        spec.checkpoints = requested.checkpoints
        spec.precision = requested.precision
        spec.quantization = requested.quantization
        if method.needs_gradients:
            spec.parameters = requested.parameters or _default_parameters(model, method.default_parameters)
            spec.block = requested.block if method.in_blocks else None
        if method.reads_tokens:
            spec.encoding = requested.encoding
            # Without a length limit no row is cut anyway.
            spec.whole_rows = requested.whole_rows and requested.encoding.max_length is not None
        return spec

    def _fit_score_in_memory(self, spec: ScoreSpec, method: Method, request: pb.ScoreRequest) -> Sequence[str]:
        """Change, in place, the defaults with which the job would not fit, and return the notices that say so."""
        if spec.model is None:
            return []
        execution = rpc.execution_settings(request)
        is_default = not request.spec.parameters
        resolution = score_memory(self._store, spec, method, execution, has_default_parameters=is_default).resolve()
        spec.precision = resolution.precision
        spec.parameters = resolution.parameters
        return resolution.notices

    def _check_score_memory(self, spec: ScoreSpec, method: Method, request: pb.ScoreRequest) -> MemoryPlan | None:
        """Return how a job that is only asked about would fit, or None if it runs no model."""
        if spec.model is None:
            return None
        is_default = not request.spec.parameters
        if request.for_adapter and method.needs_gradients and request.spec.parameters not in ("all", "all-linear"):
            # A pattern may be for the names of an adapter's weights, which the model does not have yet.
            spec.parameters = "lora"
        execution = rpc.execution_settings(request)
        memory = score_memory(self._store, spec, method, execution, has_default_parameters=is_default)
        return checks.answer(memory, request)

    def _fill_in_defaults(self, spec: GradientSpec, request: pb.IndexRequest | pb.TraceRequest) -> Sequence[str]:
        """Resolve the parameters and the precision of an index or a trace, in place, and return any notices of that."""
        resolution = self._trace_memory(spec, request).resolve()
        spec.parameters = resolution.parameters
        spec.precision = _trace_precision(resolution.precision)
        return resolution.notices

    def _trace_memory(self, spec: GradientSpec, request: pb.IndexRequest | pb.TraceRequest) -> JobMemory[Workload]:
        """Describe an index or a trace to the planner, after filling in its default parameters."""
        is_default = not spec.parameters
        spec.parameters = spec.parameters or _default_parameters(manifests.load(self._store, spec.model, "model"))
        return trace_memory(self._store, spec, rpc.execution_settings(request), has_default_parameters=is_default)

    def _model_versions(self, model_id: str, *, takes_gradients: bool) -> dict[str, str]:
        """Return the versions that a job has only on some kinds of model."""
        model = manifests.load(self._store, model_id, "model")
        expert_versions = _EXPERT_VERSIONS if takes_gradients and models.has_experts(model) else {}
        return expert_versions | models.architecture_versions(model)

    def _check_shortlist_source(self, spec: TraceSpec) -> None:
        """Refuse a trace whose index or scores were made from something else than it asks about."""
        if spec.index and spec.scores is None:
            source = manifests.load(self._store, spec.index, "index")
            shared_fields = ["pool", "model", "parameters", "quantization", "encoding"]
        elif spec.scores and spec.index is None:
            source = manifests.load(self._store, spec.scores, "scores")
            shared_fields = ["pool"]
        else:
            raise InputError("A trace needs a shortlist. Give either an index or scores.")
        trace_settings = canonical_spec(spec)
        for field in shared_fields:
            if source.spec.get(field) != trace_settings.get(field):
                raise InputError(
                    f"{source.id[:18]} and this trace differ in their {field}. Give what that was made with, or make "
                    "it again."
                )


def _trace_precision(fitting: AnyPrecision) -> AnyPrecision | Literal["float32"]:
    """Return a trace's precision, given the one that fits. One answer is too few to check bfloat16's ranking on."""
    return "float32" if fitting == "auto" else fitting


def _score_versions(method: Method) -> dict[str, str]:
    """Return the versions of all that a method's scores depend on besides the spec."""
    versions = {"method": registry.version(type(method))}
    if outside := method.depends_on():
        versions["outside"] = outside
    if method.needs_model and method.reads_tokens:
        versions |= _TOKEN_VERSIONS
    return versions


def _default_parameters(model: manifests.StoredArtifact, for_full_model: str = "all") -> str:
    """Return what --parameters is when the user gives none."""
    is_adapter = "base" in model.summary
    return "lora" if is_adapter else for_full_model


def _method_message(name: str) -> pb.Method:
    """Describe a method for `rowsift methods`. A plug-in that does not load is listed with its error."""
    try:
        method_type = registry.load(name)
    except InputError as error:
        return pb.Method(name=name, error=str(error))
    return pb.Method(
        name=name,
        description=registry.describe(method_type),
        needs_model=method_type.needs_model,
        needs_references=method_type.needs_references,
        options=to_struct(registry.option_defaults(method_type)),
        aggregates=method_type.aggregates,
        own_model=method_type.own_model,
        preparation=method_type.preparation,
        reads_training=method_type.reads_training,
    )


def mount(server: grpc.Server, runner: Runner) -> list[str]:
    """Add the service to a server, and return its gRPC name."""
    # A mistake in the list of method files stops the server now, and not each request later.
    registry.names()
    scoring_pb2_grpc.add_ScoringServiceServicer_to_server(ScoringService(runner), server)
    return ["rowsift.v1.ScoringService"]
