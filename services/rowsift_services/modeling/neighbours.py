"""Says which rows may share a batch without changing each other's results.

In most models any rows may. But longrope, which Phi-3 and Phi-4 use, picks its frequencies by a batch's longest row,
and some models count or read the padding before a prompt. Dynamic rope changes only beyond the model's window, which no
row passes.
"""

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

# Padding counts as read if it moves the logits by this share of what real tokens in its place do. Rounding does less.
_PADDING_SHARES = {torch.bfloat16: 0.15, torch.float32: 1e-3, torch.float64: 1e-3}


def rope_switch(config: PreTrainedConfig) -> int | None:
    """Return the most tokens for which longrope uses its frequencies for short rows, or None without longrope."""
    parameters = getattr(config, "rope_parameters", None) or {}
    # A model may have parameters for each type of layer.
    by_layer = [parameters, *(value for value in parameters.values() if isinstance(value, dict))]
    lengths = (rope["original_max_position_embeddings"] for rope in by_layer if rope.get("rope_type") == "longrope")
    return min(lengths, default=None)


def compatible_prompts(config: PreTrainedConfig, lengths: Sequence[int], limits: Sequence[int]) -> list[list[int]]:
    """Return the indices of prompts, in sets that may be continued together, each by up to its limit of tokens.

    Prompts of one length always may, since they need no padding and grow in step.
    """
    switch = rope_switch(config)
    # From this column on, Llama 4 scales its attention by the column, which counts padding.
    first_scaled = config.floor_scale if getattr(config, "attn_temperature_tuning", False) else None
    longest_limit = max(limits, default=0)
    sets: dict[tuple[bool, int | None], list[int]] = {}
    for index, (length, limit) in enumerate(zip(lengths, limits, strict=True)):
        is_long = switch is not None and length > switch
        may_switch = switch is not None and length <= switch < length + limit
        may_be_scaled = first_scaled is not None and length + longest_limit >= first_scaled
        own_length = length if may_switch or may_be_scaled else None
        sets.setdefault((is_long, own_length), []).append(index)
    return list(sets.values())


@torch.no_grad()
def ignores_left_padding(network: PreTrainedModel) -> bool:
    """Return whether a model gives a short prompt the same logits with and without masked padding before it.

    Some recurrent models ignore the mask, and eager attention in float64 turns it into NaN.
    """

    def last_logits(ids: list[list[int]], masks: list[list[int]]) -> Tensor:
        mask = torch.tensor(masks, device=network.device)
        positions = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if takes_position_ids else {}
        inputs = torch.tensor(ids, device=network.device)
        return network(input_ids=inputs, attention_mask=mask, use_cache=False, **positions).logits[:, -1].double()

    if network.device.type == "meta":
        return True
    takes_position_ids = "position_ids" in inspect.signature(network.forward).parameters
    prefix, prompt = list(range(7, 15)), [5, 6]
    (alone,) = last_logits([prompt], [[1, 1]])
    padded, prefixed = last_logits([prefix + prompt] * 2, [[0] * len(prefix) + [1, 1], [1] * len(prefix + prompt)])
    return bool((padded - alone).norm() <= _PADDING_SHARES[network.dtype] * (prefixed - alone).norm())
