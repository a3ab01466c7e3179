"""Which of a model's parameters a value of `--parameters` chooses."""

import re
from collections.abc import Iterable, Iterator

from torch import nn
from transformers.pytorch_utils import Conv1D

from rowsift.errors import InputError
from rowsift_services.modeling import patterns
from rowsift_services.modeling.gradients.layers import expert_layers
from rowsift_services.modeling.loading.weights import Network

# How transformers ends the name of a router's class.
_ROUTER_ENDINGS = ("Router", "Gate", "Gating")


def select_parameters(network: Network, selector: str) -> dict[str, nn.Parameter]:
    """Return the parameters that a value of `--parameters` chooses, by name.

    A tied parameter counts once, under its first name, and is chosen if any of its names is.
    """
    if selector == "all-linear":
        chosen_ids = {id(weight) for weight in _linear_weights(network)}
    else:
        by_any_name = dict(network.named_parameters(remove_duplicate=False))
        chosen_ids = {id(by_any_name[name]) for name in _select_names(selector, tuple(by_any_name))}
    parameters = dict(network.named_parameters())
    if not chosen_ids:
        stride = max(1, len(parameters) // 4)
        sample = ", ".join(list(parameters)[::stride][:4])
        raise InputError(f"--parameters {selector!r} matches nothing. Give all, or a pattern for names like {sample}.")
    return {name: parameter for name, parameter in parameters.items() if id(parameter) in chosen_ids}


def _linear_weights(network: Network) -> Iterator[nn.Parameter]:
    """Yield the weights of every linear layer but the head. Experts and their routers are linear layers too."""
    head_modules = set(network.get_output_embeddings().modules())
    experts = set(expert_layers(network))
    for module in network.modules():
        own = dict(module.named_parameters(recurse=False))
        is_router = type(module).__name__.endswith(_ROUTER_ENDINGS) and "weight" in own and own["weight"].ndim == 2
        if module in experts:
            yield from (parameter for parameter in own.values() if parameter.ndim == 3)
        elif is_router or (isinstance(module, nn.Linear | Conv1D) and module not in head_modules):
            yield own["weight"]


def _select_names(selector: str, names: tuple[str, ...]) -> Iterable[str]:
    if selector == "all":
        return names
    if selector == "lora":
        return [name for name in names if re.search(r"\blora_", name)]
    return patterns.matching_names(selector, names)
