"""Which of a model's parameters a value of `--parameters` chooses."""

import re
from collections.abc import Iterable

from torch import nn
from transformers.pytorch_utils import Conv1D

from rowsift.errors import InputError
from rowsift_services.modeling import patterns
from rowsift_services.modeling.loading.weights import Network


def select_parameters(network: Network, selector: str) -> dict[str, nn.Parameter]:
    """Return the parameters that a value of `--parameters` chooses, by name.

    A tied parameter counts once, under its first name, and is chosen if any of its names is.
    """
    if selector == "all-linear":
        head_modules = set(network.get_output_embeddings().modules())
        linear_layers = (module for module in network.modules() if isinstance(module, nn.Linear | Conv1D))
        chosen_ids = {id(layer.weight) for layer in linear_layers if layer not in head_modules}
    else:
        by_any_name = dict(network.named_parameters(remove_duplicate=False))
        chosen_ids = {id(by_any_name[name]) for name in _select_names(selector, tuple(by_any_name))}
    parameters = dict(network.named_parameters())
    if not chosen_ids:
        stride = max(1, len(parameters) // 4)
        sample = ", ".join(list(parameters)[::stride][:4])
        raise InputError(f"--parameters {selector!r} matches nothing. Give all, or a pattern for names like {sample}.")
    return {name: parameter for name, parameter in parameters.items() if id(parameter) in chosen_ids}


def _select_names(selector: str, names: tuple[str, ...]) -> Iterable[str]:
    if selector == "all":
        return names
    if selector == "lora":
        return [name for name in names if re.search(r"\blora_", name)]
    return patterns.matching_names(selector, names)
