"""Keeps attention on a GPU's fused kernels, which never form the matrix of every query against every key."""

from types import SimpleNamespace

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward


def install() -> None:
    """Make every model in this process attend through `attend`, and keep torch from choosing cuDNN for it.

    cuDNN builds a plan for each new shape, and the shapes of batches keep changing. `make gpu-check` times both ways.
    """
    AttentionInterface.register("sdpa", attend)
    torch.backends.cuda.enable_cudnn_sdp(False)


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: object
) -> tuple[Tensor, None]:
    """Run transformers' SDPA attention on [lines, heads, tokens, width], in a form that a fused kernel takes.

    On a GPU only the flash kernel lets several query heads share a key head, and it takes only 16 bits. In float32
    torch would fall back to the unfused kernel, so there each query head is given its own copy of the keys and values.
    """
    queries_per_key = query.shape[1] // key.shape[1]
    if queries_per_key == 1 or query.is_cpu or _computes_in_16_bits(query):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    key, value = (_repeat_heads(states, queries_per_key) for states in (key, value))
    # transformers reads the sharing from the module, and would repeat the heads again.
    unshared = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
    return sdpa_attention_forward(unshared, query, key, value, attention_mask, **options)


def _computes_in_16_bits(query: Tensor) -> bool:
    return query.element_size() == 2 or torch.is_autocast_enabled("cuda")


def _repeat_heads(states: Tensor, times: int) -> Tensor:
    return states[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)
