"""Trains SAGE's verifier and generator of variants, and measures both on questions that neither has seen."""

import json
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from rowsift._io import outputs
from rowsift._io.sources import listed, model_inputs
from rowsift._run.artifact import Artifact, check_model_folder
from rowsift._run.run import Run, Settings
from rowsift.errors import InputError
from rowsift.options import Rows, SageTrainOptions, StrPath
from rowsift.results import (
    PassRates,
    SageGeneratorSummary,
    SageStageSummary,
    SageSummary,
    SageVerifierSummary,
    VariantSplitSummary,
)
from rowsift.v1.variantqual_pb2 import Verifier
from rowsift.workflows import _recipes
from rowsift.workflows._augment import LOCAL_BACKENDS, verifier_message

_STAGES = ("verifier", "generator", "grpo")
_STAGE_LABELS = {
    "verifier": "Training the verifier",
    "generator": "Training the generator",
    "grpo": "Reinforcing the generator",
}
_SUMMARY_FILE = "summary.json"


@dataclass(frozen=True, kw_only=True)
class SagePreset:
    """The defaults for one size of run."""

    model: str
    settings_by_stage: Mapping[str, Settings]
    # How many held-out originals each generator is measured on.
    limit: int


_PRESETS = {
    "cpu": SagePreset(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        settings_by_stage={
            "verifier": {"rows": 2400, "batch_size": 8, "learning_rate": 5e-4},
            "generator": {"rows": 1200, "batch_size": 8, "learning_rate": 1e-3},
            "grpo": {"rows": 96, "batch_size": 4, "learning_rate": 1e-4, "samples": 4, "kl": 0.04},
        },
        limit=24,
    ),
    # The model, the row counts, the 8 samples and the use of a KL penalty are the paper's. It gives nothing else.
    "paper": SagePreset(
        model="Qwen/Qwen3-0.6B",
        settings_by_stage={
            "verifier": {"rows": 10_000, "epochs": 2, "batch_size": 32, "learning_rate": 2e-4},
            "generator": {"rows": 5000, "epochs": 2, "batch_size": 32, "learning_rate": 2e-4},
            "grpo": {"rows": 5000, "batch_size": 8, "learning_rate": 1e-5, "samples": 8, "kl": 0.04, "colocate": True},
        },
        limit=200,
    ),
}


@dataclass(frozen=True)
class EarlierTraining:
    """What an earlier run left in the output folder: the stages whose models are still there, and its verifier."""

    stages: Mapping[str, SageStageSummary] = field(default_factory=dict)
    verifier: SageVerifierSummary | None = None


def train(run: Run, variants: Rows, options: SageTrainOptions, output: StrPath | None) -> SageSummary:
    """Run the stages that are asked for, and write their models, the summary and the recipe into `output`.

    Whatever can fail in seconds is done before whatever takes hours.
    """
    settings_by_stage = _resolve_stages(options)
    if output is None:
        return SageTrainer(run, variants, options, settings_by_stage).train_and_measure(None)

    inputs = (variants, options["labels"], *model_inputs(options["model"]))
    folder = outputs.check_folder(output, (_SUMMARY_FILE, _recipes.FILE), inputs)
    for stage in settings_by_stage:
        check_model_folder(folder / _model_folder(stage, settings_by_stage), inputs)
    earlier = _read_earlier_training(folder)
    grpo_starts_from_base = "grpo" in settings_by_stage and "generator" not in settings_by_stage
    if grpo_starts_from_base and options["model"] is None and "generator" in earlier.stages:
        raise InputError(
            f"GRPO would start from the base model, and replace the generator in {folder}. Add the generator stage, "
            "which is not trained again if the store has it, or write somewhere else."
        )

    trainer = SageTrainer(run, variants, options, settings_by_stage)
    recipe = _recipes.text(run, "sage train", {"variants": variants, **trainer.resolved_options()}, folder)
    _write_file(run, folder, _recipes.FILE, recipe)
    summary = trainer.train_and_measure(folder)
    _add_earlier_stages(summary, earlier)
    _write_file(run, folder, _SUMMARY_FILE, outputs.as_json(summary))
    return summary


def _write_file(run: Run, folder: Path, name: str, text: str) -> None:
    with outputs.staged(folder, folder, keep_extensions=True, notice=run.notice) as stage:
        outputs.put(stage / name, text)


