"""Renames an adapter's layers between a multimodal wrapper and the text model that Rowsift takes out of it.

Adapters are saved under the wrapper's names, which vLLM and other trainers use. One is loaded under either.
"""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors.torch
from torch import nn

from rowsift_services.modeling.loading import names
from rowsift_services.modeling.loading.wrappers import Origin

if TYPE_CHECKING:
    from peft import PeftConfig

# Weights of vision and audio towers are loaded under this name, which no module has.
LEFT_OUT = "left_out."
# What peft's `load_adapter` needs to find the text model's layers. It uses the first expression that matches.
KEY_MAPPING = {f"^{names.TOWER_PREFIX}": rf"{LEFT_OUT}\g<0>"} | {
    f"^{re.escape(prefix)}": own_prefix for prefix, own_prefix in names.TEXT_PREFIXES.items()
}


def saved_names(network: nn.Module, decoder_name: str) -> dict[str, str]:
    """Return, for each of a text model's modules and parameters, the name by which an adapter's settings know it."""
    own_names = [name for name, _ in (*network.named_modules(), *network.named_parameters()) if name]
    return {name: re.sub(r"^model\b", decoder_name, name) for name in own_names}


def retarget(config: "PeftConfig", network: nn.Module, saved: dict[str, str]) -> None:
    """Rewrite an adapter's settings so that they choose the same layers in the text model, and in any wrapper of it.

    The settings may hold regular expressions, which cannot be renamed. So they are matched against the `saved` names,
    as peft would do, and replaced by what they match.
    """
    from peft.tuners.tuners_utils import check_target_module_exists
    from peft.utils.other import get_pattern_key

    modules = [name for name, _ in network.named_modules() if name]
    targets = modules
    if config.target_modules and config.target_modules != "all-linear":
        targets = [name for name in modules if check_target_module_exists(config, saved[name])]
        config.target_modules = set(map(portable_name, targets))
        for setting in ("exclude_modules", "layers_to_transform", "layers_pattern"):
            if hasattr(config, setting):
                setattr(config, setting, None)
    if getattr(config, "target_parameters", None):
        targets = targets + [name for name, _ in network.named_parameters()]
    for setting in ("rank_pattern", "alpha_pattern"):
        if values := getattr(config, setting, None):
            keys = {name: get_pattern_key(values, saved[name]) for name in targets}
            matched = {re.escape(portable_name(name)): values[key] for name, key in keys.items() if key in values}
            setattr(config, setting, matched)
    for setting in ("modules_to_save", "target_parameters", "feedforward_modules", "trainable_token_indices"):
        value = getattr(config, setting, None)
        if isinstance(value, dict):
            setattr(config, setting, {_own_name(name): tokens for name, tokens in value.items()})
        elif isinstance(value, list | set) and all(isinstance(name, str) for name in value):
            setattr(config, setting, type(value)(map(_own_name, value)))
    if whole_layers := getattr(config, "modules_to_save", None):
        config.modules_to_save = [ending for ending in whole_layers if any(name.endswith(ending) for name in modules)]


def portable_name(name: str) -> str:
    """Return the end of a layer's name, which is the same in a text model and in its wrapper."""
    return name.removeprefix("model.")


def rename_for_wrapper(weights_file: Path, settings: dict[str, object], origin: Origin) -> None:
    """Give a saved adapter's weights the wrapper's names, and keep its `settings` from choosing any tower's layers."""
    weights = {
        names.PEFT_PREFIX + origin.name_in_wrapper(name.removeprefix(names.PEFT_PREFIX)): weight.clone()
        for name, weight in safetensors.torch.load_file(weights_file).items()
    }
    safetensors.torch.save_file(weights, weights_file, metadata={"format": "pt"})
    for setting in ("target_modules", "target_parameters"):
        if isinstance(targets := settings.get(setting), list):
            settings[setting] = sorted(map(portable_name, targets))
    if isinstance(tables := settings.get("trainable_token_indices"), dict):
        settings["trainable_token_indices"] = {portable_name(name): tokens for name, tokens in tables.items()}
    if origin.dropped_names and "exclude_modules" in settings:
        settings["exclude_modules"] = rf"({'|'.join(map(re.escape, origin.dropped_names))})\..*"


def _own_name(name: str) -> str:
    """Return the text model's name for a layer whose name in a wrapper ends with `name`."""
    if name.startswith("language_model.") and names.text_name(name) == name:
        name = f"model.{name}"
    own_name = names.text_name(name)
    return portable_name(own_name) if own_name.startswith("model.layers.") else own_name
