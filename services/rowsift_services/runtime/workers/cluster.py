"""Runs a job's workers in a cluster, as an Indexed Job made from the pod template that the chart gives this service."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from rowsift.errors import PreconditionError, RowsiftError, UnavailableError
from rowsift_services.runtime import settings
from rowsift_services.runtime.logs import log
from rowsift_services.runtime.workers import pods
from rowsift_services.runtime.workers.launches import Launch, WorkerStatus
from rowsift_services.runtime.workers.pods import ApiObject, PodProblem

if TYPE_CHECKING:
    from kubernetes.client import BatchV1Api, CoreV1Api
    from urllib3 import BaseHTTPResponse

_TEMPLATE_VARIABLE = "ROWSIFT_WORKER_POD"
_JOB_LABEL = "rowsift/job"
_LAUNCH_LABEL = "rowsift/launch"
# A label cannot hold a whole id.
_LABEL_LENGTH = 32
_RETRIES_PER_WORKER = 2
_REQUEST_SECONDS = 20
# How long the API may be away.
_OUTAGE_SECONDS = 120
# An image that has not come by now is misnamed or forbidden, and not merely slow.
_STUCK_SECONDS = 120
# Events are looked at only once pods have had time to appear.
_STARTUP_SECONDS = 3


def is_set_up() -> bool:
    """Return whether this service starts its workers as Kubernetes Jobs."""
    return bool(os.environ.get(_TEMPLATE_VARIABLE))


@cache
def _api_clients() -> tuple["BatchV1Api", "CoreV1Api"]:
    """Connect with the pod's own account, or with the file that KUBECONFIG names. Never use a user's default file."""
    from kubernetes import client, config

    try:
        if path := os.environ.get("KUBECONFIG"):
            api = config.new_client_from_config(path)
        else:
            config.load_incluster_config()
            api = client.ApiClient()
    except config.ConfigException as error:
        raise PreconditionError(f"Cannot reach Kubernetes: {error} Mount the service account's token.") from None
    return client.BatchV1Api(api), client.CoreV1Api(api)


def _call_api(method: Callable[..., "BaseHTTPResponse"], **arguments: object) -> ApiObject | None:
    """Return the API's answer; or None if what is read does not exist, or what is created already does."""
    from kubernetes.client.exceptions import ApiException
    from urllib3.exceptions import HTTPError

    arguments |= {"namespace": os.environ["ROWSIFT_NAMESPACE"], "_request_timeout": _REQUEST_SECONDS}
    deadline = time.monotonic() + _OUTAGE_SECONDS
    while True:
        # With no answer at all, the API is taken to be unavailable.
        status = 503
        body = "{}"
        try:
            return json.loads(method(_preload_content=False, **arguments).data)
        except ApiException as error:
            status = error.status or status
            body = error.body or body
        except (HTTPError, OSError):
            pass
        if status in (404, 409):
            return None
        if status < 500 and status != 429:
            raise PreconditionError(
                f"Kubernetes refuses a request for workers: {json.loads(body).get('message')}. Check the chart's "
                "values and its Role."
            )
        if time.monotonic() > deadline:
            raise UnavailableError(f"The Kubernetes API does not answer ({status}). Run the same command to resume.")
        time.sleep(2)


def _list_items(method: Callable[..., "BaseHTTPResponse"], **selectors: str) -> list[ApiObject]:
    answer = _call_api(method, **selectors)
    return answer.get("items", []) if answer else []


def _job_manifest(
    labels: dict[str, str], arguments: list[str], pod_count: int, processes_per_pod: int, *, uses_device: bool
) -> ApiObject:
    """Return an Indexed Job whose pods run the worker with these arguments."""
    template = json.loads(os.environ[_TEMPLATE_VARIABLE])
    all_labels = template["metadata"]["labels"] | labels
    template["metadata"]["labels"] = all_labels
    container = template["spec"]["containers"][0]
    container["args"] = arguments
    container["resources"] = {
        bound: _scale_resources(amounts, processes_per_pod, uses_device=uses_device)
        for bound, amounts in container.get("resources", {}).items()
    }
    # The Job goes with the pod that watches it, so that none is left holding GPUs.
    owner = {"apiVersion": "v1", "kind": "Pod", "name": os.environ["ROWSIFT_POD"], "uid": os.environ["ROWSIFT_POD_UID"]}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {
            "name": f"rowsift-{labels[_JOB_LABEL][:12]}-{labels[_LAUNCH_LABEL]}",
            "labels": all_labels,
            "ownerReferences": [owner],
        },
        "spec": {
            "completionMode": "Indexed",
            "completions": pod_count,
            "parallelism": pod_count,
            "backoffLimitPerIndex": _RETRIES_PER_WORKER,
            "podReplacementPolicy": "Failed",
            "ttlSecondsAfterFinished": 600,
            "template": template,
        },
    }


def _scale_resources(amounts: dict[str, str], processes: int, *, uses_device: bool) -> dict[str, str]:
    """Return the template's requests or limits, which are for one process on one GPU, for several processes."""
    from kubernetes.utils import parse_quantity

    scaled = {}
    for name, amount in amounts.items():
        # As in nvidia.com/gpu.
        is_device = "/" in name
        # The processes share one copy of the model's files, and divide each checkpoint between them.
        copies = 1 if name == "ephemeral-storage" else processes
        if uses_device or not is_device:
            scaled[name] = format(parse_quantity(amount) * copies, "f")
    return scaled


