"""Prepares a model for training, and saves it as transformers and peft expect."""

import json
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors import safe_open
from transformers.pytorch_utils import Conv1D

from rowsift.errors import InputError
from rowsift_services.modeling.model import load_network
from rowsift_services.training.settings import Settings


def prepare(base: Path, adapter: Path | None, settings: Settings, precision: str, device: str | None = None) -> Any:
    if settings.tuning == "full":
        # A small step vanishes in bfloat16's eight bits, so only the arithmetic may use it.
        network = load_network(base, adapter, "float32" if precision == "bfloat16" else precision, device=device)
        return (network.merge_and_unload() if adapter else network).requires_grad_(True)
    network = load_network(base, adapter, precision, trainable=True, device=device)
    if adapter:
        return network
    names = [name.strip() for name in settings.lora_modules.split(",")]
    if names != ["all-linear"]:
        _check_modules(network, names)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        lora_dropout=settings.lora_dropout,
        target_modules="all-linear" if names == ["all-linear"] else names,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in network.modules()),
    )
    torch.manual_seed(settings.seed)
    return get_peft_model(network, config)


def _check_modules(network: Any, names: list[str]) -> None:
    """peft is content if any one name matches, so a misspelt one would go untrained in silence."""
    kinds = (torch.nn.Linear, torch.nn.Embedding, Conv1D)
    layers = [f".{name}" for name, module in network.named_modules() if isinstance(module, kinds)]
    for name in names:
        if not any(layer.endswith(f".{name}") for layer in layers):
            known = ", ".join(sorted({layer.rpartition(".")[2] for layer in layers}))
            raise InputError(f"lora_modules names {name!r}, and the model has no such layer. Choose from {known}.")


def save(network: Any, folder: Path, adapter: Path | None, base: dict[str, Any]) -> None:
    """`adapter` is the one that training started from, and `base` is how a new one refers to its base."""
    if not isinstance(network, PeftModel):
        network.save_pretrained(folder)
        return
    network.save_pretrained(folder, save_embedding_layers=adapter is not None and _has_own_layers(adapter))
    # peft writes this machine's paths, and sets in no fixed order. Either would give equal weights another id.
    (folder / "README.md").unlink(missing_ok=True)
    path = folder / "adapter_config.json"
    name, commit = (base["hub"]["repo"], base["hub"]["commit"]) if "hub" in base else (base["artifact"], None)
    config = json.loads(path.read_bytes()) | {"base_model_name_or_path": name, "revision": commit}
    if isinstance(config.get("target_modules"), list):
        config["target_modules"].sort()
    path.write_text(json.dumps(config, indent=2, sort_keys=True))


def _has_own_layers(adapter: Path) -> bool:
    with safe_open(adapter / "adapter_model.safetensors", "pt") as file:
        names = file.keys()
    return any("lora_" not in name for name in names)
