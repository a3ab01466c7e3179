"""The jobs that turn uploads and hub ids into artifacts."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Self

import pyarrow.parquet as pq
from pydantic import field_validator, model_validator
from safetensors import SafetensorError, safe_open

from rowsift._shared.folders import some_names
from rowsift.errors import InputError, NotFoundError
from rowsift.results import AdapterBase, HubCommit, RecipeSummary
from rowsift_services.artifacts import hub
from rowsift_services.data import tables
from rowsift_services.data.importing import Importer
from rowsift_services.data.layouts import catalog
from rowsift_services.data.readers import folders, splits, unpacking
from rowsift_services.data.readers.files import Source
from rowsift_services.data.scores import RankedFigure, read_own_column, read_scores
from rowsift_services.fitting import quantization
from rowsift_services.later_settings import OmitWhen
from rowsift_services.modeling.loading.names import is_in_tower
from rowsift_services.modeling.loading.quantization_formats import count_weights, held_format, stored_format
from rowsift_services.runtime.hub_errors import OutOfReachError
from rowsift_services.runtime.jobs.handler import JobHandler, Spec
from rowsift_services.runtime.store import models, sanitized_model
from rowsift_services.runtime.store.ids import ArtifactId, DatasetId, ModelId


class UploadedFile(Spec):
    """A stored blob, with the name that gives its format."""

    name: str
    digest: str

    @field_validator("name")
    @classmethod
    def _stays_inside(cls, name: str) -> str:
        if any(part in ("", ".", "..") for part in name.split("/")) or "\0" in name:
            raise ValueError("it should be a relative name with no '.' or '..' in it")
        return name


class HubSource(Spec):
    """A repository on the hub. The service replaces its revision with a commit before the job is named."""

    repo: str
    revision: str | None = None


class FilesOrHub(Spec):
    """Where an import reads from."""

    files: list[UploadedFile] = []
    hub: HubSource | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.files) == bool(self.hub):
            raise InputError("An import needs one source. Give either files or hub.")
        return self


class DatasetSpec(FilesOrHub):
    """Which rows to read, and how. artifacts.proto describes each field."""

    config: str | None = None
    split: str | None = None
    part: splits.Part = "PART_UNSPECIFIED"
    columns: dict[str, str] = {}
    found: Annotated[list[str], OmitWhen([])] = []


class ImportDataset(JobHandler[DatasetSpec]):
    """Reads files of rows, or a split of a hub data set, into a dataset."""

    kind = "import-dataset"
    spec_type = DatasetSpec

    def finish(self) -> str:
        """Read the rows, and publish the dataset."""
        sources, split_names = self._from_hub(self.spec.hub) if self.spec.hub else self._from_uploads()
        unpacking.check(sources)
        wanted = catalog.PREDICTIONS if self.spec.part == "PART_PREDICTIONS" else catalog.LAYOUTS
        reader = catalog.LayoutMatcher(self.spec.columns, wanted)
        found = [source.name for source in sources] if self.spec.hub else self.spec.found
        sources = folders.choose(sources, found, reader.knows, self.job.add_notice)
        summary = Importer(reader, self.job.add_notice, self.report_progress).run(sources, self.scratch)
        return self.publish("dataset", summary | {"has_examples": bool(splits.choose(split_names, "PART_EXAMPLES"))})

    def _from_hub(self, source: HubSource) -> tuple[list[Source], list[str]]:
        """Return the files to read, and the names of the splits that Rowsift could choose from."""
        assert source.revision
        files = hub.dataset_files(source.repo, source.revision, self.spec.config, self.job.add_notice)
        split = hub.pick_split(source.repo, list(files), self.spec.split, self.spec.part)
        if len(files) > 1 and not self.spec.split:
            self.job.add_notice(f"Reading the {split!r} split of {source.repo}, which has {', '.join(files)}.")
        split_names = [] if self.spec.split else list(files)
        return hub.download(source.repo, source.revision, files[split]), split_names

    def _from_uploads(self) -> tuple[list[Source], list[str]]:
        """Return the files to read, and the names of the splits that the uploads hold."""
        files = self.spec.files
        available = sorted({splits.split_of(file.name) for file in files})
        if self.spec.part in ("PART_TEST", "PART_EXAMPLES"):
            chosen = splits.choose(available, self.spec.part)
            files = [file for file in files if splits.split_of(file.name) == chosen]
            if not files:
                raise InputError("None of the files is a train, dev or cot-prompts split. Give the examples' own file.")
            if len(available) > 1 and self.spec.part == "PART_TEST":
                others = [file.name for file in self.spec.files if splits.split_of(file.name) != chosen]
                self.job.add_notice(
                    f"Test items come from {len(files)} of the folder's {len(self.spec.files)} files, such as "
                    f"{files[0].name}. The others belong to another split: {some_names(others)}."
                )
        elif len(available) > 1 and {"test", "validation"}.intersection(available):
            held_out = [file.name for file in files if splits.split_of(file.name) in ("test", "validation")]
            self.job.add_notice(
                f"The folder mixes splits ({', '.join(available)}), and all of them are read. To leave out "
                f"{some_names(held_out)}, give only the other files, or their folder."
            )
        return [Source(file.name, self.store.blob_path(file.digest)) for file in files], available


class ScoresSpec(Spec):
    """Scores in files, or in a column of the pool's own records."""

    files: list[UploadedFile] = []
    column: Annotated[str | None, OmitWhen(None)] = None
    lowest_first: Annotated[bool, OmitWhen(False)] = False
    pool: Annotated[DatasetId | None, OmitWhen(None)] = None

    @model_validator(mode="after")
    def _has_source(self) -> Self:
        if not (self.files or (self.pool and self.column)):
            raise InputError("There is nothing to rank the rows by. Give --scores, or a column of the pool in --by.")
        return self


