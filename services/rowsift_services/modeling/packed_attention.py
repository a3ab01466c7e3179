"""Attention over a packed batch, whose sequences stand in one line with no padding.

Every layer but attention treats each token alone, and so runs on that line as it is. Attention must keep the sequences
apart. It gathers each sequence's tokens from the line into a small padded batch, attends there as usual, and puts the
results back in line. `packing.py` works out the indices for that.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from rowsift_services.modeling.library_internals import attention_implementation, set_attention_implementation
from rowsift_services.modeling.neighbours import rope_switch

# A model that mixes tokens anywhere but in attention, or that counts them, would go wrong in silence. So only these
# are packed, and each of them has a test.
ARCHITECTURES = (
    "gpt2",
    "gpt_neox",
    "llama",
    "mistral",
    "mixtral",
    "olmo2",
    "olmoe",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
)
_IMPLEMENTATION_NAME = "rowsift_packed"


@dataclass(frozen=True)
class AttentionGroup:
    """Sequences of similar length that attend in one call.

    Both indices point into the line, and a short sequence is padded by repeating its last.
    """

    # [sequences, queries]: the tokens that each sequence added to the line.
    query_indices: Tensor
    # [sequences, keys]: all of each sequence's tokens, including a prefix that it shares with an earlier one.
    key_indices: Tensor
    # [sequences, 1, queries, keys]: which keys each query may see. None where queries and keys are the same tokens,
    # which allows the quicker causal kernel.
    mask: Tensor | None


@dataclass(frozen=True)
class PackedLayout:
    """Where the sequences of a packed batch stand in its one line."""

    # How many tokens each row added to the line.
    tokens_per_row: list[int]
    # [1, tokens]: each token's position in its own sequence.
    position_ids: Tensor
    groups: list[AttentionGroup]
    # [tokens]: where each token's result is, once the results of all the groups' queries are laid end to end.
    result_indices: Tensor


def supports(config: PreTrainedConfig, longest_sequence: int) -> bool:
    """Return whether a model can read packed sequences of up to this many tokens."""
    if config.model_type not in ARCHITECTURES or attention_implementation(config) != "sdpa":
        return False
    # Longrope would give all the sequences the frequencies of the longest.
    if (switch := rope_switch(config)) and longest_sequence > switch:
        return False
    # A sliding window is applied through a mask, which packed attention does not build.
    window = getattr(config, "sliding_window", None)
    return not window or longest_sequence <= window


@contextmanager
def enabled(config: PreTrainedConfig, layout: PackedLayout | None) -> Iterator[dict[str, object]]:
    """Switch a model to packed attention for one forward pass, and give the extra arguments that the pass needs.

    With no layout, which is so for a padded batch, nothing changes.
    """
    if layout is None:
        yield {}
        return
    original = attention_implementation(config)
    set_attention_implementation(config, _IMPLEMENTATION_NAME)
    try:
        yield {"position_ids": layout.position_ids, "packed_layout": layout}
    finally:
        set_attention_implementation(config, original)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    packed_layout: PackedLayout,
    **options: object,
) -> tuple[Tensor, None]:
    """Take [1, heads, tokens, width] and return [1, tokens, heads, width], as transformers' attention functions do."""
    sdpa = AttentionInterface()["sdpa"]
    # Each is [tokens, heads, width].
    queries, keys, values = (states[0].transpose(0, 1) for states in (query, key, value))
    results = []
    for group in packed_layout.groups:
        attended, _ = sdpa(
            module,
            _gather(queries, group.query_indices),
            _gather(keys, group.key_indices),
            _gather(values, group.key_indices),
            group.mask,
            **options,
        )
        results.append(attended.flatten(0, 1))
    return torch.cat(results).index_select(0, packed_layout.result_indices)[None], None


def _gather(states: Tensor, indices: Tensor) -> Tensor:
    """Return [sequences, heads, length, width], from states [tokens, heads, width] and indices [sequences, length]."""
    return states.index_select(0, indices.flatten()).unflatten(0, indices.shape).transpose(1, 2)


AttentionInterface.register(_IMPLEMENTATION_NAME, _attend)
