"""Divides one GPU between GRPO's trainer and the vLLM that samples for it.

Left alone, TRL gives vLLM 30% of the GPU and the model's whole window. vLLM refuses to start unless its copy of the
weights and one request of that length fit in its share.
"""

from peft import PeftModel

from rowsift._shared.sizes import format_size
from rowsift.errors import PreconditionError

# On a GPU vLLM holds weights, keys and values in 16 bits.
_VLLM_VALUE_BYTES = 2
# What each side needs at the least, beside its weights: for activations and logits, and in vLLM for CUDA graphs.
_WORKING_BYTES = 3 * 10**9
# vLLM keeps TRL's share if there is room, since hybrid models have caches that are not counted here.
_USUAL_SHARE = 0.3


def vllm_bytes(network: PeftModel, sequences: int, length: int, device_bytes: int) -> int:
    """Return how much of a GPU to give vLLM, which samples so many sequences of up to `length` tokens in a step."""
    parameters = list(network.parameters())
    trainer_least = sum(parameter.numel() * parameter.element_size() for parameter in parameters) + _WORKING_BYTES
    without_cache = sum(parameter.numel() for parameter in parameters) * _VLLM_VALUE_BYTES + _WORKING_BYTES
    sequence_bytes = length * _cache_bytes_per_token(network)
    least = without_cache + sequence_bytes
    spare = device_bytes - trainer_least - least
    if spare < 0:
        raise PreconditionError(
            f"Colocated vLLM holds a second copy of the model, so GRPO needs {format_size(trainer_least + least)}, and "
            f"the GPU has {format_size(device_bytes)}. Give --option grpo.colocate=false."
        )
    wanted = max(without_cache + sequences * sequence_bytes, int(_USUAL_SHARE * device_bytes))
    # With less than it wants, vLLM samples a step's sequences in turns.
    return min(wanted, least + spare // 2)


def _cache_bytes_per_token(network: PeftModel) -> int:
    """Return the bytes of one token's keys and values, as if every layer had attention."""
    config = network.config.get_text_config()
    query_heads = getattr(config, "num_attention_heads", 1)
    key_heads = getattr(config, "num_key_value_heads", None) or query_heads
    head_width = getattr(config, "head_dim", None) or config.hidden_size // query_heads
    return 2 * config.num_hidden_layers * key_heads * head_width * _VLLM_VALUE_BYTES