class ImportScores(JobHandler[ScoresSpec]):
    """Reads scores that were computed elsewhere, or a column of the pool, into a scores artifact."""

    kind = "import-scores"
    spec_type = ScoresSpec

    def finish(self) -> str:
        """Read the numbers, and publish the scores."""
        sources = [Source(file.name, self.store.blob_path(file.digest)) for file in self.spec.files]
        unpacking.check(sources)
        figure = RankedFigure(self.spec.column or "score", self.spec.lowest_first)
        if self.spec.pool is None:
            table = read_scores(sources, figure)
        else:
            pool = tables.Dataset(self.input_artifact(self.spec.pool, "dataset").path(tables.ROWS))
            table = read_scores(sources, figure, len(pool)) if sources else read_own_column(pool, figure)
        pq.write_table(table, self.scratch / tables.SCORES, row_group_size=64 * tables.GROUP_ROWS)
        return self.publish("scores", {"rows": len(table), "skipped": table["score"].null_count})


class ModelSpec(FilesOrHub):
    """A model's source. An adapter may also be given the artifact of its base."""

    base: ModelId | None = None
    config_only: Annotated[bool, OmitWhen(False)] = False


class ImportModel(JobHandler[ModelSpec]):
    """Checks a model's files, and makes them a model artifact. A hub model's files stay in the hub's cache."""

    kind = "import-model"
    spec_type = ModelSpec

    def finish(self) -> str:
        """Check the files, and publish the model."""
        summary: dict[str, object] = {}
        if self.spec.hub:
            assert self.spec.hub.revision
            name = self.spec.hub.repo
            commit = self.spec.hub.revision
            # This is known from one small file, before gigabytes are downloaded.
            _stored_format(name, models.settings_file(name, commit))
            folder = models.download(name, commit, with_weights=not self.spec.config_only)
            paths = {path.name: path for path in folder.iterdir()}
            summary["hub"] = {"repo": name, "commit": commit}
        else:
            name = "The model folder"
            paths = {file.name: self.store.blob_path(file.digest) for file in self.spec.files}
        is_adapter = "adapter_config.json" in paths
        weights_pattern = r"adapter_model\.safetensors" if is_adapter else r"model.*\.safetensors"
        weight_files = [path for file_name, path in paths.items() if re.fullmatch(weights_pattern, file_name)]
        sanitized_model.check(paths)
        if self.spec.config_only:
            summary["config_only"] = True
        elif weight_files:
            _check_shards(name, paths)
        else:
            raise InputError(f"{name} has no safetensors weights. Load it and save it again with save_pretrained.")
        if is_adapter:
            summary["base"], saved_format = self._adapter_base(name, paths["adapter_config.json"])
            if trained_on := self._format_trained_on(paths, saved_format):
                summary["quantization"] = trained_on
            self.job.add_notice(*_describe_tower_weights(weight_files))
        elif "config.json" not in paths:
            raise InputError(f"{name} has no config.json. Give the folder that save_pretrained wrote.")
        else:
            saved_format = _stored_format(name, paths["config.json"])
            weight_count = _count_weights(weight_files)
            if not self.spec.config_only:
                summary["parameters"] = weight_count
            if saved_format and (notice := quantization.dequantization_notice(saved_format, weight_count)):
                self.job.add_notice(notice)
        if saved_format:
            summary["saved_quantization"] = saved_format
            self.job.add_notice(quantization.saved_format_notice(saved_format))
        return self.publish("model", summary, {file.name: file.digest for file in self.spec.files})

    def _adapter_base(self, name: str, config: Path) -> tuple[AdapterBase, str | None]:
        """Return the base that the request gives, or else the one that the adapter names, and its quantisation."""
        if self.spec.base is None:
            commit, saved_format = self._named_base(config)
            return {"hub": commit}, saved_format
        base = self.input_artifact(self.spec.base, "model")
        if base.summary.get("base"):
            raise InputError(f"{name} is an adapter of an adapter. Merge the inner one into its base first.")
        return {"artifact": self.spec.base}, base.summary.get("saved_quantization")

    def _format_trained_on(self, paths: Mapping[str, Path], saved_format: str | None) -> str | None:
        """Return the quantisation under which an adapter was trained: what it records, or else its own base's."""
        names_its_base = self.spec.base is None
        return quantization.read_training(paths) or (held_format(saved_format, None) if names_its_base else None)

    def _named_base(self, config: Path) -> tuple[HubCommit, str | None]:
        """Return the hub model that an adapter's settings name, at its commit, and its quantisation."""
        try:
            values = json.loads(config.read_bytes())
            repo = values["base_model_name_or_path"] or ""
            revision = values.get("revision")
        except (ValueError, KeyError, TypeError):
            raise InputError("adapter_config.json does not name a base model. Give it with --base-model.") from None
        try:
            base_config = models.settings_file(repo, revision)
        except OutOfReachError as error:
            raise NotFoundError(f"The adapter needs its base model, or another in --base-model. {error}") from None
        except NotFoundError:
            raise NotFoundError(
                f"The adapter's base model, {repo!r}, is neither a folder nor on the hub. Give it with --base-model."
            ) from None
        saved_format = _stored_format(f"The adapter's base model, {repo},", base_config)
        return {"repo": repo, "commit": models.commit_of(base_config)}, saved_format


