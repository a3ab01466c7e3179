"""Turns a model artifact into folders that transformers and peft can open."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from rowsift._shared.wire import is_weights_file
from rowsift.errors import InputError, NotFoundError
from rowsift.results import AdapterBase
from rowsift_services.runtime import hub_errors
from rowsift_services.runtime.store import manifests, sanitized_model
from rowsift_services.runtime.store.manifests import StoredArtifact
from rowsift_services.runtime.store.store import Store

# The folder of the full weights, and that of the adapter if the model is one.
Folders = tuple[Path, Path | None]

# No pickles and no code.
_HUB_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]
_HUB_IGNORED = ["*/*", "consolidated*"]
# The names that configs give to the number of a layer's experts.
_EXPERT_COUNT = re.compile(r"(moe_)?(num|n)_(local_|routed_)?experts")
# Raise one with a change to how a multimodal wrapper is loaded, how rows are batched under longrope, or which layers
# LoRA adapts in a model with experts or Mamba layers.
_ARCHITECTURE_VERSIONS = {"wrapper": "1", "longrope": "1", "lora-targets": "1"}


def check_hub_id(repo: object, revision: object, noun: str) -> None:
    """Refuse a name or a revision that is not safe in a URL, or in a path within the hub's cache."""
    if not (isinstance(repo, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", repo)):
        raise NotFoundError(f"There is no {noun} at {repo!r}. Give a path that exists, a hub id or an artifact id.")
    if revision is not None and not (isinstance(revision, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", revision)):
        raise NotFoundError(f"{repo} has no revision {revision!r}. Give a branch, a tag or a commit.")


def resolve_commit(repo: str, revision: str | None) -> str:
    """Return the commit that a hub model's branch or tag stands for now."""
    return commit_of(settings_file(repo, revision))


def commit_of(file: Path) -> str:
    """Return the commit of a file in the hub's cache, which names each folder after its commit."""
    return file.parent.name


def settings_file(repo: str, revision: str | None) -> Path:
    """Download a hub model's configuration. With no network or no token, return the cached one."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    check_hub_id(repo, revision, "model")
    try:
        with hub_errors.explained(repo, revision, "model"):
            for name in ("config.json", "adapter_config.json"):
                with suppress(RemoteEntryNotFoundError):
                    return Path(hf_hub_download(repo, name, revision=revision))
    except NotFoundError:
        # The request for config.json fails first, even where the cache holds an adapter.
        cached = try_to_load_from_cache(repo, "adapter_config.json", revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        raise
    raise NotFoundError(f"{repo} on the hub has no config.json. Give a model that transformers or peft saved.")


def download(repo: str, commit: str, *, with_weights: bool = True) -> Path:
    """Download a hub model into the hub's cache, and return its folder there."""
    from huggingface_hub import snapshot_download

    ignored = _HUB_IGNORED if with_weights else [*_HUB_IGNORED, "*.safetensors"]
    with hub_errors.explained(repo, commit, "model"):
        folder = snapshot_download(repo, revision=commit, allow_patterns=_HUB_FILES, ignore_patterns=ignored)
    return Path(folder)


def local_folders(model: StoredArtifact) -> Folders:
    """Return the folders of a model's weights and of its adapter, both safe to open."""
    if model.summary.get("config_only"):
        raise InputError(f"{model.id} was read without its weights, only to plan. Give the model's folder or hub id.")
    return _folders(model, with_weights=True)


def settings_folders(model: StoredArtifact) -> Folders:
    """Return folders like those of `local_folders`, without fetching the full model's weights. They are for planning.

    An adapter is small, so its folder has its weights if they are stored.
    """
    return _folders(model, with_weights=False)


def _folders(model: StoredArtifact, *, with_weights: bool) -> Folders:
    store = model.store
    base = model.summary.get("base")
    if base is None:
        return _own_folder(model, with_weights=with_weights), None
    adapter_folder = _own_folder(model, with_weights=not model.summary.get("config_only"))
    if "hub" in base:
        return _hub_folder(store, **base["hub"], with_weights=with_weights), adapter_folder
    return _own_folder(manifests.load(store, base["artifact"]), with_weights=with_weights), adapter_folder


def _own_folder(model: StoredArtifact, *, with_weights: bool) -> Path:
    if "hub" in model.summary:
        return _hub_folder(model.store, **model.summary["hub"], with_weights=with_weights)
    files = {name: model.path(name) for name in model.files if _is_wanted(name, with_weights=with_weights)}
    return sanitized_model.make_folder(model.store, view_name(model.id, with_weights=with_weights), files)


def _hub_folder(store: Store, repo: str, commit: str, *, with_weights: bool) -> Path:
    downloaded = download(repo, commit, with_weights=with_weights)
    files = {path.name: path for path in downloaded.iterdir() if _is_wanted(path.name, with_weights=with_weights)}
    name = view_name(f"{repo.replace('/', '--')}-{commit}", with_weights=with_weights)
    return sanitized_model.make_folder(store, name, files)


def _is_wanted(file_name: str, *, with_weights: bool) -> bool:
    return sanitized_model.is_allowed_file(file_name) and (with_weights or not is_weights_file(file_name))


def view_name(model_name: str, *, with_weights: bool) -> str:
    """Return the name of one of the two safe folders that a model may have."""
    return model_name if with_weights else f"{model_name}-settings"


def has_experts(model: StoredArtifact) -> bool:
    """Return whether a model is a mixture of experts."""
    return _counts_experts(_saved_config(model))


def architecture_versions(model: StoredArtifact, *, for_training: bool = False) -> dict[str, str]:
    """Return the versions that a job has only on some kinds of model, so that jobs on the others keep their ids."""
    config = _saved_config(model)
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    applies = {
        "wrapper": "text_config" in config,
        "longrope": isinstance(rope, dict) and "long_factor" in rope,
        "lora-targets": for_training and (_counts_experts(config) or any("mamba" in key for key in config)),
    }
    return {name: version for name, version in _ARCHITECTURE_VERSIONS.items() if applies[name]}


def _saved_config(model: StoredArtifact) -> dict[str, object]:
    """Return the config of a model, or of an adapter's base, without importing transformers."""
    base = base_reference(model)
    if "hub" in base:
        path = settings_file(base["hub"]["repo"], base["hub"]["commit"])
    else:
        path = manifests.load(model.store, base["artifact"]).path("config.json")
    config: dict[str, object] = json.loads(path.read_bytes())
    return config


def _counts_experts(config: Mapping[str, object]) -> bool:
    """Return whether a config, or a part of it such as its text model's, gives a number of experts."""
    if any(count for key, count in config.items() if _EXPERT_COUNT.fullmatch(str(key))):
        return True
    return any(_counts_experts(part) for part in config.values() if isinstance(part, dict))


def base_reference(model: StoredArtifact) -> AdapterBase:
    """Return how an adapter that is trained from this model refers to its base."""
    if "base" in model.summary:
        return model.summary["base"]
    if "hub" in model.summary:
        return {"hub": model.summary["hub"]}
    return {"artifact": model.id}
