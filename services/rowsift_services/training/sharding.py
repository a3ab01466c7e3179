"""FSDP, under which each process holds a part of every weight, of its gradient and of Adam's state for it.

A sharded tensor is a `DTensor`. Its parts are runs of its rows, in the order of the processes.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel

from rowsift_services.modeling.devices import default_device
from rowsift_services.modeling.library_internals import transformer_blocks
from rowsift_services.modeling.precision import upcast


class ShardedNetwork(nn.Module):
    """Shards a network in place, and runs its forward passes.

    FSDP gathers the weights outside the blocks for as long as its outermost module runs. This is that module, so that
    the loss can run the head after the network itself has returned.
    """

    def __init__(self, network: PreTrainedModel, processes: int, *, bfloat16: bool) -> None:
        """The parts are kept in at least float32. With `bfloat16`, a block's weights are gathered in that."""
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        super().__init__()
        self.network = network
        device = default_device()
        mesh = init_device_mesh(device.type, (processes,))
        # Autocast alone would make a bfloat16 copy of every weight, and autograd would keep them all.
        policy = MixedPrecisionPolicy(
            param_dtype=torch.bfloat16 if bfloat16 else None,
            reduce_dtype=torch.float32 if bfloat16 else None,
            cast_forward_inputs=False,
        )
        for module in (*reversed(transformer_blocks(network)), self):
            # Only one block at a time is whole in float32, and on the device.
            for parameter in module.parameters():
                if not isinstance(parameter, DTensor):
                    parameter.data = upcast(parameter.data.to(device))
            fully_shard(module, mesh=mesh, mp_policy=policy)

    def forward(self, run_network: Callable[[], Tensor]) -> Tensor:
        return run_network()


def replace_sharded_weights(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Put whole weights in place of a network's sharded ones, so that one process can save it. It cannot run again."""
    wholes = {parameter: nn.Parameter(weights[name]) for name, parameter in network.named_parameters()}
    for module in network.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, wholes[parameter])


def gather_full(tensor: Tensor) -> Tensor:
    """Return the whole of a tensor that may be sharded. Every process must ask for it at the same point."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_parts(tensors: Mapping[str, Tensor], *, is_main: bool) -> dict[str, Tensor]:
    """Return this process's part of each sharded tensor. The main process also gets those that are not sharded."""
    parts = {name: tensor.to_local() for name, tensor in tensors.items() if isinstance(tensor, DTensor)}
    return {**tensors, **parts} if is_main else parts


def is_any_sharded(tensors: Mapping[str, Tensor]) -> bool:
    """Return whether other processes hold parts of any of these tensors."""
    return any(isinstance(tensor, DTensor) for tensor in tensors.values())


def distribute_like(parameter: Tensor, value: Tensor) -> Tensor:
    """Copy a whole tensor, which every process has, to a parameter's device, and shard it as the parameter is."""
    if isinstance(parameter, DTensor) and value.shape == parameter.shape:
        return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None).clone()
    return value.to(parameter.device, copy=True)
