"""Artifacts: blobs under a manifest whose hash is the artifact's id."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rowsift.errors import InputError
from rowsift_services.runtime.store import Store, canonical, digest_of

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Artifact:
    store: Store
    id: str
    format_version: int
    kind: str
    files: dict[str, str]
    inputs: list[str]
    spec: dict[str, Any]
    summary: dict[str, Any]
    notices: list[str]

    def path(self, name: str) -> Path:
        return self.store.blob_path(self.files[name])


def publish(store: Store, kind: str, **fields: Any) -> str:
    """Writes a manifest. Its blobs are stored first, so an artifact that can be seen is whole."""
    manifest = canonical({"format_version": FORMAT_VERSION, "kind": kind, **fields})
    artifact_id = f"{kind}-{digest_of(manifest)}"
    store.create(f"artifacts/{artifact_id}", manifest)
    return artifact_id


def load(store: Store, artifact_id: str, kind: str | None = None) -> Artifact:
    artifact_id = store.complete("artifacts", artifact_id, "artifact")
    manifest = store.read_json(f"artifacts/{artifact_id}")
    if manifest["format_version"] > FORMAT_VERSION:
        raise InputError(f"{artifact_id} was stored by a newer Rowsift. Upgrade this one to open it.")
    if kind and manifest["kind"] != kind:
        raise InputError(f"{artifact_id} is not a {kind} artifact. Give an id that starts with '{kind}-'.")
    return Artifact(store, artifact_id, **manifest)
