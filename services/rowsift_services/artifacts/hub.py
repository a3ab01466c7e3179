"""Finds a hub data set's files. Rowsift's own readers parse them, so that no value is changed on the way."""

import re
from collections.abc import Iterator
from pathlib import Path

from rowsift.errors import InputError, NotFoundError, _is_full_disk
from rowsift_services.data import splits
from rowsift_services.data.files import Source
from rowsift_services.runtime.models import check_hub_id

_OUTSIDE = re.compile(r"^\s*[/\\~]|:[/:\\]|^\s*\w+:|(^|[/\\])\.\.")


def pin_dataset(repo: str, revision: str | None) -> str:
    from huggingface_hub import HfApi, constants

    check_hub_id(repo, revision, "data")
    try:
        return str(HfApi().dataset_info(repo, revision=revision).sha)
    except Exception as error:
        raise NotFoundError(
            f"There is no file or folder {repo!r}, and the hub ({constants.ENDPOINT}) has no data set of that name or "
            "cannot be reached. Check the path or the name."
        ) from error


def dataset_files(repo: str, commit: str, config: str | None) -> dict[str, list[str]]:
    """The names of each split's files."""
    import datasets

    # `datasets` would read a local folder of this name in place of the hub's.
    if "/" not in repo or Path(repo).exists():
        raise InputError(f"{repo!r} cannot be read as a hub data set here. Give it as OWNER/NAME, or give its files.")
    try:
        _check_card(repo, commit)
        files = datasets.load_dataset_builder(repo, config, revision=commit).config.data_files
    except Exception as error:
        if _is_full_disk(error) or isinstance(error, InputError):
            raise
        raise InputError(f"Cannot open the data set {repo}: {error} Write it as OWNER/NAME:CONFIG:SPLIT.") from error
    return {str(split): [url.partition(f"@{commit}/")[2] for url in urls] for split, urls in files.items()}


def _check_card(repo: str, commit: str) -> None:
    """A data set's card says where its files are, and `datasets` would follow it to any URL or local path."""
    import yaml
    from huggingface_hub import DatasetCard, hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    for name in ("README.md", ".huggingface.yaml"):
        try:
            path = Path(hf_hub_download(repo, name, repo_type="dataset", revision=commit))
        except EntryNotFoundError:
            continue
        card = DatasetCard.load(path).data.to_dict() if name == "README.md" else yaml.safe_load(path.read_bytes())
        for config in (card or {}).get("configs") or []:
            if outside := next(
                filter(_OUTSIDE.search, _texts([config.get("data_files"), config.get("data_dir")])), None
            ):
                raise InputError(f"{repo} keeps rows outside itself, at {outside[:200]!r}. Give those files instead.")


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value


def pick_split(repo: str, available: list[str], split: str | None, part: splits.Part) -> str:
    if split is None:
        if part == "PART_UNSPECIFIED":
            split = available[0] if len(available) == 1 else "train"
        else:
            split = splits.choose(available, part) or available[0]
    if split not in available:
        raise InputError(
            f"{repo} has no split {split!r}. Write {repo}:CONFIG:SPLIT, with one of {', '.join(available)}."
        )
    return split


def download(repo: str, commit: str, names: list[str]) -> list[Source]:
    from huggingface_hub import hf_hub_download

    return [Source(name, Path(hf_hub_download(repo, name, repo_type="dataset", revision=commit))) for name in names]
