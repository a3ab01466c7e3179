"""Every private name of torch and transformers that Rowsift relies on.

A new release of either library may change these without notice. They are gathered here so that one test,
`test_library_internals.py`, shows at once which has gone, and so that there is one place to mend.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from transformers import GradientCheckpointingLayer, PreTrainedConfig, PreTrainedModel

TensorT = TypeVar("TensorT", bound=Tensor)


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return inputs @ weight.T + bias, computed by oneDNN. torch has no public way to choose that for float32."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def onednn_supports_bfloat16() -> bool:
    """Return whether oneDNN can compute in bfloat16 on this processor."""
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def attention_implementation(config: PreTrainedConfig) -> str:
    """Return the name of the attention function that a model's layers call, such as "sdpa" or "eager"."""
    return config._attn_implementation


def set_attention_implementation(config: PreTrainedConfig, name: str) -> None:
    """Make a model's layers call another attention function.

    The public `set_attn_implementation` checks every module of the model, which is too slow to do for each batch.
    """
    config._attn_implementation = name


def transformer_blocks(network: PreTrainedModel) -> list[nn.Module]:
    """Return a model's blocks: the outermost modules that transformers would checkpoint, or keep on one device."""
    class_names = set(network._no_split_modules or ())

    def blocks_within(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            # FSDP gives a block a subclass of its own.
            is_unsplit = any(cls.__name__ in class_names for cls in type(child).__mro__)
            if is_unsplit or isinstance(child, GradientCheckpointingLayer):
                yield child
            else:
                yield from blocks_within(child)

    return list(blocks_within(network))


def float32_module_names(network: PreTrainedModel) -> list[str]:
    """Return the names of the modules that transformers keeps in float32, and never has quantised."""
    return [*(network._keep_in_fp32_modules or ()), *(network._keep_in_fp32_modules_strict or ())]


def load_in_float32(network: PreTrainedModel, parameter_names: Iterable[str]) -> None:
    """Make transformers read some parameters in float32, when it goes on to load a network in 16 bits."""
    patterns = [f"^{name}$" for name in parameter_names]
    network._keep_in_fp32_modules_strict = {*(network._keep_in_fp32_modules_strict or ()), *patterns}


def wrapper_tensor(cls: type[TensorT], geometry: Tensor, device: torch.device) -> TensorT:
    """Return an instance of a tensor subclass that has no memory of its own, and is laid out as `geometry` is."""
    offset = geometry.storage_offset()
    return cls._make_wrapper_subclass(
        cls, geometry.shape, geometry.stride(), offset, dtype=geometry.dtype, device=device
    )


def writes_to_first_argument(operation: object) -> bool:
    """Return whether one of torch's operators, as `__torch_dispatch__` is given them, works in place."""
    alias = operation._schema.arguments[0].alias_info  # type: ignore[attr-defined]
    return alias is not None and alias.is_write


def without_tensor_subclasses() -> AbstractContextManager[object]:
    """Return a context in which torch calls no subclass's `__torch_function__`."""
    return torch._C.DisableTorchFunctionSubclass()


@contextmanager
def grouped_experts(experts: nn.Module) -> Iterator[None]:
    """Within the block, keep a model's experts to grouped products. "auto" drops them for a GPU's small batches."""
    config = getattr(experts, "config", None)
    if config is None or config._experts_implementation != "auto":
        yield
        return
    config._experts_implementation = "grouped_mm"
    try:
        yield
    finally:
        config._experts_implementation = "auto"


def is_scalar_read(operator: object) -> bool:
    """Return whether an operator is the one behind `Tensor.item` and `bool(tensor)`."""
    return operator is torch.ops.aten._local_scalar_dense.default


def is_grouped_product(operator: object) -> bool:
    """Return whether an operator is the one that multiplies each expert's tokens by that expert's weight."""
    return operator is torch.ops.aten._grouped_mm.default
