"""The reference of the gRPC API."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    EnumDescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
    FileDescriptorSet,
    MethodDescriptorProto,
    ServiceDescriptorProto,
)

from tools.references.markdown import Blocks, code, link, prose, table
from tools.surface import protos

_PACKAGE = "rowsift.v1"
# A field that this many requests have alike is described once.
_MANY = 6
_SHARED = "Shared fields"

# A field's name, type and comment.
Row = tuple[str, str, str]


@dataclass(frozen=True)
class _File:
    proto: FileDescriptorProto

    def comment(self, *path: int) -> str:
        """A path is field numbers and indices, from the file's descriptor down."""
        found = (one.leading_comments for one in self.proto.source_code_info.location if tuple(one.path) == path)
        return prose(re.sub(r"(?m)^ ", "", next(found, "")).strip())

    def calls(self) -> list[MethodDescriptorProto]:
        return [method for service in self.proto.service for method in service.method]

    def fields(self, name: str) -> list[Row]:
        place, message = next(one for one in enumerate(self.proto.message_type) if one[1].name == _short(name))
        path, rows = (FileDescriptorProto.MESSAGE_TYPE_FIELD_NUMBER, place), list[Row]()
        for number, field in enumerate(message.field):
            kind, comment = _type(field, message), self.comment(*path, DescriptorProto.FIELD_FIELD_NUMBER, number)
            if field.HasField("oneof_index") and not field.proto3_optional:
                choice = message.oneof_decl[field.oneof_index].name
                kind += f", one of {code(choice)}"
                if not any(f"one of {code(choice)}" in row[1] for row in rows):
                    about = self.comment(*path, DescriptorProto.ONEOF_DECL_FIELD_NUMBER, field.oneof_index)
                    rows.append((code(choice), "oneof", about))
            rows.append((code(field.name), kind, comment))
        return rows


def page() -> Blocks:
    files = [_File(one) for one in FileDescriptorSet.FromString(protos.image(comments=True)).file]
    files = sorted((one for one in files if one.proto.package == _PACKAGE), key=lambda one: one.proto.name)
    counts = Counter(row for file in files for call in file.calls() for row in file.fields(call.input_type))
    shared = [row for row, count in counts.items() if count >= _MANY]
    yield "# gRPC"
    yield f"The package is [`{_PACKAGE}`](../../protos/rowsift/v1). A call lists the fields of its two messages."
    yield table(
        ("Service", "Calls"),
        (
            (link(service.name, service.name), ", ".join(link(one.name, f"rpc {one.name}") for one in service.method))
            for file in files
            for service in file.proto.service
        ),
    )
    for file in sorted(files, key=lambda one: bool(one.proto.service)):
        if not file.proto.service:
            yield "## Every service"
            yield file.comment(FileDescriptorProto.SYNTAX_FIELD_NUMBER)
            yield f"### {_SHARED}"
            yield _fields(shared)
        yield from _services(file, shared)
        yield from _types(file)


def _services(file: _File, shared: Sequence[Row]) -> Blocks:
    for place, service in enumerate(file.proto.service):
        path = FileDescriptorProto.SERVICE_FIELD_NUMBER, place
        yield f"## {service.name}"
        yield file.comment(*path)
        for number, call in enumerate(service.method):
            asked, answered = file.fields(call.input_type), file.fields(call.output_type)
            request, response = (
                "request" + " stream" * call.client_streaming,
                "response" + " stream" * call.server_streaming,
            )
            rows = [(request, *row) for row in asked if row not in shared]
            if common := [row[0] for row in asked if row in shared]:
                rows.append((request, ", ".join(common), "", f"See {link(_SHARED.lower(), _SHARED)}."))
            yield f"### rpc {call.name}"
            yield file.comment(*path, ServiceDescriptorProto.METHOD_FIELD_NUMBER, number)
            yield table(("In", "Field", "Type", "Means"), [*rows, *((response, *row) for row in answered)])


def _types(file: _File) -> Blocks:
    envelopes = {_short(name) for call in file.calls() for name in (call.input_type, call.output_type)}
    for place, message in enumerate(file.proto.message_type):
        if message.name not in envelopes:
            yield f"### {message.name}"
            yield file.comment(FileDescriptorProto.MESSAGE_TYPE_FIELD_NUMBER, place)
            yield _fields(file.fields(message.name))
    for place, enum in enumerate(file.proto.enum_type):
        path = FileDescriptorProto.ENUM_TYPE_FIELD_NUMBER, place
        comments = (file.comment(*path, EnumDescriptorProto.VALUE_FIELD_NUMBER, one) for one in range(len(enum.value)))
        yield f"### {enum.name}"
        yield file.comment(*path)
        yield table(("Value", "Means"), zip((code(one.name) for one in enum.value), comments, strict=True))


def _fields(rows: Iterable[Row]) -> str:
    return table(("Field", "Type", "Means"), rows)


def _type(field: FieldDescriptorProto, message: DescriptorProto) -> str:
    name = _short(field.type_name)
    if entry := next((one for one in message.nested_type if one.name == name and one.options.map_entry), None):
        return "map of " + " to ".join(_type(one, entry) for one in entry.field)
    if field.type_name.startswith(f".{_PACKAGE}."):
        name = link(name, name)
    name = name or FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    return "repeated " * (field.label == field.LABEL_REPEATED) + "optional " * field.proto3_optional + name


def _short(name: str) -> str:
    return name.rpartition(".")[2]
