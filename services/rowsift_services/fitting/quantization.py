"""What is recorded about a stored model's quantisation, and what the user is told of it. It loads without torch.

A model's summary has two keys for this. `saved_quantization` is the format of the weights in its files, or in its
base's. An adapter's `quantization` is the format that its base was in while it was trained.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from rowsift._shared.sizes import format_size
from rowsift.errors import InputError
from rowsift.results import ModelSummary
from rowsift_services.modeling.loading.quantization_formats import PACKED_FORMATS, held_format
from rowsift_services.runtime.store.manifests import StoredArtifact

# An adapter keeps its `quantization` in this file too, so that it has it wherever its folder goes.
_RECORD_FILE = "base_quantization.json"
# How Unsloth names its models in nf4.
_NF4_NAME = re.compile(r"-bnb-4bit$")


def format_in_use(model: StoredArtifact, requested: str | None) -> str | None:
    """Return the format that a model's weights were last rounded to, with some value of --quantization."""
    return requested or model.summary.get("saved_quantization")


def notices(model: StoredArtifact, requested: str | None) -> list[str]:
    """Return what a job that runs a model should say, beyond what the user has asked for with --quantization."""
    saved = model.summary.get("saved_quantization")
    texts = [saved_format_notice(saved)] if saved else []
    if requested and saved not in (None, requested):
        texts.append(f"--quantization {requested} rounds weights that were already rounded to {saved}.")
    held = held_format(saved, requested)
    trained_on = model.summary.get("quantization")
    if "base" not in model.summary or trained_on == held:
        return texts
    if trained_on is None:
        texts.append(
            f"The adapter's base is in {held} here, and the adapter does not record that it was trained on that. If "
            "it was not, its results differ somewhat from those on its own base."
        )
    else:
        remedy = " Give --quantization nf4 to match." if trained_on == "nf4" else ""
        texts.append(
            f"The adapter was trained on a base in {trained_on}, and here its base is "
            f"{f'in {held}' if held else 'not quantised'}, so its results differ somewhat.{remedy}"
        )
    return texts


def saved_format_notice(saved: str) -> str:
    """Return the sentence that names a model as quantised."""
    return f"The model is quantised: its weights were saved in {saved}."


def dequantization_notice(saved: str, weight_count: int | None) -> str | None:
    """Return a notice of the memory that a model takes, if that is much more than its files do."""
    if saved in PACKED_FORMATS:
        return None
    sizes = "2 bytes a weight in bfloat16, or 4 in float32"
    if weight_count:
        sizes = f"{format_size(2 * weight_count)} in bfloat16, or {format_size(4 * weight_count)} in float32"
    return f"Weights in {saved} are dequantised on loading. Without --quantization nf4, the model takes {sizes}."


def refuse_if_packed(model: StoredArtifact, purpose: str) -> None:
    """Refuse a model whose weights stay quantised, for a purpose that changes them. `purpose` starts a sentence."""
    if (saved := model.summary.get("saved_quantization")) in PACKED_FORMATS:
        raise InputError(
            f"{purpose} needs weights that can be changed, and the model was saved in {saved}. Give the model that it "
            "was made from; for an adapter, with --base-model."
        )


def record_training(start_model: StoredArtifact, requested: str | None, summary: ModelSummary, folder: Path) -> None:
    """Write into a new adapter's summary and its folder what its base was held in, if that was quantised."""
    if saved := start_model.summary.get("saved_quantization"):
        summary["saved_quantization"] = saved
    if held := held_format(saved, requested):
        summary["quantization"] = held
        (folder / _RECORD_FILE).write_text(json.dumps({"format": held}))


def read_training(adapter_files: Mapping[str, Path]) -> str | None:
    """Return the format that an adapter's base was in while it was trained, if its files show that it was quantised."""
    if _RECORD_FILE not in adapter_files:
        base_name = json.loads(adapter_files["adapter_config.json"].read_bytes()).get("base_model_name_or_path")
        return "nf4" if _NF4_NAME.search(str(base_name)) else None
    try:
        recorded = json.loads(adapter_files[_RECORD_FILE].read_bytes())["format"]
    except (ValueError, KeyError, TypeError):
        recorded = None
    if recorded not in PACKED_FORMATS:
        raise InputError(f"The adapter's {_RECORD_FILE} is damaged. Copy it again, or delete it.")
    return str(recorded)
