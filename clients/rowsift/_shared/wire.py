"""What both ends of a connection must agree on."""

import hashlib
import ipaddress
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from rowsift._shared.records import Record, dumps

# protobuf is imported only where it is used, because `rowsift --help` loads this module.
if TYPE_CHECKING:
    from google.protobuf.struct_pb2 import Struct

CHUNK_BYTES = 1 << 20
MESSAGE_BYTES = 16 << 20
# How long a run that has stopped renewing its hold is still safe from pruning.
HOLD_SECONDS = 300
ERROR_DOMAIN = "rowsift"
SERVICES = ("artifacts", "scoring", "selection", "training", "evaluation", "variantgen", "variantqual")
TLS_SCHEME = "grpcs://"
# Tells a gateway which service a call is for, where the method's name does not.
SERVICE_HEADER = "rowsift-service"
# What training leaves beside the weights, in a folder of its own so that no loader takes it for weights.
MOMENTS_FILE = "optimizer/moments.safetensors"
STEPS_FILE = "optimizer/steps.parquet"
# The files of a model's folder that count: no pickles and no code.
MODEL_FILES = re.compile(
    r"(adapter_)?model.*\.safetensors(\.index\.json)?|(adapter_|generation_|tokenizer_)?config\.json|tokenizer\..*"
    r"|(vocab|added_tokens|special_tokens_map|chat_template|sage|base_quantization)\.json"
    r"|(merges|vocab)\.txt|.*\.(jinja|model)"
)
PICKLED_WEIGHTS = re.compile(r"(adapter_model|pytorch_model(-\d+-of-\d+)?)\.bin")

_KEEPALIVE_MS = 60_000
_SIZES = [("grpc.max_send_message_length", MESSAGE_BYTES), ("grpc.max_receive_message_length", MESSAGE_BYTES)]
CLIENT_OPTIONS = [
    *_SIZES,
    ("grpc.keepalive_time_ms", _KEEPALIVE_MS),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # A new channel then makes a new connection, which a load balancer can give to another replica.
    ("grpc.use_local_subchannel_pool", 1),
    # An error's text travels in metadata, twice and escaped.
    ("grpc.max_metadata_size", 32 << 10),
]
SERVER_OPTIONS = [
    *_SIZES,
    # A server hangs up on a client that pings more often than this.
    ("grpc.http2.min_ping_interval_without_data_ms", _KEEPALIVE_MS // 2),
    # With port reuse a second server would bind the same port and take half of the calls.
    ("grpc.so_reuseport", 0),
]


def is_weights_file(name: str) -> bool:
    """Say whether one of a model's files holds its weights, or lists the files that do."""
    return name.endswith((".safetensors", ".safetensors.index.json"))


def is_local(address: str) -> bool:
    """Say whether HOST:PORT or unix:PATH can only be reached from this machine."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return address.startswith("unix:") or host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def short_id(artifact_id: str) -> str:
    """Return the start of an artifact's id, which every command accepts in place of the whole."""
    kind, _, digest = artifact_id.partition("-")
    return f"{kind}-{digest[:12]}" if digest else ""


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def to_struct(values: Mapping[str, object]) -> "Struct":
    from google.protobuf import json_format, struct_pb2

    return json_format.Parse(dumps(dict(values)), struct_pb2.Struct())


def from_struct(struct: "Struct") -> Record:
    """Return a Struct as a dict, with sorted keys and whole numbers as ints. A Struct keeps neither."""
    from google.protobuf import json_format

    return _restored_object(json_format.MessageToDict(struct))


def _restored_object(values: Mapping[str, object]) -> Record:
    return {key: _restored(values[key]) for key in sorted(values)}


def _restored(value: object) -> object:
    if isinstance(value, dict):
        return _restored_object(value)
    if isinstance(value, list):
        return [_restored(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
