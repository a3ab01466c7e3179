"""One command's inputs: a user's rows, scores and models become artifacts, with notices on the way.

A source is whatever the user gave: a path, a hub id, an artifact or its id, rows in memory, or a list of these.
"""

import copy
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from rowsift._io import converters, in_memory, row_files, sources
from rowsift._run.artifact import RECEIPT, Artifact, SummaryT, check_base, name_of
from rowsift._run.fields import SubjectFields
from rowsift._run.jobs import RunBase
from rowsift._run.messages import build
from rowsift._run.pins import ALL_ROWS, EXAMPLES, MODEL, MODEL_WITH_OPTIMIZER, TEST_ITEMS, InputRead, Pins
from rowsift._shared.wire import MOMENTS_FILE, STEPS_FILE, file_digest, is_weights_file, short_id
from rowsift._transport.connection import Connection
from rowsift.errors import InputError, NotFoundError, _writing
from rowsift.options import StrPath
from rowsift.results import DatasetSummary, ModelSummary, ScoresSummary
from rowsift.v1 import artifacts_pb2, common_pb2, evaluation_pb2

_LM_EVAL = "lm-eval:"
_ROLES_BY_PART = {"PART_TEST": TEST_ITEMS, "PART_EXAMPLES": EXAMPLES}


class InputReader(RunBase):
    """The part of a `Run` that uploads the user's inputs, and remembers where each came from."""

    def __init__(
        self,
        connection: Connection,
        execution: common_pb2.Execution,
        *,
        progress: bool,
        columns: Mapping[str, str] | None = None,
        fresh: bool = False,
        base_model: object = None,
        template: StrPath | None = None,
        pins: Pins | None = None,
    ) -> None:
        """`base_model` is the base of every adapter, and `template` is the prompt format if the user has given one."""
        super().__init__(connection, execution, progress=progress, fresh=fresh)
        self.pins = pins or Pins()
        if not fresh:
            self.salt = self.pins.salt
        self._reads: list[InputRead] = []
        self._base_model = base_model
        self._reads_weights = True
        self._has_template = template is not None
        self._columns = dict(columns or {})
        # The keys of `columns` that have fitted an input so far.
        self._mapped_fields: set[str] = set()
        # The inputs' own columns, in the order in which they were first seen.
        self._seen_columns: dict[str, None] = {}
        # The digest of each file that was uploaded.
        self.digests: dict[Path, str] = {}
        # For each hub id, and each set of rows in memory, a name that will always mean the same.
        self._pinned_names: list[tuple[object, str]] = []

    def name_of(self, source: object) -> str | None:
        """Return what a summary calls an input."""
        return self.pins.find(source).name or name_of(source)

    def pinned_name(self, source: object) -> object:
        """Return a hub id with its commit, or the artifact id of rows in memory. Any other source is returned as is."""
        for known, name in self._pinned_names:
            if _is_same_source(known, source):
                return name
        return source

    def reads_of(self, source: object) -> dict[str, InputRead]:
        """Return the first time that this run has read a source in each role."""
        return {read.role: read for read in reversed(self._reads) if _is_same_source(read.source, source)}

    def store_recipe(self, text: str, input_ids: Sequence[str]) -> Artifact:
        """Store a recipe, with the artifacts that it names as its lineage."""
        request = artifacts_pb2.ImportRecipeRequest(spec=artifacts_pb2.ImportRecipeSpec(text=text, inputs=input_ids))
        return self._await_job("Storing the recipe", self.connection.artifacts.ImportRecipe, request)

    def _read_and_record(
        self, source: object, role: str, read: Callable[[object], Artifact[SummaryT]]
    ) -> Artifact[SummaryT]:
        """Read a source in a role. A pinned input gives the same artifact and notices as the user's own source."""
        notice_count = len(self.notices)
        part = self.pins.find(source).parts.get(role, source)
        for text in self.pins.find(part).notices:
            self.notice(text)
        artifact = read(part)
        self._reads.append(InputRead(source, role, artifact.id, self.notices[notice_count:]))
        return artifact

    # Rows

    def read_dataset(
        self, source: object, name: str, part: str = "PART_UNSPECIFIED", *, as_is: bool = False
    ) -> Artifact[DatasetSummary]:
        """Read a source of rows, or a list of sources as one dataset. `name` is what messages call it.

        `as_is` is for rows of Rowsift's own making, to which the user's columns do not apply.
        """
        role = _ROLES_BY_PART.get(part, ALL_ROWS)
        return self._read_and_record(source, role, lambda rows: self._read_rows(rows, name, part, as_is))

    def _read_rows(self, source: object, name: str, part: str, as_is: bool) -> Artifact[DatasetSummary]:
        members = sources.several(source) if sources.is_list(source) else []
        if len(members) == 1:
            _refuse_bare_text(members[0], name)
            return self.read_dataset(members[0], name, part, as_is=as_is)
        stored = self._find_stored(source, "dataset")
        if stored is not None:
            self._mapped_fields.update(stored.summary.get("mapped", ()))
            return stored
        if isinstance(source, str) and source.startswith(_LM_EVAL):
            request = build(evaluation_pb2.ImportTaskRequest, name=source.removeprefix(_LM_EVAL))
            return self._await_job(f"Reading {source}", self.connection.evaluation.ImportTask, request)

        spec: dict[str, object] = {"part": part, "columns": {} if as_is else self._columns}
        if members:
            with _scratch_folder() as scratch:
                paths = self._gather_paths(members, name, scratch, part, as_is)
                return self._import_files(row_files.find(paths, scratch), name, spec)
        if paths := sources.local_paths(source):
            return self._import_files(row_files.find(paths), name, spec)
        if isinstance(source, str | os.PathLike):
            return self._import_hub_dataset(source, name, spec)
        dataset = self._import_dataset(name, spec | {"files": self._upload_rows(source, name)})
        self._pinned_names.append((source, dataset.id))
        return dataset

    def read_test_items(self, source: object, examples: object, shots: int | None) -> tuple[Artifact, Artifact | None]:
        """Return a benchmark's items, and the worked examples to go before them.

        Those are the `examples` given, or else the benchmark's own if it has some and needs them.
        """
        items = self.read_dataset(source, "benchmark", "PART_TEST")
        if examples is not None:
            return items, self.read_dataset(examples, "examples")
        needs_examples = items.summary.get("free_answers") if shots is None else shots
        # A stored dataset holds the test items alone.
        can_read_examples = not _is_stored(source) or EXAMPLES in self.pins.find(source).parts
        if needs_examples and items.summary.get("has_examples") and can_read_examples:
            return items, self.read_dataset(source, "examples", "PART_EXAMPLES")
        return items, None

    def check_columns(self) -> None:
        """Refuse a --column that fitted no input. One mapping serves them all, so call this once all are read."""
        unused_fields = sorted(self._columns.keys() - self._mapped_fields)
        if unused_fields:
            field = unused_fields[0]
            columns = ", ".join(map(repr, self._seen_columns)) or "fixed already"
            raise InputError(
                f"--column {field}={self._columns[field]} fits no input. The columns are {columns}. Name one of them."
            )

    def _gather_paths(self, members: Sequence[object], name: str, scratch: Path, part: str, as_is: bool) -> list[Path]:
        """Return the paths of a list of sources. A member that is not on this machine's disk is saved in `scratch`."""
        paths = []
        saved_ids = set()
        for number, member in enumerate(members, 1):
            _refuse_bare_text(member, name)
            if local_paths := sources.local_paths(member):
                paths += local_paths
                continue
            dataset = self.read_dataset(member, name, part, as_is=as_is)
            if "task" in dataset.summary:
                raise InputError(f"{member} is an lm-eval task, and cannot be joined with other rows. Give it alone.")
            if dataset.id not in saved_ids:
                saved_ids.add(dataset.id)
                path = scratch / f"source-{number}.jsonl"
                dataset.save(path)
                paths.append(path)
        return paths

    def _import_files(
        self, files: row_files.RowFiles, name: str, spec: Mapping[str, object]
    ) -> Artifact[DatasetSummary]:
        for text in files.notices:
            self.notice(text)
        dataset = self._import_dataset(name, {**spec, "files": self._upload(files.paths), "found": files.found})
        dataset.notices = [*files.notices, *dataset.notices]
        return dataset

    def _import_hub_dataset(self, hub_id: StrPath, name: str, spec: Mapping[str, object]) -> Artifact[DatasetSummary]:
        hub = sources.hub_parts(hub_id, "file or folder")
        config = hub.pop("config", None)
        split = hub.pop("split", None)
        dataset = self._import_dataset(name, {**spec, "hub": hub, "config": config, "split": split})
        self._pinned_names.append((hub_id, sources.at_commit(str(hub_id), dataset.spec["hub"]["revision"])))
        return dataset

    def _import_dataset(self, name: str, spec: Mapping[str, object]) -> Artifact[DatasetSummary]:
        request = artifacts_pb2.ImportDatasetRequest(spec=build(artifacts_pb2.ImportDatasetSpec, **spec))
        dataset = self._await_job(f"Reading the {name}", self.connection.artifacts.ImportDataset, request)
        self._mapped_fields.update(dataset.summary["mapped"])
        self._seen_columns.update(dict.fromkeys(dataset.summary["columns"]))
        return dataset

    # Scores

    def read_scores(
        self, source: object, pool: Artifact | None = None, *, by: str | None = None, lowest: bool = False
    ) -> Artifact[ScoresSummary]:
        """Read a score for each row: from files, from memory, from the store, or with no source from the pool itself.

        `by` names the column that holds the figure, and `lowest` ranks the lowest figure first.
        """
        stored = self._find_stored(source)
        if stored and stored.kind == "scores" and by is None and not lowest:
            return stored
        files = self._stored_figures(stored) if stored else self._upload_scores(source, pool)
        # Only a figure that is asked for by name, or that the store vouches for, may be missing for some rows.
        may_have_gaps = by is not None or stored is not None
        spec = build(
            artifacts_pb2.ImportScoresSpec,
            files=files,
            column=by,
            lowest_first=lowest or None,
            pool=pool if may_have_gaps else None,
        )
        request = artifacts_pb2.ImportScoresRequest(spec=spec)
        scores = self._await_job("Reading the scores", self.connection.artifacts.ImportScores, request)
        if not (stored or isinstance(source, str | os.PathLike | None)):
            self._pinned_names.append((source, scores.id))
        return scores

    def _upload_scores(self, source: object, pool: Artifact | None) -> list[artifacts_pb2.File]:
        if source is None:
            return []
        if not isinstance(source, str | os.PathLike):
            with _scratch_folder() as scratch:
                path = in_memory.save_scores(source, scratch, len(pool) if pool else None)
                return self._upload_from_memory(path, "the scores")
        paths = sources.local_paths(source)
        if not paths:
            raise NotFoundError(
                f"There is no file of scores at {str(source)!r}. Check the path; or for a column of the pool, use --by."
            )
        with converters.without_pickles(sources.score_files(paths)) as plain_files:
            return self._upload(plain_files)

    def _stored_figures(self, artifact: Artifact) -> list[artifacts_pb2.File]:
        """Return an artifact's records as a file to read scores from."""
        if artifact.kind != "dataset":
            name = f"{short_id(artifact.id)}.parquet"
            if self.connection.python_terms:
                self.connection.python_terms.note_in_memory(name, "the scores")
            return [artifacts_pb2.File(name=name, digest=artifact._table_digest)]
        with _scratch_folder() as scratch:
            path = scratch / f"{short_id(artifact.id)}.jsonl"
            artifact.save(path)
            return self._upload_from_memory(path, "the scores")

    # Models

    def without_weights(self) -> Self:
        """Return a view that reads only a model's configuration and tokenizer, which is enough to plan its jobs."""
        view = copy.copy(self)
        view._reads_weights = False
        return view

    def read_subject(self, source: object) -> SubjectFields:
        """Return the fields of an evaluation that say what answers: a model, or a hosted one written endpoint:NAME."""
        endpoint = sources.endpoint_name(source)
        if endpoint is not None:
            return {"endpoint": endpoint}
        return {"model": self.read_model(source)}

    def read_model(
        self, source: object, *, with_training: bool = False, own_base: bool = False
    ) -> Artifact[ModelSummary]:
        """Read a model or an adapter, from a folder, the hub or the store.

        `with_training` also sends a folder's optimiser state, which is twice the size of what was trained. `own_base`
        is for a model that the user's --base-model is not about.
        """
        role = MODEL_WITH_OPTIMIZER if with_training else MODEL
        return self._read_and_record(source, role, lambda model: self._read_model(model, with_training, own_base))

    def _read_model(self, source: object, with_training: bool, own_base: bool) -> Artifact[ModelSummary]:
        if sources.endpoint_name(source) is not None:
            raise InputError(f"{source} is a hosted model, which only `eval` can use. Give one whose weights you have.")
        given_base = None if own_base else self._base_model
        stored = self._find_stored(source, "model")
        if stored is not None:
            model = stored
        elif not isinstance(source, str | os.PathLike):
            raise InputError(f"Cannot use a {type(source).__name__} as the model. Give its folder or its hub id.")
        elif folder := sources.as_path(source):
            model = self._import_model_folder(folder, given_base, with_training)
        else:
            model = self._import_hub_model(source, given_base)
        if given_base is not None and (stored is not None or "base" not in model.summary):
            self.notice(f"--base-model is for an adapter from another trainer, and is not used for {source}.")
        return model

    def _import_hub_model(self, hub_id: StrPath, given_base: object) -> Artifact[ModelSummary]:
        parts = sources.hub_parts(hub_id, "model")
        hub = {"repo": parts["repo"], "revision": parts.get("revision")}
        base = None if given_base is None else self.read_model(given_base, own_base=True)
        model = self._import_model({"hub": hub, "base": base})
        self._pinned_names.append((hub_id, sources.at_commit(str(hub_id), model.summary["hub"]["commit"])))
        return model

    def _import_model_folder(self, folder: Path, given_base: object, with_training: bool) -> Artifact[ModelSummary]:
        files = sources.model_files(folder)
        if not self._reads_weights:
            base = self._read_adapter_base(folder, given_base) if "adapter_config.json" in files else None
            settings = {name: path for name, path in files.items() if not is_weights_file(name)}
            return self._import_model({"files": self._upload(settings), "base": base})
        if with_training:
            files |= self._find_optimizer_files(folder)
        base = None
        if "adapter_config.json" in files:
            base = self._read_adapter_base(folder, given_base)
            if not (self._has_template or (folder / RECEIPT).exists() or sources.has_template(files)):
                self.notice(
                    f"{folder} does not say which prompt format it was trained in. Its base model's chat template is "
                    "used, or with none the bare text. If it had another, give that with --template and --system."
                )
        with converters.with_safe_weights(folder, files) as safe_files:
            model = self._import_model({"files": self._upload(safe_files), "base": base})
        self.connection.model_folders[model.id] = folder.resolve()
        return model

    def _find_optimizer_files(self, folder: Path) -> dict[str, Path]:
        """Return the optimiser state that `rowsift train` saved in a model's folder, if any."""
        files = {name: folder / name for name in (MOMENTS_FILE, STEPS_FILE) if (folder / name).is_file()}
        if MOMENTS_FILE not in files and (folder / "optimizer.pt").exists():
            self.notice(f"{folder / 'optimizer.pt'} does not say which weights its moments are for, and is not read.")
        return files

    def _read_adapter_base(self, adapter: Path, given_base: object) -> Artifact | None:
        """Read the base that the user gave, or else the one that an adapter names. None leaves it to the server."""
        if given_base is not None:
            return self.read_model(given_base, own_base=True)
        named_base = sources.adapter_base(adapter)
        if not named_base:
            return None
        base = self.read_model(named_base, own_base=True)
        if self._reads_weights:
            check_base(adapter, base)
        return base

    def _import_model(self, spec: Mapping[str, object]) -> Artifact[ModelSummary]:
        config_only = None if self._reads_weights else True
        message = build(artifacts_pb2.ImportModelSpec, config_only=config_only, **spec)
        request = artifacts_pb2.ImportModelRequest(spec=message)
        return self._await_job("Fetching the model", self.connection.artifacts.ImportModel, request)

    # The store

    def _find_stored(self, source: object, kind: str | None = None) -> Artifact[Any] | None:
        """Return the artifact that a source is or names, or None. With `kind`, it must be of that kind."""
        if not _is_stored(source):
            return None
        artifact = Artifact(self.connection, source.id if isinstance(source, Artifact) else str(source))
        if kind and artifact.kind != kind:
            raise InputError(f"{artifact.id} is not a {kind} artifact. Give an id that starts with '{kind}-'.")
        return artifact

    def _upload_rows(self, rows: object, name: str) -> list[artifacts_pb2.File]:
        """Upload rows that are in memory."""
        with _scratch_folder() as scratch:
            return self._upload_from_memory(in_memory.save_rows(rows, scratch, name), f"the {name}")

    def _upload_from_memory(self, path: Path, description: str) -> list[artifacts_pb2.File]:
        """Upload a file that only stands for something that the user gave, which messages call `description`."""
        files = self._upload({path.name: path})
        if self.connection.python_terms:
            self.connection.python_terms.note_in_memory(path.name, description)
        return files

    def _upload(self, files: Mapping[str, Path]) -> list[artifacts_pb2.File]:
        """Send the files that the store lacks, and return the names and digests of them all."""
        if self.connection.python_terms:
            self.connection.python_terms.note_files(files)
        digests = {}
        for name, path in files.items():
            if not path.is_file():
                raise InputError(f"{path} is a pipe or a device, which cannot be read twice. Save it as a file.")
            try:
                digests[name] = file_digest(path)
            except OSError as error:
                raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
            self.digests[path] = digests[name]
        self.connection.upload({digest: files[name] for name, digest in digests.items()})
        return [artifacts_pb2.File(name=name, digest=digest) for name, digest in digests.items()]


def _is_same_source(first: object, second: object) -> bool:
    # Frames and arrays do not compare with ==.
    are_names = isinstance(first, str | os.PathLike) and isinstance(second, str | os.PathLike)
    return first is second or (are_names and first == second)


def _is_stored(source: object) -> bool:
    return isinstance(source, Artifact) or sources.is_artifact_id(source)


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    with _writing("a temporary file"), tempfile.TemporaryDirectory(prefix="rowsift-") as folder:
        yield Path(folder)


def _refuse_bare_text(member: object, name: str) -> None:
    """Refuse a list of bare texts, which would be taken for paths."""
    if not isinstance(member, str):
        return
    looks_like_path = re.search(r"[/:*?]|\.\w", member)
    if not (looks_like_path or sources.local_paths(member) or sources.is_artifact_id(member)):
        raise NotFoundError(
            f"A list of names or texts is given as the {name}, and there is no file or folder at {member[:80]!r}. "
            'Check the path; or for rows, give dicts such as {"text": ...}.'
        )