def _resolve_stages(options: SageTrainOptions) -> dict[str, dict[str, object]]:
    """Check the options, and return the training settings of each stage that is to run, in order."""
    if options["quantization"]:
        raise InputError(
            "sage train cannot take --quantization, because vLLM serves its adapters on a model that is not quantised. "
            "Leave it out, and to save memory give a smaller --model."
        )
    has_verifier = options["verifier"] is not None
    stages = listed(options["stages"])
    if not stages:
        stages = ["generator", "grpo"] if has_verifier else list(_STAGES)
    for stage in stages:
        if stage not in _STAGES:
            raise InputError(f"There is no stage {stage!r}. Choose from {', '.join(_STAGES)}.")
    trains_verifier = "verifier" in stages
    if trains_verifier and has_verifier:
        raise InputError("--verifier is a finished verifier, and --stages asks to train one. Give one of the two.")
    if not trains_verifier and options["labels"] is not None:
        raise InputError("--labels train the verifier, and that stage does not run. Add it, or leave them out.")
    if "grpo" in stages and not trains_verifier and not has_verifier:
        raise InputError("GRPO needs a verifier for its reward. Add that stage, or give one in --verifier.")
    if options["backend"] is not None and options["backend"] not in LOCAL_BACKENDS:
        raise InputError(f"--backend {options['backend']} cannot run the trained generator. Give vllm or transformers.")
    if options["limit"] is not None and options["limit"] < 0:
        raise InputError(f"--limit cannot be {options['limit']}. Give 1 or more, or 0 to measure no generator.")

    defaults = _PRESETS[options["preset"]].settings_by_stage
    settings_by_stage = {stage: {**defaults[stage], "seed": options["seed"]} for stage in _STAGES if stage in stages}
    for key, value in (options["options"] or {}).items():
        stage, _, name = key.partition(".")
        if not name or stage not in settings_by_stage:
            raise InputError(
                f"--option cannot set {key!r}. Write STAGE.KEY, with one of {', '.join(settings_by_stage)}."
            )
        settings_by_stage[stage][name] = value
    return settings_by_stage


def _model_folder(stage: str, stages: Container[str]) -> str:
    """Return the folder of a stage's model. The last generator has the plain name, which is where `augment` looks."""
    if stage == "generator" and "grpo" in stages:
        return "generator-sft"
    return "generator" if stage == "grpo" else stage


