"""Weights and Adam's state as one flat dictionary of tensors, which safetensors can store.

For a parameter NAME, the keys are "weight/NAME", "exp_avg/NAME", "exp_avg_sq/NAME" and "step/NAME". The last three are
its "moments". They are saved with a trained model, where LESS and `keep_moments` read them.
"""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from rowsift.errors import InputError
from rowsift_services.training.sharding import distribute_like

_AVERAGES = ("exp_avg", "exp_avg_sq")
_MOMENTS = (*_AVERAGES, "step")


def trainable_parameters(network: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that are not frozen, by name."""
    return {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}


def weight_entries(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return weights under their keys in a state."""
    return {f"weight/{name}": weight.detach() for name, weight in weights.items()}


def moment_entries(optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return Adam's moments under their keys in a state. A parameter that has never had a gradient has none."""
    entries: dict[str, Tensor] = {}
    for name, parameter in parameters.items():
        if moments := optimizer.state.get(parameter):
            entries |= {f"{moment}/{name}": moments[moment] for moment in _MOMENTS}
    return entries


def load_state(optimizer: Optimizer, parameters: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
    """Set the parameters and their moments from a state."""
    trained_before = {key.removeprefix("step/") for key in state if key.startswith("step/")}
    if lost := sorted(trained_before - parameters.keys()):
        raise InputError(f"The run to resume trained {lost[0]}, which this one does not. Start it again with --fresh.")
    for name, parameter in parameters.items():
        parameter.detach().copy_(distribute_like(parameter, state[f"weight/{name}"]))
        if f"step/{name}" in state:
            optimizer.state[parameter] = {
                moment: distribute_like(parameter, state[f"{moment}/{name}"]) for moment in _MOMENTS
            }


def load_foreign_moments(optimizer: Optimizer, parameters: Mapping[str, Tensor], moments: Mapping[str, Tensor]) -> None:
    """Start Adam from the moments of another run, which may have had another precision. Each parameter needs them."""
    for name, parameter in parameters.items():
        expected_shapes = {"exp_avg": parameter.shape, "exp_avg_sq": parameter.shape, "step": ()}
        own_moments = {}
        for moment, shape in expected_shapes.items():
            value = moments.get(f"{moment}/{name}")
            if value is None or value.shape != shape:
                raise InputError(
                    f"The model has no optimiser state for {name}. Give one that was trained in the same way, or "
                    "converted with its optimiser's state."
                )
            if moment in _AVERAGES:
                value = value.to(parameter.dtype)
            own_moments[moment] = distribute_like(parameter, value)
        optimizer.state[parameter] = own_moments
