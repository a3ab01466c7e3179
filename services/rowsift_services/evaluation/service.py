"""The gRPC methods of EvaluationService."""

import uuid
from collections.abc import Sequence
from importlib.metadata import version

import grpc

from rowsift.errors import InputError
from rowsift.v1 import evaluation_pb2 as pb
from rowsift.v1 import evaluation_pb2_grpc
from rowsift_services.evaluation import graders
from rowsift_services.evaluation.ask_endpoint_job import AskEndpointHandler
from rowsift_services.evaluation.base_job import BaseEvaluateHandler, EvaluateSpec
from rowsift_services.evaluation.compare_job import CompareHandler, CompareSpec
from rowsift_services.evaluation.compare_runs_job import CompareRunsHandler
from rowsift_services.evaluation.evaluate_job import EvaluateHandler, evaluation_memory
from rowsift_services.evaluation.grade_predictions_job import GradePredictionsHandler
from rowsift_services.evaluation.grade_scores_job import GradeScoresHandler
from rowsift_services.evaluation.import_task_job import ImportTaskHandler, ImportTaskSpec
from rowsift_services.evaluation.measure_robustness_job import MeasureRobustnessHandler
from rowsift_services.fitting import checks
from rowsift_services.modeling.settings import ENCODER_VERSION
from rowsift_services.runtime import registry
from rowsift_services.runtime.endpoints import Endpoint
from rowsift_services.runtime.jobs.specs import canonical_spec
from rowsift_services.runtime.server import diagnosis, rpc
from rowsift_services.runtime.store import manifests, models
from rowsift_services.runtime.workers.runner import Runner

# Raise "evaluation" with any change to a prompt, an item's score or an interval.
_VERSIONS = {"evaluation": "3", "encoder": ENCODER_VERSION}
# Raise it with any change to how lm-eval's requests are answered.
_HARNESS_VERSION = "2"
CHECKS = {"device": diagnosis.check_device, "workers": diagnosis.check_workers}


class EvaluationService(evaluation_pb2_grpc.EvaluationServiceServicer):
    """Measures models and compares results. evaluation.proto documents each method."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._store = runner.store

    def Evaluate(self, request: pb.EvaluateRequest, context: object) -> pb.EvaluateResponse:
        """Complete the spec, add the version of everything outside Rowsift that it uses, and start the job."""
        spec = rpc.parse(EvaluateSpec, request.spec, self._store)
        benchmark = manifests.load(self._store, spec.benchmark, "dataset")
        versions = dict(_VERSIONS)
        if "task" in benchmark.summary:
            if not spec.model:
                raise InputError("An lm-eval task needs a model's weights. Give the benchmark as a file instead.")
            versions |= {"lm-eval": version("lm-eval"), "harness": _HARNESS_VERSION}
        if spec.mode is None and benchmark.summary["kind"] == "text":
            spec.mode = "loss"
        if spec.endpoint:
            versions["outside"] = Endpoint(spec.endpoint).identity
        if spec.grader:
            grader = graders.build(spec.grader, spec.grader_options)
            spec.grader_options = canonical_spec(grader)
            versions["grader"] = registry.version(type(grader))
        memory = evaluation_memory(self._store, spec, rpc.execution_settings(request)) if spec.model else None
        if checks.starts_nothing(request):
            return pb.EvaluateResponse(plan=checks.answer(memory, request) if memory else None)
        notices: Sequence[str] = []
        if spec.model:
            versions |= models.architecture_versions(manifests.load(self._store, spec.model))
        if memory:
            resolution = memory.resolve()
            spec.precision = resolution.precision
            notices = resolution.notices
        job = rpc.start_job(self._runner, _choose_handler(spec), spec, versions, request, notices)
        return pb.EvaluateResponse(job=job)

    def Compare(self, request: pb.CompareRequest, context: object) -> pb.CompareResponse:
        """Complete the ids here, since their kind depends on the metric, and start the job."""
        spec = rpc.parse(CompareSpec, request.spec)
        for ids in (spec.results, spec.controls, spec.fixed):
            ids[:] = [manifests.load(self._store, artifact_id, spec.artifact_kind).id for artifact_id in ids]
        return pb.CompareResponse(job=rpc.start_job(self._runner, CompareHandler, spec, _VERSIONS, request))

    def ImportTask(self, request: pb.ImportTaskRequest, context: object) -> pb.ImportTaskResponse:
        # A task's files may have changed since it was last read, so the job is never reused.
        salt = uuid.uuid4().hex
        job = self._runner.submit(ImportTaskHandler, rpc.parse(ImportTaskSpec, request), _VERSIONS, salt=salt)
        return pb.ImportTaskResponse(job=rpc.job_message(self._runner, job))

    def MeasureRobustness(self, request: pb.MeasureRobustnessRequest, context: object) -> pb.MeasureRobustnessResponse:
        job = rpc.start_job_from_request(self._runner, MeasureRobustnessHandler, _VERSIONS, request)
        return pb.MeasureRobustnessResponse(job=job)

    def GradeScores(self, request: pb.GradeScoresRequest, context: object) -> pb.GradeScoresResponse:
        job = rpc.start_job_from_request(self._runner, GradeScoresHandler, _VERSIONS, request)
        return pb.GradeScoresResponse(job=job)

    def CompareRuns(self, request: pb.CompareRunsRequest, context: object) -> pb.CompareRunsResponse:
        job = rpc.start_job_from_request(self._runner, CompareRunsHandler, _VERSIONS, request)
        return pb.CompareRunsResponse(job=job)


def _choose_handler(spec: EvaluateSpec) -> type[BaseEvaluateHandler]:
    if spec.model:
        return EvaluateHandler
    return AskEndpointHandler if spec.endpoint else GradePredictionsHandler


def mount(server: grpc.Server, runner: Runner) -> list[str]:
    """Add the service to a server, and return its gRPC name."""
    evaluation_pb2_grpc.add_EvaluationServiceServicer_to_server(EvaluationService(runner), server)
    return ["rowsift.v1.EvaluationService"]
