"""Writes variants and judges them, with the models that the user's options stand for."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Unpack

from rowsift._io import outputs
from rowsift._io.sources import as_path, listed, model_inputs
from rowsift._run.artifact import Artifact
from rowsift._run.fields import AugmentFields
from rowsift._run.messages import build
from rowsift._run.run import Run
from rowsift.errors import InputError
from rowsift.options import AugmentOptions, Rows, StrPath, VerifyOptions
from rowsift.results import VariantsSummary, VerdictsSummary
from rowsift.v1.variantqual_pb2 import Verifier

ModelRole = Literal["verifier", "generator"]

# Any other back end is an endpoint, which has a model of its own.
LOCAL_BACKENDS = ("vllm", "transformers")
_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True, kw_only=True)
class VariantModels:
    """The user's choice of a generator and a verifier. Neither is read until it is needed."""

    # An instruction model for both roles, or a folder that `sage train` wrote.
    shared: object
    # The flag that gives `shared`, for messages.
    shared_flag: str = "--model"
    # Each of these replaces `shared` in one role.
    verifier: object = None
    generator: object = None
    aggregation: str | None = None
    precision: str
    quantization: str | None = None

    def read(self, run: Run, role: ModelRole) -> Artifact:
        """Return the model for a role."""
        if self._own_source(role) is None and self.shared is None:
            run.notice(
                f"No {self.shared_flag} is given, so {_DEFAULT_MODEL} stands in. It is small: expect poor variants."
            )
        source = self._source(role)
        # A pinned recipe names one artifact for a folder of `sage train`, and lists both models as its parts.
        return run.read_model(run.pins.find(source).parts.get(role, source))

    def read_verifier(self, run: Run) -> Verifier:
        return verifier_message(self.read(run, "verifier"), self.aggregation, self.precision, self.quantization)

    def local_files(self, roles: Sequence[ModelRole]) -> list[Path]:
        """Return the files that the models for some roles are made of, which no output may replace."""
        return [file for role in roles for file in model_inputs(self._source(role))]

    def _own_source(self, role: ModelRole) -> object:
        return self.verifier if role == "verifier" else self.generator

    def _source(self, role: ModelRole) -> object:
        if self._own_source(role) is not None:
            return self._own_source(role)
        if self.shared is None:
            return _DEFAULT_MODEL
        folder = as_path(self.shared)
        if folder is None or not _is_sage_folder(folder):
            return self.shared
        if not (folder / role).is_dir():
            raise InputError(f"{folder} has no {role}. Train that stage too, or give a model in --{role}.")
        return folder / role


def _is_sage_folder(folder: Path) -> bool:
    return (folder / "verifier").is_dir() or (folder / "generator").is_dir()


def verifier_message(
    model: Artifact, aggregation: str | None, precision: str, quantization: str | None = None
) -> Verifier:
    return build(Verifier, model=model, aggregation=aggregation, precision=precision, quantization=quantization)


def augment(run: Run, benchmark: Rows, options: AugmentOptions, output: StrPath | None) -> Artifact[VariantsSummary]:
    """Write variants of a benchmark's questions, and save them and the rejected attempts where that is asked for."""
    models = VariantModels(
        shared=options["model"],
        generator=options["generator"],
        verifier=options["verifier"],
        aggregation=options["aggregation"],
        precision=options["precision"],
        quantization=options["quantization"],
    )
    types = listed(options["types"])
    roles = _needed_roles(run, models, types, options["backend"])
    if not roles:
        run.notice_no_model("These types need no model", models.quantization)
    elif models.quantization and "generator" not in roles:
        run.notice("The endpoint has its own generator, so --quantization applies only to the verifier.")
    model_files = models.local_files(roles)
    outputs.check_files((output, options["rejected"]), (benchmark, *model_files))
    originals = run.read_dataset(benchmark, "benchmark", "PART_TEST")
    run.check_columns()
    variants = write_variants(
        run,
        models,
        benchmark=originals,
        types=types,
        quota=options["quota"],
        attempts=options["attempts"],
        limit=options["limit"],
        threshold=options["threshold"],
        backend=options["backend"],
        temperature=options["temperature"],
        seed=options["seed"],
    )
    if options["rejected"] is not None:
        variants._save_rejected(options["rejected"])
    if output is not None:
        check_any_accepted(variants, consequence=f"{output} is not written")
        variants.save(output)
    return variants


def write_variants(run: Run, models: VariantModels, **spec: Unpack[AugmentFields]) -> Artifact[VariantsSummary]:
    """Run the job that writes variants, with whichever of the models its types need."""
    roles = _needed_roles(run, models, spec["types"], spec["backend"])
    spec["verifier"] = models.read_verifier(run) if "verifier" in roles else None
    spec["generator"] = models.read(run, "generator") if "generator" in roles else None
    spec["precision"] = models.precision
    spec["quantization"] = models.quantization if "generator" in roles else None
    return run.augment("Writing variants", **spec)


def read_models(run: Run, models: VariantModels, types: Sequence[str], backend: str | None) -> None:
    """Read the models that `write_variants` will need, so that a mistake in them shows before any long work."""
    for role in _needed_roles(run, models, types, backend):
        models.read(run, role)


def check_any_accepted(variants: Artifact, consequence: str) -> None:
    """Raise an error if there is no variant. `consequence` says what cannot be done without one."""
    if len(variants) == 0:
        raise InputError(
            f"No variant was accepted, so {consequence}. The notes above say why for each type. Try trained models, "
            "other --types, or `rowsift augment` with more --attempts."
        )


def _needed_roles(run: Run, models: VariantModels, types: Sequence[str], backend: str | None) -> list[ModelRole]:
    """Return the roles that a model must fill to write these types. No types stands for SAGE's seven."""
    needs_model = {variant_type.name: variant_type.needs_model for variant_type in run.list_variant_types()}
    for name in types:
        if name not in needs_model:
            raise InputError(f"There is no variant type {name!r}. Choose from {', '.join(needs_model)}.")
    if types and not any(needs_model[name] for name in types):
        return []
    uses_endpoint = backend is not None and backend not in LOCAL_BACKENDS
    # A generator that is given beside an endpoint is sent all the same, for the service to refuse.
    if uses_endpoint and models.generator is None:
        return ["verifier"]
    return ["verifier", "generator"]


def verify(run: Run, variants: Rows, options: VerifyOptions, output: StrPath | None) -> Artifact[VerdictsSummary]:
    """Judge each variant, and save the verdicts if that is asked for."""
    models = VariantModels(
        shared=options["model"],
        verifier=options["verifier"],
        aggregation=options["aggregation"],
        precision=options["precision"],
        quantization=options["quantization"],
    )
    outputs.check_files((output,), (variants, *models.local_files(["verifier"])))
    dataset = run.read_dataset(variants, "variants", "PART_TEST")
    run.check_columns()
    verifier = models.read_verifier(run)
    verdicts = run.verify(
        "Verifying", dataset=dataset, verifier=verifier, threshold=options["threshold"], limit=options["limit"]
    )
    if output is not None:
        verdicts.save(output)
    return verdicts
