"""Chooses the layers that LoRA adapts, and says which it leaves alone.

"all-linear" is every linear layer that LoRA can train and that vLLM can serve. It leaves out routed experts, which are
most of a sparse model: at rank 16, Qwen3-30B-A3B's take 10 GB to train, beside 61 GB of weights.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rowsift.errors import InputError
from rowsift_services.modeling.loading.adapters import expert_weights

ALL_LINEAR = "all-linear"
EXPERTS = "experts"

# On a GPU, one kernel computes all of a Mamba layer but its input projection, and reads these layers' weights itself.
_FUSED_INTO_MAMBA = frozenset({"out_proj", "x_proj", "dt_proj"})

_IS_ROUTER = "it routes tokens to experts"
_IS_FUSED = "the Mamba kernel reads its weight directly"
_IS_NOT_RUN = "the model does not train it as a layer on text"


@dataclass(frozen=True)
class LoraTargets:
    """What a new adapter adapts, by full name."""

    modules: list[str]
    # Each is the matrices of one layer's routed experts, [experts, rows, columns].
    parameters: list[str]


def choose(network: PreTrainedModel, names: list[str]) -> LoraTargets:
    """Return the targets that the names in `lora_modules` stand for. Each must stand for some."""
    layers = _adaptable_layers(network)
    obstacles = _obstacles(network, layers)
    modules: set[str] = set()
    parameters: list[str] = []
    for name in names:
        if name == EXPERTS and expert_weights(network):
            parameters = expert_weights(network)
        elif name == ALL_LINEAR:
            modules.update(_linear_layers(network) - obstacles.keys())
        else:
            modules.update(_layers_named(name, layers, obstacles))
    return LoraTargets(sorted(modules), parameters)


def describe_unadapted(network: PreTrainedModel) -> list[str]:
    """Return notices of what "all-linear" left out of a network that has its adapter."""
    adapted = {name for name, module in network.named_modules() if hasattr(module, "base_layer")}

    def is_adapted(name: str) -> bool:
        return any(name.startswith(f"{layer}.") for layer in adapted)

    notices = []
    experts = [network.get_parameter(name) for name in expert_weights(network) if not is_adapted(name)]
    if experts:
        share = sum(weight.numel() for weight in experts) / sum(weight.numel() for weight in network.parameters())
        notices.append(
            f"LoRA leaves the routers and the routed experts, which are {share:.0%} of the model, as they are. "
            f"--lora-modules {ALL_LINEAR},{EXPERTS} adapts the experts too, and takes much more memory."
        )
    left_out = [name for name in _linear_layers(network) if not is_adapted(name) and not _is_router(name, network)]
    if left_out:
        notices.append(
            f"LoRA cannot train this model's {', '.join(_last_names(left_out))}, and leaves them as they are."
        )
    return notices


def _is_named(layer: str, name: str) -> bool:
    """Return whether a layer's full name ends with `name`, which is how peft matches one."""
    return f".{layer}".endswith(f".{name}")


def _adaptable_layers(network: nn.Module) -> list[str]:
    kinds = (nn.Linear, nn.Embedding, Conv1D)
    return [name for name, module in network.named_modules() if isinstance(module, kinds)]


def _linear_layers(network: PreTrainedModel) -> set[str]:
    """Return the names of all linear layers but the head."""
    head_parts = set(network.get_output_embeddings().modules())
    modules = network.named_modules()
    return {name for name, module in modules if isinstance(module, nn.Linear | Conv1D) and module not in head_parts}


def _layers_named(name: str, layers: list[str], obstacles: dict[str, str]) -> list[str]:
    """Return the layers that a name matches. peft would pass over a misspelt name, so long as another matches."""
    matches = [layer for layer in layers if _is_named(layer, name)]
    if not matches:
        known = ", ".join(_last_names(layer for layer in layers if layer not in obstacles))
        raise InputError(f"lora_modules names {name!r}, and the model has no such layer. Choose from {known}.")
    for layer in matches:
        if layer in obstacles:
            raise InputError(f"LoRA cannot adapt {layer}, because {obstacles[layer]}. Take {name} out of lora_modules.")
    return matches


def _obstacles(network: PreTrainedModel, layers: list[str]) -> dict[str, str]:
    """Return the layers that LoRA would break or could never train, each with the reason."""
    obstacles = dict.fromkeys(_layers_not_run(network, layers), _IS_NOT_RUN)
    for layer in layers:
        parent_name, _, last_name = layer.rpartition(".")
        parent = network.get_submodule(parent_name)
        if _is_router(layer, network):
            obstacles[layer] = _IS_ROUTER
        elif last_name in _FUSED_INTO_MAMBA and hasattr(parent, "A_log") and hasattr(parent, "D"):
            obstacles[layer] = _IS_FUSED
    return obstacles


def _is_router(layer: str, network: nn.Module) -> bool:
    """Return whether a layer is, or is part of, the router beside some experts."""
    parts = layer.split(".")
    # Dense layers have gates too.
    blocks = (".".join(parts[:depth]) for depth, part in enumerate(parts) if part == "gate")
    return "router" in parts or any(hasattr(network.get_submodule(block), EXPERTS) for block in blocks)


def _layers_not_run(network: PreTrainedModel, layers: list[str]) -> set[str]:
    """Return the layers that a short text does not pass through with gradients, and so whose adapter would be idle."""
    if network.device.type == "meta":
        return set()
    not_run = set(layers)

    def record(layer: str, _module: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and torch.is_grad_enabled():
            not_run.discard(layer)

    with ExitStack() as hooks, torch.enable_grad():
        for layer in layers:
            hooks.enter_context(network.get_submodule(layer).register_forward_hook(partial(record, layer)))
        network(input_ids=torch.tensor([[5, 6]], device=network.device), use_cache=False)
    # An expert that is a layer of its own runs only for some tokens.
    return {layer for layer in not_run if EXPERTS not in layer.split(".")}


def _last_names(layers: Iterable[str]) -> list[str]:
    return sorted({layer.rpartition(".")[2] for layer in layers})
