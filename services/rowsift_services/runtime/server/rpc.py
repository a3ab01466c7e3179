"""Converts between protos and plain values: specs on the way in, jobs and pages on the way out."""

import difflib
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Protocol, TypeVar, cast

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from pydantic import TypeAdapter, ValidationError

from rowsift._shared.wire import to_struct
from rowsift.errors import InputError
from rowsift.v1 import common_pb2, jobs_pb2
from rowsift_services.runtime.jobs.handler import JobHandler, Spec
from rowsift_services.runtime.jobs.job import ExecutionSettings, Job
from rowsift_services.runtime.jobs.specs import json_values as json_values
from rowsift_services.runtime.store.store import Store
from rowsift_services.runtime.workers.runner import Runner

Parsed = TypeVar("Parsed")

_PAGE_SIZE = 200


class RequestWithSpec(Protocol):
    """A request that starts a job."""

    @property
    def spec(self) -> Message: ...


def parse(settings_type: type[Parsed], values: Message | Mapping[str, object], store: Store | None = None) -> Parsed:
    """Check settings against their type, and fill in its defaults. With a store, also complete their ids."""
    given = MessageToDict(values, preserving_proto_field_name=True) if isinstance(values, Message) else values
    try:
        return TypeAdapter(settings_type).validate_python(given, context=store)
    except ValidationError as error:
        raise _first_mistake(error) from None


def _first_mistake(error: ValidationError) -> InputError:
    """Return the first of pydantic's findings, in Rowsift's words."""
    finding = error.errors()[0]
    cause = finding.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        return cause
    field_names = [part for part in finding["loc"] if isinstance(part, str)]
    name = field_names[-1] if field_names else "the request"
    if finding["type"] == "missing":
        return InputError(f"{name} is missing. Give it a value.")
    rule = finding["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return InputError(f"{name} cannot be {finding['input']!r}: {rule}.")


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the known name closest to a wrong one, with a space before it; or nothing."""
    matches = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def start_job_from_request(
    runner: Runner, handler_type: type[JobHandler[Spec]], versions: Mapping[str, str], request: RequestWithSpec
) -> jobs_pb2.Job:
    """Start a job whose spec is the request's, as it stands."""
    assert isinstance(request, Message)
    spec = parse(handler_type.spec_type, request.spec, runner.store)
    return start_job(runner, handler_type, spec, versions, request)


def start_job(
    runner: Runner,
    handler_type: type[JobHandler[Spec]],
    spec: Spec,
    versions: Mapping[str, str],
    request: Message,
    notices: Iterable[str] = (),
) -> jobs_pb2.Job:
    """Start a job, or attach to the one that has this spec. The request gives the salt and the execution settings.

    `notices` say how the request became this spec. Another request may name the same job, so they are not stored.
    """
    job = runner.submit(handler_type, spec, versions, getattr(request, "salt", ""), execution_settings(request))
    message = job_message(runner, job)
    message.notices.extend(notices)
    return message


def execution_settings(request: Message) -> ExecutionSettings:
    """Return the execution settings that a request gives, which may be none."""
    execution: Message = getattr(request, "execution", common_pb2.Execution())
    # MessageToDict would turn a 64-bit number into text.
    return cast(ExecutionSettings, {field.name: value for field, value in execution.ListFields()})


def job_message(runner: Runner, job: Job) -> jobs_pb2.Job:
    """Return a job as clients see it. Its cost covers all its attempts."""
    request = job.request()
    status = runner.status(job)
    progress_records = [job.progress(attempt) for attempt in range(1, status.attempts + 1)]
    message = jobs_pb2.Job(
        id=job.id,
        kind=request["kind"],
        state=jobs_pb2.JobState.Value(f"JOB_STATE_{status.state.upper()}"),
        spec=to_struct(request["spec"]),
        artifact=status.artifact or "",
        error=jobs_pb2.JobError(**status.error) if status.error else None,
        notices=job.notices(),
        attempts=status.attempts,
        seconds=sum(record.get("seconds", 0) for record in progress_records),
        peak_bytes=max((record.get("peak_bytes", 0) for record in progress_records), default=0),
    )
    message.create_time.FromDatetime(datetime.fromtimestamp(request["created"], UTC))
    if status.state == "running":
        latest = progress_records[-1]
        progress = jobs_pb2.Progress(
            stage=latest.get("stage", ""),
            fraction=latest.get("fraction", 0),
            note=latest.get("note", ""),
            seconds_left=latest.get("seconds_left"),
        )
        message.progress.CopyFrom(progress)
    return message


def page(times_by_name: Mapping[str, datetime], size: int, token: str) -> tuple[list[str], str]:
    """Return a page of names, newest first, and the next page's token.

    A token is the sort key of the last name that was sent, so new arrivals shift nothing.
    """
    sort_keys = [f"{time.isoformat(timespec='microseconds')} {name}" for name, time in times_by_name.items()]
    remaining = sorted((key for key in sort_keys if not token or key < token), reverse=True)
    page_keys = remaining[: min(size or _PAGE_SIZE, _PAGE_SIZE)]
    next_token = page_keys[-1] if len(remaining) > len(page_keys) else ""
    return [key.split()[1] for key in page_keys], next_token
