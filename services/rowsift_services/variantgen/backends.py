"""Finds out from the environment which back ends this server has, and opens them.

vLLM is a sidecar if ROWSIFT_VLLM_URL gives its address, and otherwise a program that Rowsift starts when it is needed.
"""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rowsift.errors import InputError, PreconditionError, UnavailableError
from rowsift_services.modeling.memory.plans import MemorySettings
from rowsift_services.modeling.settings import LoadSpec
from rowsift_services.runtime import device, endpoints
from rowsift_services.runtime.endpoints import ApiServer, RequestFailure
from rowsift_services.runtime.server.diagnosis import CheckWarning
from rowsift_services.runtime.store import models
from rowsift_services.runtime.store.manifests import StoredArtifact
from rowsift_services.variantgen import vllm
from rowsift_services.variantgen.generation import Backend
from rowsift_services.variantgen.remote import describe_failure
from rowsift_services.variantgen.supervisor import VllmProcess

# Any other back end is the name of an endpoint.
BUILT_IN = ("vllm", "transformers")

# The values that vLLM takes for --max-lora-rank.
_VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_VLLM_MAX_WINDOW = 4096
_VLLM_FLAGS = (
    "--generation-config=vllm",
    # The verifier may share the device.
    "--gpu-memory-utilization=0.6",
)


def resolve(name: str | None) -> str:
    """Return the name of the back end to use, by default vLLM if there is one. Refuse one that this server lacks."""
    has_vllm = bool(_find_sidecar() or _find_vllm_program())
    name = name or os.environ.get("ROWSIFT_BACKEND") or ("vllm" if has_vllm else "transformers")
    if name == "vllm" and not has_vllm:
        raise PreconditionError(
            "There is no vLLM where the services run. Set ROWSIFT_VLLM to its program or ROWSIFT_VLLM_URL to its "
            "address, or give --backend transformers."
        )
    known = [*BUILT_IN, *endpoints.configured_names()]
    if name not in known:
        raise InputError(
            f"There is no back end {name!r}. Choose from {', '.join(known)}, or set "
            "ROWSIFT_ENDPOINT_<NAME>_URL and ROWSIFT_ENDPOINT_<NAME>_MODEL where the services run."
        )
    return name


def uses_device(name: str | None) -> bool:
    """Say whether a back end runs the generator on this process's device."""
    return name == "transformers" or (name == "vllm" and not _find_sidecar())


def check_can_serve(name: str, generator: StoredArtifact) -> None:
    """Refuse at once a generator that the sidecar cannot serve. A sidecar that is down is waited for by the job."""
    sidecar = _find_sidecar() if name == "vllm" else None
    if sidecar is None:
        return
    # vLLM does not say which commit it has loaded, so the operator does.
    served_commit = os.environ.get("ROWSIFT_VLLM_REVISION")
    base = models.base_reference(generator)
    if served_commit and "hub" in base and base["hub"]["commit"] != served_commit:
        raise PreconditionError(
            f"vLLM serves commit {served_commit}, and the generator's base is at {base['hub']['commit']}. Serve that "
            "one, or give --backend transformers."
        )
    base_names = _base_names(generator)
    with suppress(RequestFailure):
        vllm.find_base_model(vllm.list_models(sidecar), base_names)


def diagnose_generator() -> str:
    """Describe the default back end for `rowsift doctor`, and check that a sidecar answers."""
    name = resolve(None)
    if name != "vllm":
        return name
    sidecar = _find_sidecar()
    if sidecar is None:
        return "vLLM, started when it is needed"
    try:
        bases = vllm.keep_base_models(vllm.list_models(sidecar))
    except RequestFailure as failure:
        raise CheckWarning(
            f"Variants cannot be written, because {describe_failure(failure)}. vLLM may be starting; see its log."
        ) from None
    return f"vLLM, serving {', '.join(model['id'] for model in bases)}"


def open_transformers(generator: StoredArtifact, load_spec: LoadSpec, memory: MemorySettings) -> Backend:
    """Load the generator into this process, unless it is already in memory."""
    from rowsift_services.modeling.encoding.encoder import Vocabulary
    from rowsift_services.modeling.model import LanguageModel
    from rowsift_services.variantgen.local import TransformersBackend

    base, adapter = models.local_folders(generator)

    def load() -> TransformersBackend:
        return TransformersBackend(LanguageModel.load_merged(base, adapter, load_spec), Vocabulary(base, adapter))

    backend = device.warm_model(("generator", generator.id, load_spec), load)
    memory.apply_to(backend.model)
    return backend


