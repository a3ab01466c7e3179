"""Builds variants and judges them, with the models that the user's arguments stand for."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rowsift import _outputs
from rowsift._artifact import Artifact
from rowsift._places import StrPath
from rowsift._sources import as_path, model_inputs
from rowsift._variant_steps import Names, VariantSteps, judged_by, listed
from rowsift.errors import InputError
from rowsift.v1 import variantqual_pb2

_UNTRAINED = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True, kw_only=True)
class Models:
    # An instruction model for both roles, or a folder that `sage train` wrote.
    both: Any
    verifier: Any
    generator: Any = None
    aggregation: str | None
    precision: str

    def source(self, role: str) -> Any:
        if (own := getattr(self, role)) is not None:
            return own
        folder = as_path(self.both)
        if not (folder and any((folder / one).is_dir() for one in ("verifier", "generator"))):
            return _UNTRAINED if self.both is None else self.both
        if not (folder / role).is_dir():
            raise InputError(f"{folder} has no {role}. Train that stage too, or give a model in --{role}.")
        return folder / role

    def files(self, *roles: str) -> list[Path]:
        return [file for role in roles for file in model_inputs(self.source(role))]

    def judge(self, steps: VariantSteps) -> variantqual_pb2.Verifier:
        return judged_by(self.fetch(steps, "verifier"), self.aggregation, self.precision)

    def fetch(self, steps: VariantSteps, role: str) -> Artifact:
        if getattr(self, role) is None and self.both is None:
            steps.notice(f"No --model is given, so {_UNTRAINED} stands in. It is small: expect poor variants.")
        return steps.model(self.source(role))


def augment(
    steps: VariantSteps,
    benchmark: Any,
    types: Names,
    models: Models,
    settings: Mapping[str, Any],
    output: StrPath | None,
    rejected: StrPath | None,
) -> Artifact:
    names, known = listed(types), {one["name"]: one["needs_model"] for one in steps.types()}
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"There is no variant type {unknown[0]!r}. Choose from {', '.join(known)}.")
    roles = ["verifier"] if not names or any(known[name] for name in names) else []
    # An endpoint has its own model. One that is given beside it is left for the service to refuse.
    if roles and (settings["backend"] in (None, "vllm", "transformers") or models.generator is not None):
        roles.append("generator")
    _outputs.check_files((output, rejected), (benchmark, *models.files(*roles)))
    originals = steps.dataset(benchmark, "benchmark", "PART_TEST")
    steps.check_columns()
    built = steps.augment(
        "Writing variants",
        benchmark=originals,
        types=names,
        verifier=models.judge(steps) if roles else None,
        generator=models.fetch(steps, "generator") if "generator" in roles else None,
        precision=models.precision,
        **settings,
    )
    if rejected is not None:
        built._save_rejected(rejected)
    if output is not None:
        if not built.summary["rows"]:
            raise InputError(
                f"No variant was accepted, so {output} is not written. The notes above say why for each type. Try "
                "trained models, more --attempts or other --types."
            )
        built.save(output)
    return built


def verify(
    steps: VariantSteps, variants: Any, models: Models, settings: Mapping[str, Any], output: StrPath | None
) -> Artifact:
    _outputs.check_files((output,), (variants, *models.files("verifier")))
    rows = steps.dataset(variants, "variants", "PART_TEST")
    steps.check_columns()
    verdicts = steps.verify("Verifying", dataset=rows, verifier=models.judge(steps), **settings)
    if output is not None:
        verdicts.save(output)
    return verdicts
