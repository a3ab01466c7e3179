"""The gRPC face of training: it checks each request, and starts the job that answers it."""

import grpc

from rowsift.errors import InputError
from rowsift.v1 import training_pb2 as pb
from rowsift.v1 import training_pb2_grpc
from rowsift_services.fitting import checks, quantization
from rowsift_services.modeling.settings import ENCODER_VERSION
from rowsift_services.runtime.server import diagnosis, rpc
from rowsift_services.runtime.store import manifests, models
from rowsift_services.runtime.workers.runner import Runner
from rowsift_services.training.sage.train_variant_model_job import TrainVariantModel, VariantModelSpec
from rowsift_services.training.train_job import Train, TrainSpec
from rowsift_services.training.train_regressor_job import RegressorSpec, TrainRegressor
from rowsift_services.variants import catalog, verdicts
from rowsift_services.variants.prompts import ModelCard

# Raise "trainer" with any change to the weights that a spec gives.
_VERSIONS = {"trainer": "2", "encoder": ENCODER_VERSION}
_SAGE_VERSIONS = {"sage-trainer": "3", **verdicts.VERSIONS}
# What `rowsift doctor` checks for this service.
CHECKS = {"workers": diagnosis.check_workers, "verifier": verdicts.diagnose_verifier}


class TrainingService(training_pb2_grpc.TrainingServiceServicer):
    """Implements the RPCs of training.proto, which documents them."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._store = runner.store

    def Train(self, request: pb.TrainRequest, context: object) -> pb.TrainResponse:
        spec = rpc.parse(TrainSpec, request.spec, self._store)
        if spec.settings.tuning == "full":
            quantization.refuse_if_packed(manifests.load(self._store, spec.model), "--tuning full, unlike LoRA,")
        memory = spec.memory(self._store, rpc.execution_settings(request))
        if "planning" in request:
            return pb.TrainResponse(plan=checks.answer(memory, request))
        resolution = memory.resolve()
        spec.precision = resolution.precision
        if spec.resume:
            spec.check_resumes(manifests.load(self._store, spec.resume).spec)
        if request.validate_only:
            return pb.TrainResponse(plan=checks.answer(memory, request))
        versions = _VERSIONS | models.architecture_versions(manifests.load(self._store, spec.model), for_training=True)
        return pb.TrainResponse(job=rpc.start_job(self._runner, Train, spec, versions, request, resolution.notices))

    def TrainRegressor(self, request: pb.TrainRegressorRequest, context: object) -> pb.TrainRegressorResponse:
        spec = rpc.parse(RegressorSpec, request.spec, self._store)
        quantization.refuse_if_packed(manifests.load(self._store, spec.model), "Fitting a regressor")
        return pb.TrainRegressorResponse(job=rpc.start_job(self._runner, TrainRegressor, spec, _VERSIONS, request))

    def TrainVariantModel(self, request: pb.TrainVariantModelRequest, context: object) -> pb.TrainVariantModelResponse:
        spec = rpc.parse(VariantModelSpec, request.spec, self._store)
        spec.check_server()
        model = manifests.load(self._store, spec.model)
        # This refuses a model that was trained for the other role.
        ModelCard.read(model, spec.role)
        # TRL merges the adapter into the base before each round of generation with vLLM.
        quantization.refuse_if_packed(model, "sage train")
        if request.validate_only:
            return pb.TrainVariantModelResponse()
        if spec.stage != "grpo":
            # It has no bearing on a supervised stage, and so must not change the job's id.
            spec.verifier = None
        elif spec.verifier is None:
            raise InputError("GRPO needs a verifier for its reward. Give one.")
        versions = _SAGE_VERSIONS | catalog.versions() | models.architecture_versions(model, for_training=True)
        return pb.TrainVariantModelResponse(job=rpc.start_job(self._runner, TrainVariantModel, spec, versions, request))


def mount(server: grpc.Server, runner: Runner) -> list[str]:
    """Add the service to a server, and return its name."""
    training_pb2_grpc.add_TrainingServiceServicer_to_server(TrainingService(runner), server)
    return ["rowsift.v1.TrainingService"]
