"""Finds where the fast path must watch a network to see every use of some parameters.

Plain linear layers and embeddings hold most weights, and are watched by a hook on the layer, which leaves their code
and its speed alone. Any other parameter is tracked through the operations on it, as `tracking.py` describes. Both ways
end in the rules of `operations.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rowsift_services.modeling.gradients import operations
from rowsift_services.modeling.gradients.operations import FactorRecipe, Use


@dataclass(frozen=True)
class Layers:
    """Where some parameters are used."""

    parameters: Mapping[str, nn.Parameter]
    # The plain layers, each with those of the parameters that it holds, by name. A tied parameter is in several.
    plain: dict[nn.Module, dict[str, nn.Parameter]]
    # The other parameters, by name.
    tracked: dict[str, nn.Parameter]
    # Parameters that were not chosen, but that an adapter combines with chosen ones before any token meets them.
    constants: list[nn.Parameter]
    # The layers of experts that hold tracked parameters.
    experts: list[nn.Module]

    def __bool__(self) -> bool:
        return bool(self.parameters)


def find_layers(network: nn.Module, parameters: Mapping[str, nn.Parameter]) -> Layers:
    """Return where some parameters are used. It is a guess until the probe has checked it."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    tracked: dict[int, nn.Parameter] = {}
    for module_name, module in network.named_modules():
        # peft's `target_parameters` adds an adapter to a weight itself, and never calls the adapter's layers.
        is_adapted_weight = hasattr(module, "parameter_name")
        own = {id(parameter): parameter for parameter in module.parameters(recurse=is_adapted_weight)}
        # Nor does Mamba 1 call this layer, but takes its weight and its bias.
        is_plain = _is_plain(module) and not module_name.endswith("dt_proj")
        if not is_plain and any(key in names for key in own):
            tracked |= {key: parameter for key, parameter in own.items() if is_adapted_weight or key in names}

    plain = {}
    for module in filter(_is_plain, network.modules()):
        keys = (id(parameter) for parameter in module.parameters(recurse=False))
        if own_names := [names[key] for key in keys if key in names and key not in tracked]:
            plain[module] = {name: parameters[name] for name in own_names}
    return Layers(
        parameters=parameters,
        plain=plain,
        tracked={names[key]: parameter for key, parameter in tracked.items() if key in names},
        constants=[parameter for key, parameter in tracked.items() if key not in names],
        experts=[module for module in expert_layers(network) if any(id(own) in tracked for own in module.parameters())],
    )


def expert_layers(network: nn.Module) -> list[nn.Module]:
    """Return the modules that hold a layer's experts, as stacks of matrices."""
    named_so = (module for module in network.modules() if type(module).__name__.endswith("Experts"))
    return [module for module in named_so if any(own.ndim == 3 for own in module.parameters(recurse=False))]


def recipe_for(layer: nn.Module, use: Use, inputs: Tensor) -> FactorRecipe:
    """Return the recipe for one parameter of a plain layer that has just run."""
    if isinstance(layer, nn.Embedding):
        # Gemma's embedding multiplies its output by a constant.
        scale = getattr(layer, "embed_scale", 1)
        return operations.embedding(use, inputs, layer.weight, layer.padding_idx, scale=scale)
    assert isinstance(layer, nn.Linear | Conv1D)
    rule = operations.linear if isinstance(layer, nn.Linear) else operations.transposed_linear
    return rule(use, inputs, layer.weight, layer.bias)


def _is_plain(module: nn.Module) -> bool:
    if isinstance(module, nn.Embedding) and hasattr(module, "embed_scale"):
        return True
    return type(module).forward in (nn.Linear.forward, Conv1D.forward, nn.Embedding.forward)
