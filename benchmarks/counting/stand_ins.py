"""Gives the meta device what a GPU has: autocast, fused attention, and tensors that are copied from the host."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils import checkpoint
from torch.utils._pytree import tree_map_only

# The widest head that the flash kernel takes.
_MAX_FLASH_WIDTH = 256
_real_attention = nn.functional.scaled_dot_product_attention
_real_autocast = torch.autocast
_real_checkpoint_device = checkpoint._infer_device_type


@contextmanager
def installed() -> Iterator[None]:
    """Replace the functions within the block. A mode would not do, since torch turns those off in a backward pass."""
    replacements = [
        (torch, "autocast", _autocast),
        (checkpoint, "_infer_device_type", _checkpoint_device),
        (nn.functional, "linear", _with_autocast(nn.functional.linear)),
        (nn.functional, "scaled_dot_product_attention", _with_autocast(_attention)),
        (torch, "tensor", partial(_through_host, torch.tensor)),
        (torch, "as_tensor", partial(_through_host, torch.as_tensor)),
        (Tensor, "new_tensor", _new_tensor),
        (sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_, **__: None),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield


# The meta device has no autocast, so the CPU's switch stands for it. Checkpointing restores that one by itself.


def _autocast(device_type: str, *args: object, **kwargs: object) -> torch.amp.autocast:
    return _real_autocast("cpu" if device_type == "meta" else device_type, *args, **kwargs)


def _checkpoint_device(*args: object) -> str:
    device_type = _real_checkpoint_device(*args)
    return "cpu" if device_type == "meta" else device_type


def _with_autocast(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(torch.get_autocast_dtype("cpu")) if tensor.dtype == torch.float32 else tensor

    @wraps(function)
    def run(*args: object, **kwargs: object) -> Tensor:
        # A torch function mode must see the stand-in, as it would see torch's own function, and by that name.
        if has_torch_function(args):
            return handle_torch_function(run, args, *args, **kwargs)
        if torch.is_autocast_enabled("cpu"):
            args = tree_map_only(Tensor, cast, args)
        return function(*args, **kwargs)

    return run


def _attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: object) -> Tensor:
    """Attend with a fused kernel wherever CUDA has one, by the rules in torch's documentation."""
    suits_flash = query.element_size() == 2 and attn_mask is None and query.shape[-1] <= _MAX_FLASH_WIDTH
    suits_efficient = query.element_size() <= 4 and query.shape[1] == key.shape[1]
    has_flash = suits_flash and torch.backends.cuda.flash_sdp_enabled()
    has_efficient = suits_efficient and torch.backends.cuda.mem_efficient_sdp_enabled()
    if not query.is_meta or not (has_flash or has_efficient):
        return _real_attention(query, key, value, attn_mask, **options)
    # The kernel takes a mask as numbers to add.
    bias = None if attn_mask is None else attn_mask.to(query.dtype)
    return _FusedAttention.apply(query, key, value, bias)


class _FusedAttention(torch.autograd.Function):
    """Allocates what a fused kernel does: the result, one number for each query, and the gradients."""

    @staticmethod
    def forward(ctx: FunctionCtx, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        lines, heads, tokens, _ = query.shape
        # The kernels write a token's heads side by side, so that transformers' transpose copies nothing.
        result = query.new_empty(lines, tokens, heads, value.shape[-1]).transpose(1, 2)
        log_sums = query.new_empty(lines, heads, tokens, dtype=torch.float32)
        ctx.save_for_backward(query, key, value, bias, result, log_sums)
        return result

    @staticmethod
    def backward(ctx: FunctionCtx, _gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, *_ = ctx.saved_tensors
        return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value), None


def _through_host(make: Callable[..., Tensor], data: object, *args: object, **kwargs: object) -> Tensor:
    """Make a meta tensor by a copy from the host, which the counter sees. torch would skip both the copy and it."""
    device = kwargs.get("device")
    if isinstance(data, Tensor) or device is None or torch.device(device).type != "meta":
        return make(data, *args, **kwargs)
    return make(data, *args, **kwargs | {"device": "cpu"}).to("meta")


def _new_tensor(self: Tensor, data: object, **kwargs: object) -> Tensor:
    return torch.tensor(data, **{"dtype": self.dtype, "device": self.device, **kwargs})