def _read_earlier_training(folder: Path) -> EarlierTraining:
    try:
        summary = json.loads((folder / _SUMMARY_FILE).read_bytes())
        stages = {name: stage for name, stage in summary["stages"].items() if (folder / stage["folder"]).is_dir()}
        return EarlierTraining(stages, summary["verifier"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        # The file is missing, or is not one that this command wrote.
        return EarlierTraining()


def _add_earlier_stages(summary: SageSummary, earlier: EarlierTraining) -> None:
    """Add the figures of those models from an earlier run that this one has not replaced."""
    replaced_folders = {stage["folder"] for stage in summary["stages"].values()}
    kept = {name: stage for name, stage in earlier.stages.items() if stage["folder"] not in replaced_folders}
    stages = kept | summary["stages"]
    summary["stages"] = {name: stages[name] for name in _STAGES if name in stages}
    if "verifier" in kept:
        summary["verifier"] = earlier.verifier


class SageTrainer:
    """One run's stages. Making it reads the inputs and checks every stage, and trains nothing."""

    def __init__(
        self, run: Run, variants: Rows, options: SageTrainOptions, settings_by_stage: Mapping[str, Settings]
    ) -> None:
        self._run = run
        self._options = options
        self._settings_by_stage = settings_by_stage
        preset = _PRESETS[options["preset"]]
        self._model_source = preset.model if options["model"] is None else options["model"]
        self._limit = preset.limit if options["limit"] is None else options["limit"]
        self._stage_summaries: dict[str, SageStageSummary] = {}

        self._variants = run.read_dataset(variants, "variants")
        self._labels = None if options["labels"] is None else run.read_dataset(options["labels"], "labels")
        run.check_columns()
        self._base_model = run.read_model(self._model_source)
        self._given_verifier = None if options["verifier"] is None else run.read_model(options["verifier"])
        self._training_variants = self._split(self._variants, "train")
        self._held_out_originals = self._split(self._variants, "held_out_originals")

        for stage, settings in settings_by_stage.items():
            data = self._training_variants
            run.check_stage(settings, stage=stage, data=data, model=self._base_model, precision=options["precision"])
        has_verifier = "verifier" in settings_by_stage or self._given_verifier is not None
        trains_generator = "generator" in settings_by_stage or "grpo" in settings_by_stage
        self._measures_generators = has_verifier and trains_generator and self._limit > 0
        # Nothing is trained yet, so the base model stands in for both models.
        run.check_augment(
            benchmark=self._held_out_originals,
            backend=options["backend"],
            generator=self._base_model if self._measures_generators else None,
            verifier=self._as_verifier(self._base_model),
        )

    def resolved_options(self) -> dict[str, object]:
        """Return the options for a recipe, with the preset written out, since a later release may change it."""
        stage_options = {
            f"{stage}.{name}": value
            for stage, settings in self._settings_by_stage.items()
            for name, value in settings.items()
            if name != "seed"
        }
        return {
            **self._options,
            "model": self._model_source,
            "limit": self._limit,
            "stages": list(self._settings_by_stage),
            "options": {**stage_options, **(self._options["options"] or {})},
        }

    def train_and_measure(self, folder: Path | None) -> SageSummary:
        """Run each stage, and save its model in `folder` as soon as it is trained."""
        stages = self._settings_by_stage
        verifier: Artifact | None = self._given_verifier
        verifier_summary = None
        if "verifier" in stages:
            examples = self._verifier_examples("train")
            held_out_examples = self._verifier_examples("held_out")
            verifier = self._train_stage("verifier", examples, self._base_model, folder)
            verifier_summary = self._measure_verifier(verifier, held_out_examples)

        generators: dict[str, Artifact] = {"untrained": self._base_model}
        if "generator" in stages:
            generators["sft"] = self._train_stage("generator", self._training_variants, self._base_model, folder)
        if "grpo" in stages:
            name = "sft+grpo" if "sft" in generators else "grpo"
            start = generators.get("sft", self._base_model)
            generators[name] = self._train_stage("grpo", self._training_variants, start, folder, rewarded_by=verifier)

        generator_summaries = []
        if verifier is not None and self._measures_generators:
            generator_summaries = [self._measure_generator(name, model, verifier) for name, model in generators.items()]
        return {
            "format_version": 1,
            "rowsift": version("rowsift"),
            "preset": self._options["preset"],
            "model": self._run.name_of(self._model_source),
            "originals": {
                "train": self._training_variants.summary["originals"],
                "held_out": self._held_out_originals.summary["originals"],
            },
            "stages": self._stage_summaries,
            "verifier": verifier_summary,
            "generators": generator_summaries,
            "notices": self._run.notices,
        }

    def _split(self, rows: Artifact, part: str) -> Artifact[VariantSplitSummary]:
        """Return one side of the split. An original's text decides its side, so the labels and the variants agree."""
        excluded = listed(self._options["exclude"])
        return self._run.split_variants(dataset=rows, part=part, held_out=self._options["held_out"], exclude=excluded)

    def _verifier_examples(self, part: str) -> Artifact:
        """Return one side of the user's labelled rows, or else of valid variants paired with spoiled copies."""
        if self._labels is not None:
            return self._split(self._labels, part)
        return self._run.make_verifier_examples(dataset=self._split(self._variants, part), seed=self._options["seed"])

    def _as_verifier(self, model: Artifact) -> Verifier:
        return verifier_message(model, self._options["aggregation"], self._options["precision"])

    def _train_stage(
        self, stage: str, data: Artifact, start: Artifact, folder: Path | None, rewarded_by: Artifact | None = None
    ) -> Artifact:
        """Train one stage's model, note its figures for the summary, and save it."""
        model = self._run.train_stage(
            _STAGE_LABELS[stage],
            self._settings_by_stage[stage],
            stage=stage,
            data=data,
            model=start,
            verifier=None if rewarded_by is None else self._as_verifier(rewarded_by),
            precision=self._options["precision"],
        )
        trained = model.summary
        summary: SageStageSummary = {
            "rows": trained["rows"],
            "types": trained["types"],
            "steps": trained["steps"],
            "precision": trained["precision"],
            "artifact": model.id,
            "folder": _model_folder(stage, self._settings_by_stage),
            "seconds": model.seconds,
            "settings": model.spec["settings"],
        }
        for key in ("first_loss", "last_loss", "first_reward", "last_reward"):
            if key in trained:
                summary[key] = trained[key]
        self._stage_summaries[stage] = summary
        if folder is not None:
            model.save(folder / summary["folder"])
        return model

    def _measure_verifier(self, verifier: Artifact, examples: Artifact) -> SageVerifierSummary:
        verdicts = self._run.verify("Measuring the verifier", dataset=examples, verifier=self._as_verifier(verifier))
        return {
            "accuracy": verdicts.summary["accuracy"],
            "model_accuracy": verdicts.summary["model_accuracy"],
            "no_verdict": verdicts.summary["no_verdict"],
            "labels": "synthesised" if self._labels is None else "given",
            "artifact": verdicts.id,
        }

    def _measure_generator(self, name: str, generator: Artifact, verifier: Artifact) -> SageGeneratorSummary:
        """Give a generator one attempt at each type that was taught, for each held-out original."""
        first_stage = self._stage_summaries.get("generator") or self._stage_summaries["grpo"]
        is_base_model = name == "untrained"
        # Shortfalls are what is being measured, and no cause for a notice.
        variants = self._run.quiet().augment(
            f"Measuring the {'first' if is_base_model else name} generator",
            benchmark=self._held_out_originals,
            types=list(first_stage["types"]),
            attempts=1,
            limit=self._limit,
            generator=generator,
            verifier=self._as_verifier(verifier),
            backend=self._options["backend"],
            seed=self._options["seed"],
            precision=self._options["precision"],
        )
        summary = variants.summary
        was_trained_before = is_base_model and summary["trained"] and summary["trained"]["generator"]
        return {
            "name": "given" if was_trained_before else name,
            "artifact": variants.id,
            "originals": summary["originals"],
            **_only_pass_rates(summary),
            "types": {type_name: _only_pass_rates(figures) for type_name, figures in summary["types"].items()},
        }


def _only_pass_rates(figures: PassRates) -> PassRates:
    """Return a summary's pass rates, without its other keys."""
    return {
        "attempts": figures["attempts"],
        "outcomes": figures["outcomes"],
        "structural_rate": figures["structural_rate"],
        "pass_rate": figures["pass_rate"],
        "reward": figures["reward"],
    }
