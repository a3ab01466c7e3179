"""From a model artifact to folders that transformers and peft can open."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from rowsift.errors import NotFoundError, _is_full_disk
from rowsift_services.runtime import manifests
from rowsift_services.runtime.manifests import Artifact

# The folder of the full weights, and that of the adapter if the model is one.
Folders = tuple[Path, Path | None]

# No pickles and no code.
_HUB_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]
_HUB_IGNORED = ["*/*", "consolidated*"]


def check_hub_id(repo: str, noun: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", repo):
        raise NotFoundError(f"There is no {noun} at {repo!r}. Give a path that exists, a hub id or an artifact id.")


def pin(repo: str, revision: str | None) -> str:
    """The commit that a hub model's revision stands for. With no network or no token, the cached one."""
    from huggingface_hub import hf_hub_download

    check_hub_id(repo, "model")
    for name in ("config.json", "adapter_config.json"):
        try:
            return Path(hf_hub_download(repo, name, revision=revision)).parent.name
        except Exception as error:
            if _is_full_disk(error):
                raise
    raise NotFoundError(
        f"There is no model {repo!r}: it is not a folder, and the hub does not have it or cannot be reached. Check "
        "the name; a gated model also needs HF_TOKEN where the services run."
    )


def download(repo: str, commit: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(repo, revision=commit, allow_patterns=_HUB_FILES, ignore_patterns=_HUB_IGNORED))


def folders(model: Artifact) -> Folders:
    own = download(**model.summary["hub"]) if "hub" in model.summary else _view(model)
    base = model.summary.get("base")
    if base is None:
        return own, None
    return download(**base["hub"]) if "hub" in base else folders(manifests.load(model.store, base["artifact"]))[0], own


def as_base(model: Artifact) -> dict[str, Any]:
    """How an adapter that is trained from this model refers to its base."""
    if "base" in model.summary:
        return model.summary["base"]
    return {"hub": model.summary["hub"]} if "hub" in model.summary else {"artifact": model.id}


def _view(model: Artifact) -> Path:
    """A folder of links to the model's blobs. They are relative, so that the store can be moved."""
    folder = model.store.root / "views" / model.id
    for name in model.files:
        link = folder / name
        link.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(os.path.relpath(model.path(name), link.parent))
    return folder
