"""DiagnosticService: what `rowsift doctor` asks of every server."""

import platform
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import grpc

from rowsift.errors import InputError, NoRoomError, UnavailableError
from rowsift.v1 import diagnostics_pb2 as pb
from rowsift.v1 import diagnostics_pb2_grpc
from rowsift_services.runtime import failures, gpu_health, settings
from rowsift_services.runtime.logs import redacted
from rowsift_services.runtime.store.store import Store
from rowsift_services.runtime.workers import cluster
from rowsift_services.runtime.workers.runner import Runner

# Returns what it found, or raises what is wrong.
Check = Callable[[], str]

_MIN_FREE_BYTES = 10**9


class CheckWarning(Exception):
    """Something that rules out some commands, and not all."""


def check_device() -> str:
    """Say which GPUs or which processor the service computes on."""
    import torch

    gpu_health.require_usable()
    if torch.cuda.is_available():
        return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(0)}, torch {torch.__version__}"
    return f"the processor ({_processor_name()}, {torch.get_num_threads()} threads), torch {torch.__version__}"


def _processor_name() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1].strip()
    return platform.machine()


def check_workers() -> str:
    """Say where workers run, once it is certain that they can be started."""
    if not cluster.is_set_up():
        return "processes on this host"
    cluster.check()
    return "Kubernetes Jobs"


def check_hub() -> str:
    """Say whether the model hub can be reached."""
    from huggingface_hub import constants, get_session, get_token

    if constants.HF_HUB_OFFLINE:
        return "offline, so only cached models and uploads"
    try:
        get_session().head(constants.ENDPOINT, timeout=5)
    except Exception:
        raise CheckWarning(f"{constants.ENDPOINT} cannot be reached, so only cached models and uploads work.") from None
    return f"{constants.ENDPOINT}, {'with' if get_token() else 'without'} a token"


def check_limits() -> str:
    return " ".join(map(str, settings.LIMITS))


def _check_store(store: Store) -> str:
    store.check()
    return store.location


def _check_disk(store: Store) -> str:
    free_bytes = shutil.disk_usage(store.root).free
    if free_bytes < _MIN_FREE_BYTES:
        raise NoRoomError(f"Only {free_bytes / 1e6:.0f} MB are free at {store.root}. Free some.")
    return f"{free_bytes / 1e9:.0f} GB free"


class DiagnosticService(diagnostics_pb2_grpc.DiagnosticServiceServicer):
    """Runs the checks that all services share, and then those of the service that is asked for."""

    def __init__(self, checks: Mapping[str, Mapping[str, Check]], runner: Runner) -> None:
        self._checks = checks
        self._runner = runner

    def Diagnose(self, request: pb.DiagnoseRequest, context: object) -> pb.DiagnoseResponse:
        """Return one finding for each of a service's checks."""
        if request.service not in self._checks:
            raise InputError(
                f"The server runs {', '.join(self._checks)}, and not {request.service!r}. Start that there, or name "
                "its address in the target."
            )
        if self._runner.draining:
            raise UnavailableError("The server is shutting down. Try again in a moment.")
        store = self._runner.store
        checks = {
            "store": lambda: _check_store(store),
            "disk": lambda: _check_disk(store),
            **self._checks[request.service],
        }
        return pb.DiagnoseResponse(
            version=version("rowsift"), findings=[self._run_check(name, check) for name, check in checks.items()]
        )

    def _run_check(self, name: str, check: Check) -> pb.Finding:
        try:
            return pb.Finding(name=name, level=pb.LEVEL_OK, text=redacted(check()))
        except CheckWarning as warning:
            return pb.Finding(name=name, level=pb.LEVEL_WARNING, text=redacted(str(warning)))
        except Exception as error:
            text = str(failures.explain(error, self._runner.store.root))
            return pb.Finding(name=name, level=pb.LEVEL_PROBLEM, text=text)


def mount(checks: Mapping[str, Mapping[str, Check]], server: grpc.Server, runner: Runner) -> list[str]:
    diagnostics_pb2_grpc.add_DiagnosticServiceServicer_to_server(DiagnosticService(checks, runner), server)
    return ["rowsift.v1.DiagnosticService"]
