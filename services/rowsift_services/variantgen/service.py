"""The gRPC methods of VariantGenService."""

import grpc

from rowsift.errors import InputError
from rowsift.v1 import variantgen_pb2 as pb
from rowsift.v1 import variantgen_pb2_grpc
from rowsift_services.runtime.endpoints import Endpoint
from rowsift_services.runtime.server import rpc
from rowsift_services.runtime.store import manifests, models
from rowsift_services.runtime.workers.runner import Runner
from rowsift_services.variantgen import backends
from rowsift_services.variantgen.augment_job import AugmentHandler, AugmentSpec
from rowsift_services.variants import catalog, verdicts
from rowsift_services.variants.prompts import ModelCard

# Raise "augment" with any change to which variants are tried or kept.
_VERSIONS = {"augment": "1", **verdicts.VERSIONS}
CHECKS = {"generator": backends.diagnose_generator, "verifier": verdicts.diagnose_verifier}


class VariantGenService(variantgen_pb2_grpc.VariantGenServiceServicer):
    """Writes variants. variantgen.proto documents each method."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._store = runner.store

    def Augment(self, request: pb.AugmentRequest, context: object) -> pb.AugmentResponse:
        """Check the types, the models and the back end, and start the job."""
        spec = rpc.parse(AugmentSpec, request.spec, self._store)
        spec.types = catalog.sort_types(spec.types)
        if request.validate_only:
            backend = backends.resolve(spec.backend)
            if spec.generator:
                self._check_generator(spec.generator, backend)
            return pb.AugmentResponse()
        versions = _VERSIONS | catalog.versions(spec.types)
        if any(catalog.load(name).needs_model for name in spec.types):
            versions |= self._resolve_models(spec)
        else:
            # Models that are not used must not change the job's id.
            spec.generator = spec.verifier = spec.backend = spec.quantization = None
        notices = _describe_memory_limit(spec.backend) if request.execution.device_memory else []
        return pb.AugmentResponse(job=rpc.start_job(self._runner, AugmentHandler, spec, versions, request, notices))

    def ListTypes(self, request: pb.ListTypesRequest, context: object) -> pb.ListTypesResponse:
        return pb.ListTypesResponse(types=[_describe_type(name) for name in catalog.sort_types(catalog.names())])

    def _resolve_models(self, spec: AugmentSpec) -> dict[str, str]:
        """Check the spec's models and fill in its back end. Return any further versions that the result depends on."""
        if spec.verifier is None:
            raise InputError("These types need a verifier. Give one.")
        # Reading a card refuses a model that was trained for the other role.
        verifier = manifests.load(self._store, spec.verifier.model)
        ModelCard.read(verifier, "verifier")
        versions = models.architecture_versions(verifier)
        if spec.quantization and spec.backend not in (None, "transformers"):
            raise InputError(
                f"--backend {spec.backend} cannot quantise the generator. Give --backend transformers, or leave out "
                "--quantization."
            )
        spec.backend = backends.resolve("transformers" if spec.quantization else spec.backend)
        if spec.backend not in backends.BUILT_IN:
            if spec.generator:
                raise InputError(f"The endpoint {spec.backend!r} has its own model. Leave out --generator.")
            return versions | {"outside": Endpoint(spec.backend).identity}
        if spec.generator is None:
            raise InputError("These types need a generator. Give one.")
        self._check_generator(spec.generator, spec.backend)
        return versions | models.architecture_versions(manifests.load(self._store, spec.generator))

    def _check_generator(self, model_id: str, backend: str) -> None:
        """Refuse a model that was trained as a verifier, or whose base the back end does not serve."""
        generator = manifests.load(self._store, model_id)
        ModelCard.read(generator, "generator")
        backends.check_can_serve(backend, generator)


def _describe_memory_limit(backend: str | None) -> list[str]:
    """Return a notice of what --device-memory does not cover, unless no model runs."""
    if backend is None:
        return []
    if backend == "transformers":
        return ["--device-memory is for the generator. The verifier is a service of its own, and needs memory besides."]
    if backend == "vllm":
        return ["vLLM sizes its own memory, so --device-memory is ignored. --backend transformers keeps to it."]
    return ["The generator is hosted, and the verifier is a service of its own, so --device-memory is ignored."]


def _describe_type(name: str) -> pb.VariantType:
    """Describe an installed type, or the error with which it fails to load."""
    try:
        needs_model = catalog.load(name).needs_model
    except InputError as error:
        return pb.VariantType(name=name, error=str(error))
    return pb.VariantType(name=name, description=catalog.definition(name), needs_model=needs_model)


def mount(server: grpc.Server, runner: Runner) -> list[str]:
    """Add the service to a server, and return its gRPC name."""
    variantgen_pb2_grpc.add_VariantGenServiceServicer_to_server(VariantGenService(runner), server)
    return ["rowsift.v1.VariantGenService"]
