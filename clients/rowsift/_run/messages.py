"""Turns a user's options into the messages that the services take. An option fills the field of the same name."""

from collections.abc import Mapping
from typing import TypeVar

from google.protobuf.message import Message

from rowsift._io import sources
from rowsift._run.artifact import Artifact
from rowsift._run.fields import RunningFields
from rowsift._shared.option_groups import pick
from rowsift._shared.sizes import parse_size
from rowsift.errors import InputError
from rowsift.options import EncodingOptions, ExecutionOptions, PrecisionOptions, StrPath
from rowsift.v1 import common_pb2

M = TypeVar("M", bound=Message)
# The names of the built-in chat templates.
TEMPLATES = ("model", "plain", "datelm")


def build(kind: type[M], **fields: object) -> M:
    """Make a message from the fields that are not None. A value that it cannot hold is the user's mistake."""
    values = {name: _artifacts_as_ids(value) for name, value in fields.items()}
    known = [field.name for field in kind.DESCRIPTOR.fields]
    for name, value in values.items():
        if name not in known:
            raise InputError(f"There is no setting {name!r}. Choose from {', '.join(known)}.")
        try:
            kind(**{name: value})
        except (TypeError, ValueError) as error:
            is_negative = isinstance(value, int) and value < 0
            cause = "it is below 0" if is_negative else error
            raise InputError(f"{name} cannot be {value!r}: {cause}. Give another.") from None
    return kind(**values)


def _artifacts_as_ids(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_artifacts_as_ids(member) for member in value]
    return value.id if isinstance(value, Artifact) else value


def execution_message(options: Mapping[str, object]) -> common_pb2.Execution:
    """Make the message for those of a command's options that say how its jobs run."""
    fields = pick(ExecutionOptions, options)
    if fields["device_memory"] is not None:
        fields["device_memory"] = parse_size("--device-memory", fields["device_memory"])
    return build(common_pb2.Execution, **fields)


def running_fields(options: PrecisionOptions, encoding: common_pb2.Encoding) -> RunningFields:
    """Return the fields that say how a job's model is loaded, and how rows become its tokens."""
    return {"precision": options["precision"], "quantization": options["quantization"], "encoding": encoding}


def encoding_message(options: Mapping[str, object]) -> common_pb2.Encoding:
    """Make the message for those of a command's options that say how rows become tokens."""
    fields = pick(EncodingOptions, options)
    fields["template"] = _template_text(fields["template"])
    return build(common_pb2.Encoding, **fields)


def _template_text(template: StrPath | None) -> str | None:
    """Return a template file's contents. A built-in name, or Jinja source, is returned as it is."""
    if template is None:
        return None
    path = sources.as_path(template)
    if template in TEMPLATES or path is None:
        return str(template)
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read the template {path}: {error}. Give a Jinja file in UTF-8.") from None