def check() -> None:
    """Raise unless Kubernetes would accept a Job and show its pods."""
    batch, core = _api_clients()
    manifest = _job_manifest({_JOB_LABEL: "doctor", _LAUNCH_LABEL: "check"}, [], 1, 1, uses_device=True)
    _call_api(batch.create_namespaced_job, body=manifest, dry_run="All")
    _call_api(core.list_namespaced_pod, limit=1)


def delete_workers(job_id: str) -> None:
    """Delete the Kubernetes Jobs of a job's earlier attempts, which outlive a runner whose container restarts."""
    _delete_jobs(f"{_JOB_LABEL}={job_id[:_LABEL_LENGTH]}")


def _delete_jobs(selector: str) -> None:
    # If the API is away, the Job runs to its end and expires.
    with suppress(RowsiftError):
        batch, _ = _api_clients()
        # By default a Job's pods outlive it.
        _call_api(batch.delete_collection_namespaced_job, label_selector=selector, propagation_policy="Background")


class IndexedJob:
    """The workers of one launch, as the pods of a Kubernetes Job."""

    def __init__(self, launch: Launch, *, uses_device: bool) -> None:
        self._batch, self._core = _api_clients()
        labels = {_JOB_LABEL: launch.job.id[:_LABEL_LENGTH], _LAUNCH_LABEL: launch.id}
        pod_count = len(launch.shards_by_worker)
        manifest = _job_manifest(
            labels, launch.arguments, pod_count, launch.processes_per_worker, uses_device=uses_device
        )
        self._name = manifest["metadata"]["name"]
        self._selector = ",".join(f"{name}={value}" for name, value in labels.items())
        self._last_running_time = time.monotonic()
        self._stuck_since: float | None = None
        # Why each pod that has died did so, by its name.
        self._losses: dict[str, PodProblem] = {}
        _call_api(self._batch.create_namespaced_job, body=manifest)

    def poll(self) -> WorkerStatus:
        """Return whether the Job has ended, and why any of its pods waits or has died."""
        job = _call_api(self._batch.read_namespaced_job, name=self._name)
        if job is None:
            cause = "The workers' Kubernetes Job was deleted"
            return WorkerStatus(True, f"{cause}.", UnavailableError(f"{cause} again. Use `rowsift jobs --cancel`."))
        job_pods = _list_items(self._core.list_namespaced_pod, label_selector=self._selector)
        if any(map(pods.is_on_dead_node, job_pods)):
            cause = "A worker's node has stopped answering"
            return WorkerStatus(True, f"{cause}.", UnavailableError(f"{cause} again. Run the same command to resume."))
        delay = self._find_delay(job_pods)
        conditions = job["status"].get("conditions", [])
        has_ended = any(
            condition["type"] in ("Complete", "Failed") and condition["status"] == "True" for condition in conditions
        )
        last_loss = next(reversed(self._losses.values()), None)
        note = ""
        if delay:
            note = delay.cause
        elif last_loss:
            note = f"{last_loss.cause} Its work will be taken up again."
        return WorkerStatus(has_ended, note, last_loss.as_error() if last_loss else None)

    def close(self) -> None:
        """Delete the Job and its pods."""
        _delete_jobs(self._selector)

    def _find_delay(self, job_pods: list[ApiObject]) -> PodProblem | None:
        """Return why workers have not started. Raise for those that have died for good, or have waited too long."""
        problems = self._problems_by_severity(job_pods)
        if "fatal" in problems:
            raise problems["fatal"].as_error()
        now = time.monotonic()
        if any(map(pods.is_running, job_pods)):
            self._last_running_time = now
        if "stuck" not in problems:
            self._stuck_since = None
        elif self._stuck_since is None:
            self._stuck_since = now
        elif now - self._stuck_since > min(_STUCK_SECONDS, settings.PENDING_SECONDS()):
            raise problems["stuck"].as_error()
        idle_seconds = now - self._last_running_time
        delay = problems.get("stuck") or problems.get("queued")
        if not delay and idle_seconds > _STARTUP_SECONDS:
            event = self._latest_warning(job_pods)
            delay = pods.problem_from_event(event) if event else None
        if idle_seconds > settings.PENDING_SECONDS() + _STARTUP_SECONDS:
            raise (delay or pods.problem_from_event(None)).as_error()
        return delay

    def _problems_by_severity(self, job_pods: list[ApiObject]) -> dict[str, PodProblem]:
        """Return one problem of each severity that some pod has, and log each lost pod once."""
        problems: dict[str, PodProblem] = {}
        for pod in job_pods:
            problem = pods.find_problem(pod)
            if problem is None:
                continue
            problems[problem.severity] = problem
            name = pod["metadata"]["name"]
            if problem.severity == "lost" and name not in self._losses:
                log.warning(f"{name}: {problem.cause} {pods.log_tail(pod)}".strip())
                self._losses[name] = problem
        return problems

    def _latest_warning(self, job_pods: list[ApiObject]) -> ApiObject | None:
        """Return the latest warning event about a pending pod, or with no such pod about the Job."""
        pending = [pod["metadata"]["name"] for pod in job_pods if pod["status"].get("phase") == "Pending"]
        subject = pending[0] if pending else self._name
        selector = f"type=Warning,reason!=FailedScheduling,involvedObject.name={subject}"
        events = _list_items(self._core.list_namespaced_event, field_selector=selector)
        return max(events, key=lambda event: event.get("lastTimestamp") or "", default=None)