class RecipeSpec(Spec):
    """A recipe's text, and the artifacts that it names."""

    text: str
    inputs: list[ArtifactId] = []


class ImportRecipe(JobHandler[RecipeSpec]):
    """Stores a recipe, as an artifact with no files: its spec holds the text, and its lineage is the inputs."""

    kind = "import-recipe"
    spec_type = RecipeSpec

    def finish(self) -> str:
        summary: RecipeSummary = {"inputs": len(self.spec.inputs)}
        return self.publish("recipe", summary, files={})


def _stored_format(name: str, config: Path) -> str | None:
    """Return how a model was quantised, if it was. Refuse one that cannot be read."""
    return stored_format(sanitized_model.read_settings("config.json", config), name)


def _check_shards(name: str, paths: Mapping[str, Path]) -> None:
    """Raise if a model that was saved in several files lacks one."""
    index = "model.safetensors.index.json"
    if index not in paths:
        return
    wanted = sanitized_model.indexed_weight_files(index, paths[index])
    if missing := sorted(wanted - paths.keys()):
        raise InputError(
            f"{name} lacks {len(missing)} of its {len(wanted)} shards, such as {missing[0]}. Copy them in."
        )


def _describe_tower_weights(files: Iterable[Path]) -> list[str]:
    """Return a notice if an adapter has weights for images or sound. A damaged file is named when it is loaded."""
    count = 0
    for path in files:
        with suppress(SafetensorError), safe_open(path, "numpy") as file:
            count += sum(map(is_in_tower, file.offset_keys()))
    if not count:
        return []
    return [f"The adapter has {count:,} weights for images or sound. Rowsift reads only text, and leaves them out."]


def _count_weights(files: Iterable[Path]) -> int | None:
    """Count weights by the files' headers. A damaged file gives None, and is named when the model is loaded."""
    headers: dict[str, tuple[list[int], str]] = {}
    try:
        for path in files:
            with safe_open(path, "numpy") as file:
                tensors = {name: file.get_slice(name) for name in file.offset_keys()}
                headers |= {name: (tensor.get_shape(), tensor.get_dtype()) for name, tensor in tensors.items()}
    except SafetensorError:
        return None
    return count_weights(headers)