def open_vllm(
    generator: StoredArtifact,
    precision: str,
    notice: Callable[[str], None],
    waiting: Callable[[], None],
    *,
    may_lower_precision: bool,
) -> Backend:
    """Connect to the sidecar or start vLLM, and wait until it serves the generator."""
    from rowsift_services.modeling.encoding.encoder import Vocabulary

    base, adapter = models.local_folders(generator)
    vocabulary = Vocabulary(base, adapter)
    server: ApiServer | VllmProcess | None = _find_sidecar()
    if server is None:
        window = min(_VLLM_MAX_WINDOW, vocabulary.context or _VLLM_MAX_WINDOW)
        dtype = _vllm_dtype(precision, adapter, notice, may_lower=may_lower_precision)
        command = _vllm_command(base, adapter, dtype, window)
        server = device.warm_model(command, lambda: VllmProcess(command, generator.store.root / "vllm.log"))
    required = vllm.RequiredModel((*_base_names(generator), str(base)), generator.id, adapter)
    backend = vllm.VllmBackend(server, required, vocabulary.tokenizer, notice)
    try:
        backend.make_ready(waiting)
    except RequestFailure as failure:
        raise UnavailableError(
            f"Nothing can be written, because {describe_failure(failure)}. {failure.detail or 'Start it'}; then run "
            "the command again."
        ) from None
    return backend


def _vllm_dtype(precision: str, adapter: Path | None, notice: Callable[[str], None], *, may_lower: bool) -> str:
    """Return vLLM's dtype for a precision. Its kernels for adapters on a GPU take only 16 bits."""
    from rowsift_services.modeling.devices import default_device

    if precision == "float64":
        raise InputError("vLLM does not compute in float64. Give another --precision, or --backend transformers.")
    if precision != "float32" or adapter is None or default_device().type == "cpu":
        return precision
    if not may_lower:
        raise InputError(
            "On a GPU, vLLM cannot run an adapter in float32. Give --precision bfloat16, or --backend transformers."
        )
    notice("On a GPU, vLLM runs adapters only in 16 bits, so the generator does not compute in float32.")
    # vLLM then picks whichever of bfloat16 and float16 suits the model and the GPU.
    return "auto"


def _vllm_command(base: Path, adapter: Path | None, dtype: str, window: int) -> tuple[str, ...]:
    flags = [f"--dtype={dtype}", f"--max-model-len={window}", *_VLLM_FLAGS]
    if "text_config" in json.loads((base / "config.json").read_bytes()):
        # A multimodal wrapper's towers would take memory, and a stored model has no settings for its images.
        flags.append("--language-model-only")
    if adapter:
        rank = json.loads((adapter / "adapter_config.json").read_bytes()).get("r", 0)
        max_rank = min((allowed for allowed in _VLLM_LORA_RANKS if allowed >= rank), default=rank)
        flags += ["--enable-lora", f"--max-lora-rank={max_rank}"]
    flags += shlex.split(os.environ.get("ROWSIFT_VLLM_ARGS", ""))
    return (_find_vllm_program() or "", "serve", str(base), *flags)


def _base_names(generator: StoredArtifact) -> tuple[str, ...]:
    """Return the names under which a sidecar may have loaded the generator's base model."""
    base = models.base_reference(generator)
    if "hub" not in base:
        return (base["artifact"],)
    return base["hub"]["repo"], str(models.download(**base["hub"]))


def _find_sidecar() -> ApiServer | None:
    url = os.environ.get("ROWSIFT_VLLM_URL")
    return ApiServer(url, os.environ.get("ROWSIFT_VLLM_KEY"), "ROWSIFT_VLLM_URL") if url else None


def _find_vllm_program() -> str | None:
    """Return the program that ROWSIFT_VLLM names, or else the one that is installed beside Rowsift."""
    named = os.environ.get("ROWSIFT_VLLM")
    if named and not shutil.which(named):
        raise PreconditionError(f"ROWSIFT_VLLM is {named!r}, which is not a program. Correct it, or unset it.")
    return named or shutil.which("vllm", path=Path(sys.executable).parent)
